"""Max-pooling in the engine, which keeps a tensor in its layout and writes no indices."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsify.ir.epilogues import Window
from sparsify.kernels.cpu import abi, library, sweeps
from sparsify.kernels.cpu.layout import (
    CNHW,
    ENGINE_DTYPES,
    is_plain,
    padded_strides,
    pooled,
    threads_to_read,
)


class _Plan(NamedTuple):
    function: str
    sweep: bytes
    out_shape: tuple[int, int, int, int]
    out_strides: tuple[int, int, int, int]
    out_count: int


def try_max_pool(x: Tensor, window: Window) -> Tensor | None:
    """None for whatever is left to torch, which includes every error."""
    if not is_plain(x, ENGINE_DTYPES):
        return None
    if x.dtype is not torch.float32 and x.stride(3) != 1:
        x = CNHW.convert(x)
    found = plan(x.shape, x.stride(), window, x.dtype)
    if found is None or library.why_unavailable():
        return None
    out = pooled(found.out_shape, found.out_strides, found.out_count, x.dtype)
    pool = getattr(library.load(), found.function)
    form = [abi.Format.of(x.dtype)] if found.function == "max_pool_planes" else []
    is_done = pool(found.sweep, x.data_ptr(), out.data_ptr(), threads_to_read(x), *form)
    return out if is_done else None


@functools.lru_cache(maxsize=256)
def plan(
    shape: torch.Size, steps: tuple[int, ...], window: Window, dtype: torch.dtype
) -> _Plan | None:
    taps, padding = window.kernel_size, window.padding
    if min(*shape, *taps, *window.stride, *window.dilation) < 1:
        return None
    batch, channels = shape[:2]
    height, width = (window.output_length(shape[2 + i], i) for i in (0, 1))
    if min(height, width) < 1 or not all(0 <= padding[i] <= taps[i] // 2 for i in (0, 1)):
        return None

    out_shape = (batch, channels, height, width)
    if steps[1] == 1 and channels > 1 and dtype is torch.float32:
        function, count = "max_pool_pixels", math.prod(out_shape)
        strides = (height * width * channels, 1, width * channels, channels)
    elif steps[3] != 1:
        return None
    elif steps[0] >= channels * steps[1]:  # NCHW stays dense, for whoever views it next
        function, count = "max_pool_planes", math.prod(out_shape)
        strides = (channels * height * width, height * width, width, 1)
    else:
        function, strides = "max_pool_planes", padded_strides(out_shape, dtype)
        count = channels * strides[1]
    pairs = (taps, window.stride, window.dilation, padding)
    sweep = sweeps.sliding(shape, steps, out_shape, strides, *pairs)
    return _Plan(function, sweep, out_shape, strides, count)
