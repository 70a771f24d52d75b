"""Moves a norm or an activation from a concatenation to its operands, if layers can take it."""

from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.ambiguous_layouts import NEEDS_PIXELS, NEVER_LAST
from sparsify.passes.context import Context
from sparsify.passes.fold_norms import batch_norm_affine
from sparsify.passes.fuse_epilogues import as_activation
from sparsify.passes.nodes import (
    constant,
    example,
    joined,
    layer_of,
    replace_constant,
    same_shape_and_dtype,
)
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import operation
from sparsify.runtime.part import TracedPart


def push_through_joins(part: TracedPart, context: Context) -> None:
    aliasing = Aliasing(part)
    for join in list(part.graph.nodes):
        operands = joined(join)
        if not operands or len(set(operands)) < len(operands):
            continue
        if not all(_is_open(part, operand, join, aliasing) for operand in operands):
            continue
        while (reader := aliasing.sole_reader(join)) and same_shape_and_dtype(join, reader):
            is_norm = operation(reader) == "batch_norm" and batch_norm_affine(part, reader)
            if reader.args[:1] != (join,) or not (is_norm or as_activation(reader)):
                break
            _push(part, reader, join)
            aliasing.replace(reader, join)
            if not is_norm:
                break


def _is_open(part: TracedPart, value: fx.Node, join: fx.Node, aliasing: Aliasing) -> bool:
    """Whether only `join` sees `value`, which is a layer's result with no activation yet."""
    reader, out = join, example(join)
    while aliasing.sole_reader(value) is reader and (own := example(value)) is not None:
        if out is None or (own.dim(), own.dtype) != (4, out.dtype):
            break
        if operation(value) != "batch_norm":
            layer = layer_of(part, value)
            return isinstance(layer, FusedLayer) and layer.form == "conv2d"
        value, reader = value.all_input_nodes[0], value
    return False


def _push(part: TracedPart, reader: fx.Node, join: fx.Node) -> None:
    start = 0
    for operand in joined(join):
        like = example(operand)
        assert like is not None
        with part.graph.inserting_before(join):
            own = part.graph.node_copy(reader)
        own.replace_input_with(join, operand)
        # What the reader does to the layout stays with the whole.
        own.meta |= {"example": like, NEVER_LAST: False, NEEDS_PIXELS: False}
        for value in own.all_input_nodes[1:]:
            if (vector := constant(part, value)) is not None:
                replace_constant(part, own, value, vector[start : start + like.shape[1]].clone())
        join.replace_input_with(operand, own)
        start += like.shape[1]
