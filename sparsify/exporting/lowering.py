"""A compiled graph as one that `torch.export` can follow: each stretch with a layer is one op."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.exporting import op
from sparsify.exporting.description import FlatWriter, write_description
from sparsify.exporting.substitutes import SUBSTITUTES, hint
from sparsify.fusion import propose
from sparsify.passes.nodes import layer_of
from sparsify.runtime.operations import FRESH, VIEWS, is_in_place, is_shape_query, operation
from sparsify.runtime.part import TracedPart
from sparsify.runtime.partition import CAPTURABLE, held_by
from sparsify.runtime.python_part import PythonPart
from sparsify.storage.graphs import write_graph
from sparsify.storage.programs import write_programs
from sparsify.storage.values import write_value
from sparsify.support import private
from sparsify.support.storages import axis_order

_ABOUT_LAYOUT = ("is_channels_last", "reaches", "is_contiguous", "stride")


def lower(
    part: TracedPart, python_model: nn.Module | None, uses_cuda_graphs: bool, is_whole: bool
) -> fx.GraphModule:
    """Shares no state with `part`. Its Python parts are those of `python_model`.

    Unless `is_whole`, each layer is an op by itself, and torch sees all that lies between.
    """
    graph, held, sizes = fx.Graph(), dict[str, Any](), _sizes(part.graph)
    values: dict[fx.Node, fx.Node] = {}

    def value_of(node: fx.Node) -> fx.Node:
        """Constants and sizes are computed only where something reads them."""
        if node not in values:
            values[node] = new = graph.node_copy(node, value_of)
            new.meta = {}
            if node.op in ("get_attr", "call_module") and node.target not in held:
                held[str(node.target)] = _stand_in(getattr(part, str(node.target)), python_model)
            elif node.op == "call_function":
                new.target = SUBSTITUTES.get(node.target, node.target)
        return values[node]

    def stretch_of(node: fx.Node) -> object:
        is_layer = layer_of(part, node) is not None
        return (is_layer or bool(node.meta.get(CAPTURABLE))) if is_whole else is_layer and node

    steps = (node for node in part.graph.nodes if node.op != "get_attr" and node not in sizes)
    for is_enclosed, group in itertools.groupby(steps, stretch_of):
        nodes = list(group)
        if not (is_enclosed and any(layer_of(part, node) for node in nodes)):
            for node in nodes:
                value_of(node)
            continue
        views = _last_views(nodes, sizes)
        stretch = _Stretch(part, [node for node in nodes if node not in views], sizes)
        name = f"run_{len(held)}"
        held[name] = ExportedRun(stretch, uses_cuda_graphs)
        call = graph.call_module(name, tuple(map(value_of, stretch.inputs)))
        for position, node in enumerate(stretch.outputs):
            values[node] = graph.call_function(operator.getitem, (call, position))
        for node in sorted(views):
            value_of(node)
    return fx.GraphModule(held, graph)


def _sizes(graph: fx.Graph) -> set[fx.Node]:
    """What follows from shapes alone. No op passes these, so each side computes its own."""
    sizes: set[fx.Node] = set()
    for node in graph.nodes:
        is_arithmetic = getattr(node.target, "__module__", "") in ("_operator", "math", "builtins")
        is_derived = is_arithmetic and sizes.issuperset(node.all_input_nodes)
        if is_derived or is_shape_query(node) or operation(node) in _ABOUT_LAYOUT:
            sizes.add(node)
    return sizes


def _last_views(nodes: list[fx.Node], sizes: set[fx.Node]) -> set[fx.Node]:
    """Those that only later code reads. They stay torch's, since an op cannot return a view."""
    views, inside = set[fx.Node](), set(nodes)
    for node in itertools.takewhile(lambda node: not is_in_place(node), reversed(nodes)):
        is_view = operation(node) in VIEWS - {"restore", "einsum"}
        if is_view and inside.isdisjoint(_readers(node, sizes)):
            views.add(node)
            inside.remove(node)
    return views


def _readers(node: fx.Node, sizes: set[fx.Node]) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user, sizes) if user in sizes else (user,)


