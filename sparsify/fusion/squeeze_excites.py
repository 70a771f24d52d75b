"""Proposes squeeze-and-excite, with and without the layers on either side of it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from sparsify.fusion.global_pools import through_layer
from sparsify.fusion.means import read_mean, reshaped
from sparsify.fusion.proposal import (
    Operands,
    Proposal,
    described,
    layer_at,
    operands_of,
    read_rounding,
    require_dtypes,
    require_one_dtype,
    rounding_of,
    sole_user,
    target_of,
)
from sparsify.ir.regions import ShapeMismatch, SqueezeExcite, TensorType
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import is_in_place, operation
from sparsify.runtime.part import TracedPart


@dataclass(frozen=True)
class _Gating:
    images: fx.Node
    nodes: tuple[fx.Node, ...]  # from the mean to the product
    reduce: FusedLayer
    expand: FusedLayer


def propose_squeeze_excites(part: TracedPart) -> Iterator[Proposal]:
    for node in part.graph.nodes:
        if gating := _read_gating(part, node):
            gated = rounding_of(gating.nodes[-1]) or gating.nodes[-1]
            before, after = layer_at(part, gating.images, "conv2d"), sole_user(gated)
            is_depthwise = before and before.geometry.is_depthwise and not before.has_residual
            last = layer_at(part, after, "conv2d")
            is_input = after is not None and after.args[:1] == (gated,)
            projects = (
                is_input and last and last.geometry.is_pointwise and last.geometry.groups == 1
            )
            for depthwise, project in itertools.product(
                [None, before] if is_depthwise else [None], [None, last] if projects else [None]
            ):
                yield _proposal(part, gating, depthwise, project)


def _read_gating(part: TracedPart, node: fx.Node) -> _Gating | None:
    mean = read_mean(node)
    first = through_layer(part, mean[1]) if mean else None
    second = through_layer(part, first[0]) if first else None
    if not (mean and first and second):
        return None
    images, gates = mean[0], reshaped(second[0], second[1].geometry.out_channels)
    nodes, product = gates.nodes, sole_user(gates.end)
    if product and operation(product) == "expand_as" and len(product.all_input_nodes) == 2:
        like = product.all_input_nodes[1]
        is_restored = operation(like) == "restore" and like.args[0] is images
        if product.args[0] is not gates.end or not (like is images or is_restored):
            return None
        nodes, product = (*nodes, *[like] * is_restored, product), sole_user(product)
    if gates.rank != 4 or product is None or operation(product) != "mul" or is_in_place(product):
        return None
    if product.args not in ((images, nodes[-1]), (nodes[-1], images)):
        return None
    return _Gating(images, (*nodes, product), first[1], second[1])


def _proposal(
    part: TracedPart, gating: _Gating, depthwise: FusedLayer | None, project: FusedLayer | None
) -> Proposal:
    nodes = [gating.images] * bool(depthwise) + [*gating.nodes]
    inputs = operands_of(gating.images) if depthwise else (gating.images,)
    rounding = rounding_of(nodes[-1])
    if project:
        nodes += [rounding, *rounding.users] if rounding else nodes[-1].users
        inputs += operands_of(nodes[-1])[1:]
    layers = tuple(filter(None, (depthwise, gating.reduce, gating.expand, project)))

    def build(operands: Operands, dtype: torch.dtype) -> tuple[SqueezeExcite, None]:
        first = described(depthwise, operands[0].shape) if depthwise else None
        shape = first.output_shape if first else operands[0].shape
        reduce, expand = (described(n, (*shape[:2], 1, 1)) for n in (gating.reduce, gating.expand))
        last = described(project, shape) if project else None
        # Its neighbours may have 8 bits. What lies between them is floating, and of one dtype.
        inner = TensorType(shape, first.out_dtype) if first else operands[0]
        floating = [layer for layer in layers if not layer.formats]
        require_one_dtype([inner], [gating.reduce, gating.expand, *floating])
        dtypes = [first.in_dtype if first else inner.dtype]
        require_dtypes(operands, dtypes + ([last.residual_dtype] if last and inputs[1:] else []))
        if last and (last.formats and last.formats.input) != (rounding and read_rounding(rounding)):
            raise ShapeMismatch
        return SqueezeExcite(operands, target_of(part), first, reduce, expand, last), None

    return Proposal(part, frozenset(nodes), inputs, (nodes[-1],), layers, build)
