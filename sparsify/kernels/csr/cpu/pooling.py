"""Max-pooling in the engine, which keeps a tensor in its layout and writes no indices."""

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from sparsify.kernels.csr.cpu import abi, library
from sparsify.kernels.csr.cpu.layout import padded_strides, pooled

if TYPE_CHECKING:
    from sparsify.kernels.max_pool import Window

_FEWEST_SHARED_FLOATS = 32_768


class _Plan(NamedTuple):
    function: str
    sweep: bytes
    out_shape: tuple[int, int, int, int]
    out_strides: tuple[int, int, int, int]
    out_floats: int


def try_max_pool(x: Tensor, window: "Window") -> Tensor | None:
    """None for whatever is left to torch, which includes every error."""
    if type(x) is not Tensor or x.dtype is not torch.float32 or x.requires_grad or x.dim() != 4:
        return None
    plan = _plan(x.shape, x.stride(), window)
    if plan is None or library.why_unavailable():
        return None
    out = pooled(plan.out_shape, plan.out_strides, plan.out_floats)
    threads = torch.get_num_threads() if x.numel() >= _FEWEST_SHARED_FLOATS else 1
    pool = getattr(library.load(), plan.function)
    return out if pool(plan.sweep, x.data_ptr(), out.data_ptr(), threads) else None


@functools.lru_cache(maxsize=256)
def _plan(shape: torch.Size, steps: tuple[int, ...], window: "Window") -> _Plan | None:
    taps, padding = window.kernel_size, window.padding
    if min(*shape, *taps, *window.stride, *window.dilation) < 1:
        return None
    batch, channels = shape[:2]
    height, width = (window.output_length(shape[2 + i], i) for i in (0, 1))
    if min(height, width) < 1 or not all(0 <= padding[i] <= taps[i] // 2 for i in (0, 1)):
        return None

    out_shape = (batch, channels, height, width)
    if steps[1] == 1 and channels > 1:
        function, floats = "max_pool_pixels", math.prod(out_shape)
        strides = (height * width * channels, 1, width * channels, channels)
    elif steps[3] != 1:
        return None
    elif steps[0] >= channels * steps[1]:  # NCHW stays dense, for whoever views it next
        function, floats = "max_pool_planes", math.prod(out_shape)
        strides = (channels * height * width, height * width, width, 1)
    else:
        function, strides = "max_pool_planes", padded_strides(out_shape)
        floats = channels * strides[1]
    y_axis, x_axis = (
        abi.Axis(
            shape[2 + i],
            steps[2 + i],
            out_shape[2 + i],
            taps[i],
            window.stride[i],
            window.dilation[i],
            padding[i],
        )
        for i in (0, 1)
    )
    bounds = (abi.extent(shape, steps), strides[1], strides[0])
    sweep = abi.Sweep(batch, steps[0], channels, steps[1], y_axis, x_axis, *bounds)
    return _Plan(function, bytes(sweep), out_shape, strides, floats)