class _Stretch:
    """Consecutive nodes as a part of their own, which shares their layers."""

    def __init__(self, whole: TracedPart, nodes: Sequence[fx.Node], sizes: set[fx.Node]) -> None:
        inside, read = set(nodes), dict[fx.Node, None]()
        waiting = list(nodes)
        for node in waiting:
            for value in (v for v in node.all_input_nodes if v not in inside and v not in read):
                read[value] = None
                waiting += [value] if value in sizes else []
        self.inputs = [node for node in read if node not in sizes and node.op != "get_attr"]
        self.outputs = [node for node in nodes if not inside.issuperset(_readers(node, sizes))]

        graph = fx.Graph()
        self.copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(self.inputs)}
        for node in {_owner(node, inside) for node in nodes if is_in_place(node)} & read.keys():
            self.copies[node] = graph.call_method("clone", (self.copies[node],))
            self.copies[node].meta[CAPTURABLE] = True
        for node in sorted((inside | read.keys()) - set(self.inputs)):
            self.copies[node] = graph.node_copy(node, self.copies.__getitem__)
        graph.output(tuple(self.copies[node] for node in self.outputs))
        self.whole, self.part = whole, TracedPart(held_by(whole, graph), graph)
        self.part.device = whole.device

    def programs(self) -> list[dict[str, Any]]:
        """The whole part's, less what reaches outside."""
        own = {node: number for number, node in enumerate(self.part.graph.nodes)}
        numbers = {old: own[new] for old, new in self.copies.items() if old not in self.inputs}
        possible = {frozenset(own[node] for node in p.nodes) for p in propose(self.part)}
        entries = write_programs(self.whole, numbers)
        for entry in entries:
            entry["groups"] = [g for g in entry["groups"] if frozenset(g["nodes"]) in possible]
        return entries


def _owner(node: fx.Node, inside: set[fx.Node]) -> fx.Node:
    """The node whose memory `node` may share, as far back as the stretch's inputs."""
    while node in inside and node.op != "call_module" and node.all_input_nodes:
        if operation(node) in FRESH and not is_in_place(node):
            break
        node = node.all_input_nodes[0]
    return node


class ExportedRun(nn.Module):
    """One op. Its logical weights are the program's state, once it has an owner for them."""

    def __init__(self, stretch: _Stretch, uses_cuda_graphs: bool) -> None:
        super().__init__()
        part, convention = stretch.part, stretch.whole.convention
        assert convention is not None
        writer = FlatWriter(part.device)
        self._document = {
            "nodes": write_graph(part, writer),
            "tensors": writer.index,
            "schedules": stretch.programs(),
            "autocast": write_value(convention.autocast, part.device),
            "cuda_graphs": uses_cuda_graphs,
        }
        self._orders = functools.partial(_orders, part.run_graph)
        self._weights = writer.buffers()

    def hand_weights_to(self, owner: nn.Module) -> None:
        """The outermost module, since each step of a buffer's path costs the host a lookup."""
        number = len(owner._buffers)
        names = [f"weights_{number + position}" for position in range(len(self._weights))]
        for name, buffer in zip(names, self._weights, strict=True):
            owner.register_buffer(name, buffer)
        self._weights, self._fetch = [], lambda: [getattr(owner, name) for name in names]

    def forward(self, *inputs: Tensor) -> Any:
        text = write_description({**self._document, "orders": self._orders(inputs)})
        return op.run(list(inputs), self._fetch(), text)


def _orders(run: Callable[..., Any], fakes: Sequence[Tensor]) -> list[Sequence[int]]:
    """Of each result's axes in memory, for real inputs like these."""
    forms = [([*map(hint, x.shape)], [*map(hint, x.stride())], x.dtype, x.device) for x in fakes]
    with private.without_dispatch_modes(), private.without_torch_function():
        zeros = (torch.empty_strided(*f[:2], dtype=f[2], device=f[3]).fill_(0) for f in forms)
        results = run(*zeros)
        # torch's operations would constrain the batch to reason about strides that hold it.
        orders = (() if x.is_contiguous() else axis_order(x) for x in results)
        return [order if order[:1] == (0,) else () for order in orders]


def _stand_in(original: Any, python_model: nn.Module | None) -> Any:
    if isinstance(original, PythonPart):
        assert python_model is not None
        module = python_model.get_submodule(original.path)
        return PythonPart(original.path, module, original.arguments, original.result)
    return original.detach().clone() if isinstance(original, Tensor) else copy.deepcopy(original)
