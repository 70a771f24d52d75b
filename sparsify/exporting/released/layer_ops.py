"""`sparsify::layer` and `sparsify::max_pool`."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.errors import SparsifyWarning
from sparsify.exporting.packing import packed
from sparsify.exporting.registering import SUBJECT, register
from sparsify.exporting.strides import OutputStrides
from sparsify.exporting.substitutes import layer_shape
from sparsify.kernels import max_pool as pooling
from sparsify.runtime.layers import CompiledLayer, FusedLayer
from sparsify.storage import container, limits
from sparsify.storage.layers import read_geometry, read_layer, read_unpacked
from sparsify.support.spilling import spill

DESCRIPTION_VERSION = 1


def define(
    name: str,
    parameters: str,
    run: Callable[..., Tensor],
    outline: Callable[..., tuple[Sequence[Any], Tensor]],
    plain: Callable[..., Tensor],
) -> Any:
    """Registers an op that takes `parameters`, then a `OutputStrides`, and returns one new tensor.

    Each function takes `parameters`. `run` uses the kernels. `outline` gives the result's shape
    and a tensor of its dtype and device. `plain` uses torch's operations, for gradients.
    """

    def real(*args: Any) -> Tensor:
        kind = args[0].device.type
        if not torch.is_autocast_enabled(kind):
            return OutputStrides(*args[-2:]).keep(run(*args[:-2]))
        with torch.autocast(kind, enabled=False):  # the weights' dtype is settled
            return real(*args)

    def fake(*args: Any) -> Tensor:
        return OutputStrides(*args[-2:]).empty(*outline(*args[:-2]))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.places = [place for place, value in enumerate(inputs) if isinstance(value, Tensor)]
        ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_backward(*(inputs[place] for place in ctx.places))

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        args = list(ctx.others)
        for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
            args[place] = tensor.detach().requires_grad_(ctx.needs_input_grad[place])
        wanted = [place for place in ctx.places if ctx.needs_input_grad[place]]
        with torch.enable_grad():
            found = torch.autograd.grad(plain(*args[:-2]), [args[p] for p in wanted], gradient)
        gradients = dict(zip(wanted, found, strict=True))
        return tuple(gradients.get(place) for place in range(len(args)))

    schema = f"{name}({parameters}, int[] order, int alignment) -> Tensor"
    once = torch.autograd.function.once_differentiable(backward)
    return register(schema, real, fake, remember, once)


@functools.lru_cache(maxsize=1024)
def read_description(text: str) -> dict[str, Any]:
    with container.reading(SUBJECT):
        entry: dict[str, Any] = container.from_text(text)
        container.check_version(entry["version"], DESCRIPTION_VERSION, SUBJECT)
    return entry


def layer_entry(description: str, bias: Tensor | None, border: Tensor | None) -> dict[str, Any]:
    """As a file has it, for the list of those among weight, bias and border that are there."""
    last = (bias is not None) + (border is not None)
    numbers = {"bias": None if bias is None else 1, "border": None if border is None else last}
    return {**read_description(description), "weight": 0, **numbers}


def run_layer(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    border: Tensor | None,
    description: str,
) -> Tensor:
    problems: list[str] = []

    def pack(copies: list[Tensor]) -> CompiledLayer:
        with container.reading(SUBJECT):
            entry, sizes = layer_entry(description, bias, border), [t.nbytes for t in copies]
            limits.check_bytes(limits.check_layers([entry], sizes), limits.allowance(sum(sizes)))
            layer = read_layer(entry, copies, None, problems)
        spill([layer.weight])  # CPU kernels run from their own packed copies
        return layer

    if (residual is not None) != _has_residual(description):
        raise RuntimeError("sparsify::layer takes a residual exactly if its description has one")
    layer = packed(description, [t for t in (weight, bias, border) if t is not None], pack)
    if problems:
        message = f"a kernel choice of {SUBJECT} gives way to dense: {problems[0]}"
        warnings.warn(message, SparsifyWarning, stacklevel=1)
    return layer.forward(x, residual)  # type: ignore[no-any-return]


def _has_residual(description: str) -> bool:
    return bool(read_description(description).get("has_residual"))


def _outline_layer(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    border: Tensor | None,
    description: str,
) -> tuple[Sequence[Any], Tensor]:
    entry = read_description(description)
    with container.reading(SUBJECT):
        form, geometry = entry["form"], read_geometry(entry["geometry"], entry["name"])
    return layer_shape(entry["name"], form, geometry, x, residual), weight


def plain_layer(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    border: Tensor | None,
    description: str,
) -> Tensor:
    tensors = [t for t in (weight, bias, border) if t is not None]
    layer = read_unpacked(layer_entry(description, bias, border), tensors, None)
    assert isinstance(layer, FusedLayer)
    layer.weight, layer.bias = weight, bias  # not detached
    residual = None if residual is None else residual.to(weight.dtype)
    return layer._plain(x.to(weight.dtype), residual)


def _run_max_pool(x: Tensor, *window: Any) -> Tensor:
    return pooling.max_pool(x.detach(), _window(*window))


def _outline_max_pool(x: Tensor, *window: Any) -> tuple[Sequence[Any], Tensor]:
    plane = F.max_pool2d(x.new_empty((1, 1, *x.shape[-2:])), *window)
    return (*x.shape[:-2], *plane.shape[-2:]), x


def _window(*window: Any) -> pooling.Window:
    size, stride, padding, dilation = map(tuple, window[:4])
    return pooling.Window(size, stride, padding, dilation, window[4])


layer = define(
    "layer",
    "Tensor x, Tensor? residual, Tensor weight, Tensor? bias, Tensor? border, str description",
    run_layer,
    _outline_layer,
    plain_layer,
)
max_pool = define(
    "max_pool",
    "Tensor x, int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode",
    _run_max_pool,
    _outline_max_pool,
    F.max_pool2d,
)
