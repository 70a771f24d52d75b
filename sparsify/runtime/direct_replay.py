"""CUDA graphs that read the caller's own tensors and write the results that it gets.

A graph holds addresses, so the first one recorded works on copies. But torch's allocator hands a
loop the same few addresses again and again, and a graph that is recorded for those copies nothing.
Results are still new tensors, which no later call can reach while they live.
"""

import itertools
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.runtime.cuda_graphs import Graph
from sparsify.support.modes import Intercepted
from sparsify.support.storages import bytes_of, laid_over, memory_of
from sparsify.support.structure import tensors_in

CALLS_TO_RECORD = 4  # doubles with each graph, so that addresses that wander cost few captures
_MOST_GRAPHS = 4
_MOST_REMEMBERED = 64
_ALIGNMENT = 256  # bytes; no kernel is chosen by a coarser one
_ALLOCATORS = frozenset(
    (torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted)
    + (Tensor.new_empty, Tensor.new_empty_strided)
)

Addresses = tuple[int, ...]
Owners = dict[int, int]  # by an allocation's number, the piece of the results that it becomes


class Results:
    """What a run returns, as the pieces of memory that hold it."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        storages = {memory_of(tensor): tensor.untyped_storage() for tensor in tensors}
        self._are_views = len(storages) < len(tensors) or not all(map(_fills_its_memory, tensors))
        self._owners = [list(storages).index(memory_of(tensor)) for tensor in tensors]
        self.pieces = list(map(bytes_of, storages.values())) if self._are_views else tensors

    def new_pieces(self) -> list[Tensor]:
        return list(map(torch.empty_like, self.pieces))

    def held_in(self, pieces: list[Tensor]) -> list[Tensor]:
        """With the same strides, and sharing memory alike."""
        if not self._are_views:
            return pieces
        pairs = zip(self._owners, self.tensors, strict=True)
        return [laid_over(pieces[owner].untyped_storage(), like) for owner, like in pairs]

    def layout(self) -> list[Any]:
        forms = [(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in self.tensors]
        return [forms, self._owners, [piece.nbytes for piece in self.pieces]]


def _fills_its_memory(tensor: Tensor) -> bool:
    is_dense = torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    return is_dense and tensor.untyped_storage().nbytes() == tensor.nbytes


class DirectGraphs:
    """One signature's, by the addresses of the inputs and then of the results."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[Addresses, Graph] = OrderedDict()  # the stalest first
        self._calls: Counter[Addresses] = Counter()
        self._calls_to_record: float = CALLS_TO_RECORD

    def find(self, addresses: Addresses) -> Graph | None:
        if (graph := self._graphs.get(addresses)) is not None:
            self._graphs.move_to_end(addresses)
        return graph

    def is_due(self, addresses: Addresses) -> bool:
        """Counts a call that found none."""
        if len(self._calls) > _MOST_REMEMBERED:
            self._calls.clear()
        self._calls[addresses] += 1
        if is_due := self._calls[addresses] >= self._calls_to_record:
            del self._calls[addresses]
        return is_due

    def add(self, addresses: Addresses, graph: Graph | None, is_warming_up: bool) -> None:
        """None if it could not be recorded, which is then not tried again."""
        if graph is None:
            self._calls_to_record = float("inf")
            return
        self._graphs[addresses] = graph
        self._calls_to_record *= 1 if is_warming_up else 2
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)


class LastRun:
    """A capture needs a run just like it first: cuDNN plans for each thread and alignment.

    A run takes as much memory again as the graphs do, so the last one counts if it can.
    """

    def __init__(self) -> None:
        self._known: tuple[object, Owners] | None = None

    def forget(self) -> None:
        self._known = None

    def prepare(self, signature: object, body: Callable[..., Any], values: Sequence[Any]) -> Owners:
        offsets = [tensor.data_ptr() % _ALIGNMENT for tensor in tensors_in(values)]
        key = signature, threading.current_thread(), offsets
        if (known := self._known) is None or known[0] != key:
            known = self._known = key, _allocations_of_results(body, values)
        return known[1]


def writing_into(
    pieces: list[Tensor],
    usual: Results,
    owners: Owners,
    body: Callable[..., Any],
    values: Sequence[Any],
) -> Callable[[], None]:
    """Work that leaves `body`'s results in `pieces`.

    A result that a kernel allocates for itself is made there. One of torch's is copied there.
    """
    # The caller's may be inference tensors, which could not be written to here.
    pieces = [laid_over(piece.untyped_storage(), piece) for piece in pieces]

    def work() -> None:
        numbers = itertools.count()

        def allocate(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if func in _ALLOCATORS and (owner := owners.get(next(numbers))) is not None:
                like = func(*args, **{**kwargs, "device": "meta"})
                if like.untyped_storage().nbytes() == pieces[owner].nbytes:
                    empty = torch.empty(0, dtype=like.dtype, device=pieces[owner].device)
                    return empty.set_(pieces[owner].untyped_storage(), 0, like.shape, like.stride())
            return func(*args, **kwargs)

        with Intercepted(allocate):
            result = body(*values)
        made, places = Results(tensors_in(result)), set(map(memory_of, pieces))
        if made.layout() != usual.layout() or any(map(is_lazy, made.tensors)):
            raise Refusal("its results are laid out differently")
        for piece, own in zip(pieces, made.pieces, strict=True):
            if memory_of(own) not in places:
                piece.copy_(own)
            elif memory_of(own) != memory_of(piece):
                raise Refusal("it allocates in another order")

    return work


def is_lazy(tensor: Tensor) -> bool:
    """Its memory holds something else than its values."""
    return tensor.is_neg() or tensor.is_conj()


def _allocations_of_results(body: Callable[..., Any], values: Sequence[Any]) -> Owners:
    numbers = itertools.count()
    made: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def note(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func in _ALLOCATORS:
            made[result.untyped_storage()] = next(numbers)
        return result

    with Intercepted(note):
        result = body(*values)
    storages = (piece.untyped_storage() for piece in Results(tensors_in(result)).pieces)
    return {made[storage]: owner for owner, storage in enumerate(storages) if storage in made}
