"""Tensors as the copy engine needs them: NHWC, with every pixel at a multiple of 16 bytes.

One may be a range of a wider tensor's channels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsify.kernels.building import deferred
from sparsify.kernels.cuda.work import round_up
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.epilogue import has_pitch, pitch_of

CHANNEL_MULTIPLE = 8
_NO_BORDER = (0, 0, 0, 0)


def padded_channels(channels: int, itemsize: int) -> int:
    return round_up(channels, max(CHANNEL_MULTIPLE, 16 // itemsize))


def readable(x: Tensor, dtype: torch.dtype) -> Tensor:
    channels = padded_channels(x.shape[1], dtype.itemsize)
    is_aligned = channels == x.shape[1] and x.dtype == dtype and x.data_ptr() % 16 == 0
    if is_aligned and (NHWC.holds(x) or (has_pitch(x) and pitch_of(x) > channels)):
        return x
    return NHWC.pad(x, channels, _NO_BORDER, dtype)


def writable(shape: Sequence[int], like: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    """Where a kernel writes a result of `shape`: in `out`, if it can."""
    batch, filters, *image = shape
    padded = padded_channels(filters, dtype.itemsize)
    if out is not None and filters == padded and out.data_ptr() % 16 == 0:
        return out
    return NHWC.empty((batch, padded, *image), like, dtype)


def delivered(written: Tensor, filters: int, out: Tensor | None) -> Tensor:
    """The result, from what `writable` returned."""
    if out is not None:
        return out if written is out else out.copy_(written[:, :filters])
    if written.shape[1] == filters:
        return written
    return NHWC.pad(written[:, :filters], filters, _NO_BORDER)


def await_packing(constants: Tensor) -> None:
    """A kernel reads its constants early, so the kernel before it must not be what writes them."""
    if constants.is_cuda:
        torch.cuda.current_stream(constants.device).synchronize()


def run_with(
    launch: Callable[..., None], packed: Any, x: Tensor, addend: Tensor | None, out: Tensor | None
) -> list[Tensor]:
    """`addend` is the residual or the shortcut's input. `out` is for the first result."""
    work = packed.plan.work
    shape = batch, filters, height, width = work.geometry.output_shape(len(x), *x.shape[2:])
    pooled = batch, filters, height // 2, width // 2
    shapes = [shape] * work.keeps_unpooled + [pooled] * work.pools
    outs = list(zip(shapes, (out, None), strict=False))
    in_dtype, out_dtype, addend_dtype = packed.finish.dtypes
    results = [writable(shape, x, out_dtype, out) for shape, out in outs]
    x = readable(x, in_dtype)
    addend = None if addend is None else readable(addend, addend_dtype)
    if not deferred(packed.program):
        launch(packed, x, addend, results)
    return [delivered(result, filters, out) for result, (_, out) in zip(results, outs, strict=True)]
