"""Max-pooling that keeps its input's layout. ATen's NHWC kernel also writes unused indices."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from sparsify.kernels.csr.cpu.pooling import try_max_pool
from sparsify.kernels.gpu.launch import can_run_on, ceil_div, launch, next_power_of_two
from sparsify.kernels.layouts import NHWC

_MOST_UNROLLED_TAPS = 49


@dataclass(frozen=True)
class Window:
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    ceil_mode: bool

    def output_length(self, length: int, axis: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        room = length + 2 * padding - self.dilation[axis] * (self.kernel_size[axis] - 1) - 1
        count = (ceil_div(room, stride) if self.ceil_mode else room // stride) + 1
        starts_in_padding = self.ceil_mode and (count - 1) * stride >= length + padding
        return count - starts_in_padding


def max_pool(x: Tensor, window: Window) -> Tensor:
    rows, columns = window.kernel_size
    if (
        x.dim() == 4
        and not x.requires_grad
        and can_run_on(x)
        and rows * columns <= _MOST_UNROLLED_TAPS
        and x.shape[1] > 1
        and NHWC.holds(x)
        and min(window.output_length(x.shape[2 + axis], axis) for axis in (0, 1)) > 0
    ):
        return _max_pool_nhwc(x, window)
    if x.is_cpu and (out := try_max_pool(x, window)) is not None:
        return out
    return F.max_pool2d(
        x, window.kernel_size, window.stride, window.padding, window.dilation, window.ceil_mode
    )


def _max_pool_nhwc(x: Tensor, window: Window) -> Tensor:
    batch, channels, height, width = x.shape
    out_size = window.output_length(height, 0), window.output_length(width, 1)
    out = NHWC.empty((batch, channels, *out_size), x)
    pixels = out.numel() // channels
    block_c = min(next_power_of_two(channels), 64)
    block_pixels = 1024 // block_c
    names = ("R", "S", "STRIDE_H", "STRIDE_W", "PAD_H", "PAD_W", "DILATION_H", "DILATION_W")
    values = window.kernel_size + window.stride + window.padding + window.dilation
    launch(
        "sparsify.kernels.gpu.programs:max_pool",
        ceil_div(pixels, block_pixels) * ceil_div(channels, block_c),
        (x, out, pixels, height, width, *out_size),
        {
            "CHANNELS": channels,
            **dict(zip(names, values, strict=True)),
            "BLOCK_PIXELS": block_pixels,
            "BLOCK_C": block_c,
        },
        overlap=True,
    )
    return out
