"""A concatenation whose operands are written straight into their places."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsify.ir.epilogues import Epilogue
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.launch import can_run_on
from sparsify.kernels.triton.pointwise.one_pass import sweep

# Given a result's shape and dtype and a tensor on its device: where to write it, if it fits.
Slot = Callable[[Sequence[int], torch.dtype, Tensor], Tensor | None]


class Assembly:
    """One call's concatenation along the channels. The first writer decides its size."""

    def __init__(self, widths: tuple[int, ...], device: torch.device) -> None:
        self._widths = widths
        self._whole: Tensor | None = None
        self._places: Sequence[Tensor] = ()
        # Branches on other streams must not get memory that one of them has only just freed.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def slot(self, index: int) -> Slot:
        return functools.partial(self._place, index)

    def join(self, operands: Sequence[Tensor]) -> Tensor:
        pairs = list(zip(operands, self._places, strict=False))
        if self._whole is None or not all(_may_fill(place, x) for x, place in pairs):
            return torch.cat(list(operands), 1)
        for x, place in pairs:
            if x is not place:
                sweep(x, Epilogue(x.dtype), out=place)
        return self._whole

    def _place(
        self, index: int, shape: Sequence[int], dtype: torch.dtype, like: Tensor
    ) -> Tensor | None:
        if self._whole is None:
            if any(width * dtype.itemsize % 16 for width in self._widths):
                return None
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                self._whole = NHWC.empty((shape[0], sum(self._widths), *shape[2:]), like, dtype)
            self._places = self._whole.split(list(self._widths), 1)
        place = self._places[index]
        return place if (place.shape, place.dtype) == (tuple(shape), dtype) else None


def _may_fill(place: Tensor, x: Tensor) -> bool:
    is_alike = (x.shape, x.dtype, x.device) == (place.shape, place.dtype, place.device)
    return is_alike and can_run_on(x) and not (x.requires_grad and torch.is_grad_enabled())
