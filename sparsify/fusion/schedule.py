"""How a graph runs at one size of input, and the twin of the graph that runs so."""

import graphlib
import heapq
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from sparsify.fusion.branches import gather_branches
from sparsify.fusion.joins import Join, joined
from sparsify.fusion.proposal import Proposal
from sparsify.runtime.groups import Group, GroupPlan
from sparsify.runtime.joins import Assembly
from sparsify.runtime.part import TracedPart
from sparsify.runtime.partition import CAPTURABLE, held_by, resolver


@dataclass(frozen=True)
class Schedule:
    groups: tuple[tuple[Proposal, GroupPlan], ...] = ()
    joins: tuple[Join, ...] = ()
    side_by_side: bool = False
    is_replayed: bool = True  # False where copying into and out of a CUDA graph costs too much

    def twin(self, part: TracedPart) -> fx.GraphModule:
        """Shares `part`'s layers."""
        builder = _Builder(part, self.joins)
        plans = dict(self.groups)
        for unit in in_order(part.graph, plans):
            if isinstance(unit, Proposal):
                builder.add_group(unit, plans[unit])
            else:
                builder.add_node(unit)
        twin = fx.GraphModule(builder.held, builder.graph)
        if self.side_by_side:
            gather_branches(twin)
        return twin


def in_order(graph: fx.Graph, proposals: Iterable[Proposal]) -> list[fx.Node | Proposal]:
    """Each group at its last node's place, and what needs it after it. May raise `CycleError`."""
    nodes = list(graph.nodes)
    number = {node: index for index, node in enumerate(nodes)}
    groups = {number[max(proposal.nodes)]: proposal for proposal in proposals}
    place = number | {node: last for last, proposal in groups.items() for node in proposal.nodes}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for node in nodes:
        sorter.add(place[node], *{place[value] for value in node.all_input_nodes} - {place[node]})
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return [groups.get(index, nodes[index]) for index in order]


class _Builder:
    def __init__(self, part: TracedPart, joins: Sequence[Join]) -> None:
        self.graph = fx.Graph()
        self.held: dict[str, Any] = held_by(part)
        self._device = part.device
        self._values: dict[fx.Node, fx.Node] = {}
        self._resolve = resolver(self.graph, self._values)
        self._places = {joined(j.node)[i]: (j, i) for j in joins for i in j.in_place}
        self._assemblies: dict[fx.Node, fx.Node] = {}

    def add_node(self, node: fx.Node) -> None:
        if node in self._assemblies:
            operands = [self._resolve(operand) for operand in joined(node)]
            self._values[node] = self._emit("call_method", "join", self._assemblies[node], operands)
        elif node.op != "get_attr":
            into = self._destination(node)
            self._values[node] = copy = self.graph.node_copy(node, self._resolve)
            if into:
                copy.kwargs = into

    def add_group(self, proposal: Proposal, plan: GroupPlan) -> None:
        name = f"_group_{len(self.held)}"
        self.held[name] = Group(plan, proposal.ranks, proposal.apart())
        into = self._destination(proposal.outputs[0])
        call = self._emit("call_module", name, *map(self._resolve, proposal.arguments), **into)
        for position, node in enumerate(proposal.outputs):
            self._values[node] = self._emit("call_function", operator.getitem, call, position)

    def _destination(self, node: fx.Node) -> dict[str, Any]:
        if node not in self._places:
            return {}
        join, index = self._places[node]
        if join.node not in self._assemblies:
            assembly = self._emit("call_function", Assembly, join.widths, self._device)
            self._assemblies[join.node] = assembly
        return {"into": self._emit("call_method", "slot", self._assemblies[join.node], index)}

    def _emit(self, op: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.create_node(op, target, args, kwargs)
        node.meta[CAPTURABLE] = True
        return node
