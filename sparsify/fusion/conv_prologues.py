"""Proposes the steps before a layer, such as a pre-activation's, inside the layer's loads."""

from collections.abc import Iterator

import torch
from torch import Tensor, fx

from sparsify.fusion.proposal import (
    Operands,
    Proposal,
    described,
    layer_at,
    operands_of,
    require_one_dtype,
    sole_user,
    target_of,
)
from sparsify.fusion.steps import MOST_LINKS, Link, read_link, stacked_vectors
from sparsify.ir.epilogues import Epilogue
from sparsify.ir.regions import ConvPrologue
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart


def propose_conv_prologues(part: TracedPart) -> Iterator[Proposal]:
    for node in part.graph.nodes:
        layer = layer_at(part, node, "conv2d")
        if layer is None or layer.geometry.is_depthwise:
            continue
        links: list[Link] = []
        (value, *residual), reader = operands_of(node), node
        while len(links) < MOST_LINKS and sole_user(value) is reader and value not in residual:
            sources = [v for v in value.all_input_nodes if v.op != "get_attr"]
            link = read_link(part, sources[0], value, 4) if len(sources) == 1 else None
            if link is None or link.addend:
                break
            links.insert(0, link)
            value, reader = sources[0], value
        if links:
            yield _proposal(part, node, layer, links, (value, *residual))


def _proposal(
    part: TracedPart,
    node: fx.Node,
    layer: FusedLayer,
    links: list[Link],
    inputs: tuple[fx.Node, ...],
) -> Proposal:
    steps = tuple(step for link in links for step in link.steps)

    def build(operands: Operands, dtype: torch.dtype) -> tuple[ConvPrologue, Tensor | None]:
        require_one_dtype(operands, [layer])
        vectors = stacked_vectors(steps, layer.geometry.in_channels, part.device)
        prologue = Epilogue(layer.dtype, tuple(step for step, _ in steps))
        own = described(layer, operands[0].shape)
        return ConvPrologue(operands, target_of(part), own, prologue), vectors

    members = frozenset([node, *(link.node for link in links)])
    return Proposal(part, members, inputs, (node,), (layer,), build)
