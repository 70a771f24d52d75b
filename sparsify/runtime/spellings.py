"""Spells torch's operations in primitives.

Each function takes a call's own arguments, with a `Term` for each tensor. It returns None for a
call that it cannot spell, and so does one whose arguments do not fit its signature.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Pool, Window
from sparsify.ir.primitives import (
    AveragePool,
    Concat,
    Dequantise,
    Normalize,
    Pad,
    Quantise,
    Reduce,
    Resize,
    Shape,
    Softmax,
)
from sparsify.ir.quantisation import Quantisation
from sparsify.runtime.terms import Operand, Term, affine, by_channel, mapped

_SPELLINGS: dict[str, tuple[inspect.Signature, Callable[..., Term | None]]] = {}


def spell(name: str, out: Shape, args: Any, kwargs: dict[str, Any]) -> Term | None:
    """`out` is the shape that the call gave."""
    if name not in _SPELLINGS:
        return None
    signature, spelling = _SPELLINGS[name]
    kwargs = {key: value for key, value in kwargs.items() if key not in ("inplace", "_stacklevel")}
    try:
        signature.bind(out, *args, **kwargs)
    except TypeError:
        return None
    term = spelling(out, *args, **kwargs)
    return term if term is not None and term.shape == out else None


def is_spelt(name: str) -> bool:
    return name in _SPELLINGS


def _spells(names: str) -> Callable[[Any], Any]:
    def register(spelling: Any) -> Any:
        _SPELLINGS.update(dict.fromkeys(names.split(), (inspect.signature(spelling), spelling)))
        return spelling

    return register


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else mapped("mul", x, factor) if isinstance(x, Term) else x * factor


def _pair(value: Any) -> tuple[int, int]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values[0], values[-1]


def _axes(x: Term, dim: Any) -> tuple[int, ...]:
    listed = dim if isinstance(dim, list | tuple) else () if dim is None else (dim,)
    return tuple(sorted(axis % len(x.shape) for axis in listed or range(len(x.shape))))


def _plain(function: str, names: str = "") -> None:
    def unary(out: Shape, input: Term) -> Term:
        return mapped(function, input)

    def binary(out: Shape, input: Operand, other: Operand) -> Term:
        return mapped(function, input, other)

    is_binary = function in ("mul", "div", "maximum", "minimum")
    _spells(f"{function} {names}")(binary if is_binary else unary)


def _activation(name: str) -> None:
    _spells(name)(lambda out, input, inplace=False: input.through(Activation(name)))


for _function in ("exp", "expm1", "log", "log1p", "sqrt", "maximum", "minimum"):
    _plain(_function)
_plain("abs", "absolute")
_plain("mul", "multiply")
_plain("div", "divide truediv true_divide")
for _name in ("relu", "silu", "hardswish", "hardsigmoid", "sigmoid", "tanh"):
    _activation(_name)


@_spells("add")
def _add(out: Shape, input: Operand, other: Operand, *, alpha: float = 1) -> Term:
    return mapped("add", input, _scaled(other, alpha))


@_spells("sub subtract")
def _sub(out: Shape, input: Operand, other: Operand, *, alpha: float = 1) -> Term:
    return mapped("sub", input, _scaled(other, alpha))


@_spells("rsub")
def _rsub(out: Shape, input: Term, other: Operand) -> Term:
    return mapped("sub", other, input)


@_spells("addcmul")
def _addcmul(out: Shape, input: Term, tensor1: Term, tensor2: Term, *, value: float = 1) -> Term:
    return mapped("add", input, _scaled(mapped("mul", tensor1, tensor2), value))


@_spells("neg negative")
def _neg(out: Shape, input: Term) -> Term:
    return mapped("mul", input, -1)


@_spells("pow")
def _pow(out: Shape, input: Operand, exponent: Operand) -> Term | None:
    if not isinstance(input, Term) or exponent not in (2, 3, 0.5, -0.5, -1):
        return None
    if exponent in (2, 3):
        square = mapped("mul", input, input)
        return square if exponent == 2 else mapped("mul", square, input)
    base = input if exponent == -1 else mapped("sqrt", input)
    return base if exponent == 0.5 else mapped("div", 1, base)


_spells("square")(lambda out, input: _pow(out, input, 2))
_spells("rsqrt")(lambda out, input: _pow(out, input, -0.5))
_spells("reciprocal")(lambda out, input: _pow(out, input, -1))


@_spells("max")
def _max(out: Shape, input: Term, other: Any) -> Term | None:
    return mapped("maximum", input, other) if isinstance(other, Term) else None


@_spells("min")
def _min(out: Shape, input: Term, other: Any) -> Term | None:
    return mapped("minimum", input, other) if isinstance(other, Term) else None


@_spells("clamp clip clamp_min")
def _clamp(out: Shape, input: Term, min: Operand | None = None, max: Operand | None = None) -> Term:
    x = input if min is None else mapped("maximum", input, min)
    return x if max is None else mapped("minimum", x, max)


_spells("clamp_max")(lambda out, input, max: _clamp(out, input, None, max))


@_spells("hardtanh")
def _hardtanh(
    out: Shape, input: Term, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Term:
    return input.through(Activation("hardtanh", float(min_val), float(max_val)))


_spells("relu6")(lambda out, input, inplace=False: _hardtanh(out, input, 0, 6))


@_spells("leaky_relu")
def _leaky(out: Shape, input: Term, negative_slope: float = 0.01, inplace: bool = False) -> Term:
    return input.through(Activation("leaky_relu", float(negative_slope)))


@_spells("gelu")
def _gelu(out: Shape, input: Term, approximate: str = "none") -> Term:
    return input.through(Activation("gelu_tanh" if approximate == "tanh" else "gelu"))


@_spells("prelu")
def _prelu(out: Shape, input: Term, weight: Term) -> Term:
    slopes = by_channel(weight, input)
    assert slopes is not None
    return mapped("select", input, input, mapped("mul", input, slopes))


@_spells("elu")
def _elu(out: Shape, input: Term, alpha: float = 1, inplace: bool = False) -> Term:
    return mapped("select", input, input, _scaled(mapped("expm1", input), alpha))


@_spells("celu")
def _celu(out: Shape, input: Term, alpha: float = 1, inplace: bool = False) -> Term:
    return mapped(
        "select", input, input, _scaled(mapped("expm1", _scaled(input, 1 / alpha)), alpha)
    )


@_spells("selu")
def _selu(out: Shape, input: Term, inplace: bool = False) -> Term:
    return mapped("mul", _elu(out, input, 1.6732632423543772), 1.0507009873554805)


@_spells("softplus")
def _softplus(out: Shape, input: Term, beta: float = 1, threshold: float = 20) -> Term:
    x = _scaled(input, beta)
    curve = _scaled(mapped("log1p", mapped("exp", x)), 1 / beta)
    return mapped("select", mapped("sub", x, threshold), input, curve)


@_spells("mish")
def _mish(out: Shape, input: Term, inplace: bool = False) -> Term:
    return mapped("mul", input, _softplus(out, input).through(Activation("tanh")))


@_spells("glu")
def _glu(out: Shape, input: Term, dim: int = -1) -> Term:
    axis = dim % len(out)
    gates = input.narrowed(axis, out[axis], out[axis]).through(Activation("sigmoid"))
    return mapped("mul", input.narrowed(axis, 0, out[axis]), gates)


@_spells("batch_norm")
def _batch_norm(
    out: Shape,
    input: Term,
    running_mean: Term | None,
    running_var: Term | None,
    weight: Term | None = None,
    bias: Term | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Term | None:
    given = [running_mean, running_var, weight, bias]
    if training or None in given[:2] or any(t and t.constant is None for t in given):
        return None
    mean, variance, scale, shift = (
        t.constant.detach().cpu().double() if t and t.constant is not None else torch.tensor(d)
        for t, d in zip(given, (0.0, 1.0, 1.0, 0.0), strict=True)
    )
    scale = scale / (variance + eps).sqrt()
    assert running_mean and running_mean.constant is not None and input.dtype
    like = running_mean.constant.device, torch.promote_types(input.dtype, torch.float32)
    shape = (-1, *[1] * (len(out) - 2))
    factors, offsets = (Term.of(v.reshape(shape).to(*like)) for v in (scale, shift - mean * scale))
    return affine(input, factors, offsets)


@_spells("layer_norm")
def _layer_norm(
    out: Shape,
    input: Term,
    normalized_shape: Any,
    weight: Term | None = None,
    bias: Term | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Term:
    count = len(normalized_shape) if isinstance(normalized_shape, list | tuple) else 1
    axes = tuple(range(len(out) - count, len(out)))
    return affine(input.through(Normalize(axes, float(eps))), weight, bias)


@_spells("rms_norm")
def _rms_norm(
    out: Shape, input: Term, normalized_shape: Any, weight: Term | None = None, eps: Any = None
) -> Term | None:
    axes = tuple(range(len(out) - len(normalized_shape), len(out)))
    # Which dtype's epsilon is the default differs between versions.
    return (eps and affine(input.through(Normalize(axes, float(eps), False)), weight, None)) or None


@_spells("group_norm")
def _group_norm(
    out: Shape,
    input: Term,
    num_groups: int,
    weight: Term | None = None,
    bias: Term | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Term:
    groups = input.reshaped(out[0], num_groups, out[1] // num_groups, *out[2:])
    x = groups.through(Normalize(tuple(range(2, len(groups.shape))), float(eps))).reshaped(*out)
    return affine(x, by_channel(weight, x), by_channel(bias, x))


@_spells("instance_norm")
def _instance_norm(
    out: Shape,
    input: Term,
    running_mean: Term | None = None,
    running_var: Term | None = None,
    weight: Term | None = None,
    bias: Term | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Term | None:
    if not use_input_stats:
        return _batch_norm(out, input, running_mean, running_var, weight, bias, eps=eps)
    return None if running_mean else _group_norm(out, input, out[1], weight, bias, eps)


@_spells("softmax")
def _softmax(out: Shape, input: Term, dim: int | None = None, dtype: Any = None) -> Term | None:
    is_plain = dim is not None and out and dtype in (None, input.dtype, torch.float32)
    return input.through(Softmax(_axes(input, dim)[0])) if is_plain else None


@_spells("log_softmax")
def _log_softmax(out: Shape, input: Term, dim: int | None = None, dtype: Any = None) -> Term | None:
    is_plain = _softmax(out, input, dim, dtype)
    return is_plain and input.through(Softmax(_axes(input, dim)[0], is_log=True))


def _reduced(function: str, x: Term, dim: Any) -> Term:
    axes = _axes(x, dim)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return x.through(Reduce(function, axes), kept)


def _reduction(function: str) -> None:
    @_spells(function)
    def spelling(out: Shape, input: Term, dim: Any = None, keepdim: bool = False) -> Term | None:
        return _reduced(function, input, dim).reshaped(*out) if input.shape else None


for _function in ("sum", "mean", "amax"):
    _reduction(_function)


@_spells("norm")
def _norm(
    out: Shape, input: Term, p: Any = 2, dim: Any = None, keepdim: Any = False
) -> Term | None:
    if p != 2 or not input.shape:
        return None
    return mapped("sqrt", _reduced("sum", mapped("mul", input, input), dim)).reshaped(*out)


@_spells("max_pool")
def _max_pool(out: Shape, input: Term, *window: Any) -> Term | None:
    sizes = map(_pair, window[:4])
    return input.through(Pool(Window(*sizes, window[4])), out) if len(out) == 4 else None  # type: ignore[call-arg, arg-type]


@_spells("avg_pool2d")
def _avg_pool(
    out: Shape,
    input: Term,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Term | None:
    if len(out) != 4 or divisor_override is not None:
        return None
    size, step, border = map(_pair, (kernel_size, stride or kernel_size, padding))
    window = Window(size, step, border, (1, 1), bool(ceil_mode))
    return input.through(AveragePool(window, bool(count_include_pad)), out)


@_spells("adaptive_avg_pool2d")
def _adaptive_avg_pool(out: Shape, input: Term, output_size: Any) -> Term | None:
    if out[-2:] == (1, 1):
        return _reduced("mean", input, (-2, -1))
    (height, width), (rows, columns) = input.shape[-2:], out[-2:]
    if height % rows or width % columns:
        return None
    return _avg_pool(out, input, (height // rows, width // columns))


@_spells("adaptive_max_pool2d")
def _adaptive_max_pool(
    out: Shape, input: Term, output_size: Any, return_indices: Any = False
) -> Term:
    return _reduced("amax", input, (-2, -1))  # of another shape, unless that is what it does


@_spells("interpolate")
def _interpolate(
    out: Shape,
    input: Term,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Term | None:
    if len(out) != 4 or antialias or mode not in ("nearest", "nearest-exact", "bilinear"):
        return None
    if scale_factor is not None and not recompute_scale_factor:
        sides = zip(input.shape[2:], _pair(scale_factor), out[2:], strict=True)
        if any(old * scale != new for old, scale, new in sides):
            return None  # its positions do not follow from the sizes
    return input.through(Resize((out[2], out[3]), mode, bool(align_corners)), out)


@_spells("pad")
def _pad(
    out: Shape, input: Term, pad: Any, mode: str = "constant", value: Any = None
) -> Term | None:
    pairs = [(pad[i], pad[i + 1]) for i in range(0, len(pad), 2)]
    if min(pad, default=0) < 0 or (mode != "constant" and len(pairs) != len(out) - 2):
        return None
    amounts = (*[(0, 0)] * (len(out) - len(pairs)), *reversed(pairs))
    return input.through(Pad(amounts, mode, float(value or 0)), out) if any(pad) else input


@_spells("pad_beyond")
def _pad_beyond(out: Shape, input: Term, amounts: Any, own: Any, zero: int = 0) -> Term | None:
    rest = [amount - least for amount, least in zip(amounts, own, strict=True)]
    return _pad(out, input, rest, value=zero)


@_spells("cat concat concatenate")
def _cat(out: Shape, tensors: Sequence[Term], dim: int = 0) -> Term:
    return tensors[0] if len(tensors) == 1 else Term(Concat(dim % len(out)), tuple(tensors), out)


@_spells("stack")
def _stack(out: Shape, tensors: Sequence[Term], dim: int = 0) -> Term:
    axis = dim % len(out)
    return _cat(out, [x.reshaped(*out[:axis], 1, *out[axis + 1 :]) for x in tensors], axis)


@_spells("roll")
def _roll(out: Shape, input: Term, shifts: Any, dims: Any) -> Term | None:
    shifts, dims = (v if isinstance(v, list | tuple) else (v,) for v in (shifts, dims))
    if not out or len(shifts) != len(dims) or None in dims:
        return None
    for shift, dim in zip(shifts, dims, strict=True):
        axis = dim % len(out)
        if moved := shift % out[axis]:
            kept = out[axis] - moved
            parts = [input.narrowed(axis, kept, moved), input.narrowed(axis, 0, kept)]
            input = _cat(out, parts, axis)
    return input


@_spells("pixel_shuffle")
def _pixel_shuffle(out: Shape, input: Term, upscale_factor: int) -> Term:
    images, factors = math.prod(out[:-3]), (upscale_factor,) * 2
    x = input.reshaped(images, out[-3], *factors, *input.shape[-2:])
    return x.permuted(0, 1, 4, 2, 5, 3).reshaped(*out)


@_spells("pixel_unshuffle")
def _pixel_unshuffle(out: Shape, input: Term, downscale_factor: int) -> Term:
    images, factor = math.prod(out[:-3]), downscale_factor
    x = input.reshaped(images, input.shape[-3], out[-2], factor, out[-1], factor)
    return x.permuted(0, 1, 3, 5, 2, 4).reshaped(*out)


@_spells("channel_shuffle")
def _channel_shuffle(out: Shape, input: Term, groups: int) -> Term:
    x = input.reshaped(out[0], groups, out[1] // groups, *out[2:])
    return x.permuted(0, 2, 1, *range(3, len(x.shape))).reshaped(*out)


@_spells("interleave")
def _interleave(out: Shape, input: Term, stride: Any, crop: Any) -> Term:
    if len(out) == 3:
        images = input.reshaped(*input.shape[:2], 1, input.shape[2])
        return _interleave((*out[:2], 1, out[2]), images, (1, *stride), (0, 0, *crop)).reshaped(
            *out
        )
    (batch, _, height, width), (rows, columns) = input.shape, stride
    x = input.reshaped(batch, rows, columns, out[1], height, width).permuted(0, 3, 4, 1, 5, 2)
    x = x.reshaped(batch, out[1], height * rows, width * columns)
    return x.narrowed(2, crop[0], out[2]).narrowed(3, crop[2], out[3])


@_spells("quantise")
def _quantise(out: Shape, x: Term, scale: float, zero_point: int, dtype: torch.dtype) -> Term:
    return x.through(Quantise(Quantisation(scale, zero_point, dtype)))


@_spells("dequantise")
def _dequantise(out: Shape, q: Term, scale: float, zero_point: int, dtype: torch.dtype) -> Term:
    assert q.dtype is not None
    return q.through(Dequantise(Quantisation(scale, zero_point, q.dtype)))


@_spells("nans_in")
def _nans_in(out: Shape, x: Term, counts_infinity: bool) -> Term:
    means = _reduced("mean", x, tuple(range(1, len(x.shape)))) if len(x.shape) > 1 else x
    nans = mapped("mul", means, 0) if counts_infinity else _clamp(out, means, 0, 0)
    return nans.reshaped(*out)


@_spells("with_nans")
def _with_nans(out: Shape, y: Term, nans: Term, by_sample: bool) -> Term:
    if by_sample and out and out[:1] == nans.shape:
        return mapped("add", y, nans.reshaped(out[0], *[1] * (len(out) - 1)))
    return mapped("add", y, _reduced("sum", nans, None).reshaped() if nans.shape else nans)
