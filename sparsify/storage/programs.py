"""A part's programs, to and from the file. They are hints: the graph is whole without them."""

from collections.abc import Iterator
from typing import Any

from torch import fx

from sparsify.errors import Refusal, why_failed
from sparsify.fusion import propose
from sparsify.fusion.joins import joined
from sparsify.fusion.proposal import Proposal
from sparsify.ir.layer import DTYPE_NAMES
from sparsify.ir.regions import Region, ShapeMismatch, TensorType
from sparsify.kernels.contract import Plan
from sparsify.kernels.layouts import LAYOUTS
from sparsify.kernels.triton.launch import can_launch_on
from sparsify.passes.nodes import layer_of
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.runtime.program import FusedStep, Join, Program, in_order
from sparsify.storage.choices import NO_FUSED_KERNELS, checked_plan
from sparsify.storage.container import are_whole, require
from sparsify.storage.tensors import held_at

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

_WIDEST_JOINED = 2**20


def write_programs(
    part: TracedPart, numbers: dict[fx.Node, int] | None = None
) -> list[dict[str, Any]]:
    """Of the nodes that have `numbers`: by default, all."""
    numbers = numbers or {node: number for number, node in enumerate(part.graph.nodes)}
    return [
        {
            "size": size,
            "groups": [
                _write_step(step, numbers) for step in program.fused if step.nodes <= numbers.keys()
            ],
            "joins": [
                {"node": numbers[join.node], "widths": join.widths, "in_place": join.in_place}
                for join in program.joins
                if join.node in numbers
            ],
            "side_by_side": program.side_by_side,
            "is_replayed": program.is_replayed,
        }
        for size, program in part.programs.items()
    ]


def _write_step(step: FusedStep, numbers: dict[fx.Node, int]) -> Any:
    plan = step.plan
    return {
        "nodes": sorted(numbers[node] for node in step.nodes),
        "inputs": [[o.shape, DTYPE_NAMES[o.dtype], o.layout] for o in plan.region.inputs],
        "dtype": DTYPE_NAMES[plan.region.out_dtype],
        "kernel": plan.kernel.name,
        "config": plan.config.to_dict(),
    }


def read_programs(part: TracedPart, entries: list[Any], problems: list[str]) -> None:
    """Adds to `problems` the reason for each group whose nodes have to run apart."""
    if not entries:
        return
    if not can_launch_on(part.device):
        problems.append(NO_FUSED_KERNELS.format(part.device))
        return
    nodes = list(part.graph.nodes)
    proposals = {proposal.nodes: proposal for proposal in propose(part)}
    for entry in entries:
        groups: dict[Proposal, Plan] = {}
        for hint in entry["groups"]:
            members = frozenset(held_at(nodes, number, "node") for number in hint["nodes"])
            require(all(members.isdisjoint(p.nodes) for p in groups), "two groups share a node")
            try:
                if members not in proposals:
                    raise Refusal("this version of sparsify does not fuse such nodes")
                groups[proposals[members]] = _follow(proposals[members], hint)
            except Exception as error:
                problems.append(why_failed(hint["kernel"], error))
        in_order(part.graph, groups)
        joins = [_read_join(part, join, nodes, list(groups)) for join in entry["joins"]]
        require(len({join.node for join in joins}) == len(joins), "a join is listed twice")
        require(are_whole(entry["size"], 1) and len(entry["size"]) == 2, "a program has no size")
        size = entry["size"][0], entry["size"][1]
        part.programs[size] = Program(
            size,
            tuple(proposal.as_step(plan) for proposal, plan in groups.items()),
            tuple(join for join in joins if join.in_place),
            bool(entry["side_by_side"]),
            bool(entry["is_replayed"]),
        )


def fused_layers(part: TracedPart) -> Iterator[tuple[str, str]]:
    """The name of each layer in a group, with that of the group's kernel."""
    for program in part.programs.values():
        for step in program.fused:
            layers = filter(None, (layer_of(part, node) for node in step.nodes))
            yield from ((layer.name, step.plan.kernel.name) for layer in layers)


def _follow(proposal: Proposal, hint: dict[str, Any]) -> Plan:
    operands = tuple(
        TensorType(tuple(s), _DTYPES[d], LAYOUTS[order].name) for s, d, order in hint["inputs"]
    )
    dtype, name = _DTYPES[hint["dtype"]], hint["kernel"]
    try:
        region, constants = proposal.describe(operands, dtype)
    except ShapeMismatch:
        raise Refusal(f"{name} was to fuse values that do not fit the layers") from None

    def region_for(inputs: tuple[TensorType, ...]) -> Region:
        return proposal.describe(inputs, dtype)[0]

    return checked_plan(name, hint["config"], region, constants, proposal.part.device, region_for)


def _read_join(
    part: TracedPart, entry: dict[str, Any], nodes: list[fx.Node], groups: list[Proposal]
) -> Join:
    """Without the operands whose group has given way, and so left no kernel to write them."""
    node, widths = held_at(nodes, entry["node"], "node"), tuple(entry["widths"])
    operands = joined(node)
    fits = are_whole(widths, 1) and len(widths) == len(operands) and sum(widths) <= _WIDEST_JOINED
    require(fits and operands, "a join does not fit its concatenation")

    def can_write(operand: fx.Node) -> bool:
        if owner := next((proposal for proposal in groups if operand in proposal.nodes), None):
            return operand is owner.outputs[0]
        return isinstance(layer_of(part, operand), FusedLayer)

    in_place = tuple(i for i in entry["in_place"] if can_write(held_at(operands, i, "operand")))
    return Join(node, tuple(operands), widths, in_place)
