"""Proposes a layer with its shortcut, and layers back to back."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from sparsify.fusion.proposal import (
    Operands,
    Proposal,
    described,
    layer_at,
    operands_of,
    require_dtypes,
    require_one_dtype,
    sole_user,
    target_of,
)
from sparsify.ir.regions import ConvChain, ShapeMismatch
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart


def propose_conv_chains(part: TracedPart) -> Iterator[Proposal]:
    convolutions = {
        node: layer
        for node in part.graph.nodes
        if (layer := layer_at(part, node, "conv2d")) and layer.geometry.groups == 1
    }

    def feeds_only(node: fx.Node, reader: fx.Node) -> bool:
        return node in convolutions and sole_user(node) is reader and reader.args.count(node) == 1

    for node, body in convolutions.items():
        x, *residual = operands_of(node)
        is_pointwise = body.geometry.is_pointwise
        heads = [x] if is_pointwise and feeds_only(x, node) else []
        shortcuts = [r for r in residual if feeds_only(r, node) and _is_shortcut(convolutions[r])]
        tails = [u for u in node.users if is_pointwise and _is_tail(convolutions.get(u))]
        for head, shortcut, tail in itertools.product(
            [None, *heads], [None, *shortcuts], [None, *tails[:2]]
        ):
            if head or shortcut or tail:
                yield _proposal(part, [head, node, shortcut, tail], convolutions)


def _is_shortcut(layer: FusedLayer) -> bool:
    is_plain = not (layer.activation or layer.has_residual or any(layer.geometry.padding))
    return is_plain and layer.geometry.kernel_size == (1, 1)


def _is_tail(layer: FusedLayer | None) -> bool:
    return layer is not None and layer.geometry.is_pointwise and not layer.has_residual


def _proposal(
    part: TracedPart, roles: list[Any], convolutions: dict[fx.Node, FusedLayer]
) -> Proposal:
    head, body, shortcut, tail = roles
    layers = tuple(convolutions[node] for node in roles if node)
    first = operands_of(head) if head else operands_of(body)[:1]
    inputs = (*first, *(operands_of(shortcut) if shortcut else operands_of(body)[1:]))

    def build(operands: Operands, dtype: torch.dtype) -> tuple[ConvChain, None]:
        before = head and described(convolutions[head], operands[0].shape)
        middle = described(convolutions[body], before.output_shape if before else operands[0].shape)
        side = shortcut and described(convolutions[shortcut], operands[-1].shape)
        after = tail and described(convolutions[tail], middle.output_shape)
        chain = ConvChain(operands, target_of(part), before, middle, side, after)
        if all(layer.formats for layer in layers):
            return _in_8_bits(chain), None
        require_one_dtype(operands, layers)
        return chain, None

    outputs = (body, tail) if tail else (body,)
    return Proposal(part, frozenset(filter(None, roles)), inputs, outputs, layers, build)


def _in_8_bits(chain: ConvChain) -> ConvChain:
    """Each layer must read bytes as they come. The shortcut's result is then never rounded."""
    head, body, shortcut, tail = chain.head, chain.body, chain.shortcut, chain.tail
    for first, second in itertools.pairwise(filter(None, (head, body, tail))):
        if not (first.formats and second.formats and first.formats.output == second.formats.input):
            raise ShapeMismatch
    dtypes = [(head or body).in_dtype]
    dtypes += [head.residual_dtype] if head and head.has_residual else []
    dtypes += [shortcut.in_dtype if shortcut else body.residual_dtype] if body.has_residual else []
    require_dtypes(chain.inputs, dtypes)
    if not (shortcut and shortcut.formats and body.formats):
        return chain
    return replace(
        chain,
        body=replace(body, formats=replace(body.formats, residual=torch.float32)),
        shortcut=replace(shortcut, formats=replace(shortcut.formats, output=torch.float32)),
    )
