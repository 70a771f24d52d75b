"""Moves a model's weights together on a GPU.

They were made one by one among larger temporaries, and torch can return no segment of memory that
still holds any of them.
"""

import contextlib
from collections.abc import Iterable

import torch
from torch import Tensor

from sparsify.runtime.cuda_graphs import aside, has_graphs
from sparsify.runtime.part import TracedPart
from sparsify.runtime.replay import unpin_cached_blocks
from sparsify.support.storages import address_of, laid_over, with_bases
from sparsify.support.structure import tensors_in


def compact_weights(root: TracedPart) -> None:
    """Call before recording any graph. What the source shares stays, or there would be two."""
    if not has_graphs(root.device):
        return
    sources = [part.source.module for part in root.parts if part.source is not None]
    shared = {
        address_of(t) for source in sources for t in (*source.parameters(), *source.buffers())
    }
    own = [t for t in _weights_of(root) if t.device == root.device and address_of(t) not in shared]
    # The old memory must outlast the copies, which run on another stream than it belongs to.
    old = [tensor.untyped_storage() for tensor in own]
    unpin_cached_blocks(root.device)
    # Each stream has its own segments, so on this one no passing tensor lies between the weights.
    with aside(root.device), contextlib.suppress(torch.OutOfMemoryError):
        relocate(own)
    torch.cuda.current_stream(root.device).synchronize()
    old.clear()


def relocate(tensors: Iterable[Tensor]) -> None:
    """Gives `tensors` new memory, which they share as they did the old. The largest go first."""
    sharers: dict[int, list[Tensor]] = {}
    for tensor in sorted(with_bases(tensors), key=lambda t: -t.untyped_storage().nbytes()):
        if address := address_of(tensor):
            sharers.setdefault(address, []).append(tensor)
    for group in sharers.values():
        storage = group[0].untyped_storage().clone()
        for tensor in group:
            tensor.data = laid_over(storage, tensor)


def _weights_of(root: TracedPart) -> list[Tensor]:
    held: list[object] = []
    for part in root.parts:
        for _, layer in part.layers():
            plans = getattr(layer, "plans", {}).values()
            held += [
                *layer.buffers(),
                *(plan.packed for plan in plans),
                getattr(layer, "border_maps", {}),
            ]
        for program in part.programs.values():
            held += [step.plan.packed for step in program.fused]
    return tensors_in(held)
