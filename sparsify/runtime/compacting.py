"""Leaves on a GPU only the weights that its programs read, and moves those together.

They were made one by one among larger temporaries, and torch can return no segment of memory that
still holds any of them.
"""

import contextlib
from collections.abc import Iterator

import torch

from sparsify.runtime.cuda_graphs import aside, has_graphs
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.runtime.program import ANY_SIZE, Program
from sparsify.runtime.replay import unpin_cached_blocks
from sparsify.support.spilling import is_on_host, spill_to_host
from sparsify.support.storages import address_of, relocate
from sparsify.support.structure import tensors_in


def compact_weights(root: TracedPart) -> None:
    """Call before recording any graph."""
    if not has_graphs(root.device):
        return
    # A source that is in use keeps its weights, so a copy of one would make two.
    sources = [whole.model] if (whole := root.source_model) and whole.is_exposed else []
    shared = {
        address_of(t) for source in sources for t in (*source.parameters(), *source.buffers())
    }
    layers = [layer for part in root.parts for _, layer in part.layers()]
    busy = tensors_in([list(_read_by_programs(part)) for part in root.parts])
    held = [*busy, *(tensor for layer in layers for tensor in layer.tensors())]
    own = [t for t in held if t.device == root.device and address_of(t) not in shared]
    needed = set(map(address_of, busy))
    spill_to_host(tensor for tensor in own if address_of(tensor) not in needed)
    for layer in layers:
        if isinstance(layer, FusedLayer):
            layer.note_spilled()
    staying = [tensor for tensor in own if not is_on_host(tensor)]
    # The old memory must outlast the copies, which run on another stream than it belongs to.
    old = [tensor.untyped_storage() for tensor in staying]
    unpin_cached_blocks(root.device)
    # Each stream has its own segments, so on this one no passing tensor lies beside the weights.
    with aside(root.device), contextlib.suppress(torch.OutOfMemoryError):
        relocate(staying)
    torch.cuda.current_stream(root.device).synchronize()
    old.clear()


def _read_by_programs(part: TracedPart) -> Iterator[object]:
    for program in part.programs.values() or [Program(ANY_SIZE)]:
        fused = {node for step in program.fused for node in step.nodes}
        in_flows = {node for step in program.flows for node in step.nodes}
        yield [step.plan.packed for step in program.fused]
        for node, layer in part.layers():
            if node in in_flows or not (isinstance(layer, FusedLayer) and layer.plans):
                yield layer.tensors()
            elif node not in fused:
                yield [layer.border_maps, *(plan.packed for plan in layer.plans.values())]
