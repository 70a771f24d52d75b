"""What finally runs, as frozen data: the kernels of one graph at one size of input.

The direct runner, the CUDA graph, the CPU's tape, the saved file and the export all take this. The
graph itself is never changed, and is right without it.
"""

import graphlib
import heapq
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import fx

from sparsify.kernels.contract import Choice, Plan
from sparsify.runtime.branches import gather_branches
from sparsify.runtime.flows import FlowGroup
from sparsify.runtime.groups import Group, Ranks
from sparsify.runtime.joins import Assembly
from sparsify.runtime.partition import CAPTURABLE, extract, held_by, resolver, with_replays
from sparsify.runtime.replay import Lanes
from sparsify.runtime.taping import with_tapes

Size = tuple[int, int]  # of the first input: its leading size, and the elements of each row
ANY_SIZE = (1, 1)  # for a graph with one program, which is the nearest to every size


@dataclass(frozen=True)
class FusedStep:
    """Nodes that run as one kernel."""

    nodes: frozenset[fx.Node]
    arguments: tuple[fx.Node, ...]  # the region's inputs, and then all else that the nodes read
    outputs: tuple[fx.Node, ...]
    ranks: Ranks
    plan: Plan


@dataclass(frozen=True)
class FlowStep:
    """Nodes between the layers, whose kernels are generated for each shape that they meet."""

    nodes: frozenset[fx.Node]
    arguments: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    choice: Choice
    free: tuple[int, ...]  # of the outputs, those that may have any strides


class Span(NamedTuple):
    """A concatenation, as some of a join's operands."""

    node: fx.Node
    first: int
    length: int


@dataclass(frozen=True)
class Join:
    """A buffer that holds values side by side, some of which are written straight into it."""

    operands: tuple[fx.Node, ...]
    widths: tuple[int, ...]  # each one's channels
    in_place: tuple[int, ...]  # positions among them
    spans: tuple[Span, ...]  # the first is the whole


@dataclass(frozen=True)
class Program:
    """A node that is in no fused step runs by itself: a layer by its own plan for the size."""

    size: Size
    fused: tuple[FusedStep, ...] = ()
    joins: tuple[Join, ...] = ()
    side_by_side: bool = False
    flows: tuple[FlowStep, ...] = ()

    @staticmethod
    def of(size: Size, steps: Sequence[FusedStep | FlowStep]) -> "Program":
        fused = tuple(step for step in steps if isinstance(step, FusedStep))
        return Program(size, fused, flows=tuple(s for s in steps if isinstance(s, FlowStep)))

    @property
    def is_plain(self) -> bool:
        return self == Program(self.size)

    @property
    def steps(self) -> tuple[FusedStep | FlowStep, ...]:
        return (*self.fused, *self.flows)

    @property
    def writable(self) -> dict[fx.Node, bool]:
        """For each node of a step: whether a kernel could write its value into a join."""
        wanted = {step.outputs[0] for step in self.fused}
        wanted |= {step.outputs[position] for step in self.flows for position in step.free}
        return {node: node in wanted for step in self.steps for node in step.nodes}

    def module(self, part: fx.GraphModule, device: torch.device) -> fx.GraphModule:
        """Launches the steps one by one. It shares `part`'s layers."""
        builder = _Builder(part, self.joins, device)
        for step in in_order(part.graph, self.steps):
            if isinstance(step, fx.Node):
                builder.add_node(step)
            else:
                builder.add_fused(step)
        module = fx.GraphModule(builder.held, builder.graph)
        if self.side_by_side:
            gather_branches(module)
        return module

    def runner(
        self, part: fx.GraphModule, device: torch.device, lanes: Lanes | None
    ) -> Callable[..., Any]:
        """Plays runs of steps from tapes on a CPU, and with `lanes`, from CUDA graphs."""
        module = self.module(part, device)
        if lanes is not None:
            module = with_replays(module, lanes)
        elif device.type == "cpu":
            module = with_tapes(module, self.size[0])
        return module.forward


class _HasNodes(Protocol):
    @property
    def nodes(self) -> frozenset[fx.Node]: ...


_Group = TypeVar("_Group", bound=_HasNodes)


def in_order(graph: fx.Graph, proposals: Iterable[_Group]) -> list[fx.Node | _Group]:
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
    def __init__(self, part: fx.GraphModule, joins: Sequence[Join], device: torch.device) -> None:
        self.graph = fx.Graph()
        self.held: dict[str, Any] = held_by(part)
        self._part, self._device = part, device
        self._values: dict[fx.Node, fx.Node] = {}
        self._resolve = resolver(self.graph, self._values)
        self._places = {j.operands[i]: (j, i) for j in joins for i in j.in_place}
        self._spans = {span.node: (join, span) for join in joins for span in join.spans}
        self._assemblies: dict[Join, fx.Node] = {}
        self._last_joined: dict[Join, fx.Node] = {}

    def add_node(self, node: fx.Node) -> None:
        if node in self._spans:
            join, (_, first, length) = self._spans[node]
            operands = list(map(self._resolve, join.operands[first : first + length]))
            call = self._assembly(join), first, operands, self._last_joined.get(join)
            self._values[node] = self._last_joined[join] = self._emit("call_method", "join", *call)
        elif node.op != "get_attr":
            slot = self._slot(node)
            self._values[node] = copy = self.graph.node_copy(node, self._resolve)
            if slot:
                copy.kwargs = {"into": slot}

    def add_fused(self, step: FusedStep | FlowStep) -> None:
        name = f"_group_{len(self.held)}"
        body = extract(self._part, sorted(step.nodes), step.arguments, step.outputs)
        into: Any
        if isinstance(step, FlowStep):
            self.held[name] = FlowGroup(step.choice, body, step.free, self._device)
            into = list(map(self._slot, step.outputs))
        else:
            self.held[name] = Group(step.plan, step.ranks, body.forward)
            into = self._slot(step.outputs[0])
        call = self._emit("call_module", name, *map(self._resolve, step.arguments), into=into)
        for position, node in enumerate(step.outputs):
            self._values[node] = self._emit("call_function", operator.getitem, call, position)

    def _assembly(self, join: Join) -> fx.Node:
        if join not in self._assemblies:
            self._assemblies[join] = self._emit(
                "call_function", Assembly, join.widths, self._device
            )
        return self._assemblies[join]

    def _slot(self, node: fx.Node) -> fx.Node | None:
        if node not in self._places:
            return None
        join, index = self._places[node]
        return self._emit("call_method", "slot", self._assembly(join), index)

    def _emit(self, op: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.create_node(op, target, args, kwargs)
        node.meta[CAPTURABLE] = True
        return node
