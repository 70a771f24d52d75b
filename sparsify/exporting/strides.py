"""The strides that an op promises, whichever kernel ends up running it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsify.kernels.layouts import NCHW, NHWC


class OutputStrides(NamedTuple):
    """Every op takes these two last. Kernels that write other strides pay for a copy."""

    order: Sequence[int] = ()  # of the axes in memory, outermost first; none means row-major
    alignment: int = 0  # if set, the outermost stride is rounded up to an odd multiple of this

    def strides(self, shape: Sequence[Any]) -> list[Any]:
        """Asks nothing of the sizes, so that symbolic ones stay unconstrained."""
        order = self.order or range(len(shape))
        if sorted(order) != list(range(len(shape))) or not 0 <= self.alignment <= 4096:
            raise RuntimeError(f"{self} does not fit a result of shape {tuple(shape)}")
        strides, step = [1] * len(shape), 1
        for axis in reversed(order):
            if self.alignment and axis == order[0]:
                lines = (step + self.alignment - 1) // self.alignment
                step = (lines // 2 * 2 + 1) * self.alignment
            strides[axis], step = step, step * shape[axis]
        return strides

    def empty(self, shape: Sequence[Any], like: Tensor) -> Tensor:
        return torch.empty_strided(shape, self.strides(shape), dtype=like.dtype, device=like.device)

    def keep(self, out: Tensor) -> Tensor:
        """`out`, which must be new memory, or a copy of it, with exactly the promised strides."""
        out = self._laid_out(out)
        # Autograd would forbid later writes to a result that is a view.
        return out if out._base is None else out.detach()

    def _laid_out(self, out: Tensor) -> Tensor:
        shape = out.shape
        strides = _known_strides(tuple(self.order), self.alignment, shape)
        if out.stride() == strides and not out.storage_offset():
            return out
        if out.is_cuda and out.numel() and not self.alignment:
            for layout in (NCHW, NHWC):  # these transpose faster than torch's copy
                if tuple(self.order) == layout.order:
                    out = layout.convert(out)
        steps = zip(out.stride(), strides, shape, strict=True)
        if not out.storage_offset() and all(a == b or size == 1 for a, b, size in steps):
            return out.as_strided(shape, strides)
        return self.empty(shape, out).copy_(out)


@functools.lru_cache(maxsize=4096)
def _known_strides(order: tuple[int, ...], alignment: int, shape: torch.Size) -> tuple[int, ...]:
    return tuple(OutputStrides(order, alignment).strides(shape))
