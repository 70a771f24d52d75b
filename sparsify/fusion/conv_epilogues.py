"""Proposes general epilogues, inside the layer that they follow."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, fx

from sparsify.fusion.proposal import (
    Operands,
    Proposal,
    described,
    layer_at,
    operands_of,
    read_rounding,
    require_dtypes,
    rounding_of,
    target_of,
)
from sparsify.fusion.steps import Addend, Link, Steps, follow, read_addend, read_pool
from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Epilogue, Step
from sparsify.ir.quantisation import Formats, Quantisation
from sparsify.ir.regions import ConvEpilogue, ShapeMismatch
from sparsify.runtime.groups import Ranks
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart

_MOST_STEM_CHANNELS = 8


def propose_conv_epilogues(part: TracedPart) -> Iterator[Proposal]:
    for node in part.graph.nodes:
        if (layer := layer_at(part, node)) is None:
            continue
        rank = 2 if layer.form == "linear" else 4
        is_stem = rank == 4 and layer.geometry.in_channels <= _MOST_STEM_CHANNELS
        for chain in _chains(follow(part, node, rank)):
            for end in _ends(chain[-1].node if chain else node, rank):
                if chain or any(end) or is_stem:
                    yield _proposal(part, node, layer, chain, *end, rank)
        residual = read_addend(part, operands_of(node)[1], rank) if layer.has_residual else None
        if residual and residual.nodes:
            chain = follow(part, node, rank, may_add=False)
            for end in _ends(chain[-1].node if chain else node, rank):
                yield _proposal(part, node, layer, chain, *end, rank, residual)


def _chains(links: list[Link]) -> list[list[Link]]:
    """The whole chain, and the part before an addend, which may turn out to broadcast."""
    return [links, *(links[:index] for index, link in enumerate(links) if link.addend)]


def _ends(value: fx.Node, rank: int) -> list[tuple[fx.Node | None, fx.Node | None]]:
    """The node that rounds the value to 8 bits, and the pool after that."""
    rounding = rounding_of(value)
    pools = [user for user in (rounding or value).users if rank == 4 and read_pool(user)]
    return [(rounding, pool) for pool in (None, *pools[:1])]


def _proposal(
    part: TracedPart,
    start: fx.Node,
    layer: FusedLayer,
    links: list[Link],
    rounding: fx.Node | None,
    pool: fx.Node | None,
    rank: int,
    residual: Addend | None = None,
) -> Proposal:
    """`start` calls `layer`. A `residual` that is given becomes the addend."""
    last = rounding or (links[-1].node if links else start)
    steps: Steps = tuple(step for link in links for step in link.steps)
    addend = residual or next((link.addend for link in links if link.addend), None)
    nodes = {start, last, *(link.node for link in links), *(addend.nodes if addend else ())}
    inputs = [*operands_of(start)[: 1 if residual else 2], *([addend.value] if addend else [])]
    if residual:  # the layer's activation then has to follow as a step
        activation = [(Step("activation", layer.activation), residual.factors)]
        steps = ((Step("add"), residual.factors), *activation[: bool(layer.activation)], *steps)
    keeps_unpooled = pool is None or len(last.users) > 1
    outputs = [last] * keeps_unpooled + ([pool] if pool else [])

    def build(operands: Operands, dtype: torch.dtype) -> tuple[ConvEpilogue, Tensor | None]:
        first = described(layer, operands[0].shape)
        output = read_rounding(rounding) if rounding else None
        added = addend.quantisation(operands[-1].dtype) if addend else None
        if addend and (added is None) != operands[-1].dtype.is_floating_point:
            raise ShapeMismatch
        if layer.has_residual and not (residual and added):
            require_dtypes(operands[1:2], [first.residual_dtype])
        if not output and torch.promote_types(first.out_dtype, dtype) != dtype:
            raise ShapeMismatch  # steps only ever widen
        if residual:
            first = replace(first, has_residual=False, activation=Activation())
        if residual and (formats := first.formats):
            output = formats.output if isinstance(formats.output, Quantisation) else output
            first = replace(first, formats=Formats(formats.input, torch.float32))
        channels = layer.geometry.out_channels
        if any(len(vector) not in (1, channels) for _, vector in steps):
            raise ShapeMismatch
        if any((vector.isfinite() != vector.float().isfinite()).any() for _, vector in steps):
            raise ShapeMismatch
        rows = [vector.expand(channels) for _, vector in steps]
        vectors = torch.stack(rows).to(part.device, torch.float32) if rows else None
        chain, pooling = tuple(step for step, _ in steps), read_pool(pool) if pool else None
        epilogue = Epilogue(dtype, chain, pooling, keeps_unpooled, added, output)
        return ConvEpilogue(operands, target_of(part), first, epilogue), vectors

    members, ranks = frozenset([*nodes, *outputs]), Ranks(rank == 2, rank == 2)
    return Proposal(part, members, tuple(inputs), tuple(outputs), (layer,), build, ranks)
