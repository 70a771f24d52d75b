"""The operators that `torch.export` leaves in a module, as the public functions that they are."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.runtime.operations import FUNCTIONS, METHODS


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, *rest[:3])


def _convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Tensor:
    is_transposed, extra, groups = rest
    convolve = getattr(F, f"conv{'_transpose' if is_transposed else ''}{weight.dim() - 2}d")
    last = (extra, groups, dilation) if is_transposed else (dilation, groups)
    return convolve(x, weight, bias, stride, padding, *last)  # type: ignore[no-any-return]


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    after = (slice(None),) * (-1 - dim)
    before = (...,) if dim < 0 else (slice(None),) * dim
    return x[(*before, slice(start, end, step), *after)]


def _resize(mode: str) -> Callable[..., Tensor]:
    def resize(x: Tensor, size: Any, *rest: Any) -> Tensor:
        return F.interpolate(x, size, rest[-1], mode, *rest[:-1])

    return resize


def _without_statistics(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (function(*args, **kwargs), None, None)


def _quantise(x: Tensor, scale: Any, zero_point: Any, least: Any, most: Any, _: Any) -> Tensor:
    """Also dequantises. If the model does not do so next, the graph fails its check."""
    numbers = float(scale), int(zero_point), int(least), int(most)
    return torch.fake_quantize_per_tensor_affine(x, *numbers)


def _dequantise(q: Tensor, scale: Any, zero_point: Any, *_: Any, out_dtype: Any = None) -> Tensor:
    is_done = q.is_floating_point()
    x = q if is_done else (q.to(out_dtype or torch.float32) - zero_point) * scale
    return x if out_dtype is None else x.to(out_dtype)


_SPECIAL: dict[str, Callable[..., Any]] = {
    "batch_norm.default": _batch_norm,
    "_native_batch_norm_legit_no_training.default": _without_statistics(
        lambda *args: _batch_norm(*args[:5], False, *args[5:])
    ),
    "native_layer_norm.default": _without_statistics(F.layer_norm),
    "convolution.default": _convolution,
    "conv2d.padding": F.conv2d,
    "slice.Tensor": _slice,
    "index.Tensor": lambda x, index: x[tuple(slice(None) if i is None else i for i in index)],
    "sym_size.int": Tensor.size,
    "sym_numel.default": Tensor.numel,
    "alias.default": Tensor.detach,
    "lift_fresh_copy.default": Tensor.clone,
    "_unsafe_view.default": Tensor.reshape,
    "_softmax.default": lambda x, dim, _: x.softmax(dim),
    "_log_softmax.default": lambda x, dim, _: x.log_softmax(dim),
    "_adaptive_avg_pool2d.default": F.adaptive_avg_pool2d,
    "constant_pad_nd.default": lambda x, pad, value=0: F.pad(x, pad, value=value),
    "upsample_nearest2d.vec": _resize("nearest"),
    "upsample_bilinear2d.vec": _resize("bilinear"),
    "upsample_bicubic2d.vec": _resize("bicubic"),
    "_assert_tensor_metadata.default": lambda *_, **__: None,  # the graph's inputs are checked
    "_assert_scalar.default": torch._assert,
    "sym_constrain_range_for_size.default": lambda *_, **__: None,
    **{
        f"{name}_.default": lambda x, name=name: getattr(F, name)(x, inplace=True)
        for name in ("silu", "mish", "hardswish", "hardsigmoid", "relu6")
    },
}
_QUANTISERS: dict[str, Callable[..., Any]] = {
    "quantize_per_tensor": _quantise,
    "dequantize_per_tensor": _dequantise,
}
_FACTORY_OPTIONS = ("layout", "pin_memory")


def public_form(operator: Any) -> Callable[..., Any] | None:
    """Takes the operator's own arguments. None if sparsify knows no such function."""
    namespace, _, overload = str(operator).partition(".")
    name = overload.partition(".")[0]
    if namespace == "quantized_decomposed":
        return _QUANTISERS.get(name)
    if namespace != "aten":
        return None
    if overload in _SPECIAL:
        return _SPECIAL[overload]
    name = "to" if name == "_to_copy" else name
    found = FUNCTIONS.get(f"torch.{name}") or FUNCTIONS.get(f"functional.{name}")
    function = found or (getattr(Tensor, name) if name in METHODS else None)

    def call(*args: Any, **kwargs: Any) -> Any:
        options = {k: v for k, v in kwargs.items() if k not in _FACTORY_OPTIONS and v is not None}
        return function(*args, **options)  # type: ignore[misc]

    return function and call
