"""Reuses large output buffers, since faulting in fresh pages costs more than a sparse layer.

A buffer is lent to one torch storage, and comes back only when torch frees that storage. So no
tensor, view or array that can still reach the memory is ever overwritten.
"""

import contextlib
import mmap
import sys
import weakref

import numpy as np
import torch
from torch import Tensor

_SMALLEST_POOLED = 64 * 1024  # bytes; malloc reuses anything smaller by itself
_MOST_OVERSIZE = 3  # bounds the memory that a long-lived small tensor can pin
_HUGE_PAGE = 2 * 1024 * 1024
_LEAST_KEPT = 96 * 1024 * 1024  # bytes of idle buffers, which is room for any tape's scratch


class _Loan(weakref.ref):
    __slots__ = ("buffer",)
    buffer: memoryview


class Pool:
    """Takes no lock, because a loan may end inside any allocation. `dict.pop` picks the owner."""

    def __init__(self) -> None:
        self._idle: dict[int, memoryview] = {}
        self._loans: dict[int, _Loan] = {}
        self._reserved: dict[int, int] = {}

    def reserve(self, owner: object, size: int) -> None:
        """Lets `size` bytes of idle buffers stay, for as long as `owner` lives."""
        self._reserved[id(owner)] = size
        weakref.finalize(owner, self._end_reservation, id(owner))

    def take(self, count: int, briefly: bool = False, dtype: torch.dtype = torch.float32) -> Tensor:
        """Uninitialised memory, aligned to a cache line. A brief loan may be of any size."""
        size = count * dtype.itemsize
        if size < _SMALLEST_POOLED:
            return torch.empty(count, dtype=dtype, device="cpu")
        largest = sys.maxsize if briefly else _MOST_OVERSIZE * size
        buffer = self._reuse(size, largest) or self._grow(size)
        lent = buffer[:size]
        loan = _Loan(lent, self._end_loan)
        loan.buffer = buffer
        self._loans[id(loan)] = loan
        return torch.frombuffer(lent, dtype=dtype)

    def release(self) -> None:
        """Gives idle buffers back to the system."""
        self._idle.clear()

    @property
    def idle_bytes(self) -> int:
        return sum(map(len, self._idle.copy().values()))

    def _end_loan(self, loan: _Loan) -> None:
        del self._loans[id(loan)]
        allowed = max(_LEAST_KEPT, *self._reserved.copy().values(), 0)
        self._idle[id(loan.buffer)] = loan.buffer
        # One unusually large call must not stay in the process's memory.
        while self.idle_bytes > allowed and (idle := self._idle.copy()):
            self._idle.pop(max(idle, key=lambda key: len(idle[key])), None)

    def _end_reservation(self, key: int) -> None:
        self._reserved.pop(key, None)
        self.release()

    def _reuse(self, size: int, largest: int) -> memoryview | None:
        """The smallest idle buffer that fits; among equals the last used, which is warmest."""
        best, best_size = 0, largest
        for key, buffer in self._idle.copy().items():
            if size <= len(buffer) <= best_size:
                best, best_size = key, len(buffer)
        return self._idle.pop(best, None)

    def _grow(self, size: int) -> memoryview:
        """Drops smaller idle buffers first, or ever larger inputs would each leave some."""
        for key, buffer in self._idle.copy().items():
            if len(buffer) < size:
                self._idle.pop(key, None)
        return _map(size)


def _map(size: int) -> memoryview:
    """Private pages; huge ones where possible, because a tile touches a page in each channel."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
    pages = mmap.mmap(-1, size + alignment, access=mmap.ACCESS_COPY)
    start = -np.frombuffer(pages, np.uint8).ctypes.data % alignment
    if size >= _HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memoryview(pages)[start : start + size]


POOL = Pool()
