"""Notes which nodes a CUDA graph can replay, and whether the graph changes anything outside."""

from dataclasses import replace

from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.nodes import example, layer_of
from sparsify.passes.views import is_basic_index
from sparsify.runtime.operations import is_in_place, may_be_captured, operation
from sparsify.runtime.part import TracedPart
from sparsify.runtime.partition import CAPTURABLE


def mark_effects(part: TracedPart, context: Context) -> None:
    aliasing = Aliasing(part)
    part.is_pure = not aliasing.has_outside_effects()
    writers = (
        n
        for n in part.graph.nodes
        if n.op != "call_module" and (is_in_place(n) or n.meta.get("writes_all"))
    )
    part.may_restart = not any(map(aliasing.is_outside, writers))
    for node in part.graph.nodes:
        # A replay works on copies of its inputs, so it cannot write to them.
        is_capturable = layer_of(part, node) is not None or _is_capturable(node)
        node.meta[CAPTURABLE] = is_capturable and not (
            is_in_place(node) and aliasing.is_outside(node)
        )
    assert part.convention is not None
    if (
        context.dtype
        or part.convention.autocast
        or any(_mixes_dtypes(part, n) for n, _ in part.layers())
    ):
        part.convention = replace(part.convention, fixes_dtypes=True)


def _mixes_dtypes(part: TracedPart, node: fx.Node) -> bool:
    """Whether, under autocast, the source would promote what this layer has absorbed."""
    layer = layer_of(part, node)
    from_outside = (value for value in node.args[1:] if layer_of(part, value) is None)
    is_pooled = all(isinstance(v, fx.Node) and operation(v) == "max_pool" for v in from_outside)
    return layer is not None and ("affine" in layer.fused_operations or not is_pooled)


def _is_capturable(node: fx.Node) -> bool:
    # Such as the tuple that a Python part returns, which a replay could not copy.
    for value in node.all_input_nodes:
        if example(value) is None and not (value.meta.get(CAPTURABLE) or value.meta["from_shapes"]):
            return False
    if node.meta.get("from_shapes"):
        return True
    name = operation(node)
    if not may_be_captured(node) or name == "assume":
        return False
    if name in ("getitem", "setitem") and not is_basic_index(node.args[1]):
        return False  # masks wait for the device, and lists are copied from the host
    tensors = [value for value in (node, *node.all_input_nodes) if example(value) is not None]
    return all(value.meta["on_device"] for value in tensors)
