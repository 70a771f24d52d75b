"""The engine's layout: each channel holds the pixels of the whole batch, in one padded run."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsify.ir.quantisation import EIGHT_BITS
from sparsify.kernels.cpu import library, sweeps
from sparsify.kernels.cpu.abi import LINE
from sparsify.kernels.cpu.buffers import POOL
from sparsify.kernels.layouts import Layout, poison

FEWEST_SHARED_FLOATS = 32_768
ENGINE_DTYPES = (torch.float32, *EIGHT_BITS)


def channel_pitch(pixels: int, dtype: torch.dtype = torch.float32) -> int:
    """Channels lie an odd number of cache lines apart, so that they spread over all cache sets."""
    line = LINE * 4 // dtype.itemsize
    return (-(-pixels // line) | 1) * line


def padded_strides(
    shape: Sequence[int], dtype: torch.dtype = torch.float32
) -> tuple[int, int, int, int]:
    batch, _, height, width = shape
    return height * width, channel_pitch(batch * height * width, dtype), width, 1


def pooled(
    shape: Sequence[int], strides: Sequence[int], count: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    """In memory for `count` elements."""
    return poison(POOL.take(count, dtype=dtype)).as_strided_(shape, strides)


def is_plain(x: Tensor, dtypes: Sequence[torch.dtype] = (torch.float32,)) -> bool:
    """Images whose memory the engine may read in place of a torch operation."""
    return (
        type(x) is Tensor
        and x.dtype in dtypes
        and x.dim() == 4
        and x.is_cpu
        and x.layout is torch.strided
        and not (x.requires_grad or x.is_neg())
    )


def is_worth_sharing(x: Tensor) -> bool:
    return x.numel() >= FEWEST_SHARED_FLOATS


def threads_to_read(x: Tensor) -> int:
    return torch.get_num_threads() if is_worth_sharing(x) else 1


@dataclass(frozen=True)
class ChannelMajor(Layout):
    """Nothing is assumed of what lies between channels, so any pitch is read as it is."""

    def empty(self, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if (dtype := dtype or like.dtype) not in ENGINE_DTYPES or not like.is_cpu:
            return super().empty(shape, like, dtype)
        strides = padded_strides(shape, dtype)
        return pooled(shape, strides, shape[1] * strides[1], dtype)

    def holds(self, x: Tensor) -> bool:
        batch, _, height, width = x.shape
        image_step, _, row_step, step = x.stride()
        return (
            (step == 1 or width == 1)
            and (row_step == width or height == 1)
            and (image_step == height * width or batch == 1)
        )

    def convert(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Transposes channels-last tensors in the engine, where torch's copy is slow."""
        if dtype in (None, x.dtype) and x.stride(1) == 1 and is_plain(x) and not self.holds(x):
            sweep = sweeps.single_row(x.shape, x.stride(), padded_strides(x.shape))
            if sweep and x.numel() and not library.why_unavailable():
                out = self.empty(x.shape, x)
                library.load().relayout(sweep, x.data_ptr(), out.data_ptr(), threads_to_read(x))
                return out
        return super().convert(x, dtype)


CNHW = ChannelMajor("CNHW", (1, 0, 2, 3))
