"""Turns each transposed convolution into layers for its phases, and their interleaving.

Until here it is one layer with the source's taps, so that norms, activations and dead channels
treat it as any other.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.ir.phases import Piece, Transposition
from sparsify.kernels.triton.launch import ceil_div
from sparsify.passes.ambiguous_layouts import NEEDS_PIXELS, NEVER_LAST
from sparsify.passes.any_layout import FREE
from sparsify.passes.context import Context
from sparsify.passes.nodes import TRANSPOSITION, example
from sparsify.runtime.functions import interleave, is_channels_last, strided_as
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.naming import free_name
from sparsify.runtime.part import TracedPart

_INHERITED = (
    *("activation", "has_residual", "sparsity", "fused_with", "fused_operations"),
    *("removed_channels", "removed_filters", "is_reordered", "pattern"),
)


def split_phases(part: TracedPart, context: Context) -> None:
    for node, layer in list(part.layers()):
        if (transposition := node.meta.pop(TRANSPOSITION, None)) is None:
            continue
        assert isinstance(layer, FusedLayer)
        layers = [_layer_for(piece, layer) for piece in transposition.pieces]
        if transposition.stride == (1, 1) and not any(transposition.crop):
            part.add_module(str(node.target), layers[0])
            continue
        delattr(part, str(node.target))
        with part.graph.inserting_before(node):
            node.replace_all_uses_with(_interleaved(part, node, layers, transposition, context))
        part.graph.erase_node(node)


def _layer_for(piece: Piece, whole: FusedLayer) -> FusedLayer:
    count, source = piece.phases.count, whole.geometry
    channels = {"in_channels": source.in_channels, "out_channels": count * source.out_channels}
    geometry = replace(piece.window, **channels, groups=source.groups)  # type: ignore[arg-type]
    layer = FusedLayer(whole.name, whole.form, whole.dtype, geometry, whole.autocast)
    for name in _INHERITED:
        setattr(layer, name, getattr(whole, name))
    layer.phases = piece.phases
    bias = None if whole.bias is None else whole.bias.repeat(count)
    border = None if whole.border is None else piece.filters(whole.border)
    if border is not None and not any(geometry.padding):
        bias, border = border.sum((1, 2, 3)) + (0 if bias is None else bias), None
    layer.border = border
    layer.set_weights(piece.filters(whole.weight), bias)
    return layer


def _interleaved(
    part: TracedPart,
    node: fx.Node,
    layers: list[FusedLayer],
    transposition: Transposition,
    context: Context,
) -> fx.Node:
    graph, out = part.graph, example(node)
    assert out is not None
    axes = out.dim() - 2
    stride, crop = transposition.stride[-axes:], list[Any](transposition.crop[-2 * axes :])
    sides = zip(out.shape[2:], stride, crop[::2], crop[1::2], strict=True)
    size = [ceil_div(length + before + after, s) for length, s, before, after in sides]
    given = node.meta["output_padding"]
    for axis, extra in enumerate(given if isinstance(given, list | tuple) else ()):
        if isinstance(extra, fx.Node):
            most = crop[2 * axis + 1] + stride[axis] - 1
            crop[2 * axis + 1] = graph.call_function(operator.sub, (most, extra))
            crop[2 * axis + 1].meta = {**extra.meta, "value": most - extra.meta["value"]}

    def annotated(new: fx.Node, channels: int) -> fx.Node:
        like: Tensor = out.new_empty((len(out), channels, *size))
        if out.dim() == 4 and is_channels_last(out):
            like = strided_as(like, channels_last=True)
        new.meta = {
            **node.meta,
            "example": like,
            FREE: True,
            NEVER_LAST: False,
            NEEDS_PIXELS: False,
        }
        return new

    calls = []
    for layer in layers:
        target = free_name(layer.name, lambda taken: hasattr(part, taken), context.source_names)
        part.add_module(target, layer)
        call = graph.create_node("call_module", target, node.args, name=target)
        calls.append(annotated(call, layer.geometry.out_channels))
    phases = calls[0]
    if len(calls) > 1:
        channels = sum(layer.geometry.out_channels for layer in layers)
        phases = annotated(graph.call_function(torch.cat, (calls, 1)), channels)
    result = graph.call_function(interleave, (phases, stride, tuple(crop)))
    result.meta = {**node.meta, FREE: True}
    return result
