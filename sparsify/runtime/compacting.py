"""Moves a model's weights together on a GPU.

They were made one by one among larger temporaries, and torch can return no segment of memory that
still holds any of them.
"""

import contextlib
from collections.abc import Iterable

import torch
from torch import Tensor

from sparsify.runtime.module import CompiledModule
from sparsify.runtime.replay import lane_of, unpin_cached_blocks
from sparsify.structure import tensors_in


def compact_weights(root: CompiledModule) -> None:
    """Call before recording any graph. What the source shares stays, or there would be two."""
    if root.device.type != "cuda":
        return
    sources = [part.source.module for part in root.parts if part.source is not None]
    shared = {_address(t) for source in sources for t in (*source.parameters(), *source.buffers())}
    own = [t for t in _weights_of(root) if t.device == root.device and _address(t) not in shared]
    # The old memory must outlast the copies, which run on another stream than it belongs to.
    old = [tensor.untyped_storage() for tensor in own]
    unpin_cached_blocks(root.device)
    lane = lane_of(root.device)
    # Each stream has its own segments, so on this one no passing tensor lies between the weights.
    with lane.aside(), contextlib.suppress(torch.OutOfMemoryError):
        relocate(own)
    lane.capture_stream.synchronize()
    old.clear()


def relocate(tensors: Iterable[Tensor]) -> None:
    """Gives `tensors` new memory, which they share as they did the old. The largest go first."""
    sharers: dict[int, dict[int, Tensor]] = {}
    for tensor in sorted(tensors, key=lambda tensor: -tensor.untyped_storage().nbytes()):
        # A view keeps its base alive, whatever becomes of its own data.
        related = {id(t): t for t in (tensor, tensor._base) if t is not None}
        if address := _address(tensor):
            sharers.setdefault(address, {}).update(related)
    for group in sharers.values():
        storage = next(iter(group.values())).untyped_storage().clone()
        for t in group.values():
            t.data = t.new_empty(0).set_(storage, t.storage_offset(), t.shape, t.stride())


def _weights_of(root: CompiledModule) -> list[Tensor]:
    held: list[object] = []
    for part in root.parts:
        for _, region in part.regions():
            plans = getattr(region, "plans", {}).values()
            held += [*region.buffers(), *((plan.packed, plan.border_map) for plan in plans)]
        for schedule in part.schedules.values():
            held += [plan.packed for _, plan in getattr(schedule, "groups", ())]
    return tensors_in(held)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
