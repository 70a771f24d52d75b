"""Keeps what an op packs for as long as its weights live and keep their values."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsify.runtime.watching import Watch
from sparsify.support import private
from sparsify.support.modes import working_on

_Packed = TypeVar("_Packed")
_Result = TypeVar("_Result")


class _Entry(NamedTuple):
    forms: list[tuple[Any, ...]]
    watch: Watch
    packed: Any


_entries: weakref.WeakKeyDictionary[Any, dict[Any, _Entry]] = weakref.WeakKeyDictionary()
_packing = threading.RLock()


def packed(
    description: str, weights: Sequence[Tensor], pack: Callable[[list[Tensor]], _Packed]
) -> _Packed:
    """`pack(copies of the weights)`, called again only if the weights' values change."""
    return run_packed(description, weights, pack, lambda ready: ready)


def run_packed(
    description: str,
    weights: Sequence[Tensor],
    pack: Callable[[list[Tensor]], _Packed],
    run: Callable[[_Packed], _Result],
) -> _Result:
    """`run(packed(...))`. Where a GPU compares the weights, the work is queued behind that, and
    thrown away if they have changed."""
    key = description, len(weights), weights[0].storage_offset()
    entry = _entries.get(weights[0].untyped_storage(), {}).get(key)
    if entry is not None and entry.forms == _forms(weights):
        watch = entry.watch
        # The caller's CUDA graph can wait for no comparison, and replays today's weights anyway.
        if not watch.has_marks and weights[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return run(entry.packed)
        if (holds := watch.start(weights)) is not None:
            try:
                result = run(entry.packed)
            finally:
                is_current = holds()
            if is_current:
                return result
        elif watch.holds(weights):
            return run(entry.packed)
    del entry  # so that its memory is free for the next
    return run(_current(key, weights, pack).packed)


def _current(key: Any, weights: Sequence[Tensor], pack: Callable[[list[Tensor]], Any]) -> _Entry:
    device = weights[0].device
    with _packing, working_on(device), torch.autocast(device.type, enabled=False):
        known = _entries.get(weights[0].untyped_storage(), {})
        for weight in weights:
            _take_from_archive(weight)
        known = _entries.setdefault(weights[0].untyped_storage(), known)
        entry = known.pop(key, None)
        if entry is None or entry.forms != _forms(weights) or not entry.watch.holds(weights):
            del entry
            watch, copies = Watch(weights), [weight.detach().clone() for weight in weights]
            watch.settle(weights, may_mark=True)
            entry = _Entry(_forms(weights), watch, pack(copies))
            if device.type == "cuda":  # the next call may be on another stream
                torch.cuda.current_stream(device).synchronize()
        known[key] = entry
    return entry


def _forms(weights: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(weight.shape, weight.stride(), weight.dtype) for weight in weights]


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
