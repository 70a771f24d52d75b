"""sparsify's own functions and layers, for tensors whose batch is a symbol."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.ir.layer import Geometry
from sparsify.runtime import functions
from sparsify.support import private


def layer_shape(
    name: str, form: str, geometry: Geometry, x: Tensor, residual: Tensor | None
) -> Sequence[Any]:
    """torch's convolution would constrain the batch, to choose an algorithm."""
    sizes: tuple[Any, ...] = ()
    if form == "conv2d":
        sizes = geometry.output_size(*x.shape[-2:])
    elif form == "conv1d":
        sizes = geometry.output_size(1, x.shape[-1])[1:]
    *batch, channels = x.shape[: x.dim() - len(sizes)]
    private.check(
        channels == geometry.in_channels,
        lambda: f"{name!r} takes {geometry.in_channels} channels, got {channels}",
    )
    shape = (*batch, geometry.out_channels, *sizes)
    return shape if residual is None else torch.broadcast_shapes(shape, residual.shape)


def _is_channels_last(x: Tensor) -> bool:
    """Settled by the example, as torch.export settles every question about strides."""
    shape, strides = ([hint(n) for n in numbers] for numbers in (x.shape, x.stride()))
    with private.without_dispatch_modes():
        return functions.is_channels_last(torch.empty_strided(shape, strides, device="meta"))


def _reaches(x: Tensor, height: int, width: int) -> bool:
    return hint(x.shape[-2]) >= height or hint(x.shape[-1]) >= width


def hint(size: Any) -> int:
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if hint is None else int(hint)


def _restore(x: Tensor, channels_last: list[bool], dtype: torch.dtype | None) -> Tensor:
    if x.dim() == 3 and all(channels_last):
        return _restore(x.unsqueeze(0), channels_last, dtype).squeeze(0)
    is_last = x.dim() == 4 and all(channels_last)
    layout = torch.channels_last if is_last else torch.contiguous_format
    # As an op, it stays in the program even where the example needs no copy.
    x = x if dtype is None else x.to(dtype)
    return torch.ops.aten.contiguous.default(x, memory_format=layout)  # type: ignore[no-any-return]


def _max_pool(x: Tensor, *window: Any) -> Tensor:
    return (
        F.max_pool2d(x, *window)
        if x.is_floating_point()
        else _max_pool(x.float(), *window).to(x.dtype)
    )


def _assume(condition: Any, expected: bool, place: str) -> None:
    """Asserted in the program itself: tracing takes for granted that no batch is 0 or 1."""
    if isinstance(condition, torch.SymInt | torch.SymFloat):
        condition = condition != 0
    if isinstance(condition, Tensor):
        private.assert_async(condition.bool() == expected, _FAILED.format(place))
    elif isinstance(condition, torch.SymBool):
        holds: Any = condition if expected else torch.sym_not(condition)
        if not holds.node.hint and holds.node.hint is not None:
            functions.assume(not expected, expected, place)
        private.assert_scalar(holds, _FAILED.format(place))
    else:
        functions.assume(condition, expected, place)


def _length(value: Any) -> Any:
    """`len` must return a plain int, which would fix the batch."""
    return value.shape[0] if isinstance(value, Tensor) else len(value)


_FAILED = "the model checks or branches on a shape {}, and was exported for the other path"
SUBSTITUTES: dict[Any, Any] = {
    functions.assume: _assume,
    functions.is_channels_last: _is_channels_last,
    functions.reaches: _reaches,
    functions.max_pool: _max_pool,
    functions.restore: _restore,
    len: _length,
}
