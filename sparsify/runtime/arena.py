"""Finds the one segment of memory in which torch's allocator can fit a whole run.

Left to itself it starts a segment for each tensor that fits none so far, and never joins two.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsify.support.modes import Intercepted
from sparsify.support.storages import is_plain, memory_of
from sparsify.support.structure import tensors_in

_SMALL = 2**20  # bytes; torch keeps tensors up to this apart, and splits off no less
_GRAIN = 512
_STEP = 2**21  # of a segment's size

Trace = list[tuple[int, int]]  # an address with the bytes that it gets, or 0 when it is freed


def arena_for(boxed: Callable[[list[Any]], Any], values: list[Any]) -> int:
    """The bytes that `boxed(values)` needs, with its inputs at the end. It runs once."""
    trace: Trace = []
    seen = weakref.WeakSet[torch.UntypedStorage]()

    def note(value: Any, is_new: bool) -> None:
        for tensor in filter(is_plain, tensors_in(value)):
            if (storage := tensor.untyped_storage()) not in seen:
                seen.add(storage)
                if is_new and storage.nbytes() > _SMALL and memory_of(tensor):
                    trace.append((memory_of(tensor), _rounded(storage.nbytes())))
                    weakref.finalize(storage, trace.append, (memory_of(tensor), 0))

    def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple | list):
            note([*args, *kwargs.values()], is_new=False)  # or a view of a weight would count
            note(result, is_new=True)
        return result

    note(values, is_new=True)
    count, held = len(trace), sum(size for _, size in trace)
    with Intercepted(call):
        boxed(values)

    def fits(size: int) -> bool:
        rest = [(0, size - held), *trace[:count], (0, 0), *trace[count:]]
        return _fits(rest if size - held > _SMALL else trace, size)

    return next(filter(fits, itertools.count(0, _STEP)))


def inputs_in_arena(size: int, values: Sequence[Any], device: torch.device) -> list[Any]:
    """Empty tensors like `values`. They are freed first, so at its end they leave no gap."""
    sizes = [_rounded(value.nbytes) for value in values if isinstance(value, Tensor)]
    torch.empty(size, dtype=torch.uint8, device=device)
    start = torch.empty(
        size - sum(n for n in sizes if n > _SMALL), dtype=torch.uint8, device=device
    )
    inputs = [torch.empty_like(value) if isinstance(value, Tensor) else value for value in values]
    del start
    return inputs


def _rounded(size: int) -> int:
    return size + -size % _GRAIN


def _fits(trace: Trace, size: int) -> bool:
    """As torch does, each tensor takes the start of the smallest gap that holds it."""
    taken: dict[int, tuple[int, int]] = {}
    for address, wanted in trace:
        if not wanted:
            del taken[address]
            continue
        edges = [0, *itertools.chain(*sorted(taken.values())), size]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        if not (ample := [(end - start, start) for start, end in gaps if end - start >= wanted]):
            return False
        room, start = min(ample)
        taken[address] = start, start + (wanted if room - wanted > _SMALL else room)
    return True
