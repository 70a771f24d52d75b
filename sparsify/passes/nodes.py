"""Small questions about nodes."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.runtime.layers import CompiledLayer
from sparsify.runtime.naming import free_name
from sparsify.runtime.operations import JOINS, operation
from sparsify.runtime.part import TracedPart

# In a layer's meta until `split_phases`, while its geometry only names its channels and taps.
TRANSPOSITION = "transposition"


def arguments(node: fx.Node, /, **defaults: Any) -> dict[str, Any] | None:
    """The call's arguments by the names in `defaults`, or None if it has others."""
    if len(node.args) > len(defaults) or not node.kwargs.keys() <= defaults.keys():
        return None
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def constant(part: TracedPart, value: Any) -> Tensor | None:
    is_constant = isinstance(value, fx.Node) and value.op == "get_attr"
    # A loaded graph has no examples, and holds only plain tensors.
    if is_constant and value.meta.get("example", True) is not None:
        return getattr(part, str(value.target))
    return None


def add_constant(part: TracedPart, reader: fx.Node, tensor: Tensor, like: fx.Node) -> fx.Node:
    """A node for `tensor`, just before `reader`, with the meta of the constant that it is from."""
    name = free_name(f"{reader.name}_constant", lambda taken: hasattr(part, taken))
    part.register_buffer(name, tensor.detach())
    with part.graph.inserting_before(reader):
        node = part.graph.get_attr(name)
    node.meta = {**like.meta, "example": torch.empty_like(tensor, device="meta")}
    return node


def replace_constant(part: TracedPart, reader: fx.Node, old: fx.Node, tensor: Tensor) -> None:
    reader.replace_input_with(old, add_constant(part, reader, tensor, old))


def example(value: Any) -> Tensor | None:
    """A meta tensor like the value that the source model has here."""
    return value.meta.get("example") if isinstance(value, fx.Node) else None


def same_shape_and_dtype(first: Any, second: Any) -> bool:
    a, b = example(first), example(second)
    return a is not None and b is not None and (a.shape, a.dtype) == (b.shape, b.dtype)


def same_strides(first: Any, second: Any) -> bool:
    """Of two values of one shape, along the axes that have more than one element."""
    a, b = example(first), example(second)
    if a is None or b is None:
        return False
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def integers(value: Any, count: int) -> tuple[Any, ...] | None:
    """`count` constant integers, as torch expands a stride or a padding, or None."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    values = values * count if len(values) == 1 else values
    return values if len(values) == count and all(type(v) is int for v in values) else None


def joined(node: fx.Node) -> list[fx.Node]:
    """What `node` concatenates along the channels of images, if anything."""
    call = arguments(node, tensors=None, dim=0) if operation(node) in JOINS else None
    if call is None or call["dim"] not in (1, -3) or not isinstance(call["tensors"], list | tuple):
        return []
    return list(call["tensors"])


def run_node(node: fx.Node, operand: Callable[[fx.Node], Any]) -> Any:
    """A function or a method, on what `operand` gives for each of its inputs."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def evaluate(value: Any, known: dict[fx.Node, Any], through: Container[fx.Node] = ()) -> Any:
    """From the `known` values, by sizes and the nodes in `through`; or raises `LookupError`."""

    def operand(node: fx.Node) -> Any:
        if node not in known and (node in through or node.meta["from_shapes"]):
            known[node] = run_node(node, operand)
        return known[node]

    return fx.map_arg(value, operand)


def layer_of(part: TracedPart, node: Any) -> CompiledLayer | None:
    is_call = isinstance(node, fx.Node) and node.op == "call_module"
    module = part._modules[str(node.target)] if is_call else None
    return module if isinstance(module, CompiledLayer) else None


def note_fusion(layer: CompiledLayer, reader: fx.Node, operation: str) -> None:
    """Records, for the report, that the layer has taken on the work of `reader`."""
    module = reader.meta["module"]
    is_ancestor = not module or f"{layer.name}.".startswith(f"{module}.")
    if not is_ancestor and module not in layer.fused_with:
        layer.fused_with.append(module)
    if operation not in layer.fused_operations:
        layer.fused_operations.append(operation)
