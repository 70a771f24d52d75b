"""Keeps what an op packs for as long as its weights live, and notices when they change.

Version counters miss writes through `.data` and all writes in inference mode. So each weight gets
a copy-on-write clone: it costs no memory, and any write moves the weight to another address.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsify.support import private
from sparsify.support.modes import working_on

_Packed = TypeVar("_Packed")


class _Witness:
    """Remembers a tensor's values."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = _lazy_clone(tensor)
        if self._copy is None:
            self._copy = tensor.detach().clone()
        self._form = _form(self._copy)

    def vouches_for(self, tensor: Tensor) -> bool:
        """Fast, and true until anything may have written to the tensor."""
        address = private.data_address  # `data_ptr` would count as a write
        return address(tensor) == address(self._copy) and _form(tensor) == self._form

    def agrees_with(self, tensor: Tensor) -> bool:
        """Compares every bit."""
        copy = self._copy
        if (tensor.shape, tensor.dtype, tensor.device) != (copy.shape, copy.dtype, copy.device):
            return False
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
        if not torch.equal(tensor.view(bits), copy.view(bits)):
            return False
        if (fresh := _lazy_clone(tensor)) is not None:
            self._copy, self._form = fresh, _form(fresh)
        return True


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.storage_offset()


class _Entry(NamedTuple):
    witnesses: list[_Witness]
    packed: Any


_entries: weakref.WeakKeyDictionary[Any, dict[Any, _Entry]] = weakref.WeakKeyDictionary()
_packing = threading.RLock()


def packed(
    description: str, weights: Sequence[Tensor], pack: Callable[[list[Tensor]], _Packed]
) -> _Packed:
    """`pack(copies of the weights)`, called again only if the weights' values change."""
    key = description, len(weights), weights[0].storage_offset()
    entry = _entries.get(weights[0].untyped_storage(), {}).get(key)
    if entry is not None and all(map(_Witness.vouches_for, entry.witnesses, weights)):
        return entry.packed  # type: ignore[no-any-return]
    device = weights[0].device
    with _packing, working_on(device), torch.autocast(device.type, enabled=False):
        known = _entries.get(weights[0].untyped_storage(), {})
        for weight in weights:
            _take_from_archive(weight)
        known = _entries.setdefault(weights[0].untyped_storage(), known)
        entry = known.get(key)
        if entry is None or not all(map(_Witness.agrees_with, entry.witnesses, weights)):
            known.pop(key, None)
            copies = [weight.detach().clone() for weight in weights]
            entry = _Entry([_Witness(weight) for weight in weights], pack(copies))
            if device.type == "cuda":  # the next call may be on another stream
                torch.cuda.current_stream(device).synchronize()
            known[key] = entry
    return entry.packed  # type: ignore[no-any-return]


def _lazy_clone(tensor: Tensor) -> Any:
    """None where NumPy or another process could write to the memory unseen."""
    storage = tensor.untyped_storage()
    if storage.resizable() and not (tensor.is_cpu and storage.is_shared()):
        with contextlib.suppress(RuntimeError):
            return private.lazy_clone(tensor.detach())
    return None


def _take_from_archive(tensor: Tensor) -> None:
    """Moves a weight from the bytes that `torch.export.load` read into torch's own memory.

    There it is the only view of a flat tensor over foreign memory, which cannot be cloned lazily.
    """
    storage, flat = tensor.untyped_storage(), tensor._base
    if not tensor.is_cpu or storage.resizable() or storage.is_shared():
        return
    is_view = flat is not None and flat.dim() == 1 and flat.nbytes == storage.nbytes()
    holders = private.storage_use_count(storage._cdata) - 1  # `storage` itself is one
    if flat is not None and is_view and holders == 2:
        flat.data = flat.clone()
        tensor.data = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    elif tensor.is_inference() and holders == 1:  # these do not remember their base
        with torch.inference_mode():
            tensor.data = tensor.clone()
