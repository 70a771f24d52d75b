"""Memory layouts. Every tensor keeps its logical NCHW shape; a layout is only its strides."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsify.ir.quantisation import Format, Quantisation, dtype_of
from sparsify.kernels.triton import launch
from sparsify.kernels.triton.relayout import copy_padded
from sparsify.kernels.triton.scaling import numbers_for

poisoning = ContextVar("poisoning", default=0)
POISON_BYTES = (0x2A, 0x55)  # no byte is NaN, so it takes a run with each to see what is unwritten


@contextlib.contextmanager
def poisoned_allocations(byte: int = POISON_BYTES[0]) -> Iterator[None]:
    """Fills new outputs with NaN, so that an element which a kernel forgets cannot pass."""
    token = poisoning.set(byte)
    try:
        yield
    finally:
        poisoning.reset(token)


def poison(tensor: Tensor) -> Tensor:
    """Fills new memory, if allocations are poisoned."""
    if not (byte := poisoning.get()):
        return tensor
    return tensor.fill_(torch.nan if tensor.is_floating_point() else byte)


def allocate(
    shape: Sequence[int], like: Tensor, order: Sequence[int] = (), dtype: torch.dtype | None = None
) -> Tensor:
    """Uninitialised memory on `like`'s device. `order` lists the dimensions, outermost first."""
    tensor = torch.empty_permuted(
        shape, list(order or range(len(shape))), dtype=dtype or like.dtype, device=like.device
    )
    return poison(tensor)


def allocate_strided(
    shape: Sequence[int], strides: Sequence[int], like: Tensor, dtype: torch.dtype
) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=like.device)
    return poison(tensor)


@dataclass(frozen=True)
class Layout:
    name: str
    order: tuple[int, int, int, int]

    def empty(self, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return allocate(shape, like, self.order, dtype)

    def holds(self, x: Tensor) -> bool:
        # The commonest answer comes without making a view, which costs the host microseconds.
        if self is NHWC and x.is_contiguous(memory_format=torch.channels_last):
            return True
        return x.permute(self.order).is_contiguous()

    def convert(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`x` itself if it already has this layout and dtype, or else a copy."""
        if self.holds(x):
            return x if dtype is None else x.to(dtype)
        return self.pad(x, x.shape[1], (0, 0, 0, 0), dtype)

    def pad(
        self,
        x: Tensor,
        channels: int,
        border: tuple[int, int, int, int],
        form: Format | None = None,
    ) -> Tensor:
        """A copy in this layout and `form`, with zeros up to `channels` and around each image."""
        dtype = None if form is None else dtype_of(form)
        batch, own_channels, height, width = x.shape
        top, bottom, left, right = border
        out = self.empty((batch, channels, top + height + bottom, left + width + right), x, dtype)
        if launch.can_run_on(x) and self.name in LAYOUTS:
            copy_padded(x, out, top, left, self.name, numbers_for(form))
            return out
        if out.shape != x.shape:
            out.fill_(form.zero_point if isinstance(form, Quantisation) else 0)
        if isinstance(form, Quantisation) and x.is_floating_point():
            x = form.quantise(x)
        out[:, :own_channels, top : top + height, left : left + width] = x
        return out


NCHW = Layout("NCHW", (0, 1, 2, 3))
NHWC = Layout("NHWC", (0, 2, 3, 1))
CHWN = Layout("CHWN", (1, 2, 3, 0))
LAYOUTS = {layout.name: layout for layout in (NHWC, NCHW, CHWN)}
