"""Notes which nodes a CUDA graph can replay, and whether the graph changes anything outside."""

from typing import Any

from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.nodes import example, region_of
from sparsify.runtime.module import CompiledModule
from sparsify.runtime.operations import may_be_captured, operation
from sparsify.runtime.partition import CAPTURABLE


def mark_effects(part: CompiledModule, context: Context) -> None:
    part.is_pure = not Aliasing(part).has_outside_effects()
    for node in part.graph.nodes:
        node.meta[CAPTURABLE] = region_of(part, node) is not None or _is_capturable(node)


def _is_capturable(node: fx.Node) -> bool:
    if node.meta.get("from_shapes"):
        return True
    name = operation(node)
    if not may_be_captured(node) or name == "assume":
        return False
    if name in ("getitem", "setitem") and not _is_basic_index(node.args[1]):
        return False  # masks wait for the device, and lists are copied from the host
    tensors = [value for value in (node, *node.all_input_nodes) if example(value) is not None]
    return all(value.meta["on_device"] for value in tensors)


def _is_basic_index(index: Any) -> bool:
    if isinstance(index, tuple):
        return all(_is_basic_index(item) for item in index)
    if isinstance(index, slice):
        return _is_basic_index((index.start, index.stop, index.step))
    return (
        bool(index.meta.get("from_shapes"))
        if isinstance(index, fx.Node)
        else not isinstance(index, list)
    )
