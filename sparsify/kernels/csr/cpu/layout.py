"""The engine's layout: each channel holds the pixels of the whole batch, in one padded run."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsify.kernels.csr.cpu.buffers import POOL
from sparsify.kernels.layouts import Layout, _poisoning

_LINE = 16  # floats in a cache line, and in the widest vector


def padded_strides(shape: Sequence[int]) -> tuple[int, int, int, int]:
    """Channels lie an odd number of cache lines apart, so that they spread over all cache sets."""
    batch, _, height, width = shape
    lines = -(-batch * height * width // _LINE) | 1
    return height * width, lines * _LINE, width, 1


def pooled(shape: Sequence[int], strides: Sequence[int], floats: int) -> Tensor:
    memory = POOL.take(floats)
    if _poisoning.get():
        memory.fill_(torch.nan)
    return memory.as_strided_(shape, strides)


@dataclass(frozen=True)
class ChannelMajor(Layout):
    """Nothing is assumed of what lies between channels, so any pitch is read as it is."""

    def empty(self, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if (dtype or like.dtype) != torch.float32 or not like.is_cpu:
            return super().empty(shape, like, dtype)
        strides = padded_strides(shape)
        return pooled(shape, strides, shape[1] * strides[1])

    def holds(self, x: Tensor) -> bool:
        batch, _, height, width = x.shape
        image_step, _, row_step, step = x.stride()
        return (
            (step == 1 or width == 1)
            and (row_step == width or height == 1)
            and (image_step == height * width or batch == 1)
        )


CNHW = ChannelMajor("CNHW", (1, 0, 2, 3))
