"""Drops a slice that takes every channel, where the weights before it fix their number."""

from torch import fx

from sparsify.passes.context import Context
from sparsify.passes.nodes import example, joined, layer_of
from sparsify.passes.views import slices_channels
from sparsify.runtime.operations import operation
from sparsify.runtime.part import TracedPart


def drop_whole_slices(part: TracedPart, context: Context) -> None:
    for node in list(part.graph.nodes):
        if operation(node) not in ("getitem", "narrow") or len(node.all_input_nodes) != 1:
            continue
        (x,), out = node.all_input_nodes, example(node)
        whole = example(x)
        is_whole = whole is not None and out is not None and whole.shape == out.shape
        if is_whole and slices_channels(node) and _has_fixed_width(part, x):
            node.replace_all_uses_with(x)
            part.graph.erase_node(node)


def _has_fixed_width(part: TracedPart, node: fx.Node) -> bool:
    if layer := layer_of(part, node):
        return layer.form == "conv2d"
    return bool(joined(node)) and all(_has_fixed_width(part, value) for value in joined(node))
