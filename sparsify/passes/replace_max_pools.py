"""Swaps torch's max-pool for sparsify's, which is fast in the layouts that kernels write."""

from sparsify.passes.context import Context
from sparsify.passes.nodes import arguments, integers
from sparsify.runtime.functions import max_pool
from sparsify.runtime.operations import operation
from sparsify.runtime.part import TracedPart


def replace_max_pools(part: TracedPart, context: Context) -> None:
    window = {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1}
    for node in part.graph.nodes:
        if operation(node) != "max_pool2d":
            continue
        call = arguments(node, input=None, **window, ceil_mode=False, return_indices=False)
        if call is None or call["return_indices"] or type(call["ceil_mode"]) is not bool:
            continue
        call["stride"] = call["stride"] or call["kernel_size"]
        pairs = [integers(call[name], 2) for name in window]
        if None not in pairs:
            node.target, node.kwargs = max_pool, {}
            node.args = (call["input"], *pairs, call["ceil_mode"])
