"""Removes dropout that is switched off, which returns the very tensor that it is given."""

from sparsify.passes.context import Context
from sparsify.passes.nodes import arguments
from sparsify.runtime.operations import operation
from sparsify.runtime.part import TracedPart


def drop_identities(part: TracedPart, context: Context) -> None:
    for node in list(part.graph.nodes):
        if operation(node).removeprefix("feature_").removeprefix("alpha_").startswith("dropout"):
            call = arguments(node, input=None, p=0.5, training=True, inplace=False)
            if call is not None and (call["training"] is False or call["p"] == 0):
                node.replace_all_uses_with(call["input"])
                part.graph.erase_node(node)
