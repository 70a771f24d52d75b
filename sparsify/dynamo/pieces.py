"""A run of dynamo's nodes as a graph of its own, and as a model that `compile` can take."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.dynamo.roles import Role, value_of


@dataclass(frozen=True)
class Piece:
    """Its graph takes the weights, then the inputs, and returns a tuple."""

    nodes: list[fx.Node]  # with those that compute its constants
    weights: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    sizes: dict[fx.Node, tuple[fx.Node, int]]  # numbers that are an input's size along an axis

    @staticmethod
    def of(run: list[fx.Node], outputs: list[fx.Node], roles: dict[fx.Node, Role]) -> "Piece":
        inside = {*run, *constants_behind(run, roles)}
        ordered = [node for node in roles if node in inside]
        read = dict.fromkeys(value for node in ordered for value in node.all_input_nodes)
        # The batch is taken to be the first input's leading size.
        given = sorted((node for node in read if node not in inside), key=lambda n: -_rank(n))
        sizes = {node: axis for node in given if (axis := _axis_of(node, given))}
        return Piece(
            [node for node in ordered if node.op != "placeholder"],
            [node for node in ordered if node.op == "placeholder"],
            [node for node in given if node not in sizes],
            outputs,
            sizes,
        )

    @property
    def has_dynamic_batch(self) -> bool:
        first = self.inputs[0]
        return _rank(first) > 0 and not isinstance(value_of(first).shape[0], int)

    def as_function(self) -> Callable[..., tuple[Any, ...]]:
        graph = fx.Graph()
        values = {node: graph.placeholder(f"weight_{i}") for i, node in enumerate(self.weights)}
        self._fill(graph, values, lambda node: graph.node_copy(node, values.__getitem__))
        return fx.GraphModule({}, graph).forward

    def as_model(self, weights: Sequence[Tensor]) -> nn.Module:
        """Each operation is a child with its node's name, which the report then shows."""
        graph, model = fx.Graph(), nn.Module()
        values: dict[fx.Node, fx.Node] = {}

        def place(node: fx.Node) -> fx.Node:
            if node.op == "placeholder":
                name = f"weight_{len(model._buffers)}"
                model.register_buffer(name, weights[self.weights.index(node)])
                return graph.get_attr(name)
            if not any(_rank(value) >= 0 for value in node.all_input_nodes):
                # The tracer sees sizes reach `torch.zeros` only if it is looked up by name.
                return graph.node_copy(node, values.__getitem__)
            model.add_module(child_name(node), _Operation(node))
            return graph.call_module(child_name(node), tuple(map(values.get, node.all_input_nodes)))

        self._fill(graph, values, place)
        return fx.GraphModule(model, graph).eval()

    def _fill(
        self, graph: fx.Graph, values: dict[fx.Node, fx.Node], place: Callable[[fx.Node], fx.Node]
    ) -> None:
        values.update({node: graph.placeholder(f"input_{i}") for i, node in enumerate(self.inputs)})
        for node, (tensor, axis) in self.sizes.items():
            values[node] = graph.call_method("size", (values[tensor], axis))
        for node in (*self.weights, *self.nodes):
            if node not in values:
                values[node] = place(node)
        graph.output(tuple(values[node] for node in self.outputs))


class _Operation(nn.Module):
    """One node. If it cannot be traced, it alone stays Python."""

    def __init__(self, node: fx.Node) -> None:
        super().__init__()
        target, call, inputs = node.target, (node.args, node.kwargs), node.all_input_nodes

        def run(operands: Sequence[Any]) -> Any:
            values = dict(zip(inputs, operands, strict=True))
            args, kwargs = fx.map_arg(call, values.__getitem__)
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)

        self.run = run  # as a function, which copies of the model share

    def forward(self, *operands: Any) -> Any:
        return self.run(operands)


def child_name(node: fx.Node) -> str:
    return f"node_{node.name}"


def constants_behind(nodes: Iterable[fx.Node], roles: dict[fx.Node, Role]) -> list[fx.Node]:
    """The constants that `nodes` read, and all that those are computed from, nearest first."""
    found: dict[fx.Node, None] = {}
    readers = list(nodes)
    for reader in readers:
        for value in reader.all_input_nodes:
            if roles.get(value) is Role.CONSTANT and value not in found:
                found[value] = None
                readers.append(value)
    return list(found)


def _rank(node: fx.Node) -> int:
    return value.dim() if isinstance(value := value_of(node), Tensor) else -1


def _axis_of(number: fx.Node, given: list[fx.Node]) -> tuple[fx.Node, int] | None:
    if not isinstance(value := value_of(number), torch.SymInt):
        return None
    axes = ((node, axis) for node in given for axis in range(_rank(node)))
    for node, axis in axes:
        size = value_of(node).shape[axis]
        if isinstance(size, torch.SymInt) and size.node.expr == value.node.expr:
            return node, axis
    return None
