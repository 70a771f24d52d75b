"""Makes one layer of the normed branches that read one input and are summed, as in RepVGG."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from sparsify.ir.layer import Geometry
from sparsify.passes.aliasing import Aliasing
from sparsify.passes.ambiguous_layouts import NEEDS_PIXELS, NEVER_LAST
from sparsify.passes.context import Context
from sparsify.passes.fold_norms import batch_norm_affine, fits
from sparsify.passes.nodes import (
    TRANSPOSITION,
    layer_of,
    note_fusion,
    same_shape_and_dtype,
    same_strides,
)
from sparsify.reporting.patterns import pattern_of
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import operation
from sparsify.runtime.part import TracedPart


class _Branch(NamedTuple):
    geometry: Geometry
    weight: Tensor  # in fp32 or wider
    bias: Tensor


def merge_branches(part: TracedPart, context: Context) -> None:
    aliasing = Aliasing(part)
    for add in list(part.graph.nodes):
        if operation(add) != "add" or len(add.args) != 2 or add.kwargs:
            continue
        operands = add.all_input_nodes
        if type(add.args[1]) is int and add.args[1] == 0 and _is_normed_layer(part, operands[0]):
            if aliasing.sole_reader(operands[0]) == add:  # a branch that this block lacks
                aliasing.replace(add, operands[0])
        elif len(operands) == 2 and _are_parallel(add, aliasing):
            for node, other in (operands, operands[::-1]):
                if _merge(part, node, other, add, aliasing):
                    break
    for node, _ in part.layers():
        node.meta.pop("weights", None)


def _is_normed_layer(part: TracedPart, node: fx.Node) -> bool:
    layer = layer_of(part, node)
    is_ordinary = isinstance(layer, FusedLayer) and TRANSPOSITION not in node.meta
    return bool(layer and is_ordinary and layer.form == "conv2d" and "weights" in node.meta)


def _are_parallel(add: fx.Node, aliasing: Aliasing) -> bool:
    first, last = sorted(add.all_input_nodes)
    return (
        bool(first.args)
        and isinstance(x := first.args[0], fx.Node)
        and last.args[:1] == (x,)
        and all(list(n.users) == [add] and same_shape_and_dtype(n, add) for n in (first, last))
        and same_strides(add.args[0], add)
        and not aliasing.is_written(x, after=first, before=add)
    )


def _merge(
    part: TracedPart, node: fx.Node, other: fx.Node, add: fx.Node, aliasing: Aliasing
) -> bool:
    """Into the layer that `node` calls, if its window holds the `other` branch's."""
    layer, absorbed = layer_of(part, node), layer_of(part, other)
    if not isinstance(layer, FusedLayer) or not _is_normed_layer(part, node):
        return False
    weight, bias = node.meta["weights"]
    branch = _branch(part, other, layer.geometry, weight)
    if branch is None or (margins := _margins(branch.geometry, layer.geometry)) is None:
        return False
    weight, bias = weight + F.pad(branch.weight, margins), bias + branch.bias
    if not fits(weight.abs().amax((1, 2, 3)), torch.ones_like(bias), bias, layer.dtype):
        return False
    layer.set_weights(weight, bias)
    layer.sparsity = 1 - int(torch.count_nonzero(weight)) / weight.numel()
    layer.pattern = pattern_of(weight)
    note_fusion(layer, other, "branches")
    layer.fused_with += absorbed.fused_with if absorbed else []
    first = add.all_input_nodes[0].meta  # a sum is laid out like its first operand
    layout = {key: first.get(key, False) for key in ("channels_last", NEVER_LAST, NEEDS_PIXELS)}
    node.meta |= {**layout, "weights": (weight, bias), "example": add.meta["example"]}
    aliasing.replace(add, node)
    part.graph.erase_node(other)
    if absorbed:
        delattr(part, str(other.target))
    return True


def _branch(part: TracedPart, node: fx.Node, main: Geometry, like: Tensor) -> _Branch | None:
    if isinstance(layer := layer_of(part, node), FusedLayer) and _is_normed_layer(part, node):
        return _Branch(layer.geometry, *node.meta["weights"])
    affine = batch_norm_affine(part, node) if operation(node) == "batch_norm" else None
    if affine is None or main.in_channels != main.out_channels or node.meta["example"].dim() != 4:
        return None
    scale, shift = (vector.to(like) for vector in affine)
    identity = torch.eye(like.shape[1], device=like.device, dtype=torch.bool).repeat(main.groups, 1)
    geometry = Geometry(main.in_channels, main.out_channels, groups=main.groups)
    return _Branch(geometry, torch.where(identity, scale[:, None], 0)[:, :, None, None], shift)


def _margins(inner: Geometry, outer: Geometry) -> list[int] | None:
    """The taps of `outer` around those of `inner`, as `F.pad` takes them, at every input size."""
    if (inner.stride, inner.groups) != (outer.stride, outer.groups):
        return None
    margins = []
    for axis in (1, 0):
        size, dilation = inner.kernel_size[axis], outer.dilation[axis]
        gaps = [outer.padding[2 * axis + end] - inner.padding[2 * axis + end] for end in (0, 1)]
        is_inside = all(gap >= 0 and gap % dilation == 0 for gap in gaps)
        is_alike = size == 1 or inner.dilation[axis] == dilation
        if not (is_inside and is_alike and sum(gaps) // dilation + size == outer.kernel_size[axis]):
            return None
        margins += [gap // dilation for gap in gaps]
    return margins
