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
    require_one_dtype,
    target_of,
)
from sparsify.fusion.steps import Link, Steps, follow, read_pool, unscaled
from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Epilogue, Step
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
            for pool in _pools(chain[-1].node if chain else node, rank):
                if chain or pool or is_stem:
                    yield _proposal(part, node, layer, chain, pool, rank)
        if layer.has_residual and unscaled(part, operands_of(node)[1], rank):
            chain = follow(part, node, rank, may_add=False)
            for pool in _pools(chain[-1].node if chain else node, rank):
                yield _proposal(part, node, layer, chain, pool, rank, scales_residual=True)


def _chains(links: list[Link]) -> list[list[Link]]:
    """The whole chain, and the part before an addend, which may turn out to broadcast."""
    return [links, *(links[:index] for index, link in enumerate(links) if link.addend)]


def _pools(value: fx.Node, rank: int) -> list[fx.Node | None]:
    return [None, *[user for user in value.users if rank == 4 and read_pool(user)][:1]]


def _proposal(
    part: TracedPart,
    start: fx.Node,
    layer: FusedLayer,
    links: list[Link],
    pool: fx.Node | None,
    rank: int,
    scales_residual: bool = False,
) -> Proposal:
    """`start` calls `layer`."""
    last = links[-1].node if links else start
    steps: Steps = tuple(step for link in links for step in link.steps)
    nodes = {start, *(node for link in links for node in (link.node, link.scaling) if node)}
    inputs = [*operands_of(start), *(link.addend for link in links if link.addend)]
    if scales_residual:
        # The residual becomes the addend, so the layer's activation has to follow as a step.
        nodes.add(inputs[1])
        inputs[1], factors = unscaled(part, inputs[1], rank)  # type: ignore[misc]
        activation = [(Step("activation", layer.activation), factors)] * bool(layer.activation)
        steps = ((Step("add"), factors), *activation, *steps)
    keeps_unpooled = pool is None or len(last.users) > 1
    outputs = [last] * keeps_unpooled + ([pool] if pool else [])

    def build(operands: Operands, dtype: torch.dtype) -> tuple[ConvEpilogue, Tensor | None]:
        first = described(layer, operands[0].shape)
        if scales_residual:
            first = replace(first, has_residual=False, activation=Activation())
        require_one_dtype(operands[1 : 1 + layer.has_residual], [layer])
        if torch.promote_types(layer.dtype, dtype) != dtype:
            raise ShapeMismatch  # steps only ever widen
        channels = layer.geometry.out_channels
        if any(len(vector) not in (1, channels) for _, vector in steps):
            raise ShapeMismatch
        if any((vector.isfinite() != vector.float().isfinite()).any() for _, vector in steps):
            raise ShapeMismatch
        rows = [vector.expand(channels) for _, vector in steps]
        vectors = torch.stack(rows).to(part.device, torch.float32) if rows else None
        chain = tuple(step for step, _ in steps)
        epilogue = Epilogue(dtype, chain, read_pool(pool) if pool else None, keeps_unpooled)
        return ConvEpilogue(operands, target_of(part), first, epilogue), vectors

    members, ranks = frozenset([*nodes, *outputs]), Ranks(rank == 2, rank == 2)
    return Proposal(part, members, tuple(inputs), tuple(outputs), (layer,), build, ranks)
