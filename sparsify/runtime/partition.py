"""Splits a graph into runs that are played as one, and the nodes between them."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from sparsify.runtime.operations import is_in_place
from sparsify.runtime.replay import Lanes, Replayed

CAPTURABLE = "capturable"  # the key in a node's meta


def with_replays(module: fx.GraphModule, lanes: Lanes) -> fx.GraphModule:
    """A copy of `module` that shares its layers, with each long enough run as one `Replayed`."""
    return with_runs(
        module,
        lambda node: bool(node.meta.get(CAPTURABLE)),
        lambda run: any(node.op == "call_module" for node in run),
        lambda body: Replayed(body.forward, lanes, _boxed(body), _steps(body)),
    )


def _steps(body: fx.GraphModule) -> int:
    return sum(node.op.startswith("call_") for node in body.graph.nodes)


def _boxed(body: fx.GraphModule) -> Callable[[list[Any]], Any]:
    """Takes its inputs out of a list, so that each is freed after its last use."""
    graph = fx.Graph()
    given = graph.placeholder("given")
    inputs = body.graph.find_nodes(op="placeholder")
    values = {node: graph.call_method("pop", (given, 0)) for node in inputs}
    graph.output(graph.graph_copy(body.graph, values))
    return fx.GraphModule(held_by(body), graph).forward


def with_runs(
    module: fx.GraphModule,
    is_member: Callable[[fx.Node], bool],
    is_worth_it: Callable[[list[fx.Node]], bool],
    player: Callable[[fx.GraphModule], nn.Module],
) -> fx.GraphModule:
    """A copy of `module` that shares its layers, in which a `player` stands for each run."""
    attributes = held_by(module)
    graph = fx.Graph()
    values: dict[fx.Node, fx.Node] = {}
    steps = [node for node in module.graph.nodes if node.op != "get_attr"]
    for are_members, group in itertools.groupby(steps, is_member):
        run = list(group)
        if not (are_members and is_worth_it(run)):
            for node in run:
                values[node] = graph.node_copy(node, resolver(graph, values))
            continue
        inside = set(run)
        read = dict.fromkeys(source for node in run for source in node.all_input_nodes)
        inputs = [node for node in read if node not in inside and node.op != "get_attr"]
        outputs = [node for node in run if any(user not in inside for user in node.users)]
        name = f"_run_{len(attributes)}"
        attributes[name] = player(extract(module, run, inputs, outputs))
        call = graph.call_module(name, tuple(values[node] for node in inputs))
        for position, node in enumerate(outputs):
            values[node] = graph.call_function(operator.getitem, (call, position))
    return fx.GraphModule(attributes, graph)


def held_by(module: fx.GraphModule, graph: fx.Graph | None = None) -> dict[str, Any]:
    """The layers and constants that the module's graph, or another, names."""
    return {
        str(node.target): getattr(module, str(node.target))
        for node in (module.graph if graph is None else graph).nodes
        if node.op in ("get_attr", "call_module")
    }


def extract(
    module: fx.GraphModule,
    nodes: Sequence[fx.Node],
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
) -> fx.GraphModule:
    """Some of `module`'s nodes as a module of their own, which returns a tuple."""
    graph = fx.Graph()
    values = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in nodes:
        values[node] = graph.node_copy(node, resolver(graph, values))
    graph.output(tuple(values[node] for node in outputs))
    return fx.GraphModule(held_by(module, graph), graph)


def resolver(graph: fx.Graph, values: dict[fx.Node, fx.Node]) -> Callable[[fx.Node], fx.Node]:
    """Constants are fetched again wherever they are read, so they are never copied as inputs."""
    return lambda node: graph.node_copy(node) if node.op == "get_attr" else values[node]


def has_effects(node: fx.Node) -> bool:
    """It writes to memory, draws random numbers, waits, or runs Python: nothing may pass it."""
    if node.op in ("get_attr", "placeholder"):
        return False
    return not node.meta.get(CAPTURABLE) or is_in_place(node) or bool(node.meta.get("writes_all"))


def between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    """Both ends included."""
    nodes = [first]
    while nodes[-1] is not last:
        nodes.append(nodes[-1].next)
    return nodes
