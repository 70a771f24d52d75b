"""Concatenations whose operands are written straight into their places."""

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
    """One call's buffer, with a range of channels for each operand. The first use sizes it."""

    def __init__(self, widths: tuple[int, ...], device: torch.device) -> None:
        self._widths = widths
        self._whole: Tensor | None = None
        self._places: Sequence[Tensor] = ()
        self._filled: set[int] = set()
        # Branches on other streams must not get memory that one of them has only just freed.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def slot(self, index: int) -> Slot:
        return functools.partial(self._place, index)

    def join(self, first: int, operands: Sequence[Tensor], after: object = None) -> Tensor:
        """The operands from the `first` on, side by side. `after` is the join before this one."""
        missing = [(i, x) for i, x in enumerate(operands, first) if i not in self._filled]
        if not all(
            _is_copyable(x) and self._place(i, x.shape, x.dtype, x) is not None for i, x in missing
        ):
            return torch.cat(list(operands), 1)
        for index, x in missing:
            if x is not self._places[index]:
                sweep(x, Epilogue(x.dtype), out=self._places[index])
            self._filled.add(index)
        assert self._whole is not None
        if len(operands) == len(self._widths):
            return self._whole
        widths = self._widths[: first + len(operands)]
        return self._whole[:, sum(widths[:first]) : sum(widths)]

    def _place(
        self, index: int, shape: Sequence[int], dtype: torch.dtype, like: Tensor
    ) -> Tensor | None:
        if self._whole is None:
            # A range of one pixel's channels is dense, and so could leave the model uncopied.
            is_one_pixel = shape[0] * shape[2] * shape[3] == 1
            if is_one_pixel or any(width * dtype.itemsize % 16 for width in self._widths):
                return None
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                self._whole = NHWC.empty((shape[0], sum(self._widths), *shape[2:]), like, dtype)
            self._places = self._whole.split(list(self._widths), 1)
        place = self._places[index]
        fits = (place.shape, place.dtype, place.device) == (tuple(shape), dtype, like.device)
        return place if fits else None


def _is_copyable(x: Tensor) -> bool:
    return x.dim() == 4 and can_run_on(x) and not (x.requires_grad and torch.is_grad_enabled())
