"""Notices writes to tensors, also those that leave no version: `.data`, fused optimisers.

The values are compared. That can cost as much as sparsity saves, so a watcher may ask for marks
instead: torch marks memory that it may share copy-on-write, and clears the mark whenever
anything asks for a pointer to write through. Marks miss a write through an earlier pointer.

A GPU's foreach and fused kernels write without asking. The first leave a version, and the second
belong to optimisers. So marks stand there only for a tensor that has a version, takes no gradient,
and has no alias, which could lack the one or take the other.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsify.kernels.triton.comparison import Comparison
from sparsify.kernels.triton.launch import can_launch_on
from sparsify.support import private
from sparsify.support.spilling import spill
from sparsify.support.storages import same_tensor

# Each marking has a token, or one watcher's fresh mark would hide a write from another.
_tokens: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()
_marking = threading.Lock()


class Marks:
    """Tells that tensors are untouched since now. It holds none of them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        with _marking:
            self.covers = [_mark(tensor) for tensor in tensors]
            self._stamps = _stamps(tensors)
        self._is_whole = all(self.covers)

    def touched(self, tensors: Sequence[Tensor]) -> list[int]:
        """The positions of those that may have changed."""
        stamps = _stamps(tensors)
        if self._is_whole and stamps == self._stamps:
            return []
        each = zip(self.covers, stamps, self._stamps, strict=True)
        return [
            index for index, (marked, now, then) in enumerate(each) if not marked or now != then
        ]


def _mark(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    # NumPy may hold a pointer to it, which is what leaves memory not resizable.
    if not (storage.resizable() and _shows_writes(tensor)):
        return False
    if not (private.is_copy_on_write(tensor) and storage in _tokens):
        try:
            private.lazy_clone(tensor.detach())
        except RuntimeError:  # shared, mapped or foreign memory
            return False
        _tokens[storage] = object()
    return bool(private.is_copy_on_write(tensor))


def _shows_writes(tensor: Tensor) -> bool:
    if _asks_before_writing(tensor):
        return True
    if tensor.is_inference() or tensor.requires_grad or tensor.grad is not None:
        return False
    # The storage's own Python object counts too.
    aliases = private.storage_use_count(tensor.untyped_storage()._cdata) - 2
    return bool(aliases == (0 if tensor._base is None else 1))


def _asks_before_writing(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _stamps(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return list(
        zip(
            map(private.is_copy_on_write, tensors),
            map(_tokens.get, map(Tensor.untyped_storage, tensors)),
            map(Tensor.storage_offset, tensors),
            (tensor.is_inference() or tensor._version for tensor in tensors),
            map(_shows_writes, tensors),
            strict=True,
        )
    )


class Contents:
    """The same from the values, on a GPU, which compares them while the host goes on."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.covers = [True] * len(tensors)
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._device, self._comparison = tensors[0].device, Comparison(tensors)

    def start(self, tensors: Sequence[Tensor]) -> Callable[[], bool]:
        """Returns what waits for the answer: whether they are the same."""
        if self._addresses != list(map(Tensor.data_ptr, tensors)):
            return lambda: False
        self._comparison.start()
        ended = None
        if self._device.type == "cuda":
            ended = torch.cuda.current_stream(self._device).record_event()

        def answer() -> bool:
            if ended is not None:
                ended.synchronize()
            return not self._comparison.has_differed

        return answer

    def touched(self, tensors: Sequence[Tensor]) -> list[int]:
        return [] if self.start(tensors)() else list(range(len(tensors)))


class Watch:
    """Tells whether tensors still have the values that they have now."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        with torch.inference_mode(False):
            self.copies = [tensor.detach().clone() for tensor in tensors]
        self._screen: Marks | Contents | None = None
        self._may_mark = False

    def settle(self, tensors: Sequence[Tensor], may_mark: bool) -> None:
        """Prepares for many calls, on which the copies are seldom needed."""
        self._may_mark = may_mark
        if (kind := self._best_screen(tensors)) is None:
            return
        self._screen = screen = kind(tensors)
        spare = [index for index, is_covered in enumerate(screen.covers) if is_covered]
        with torch.inference_mode(False):
            for index in spare:
                self.copies[index] = self.copies[index].cpu()
            spill(self.copies[index] for index in spare)

    def _best_screen(self, tensors: Sequence[Tensor]) -> type[Marks | Contents] | None:
        if self._may_mark and all(map(_shows_writes, tensors)):
            return Marks
        is_together = len({tensor.device for tensor in tensors}) == 1
        return Contents if is_together and can_launch_on(tensors[0].device) else None

    @property
    def has_marks(self) -> bool:
        return isinstance(self._screen, Marks)

    def start(self, tensors: Sequence[Tensor]) -> Callable[[], bool] | None:
        """`holds`, where the answer can be waited for later. It may be False for no good reason."""
        screen = self._screen
        if not isinstance(screen, Contents) or self._could_mark(tensors):
            return None
        return screen.start(tensors)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        if (screen := self._screen) is None:
            return all(map(_same_bits, tensors, self.copies))
        touched = screen.touched(tensors)
        if touched and not all(_same_bits(tensors[i], self.copies[i]) for i in touched):
            return False
        is_spent = touched and any(screen.covers[index] for index in touched)
        if is_spent or self._could_mark(tensors):
            kind = self._best_screen(tensors)
            self._screen = None if kind is None else kind(tensors)
        return True

    def _could_mark(self, tensors: Sequence[Tensor]) -> bool:
        """Again, now that an alias has gone."""
        return self._may_mark and not self.has_marks and all(map(_shows_writes, tensors))


def _same_bits(tensor: Tensor, copy: Tensor) -> bool:
    return same_tensor(tensor.detach(), copy.to(tensor.device))
