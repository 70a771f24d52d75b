"""A part's programs, to and from the file. They are hints: the graph is whole without them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import fx

from sparsify.errors import Refusal, why_failed
from sparsify.fusion import propose
from sparsify.fusion.flows import flow_proposal
from sparsify.fusion.joins import holds
from sparsify.fusion.proposal import Proposal
from sparsify.ir.layer import DTYPE_NAMES
from sparsify.ir.regions import Region, ShapeMismatch, TensorType
from sparsify.kernels.contract import Choice, Plan
from sparsify.kernels.layouts import LAYOUTS
from sparsify.kernels.triton import generated
from sparsify.kernels.triton.launch import can_launch_on
from sparsify.passes.nodes import joined, layer_of
from sparsify.runtime.describing import is_describable
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.runtime.program import FlowStep, FusedStep, Join, Program, Span, in_order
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
            "flows": [
                _write_flow(step, numbers) for step in program.flows if step.nodes & numbers.keys()
            ],
            "joins": [
                _write_join(join, numbers)
                for join in program.joins
                if numbers.keys() >= {*join.operands, *(span.node for span in join.spans)}
            ],
            "side_by_side": program.side_by_side,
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


def _write_flow(step: FlowStep, numbers: dict[fx.Node, int]) -> Any:
    free = {step.outputs[position] for position in step.free}
    return {
        "nodes": sorted(numbers[node] for node in step.nodes if node in numbers),
        "free": sorted(numbers[node] for node in free if node in numbers),
        "config": step.choice.config.to_dict(),
    }


def _write_join(join: Join, numbers: dict[fx.Node, int]) -> Any:
    return {
        "node": numbers[join.spans[0].node],
        "operands": [numbers[node] for node in join.operands],
        "widths": join.widths,
        "in_place": join.in_place,
        "spans": [(numbers[node], first, length) for node, first, length in join.spans[1:]],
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
        steps: list[FusedStep | FlowStep] = []
        taken: set[fx.Node] = set()
        for hint in (*entry["groups"], *entry.get("flows", ())):
            members = frozenset(held_at(nodes, number, "node") for number in hint["nodes"])
            require(members and taken.isdisjoint(members), "two groups share a node")
            taken |= members
            try:
                if "kernel" in hint and members in proposals:
                    steps.append(proposals[members].as_step(_follow(proposals[members], hint)))
                else:
                    steps.append(_read_flow(part, members, hint, nodes))
            except Exception as error:
                problems.append(why_failed(hint.get("kernel", generated.KERNEL.name), error))
        in_order(part.graph, steps)
        require(are_whole(entry["size"], 1) and len(entry["size"]) == 2, "a program has no size")
        program = Program.of((entry["size"][0], entry["size"][1]), steps)
        writable = program.writable
        joins = [_read_join(part, join, nodes, writable) for join in entry["joins"]]
        spans = [span.node for join in joins if join for span in join.spans]
        require(len(set(spans)) == len(spans), "a join is listed twice")
        part.programs[program.size] = replace(
            program,
            joins=tuple(filter(None, joins)),
            side_by_side=bool(entry["side_by_side"]),
        )


def fused_layers(part: TracedPart) -> Iterator[tuple[str, str]]:
    """The name of each layer in a group, with that of the group's kernel."""
    for program in part.programs.values():
        for step in program.steps:
            layers = filter(None, (layer_of(part, node) for node in step.nodes))
            kernel = step.choice.kernel if isinstance(step, FlowStep) else step.plan.kernel
            yield from ((layer.name, kernel.name) for layer in layers)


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


def _read_flow(
    part: TracedPart, members: frozenset[fx.Node], hint: dict[str, Any], nodes: list[fx.Node]
) -> FlowStep:
    """Its kernels are checked when they are generated.

    Files from 0.1.0 list a pass without a layer among the groups, and it always wrote NHWC.
    """
    free = {held_at(nodes, number, "node") for number in hint.get("free", hint["nodes"])}
    proposal = flow_proposal(part, members, free)
    is_flow = "free" in hint
    modules = sum(node.op == "call_module" for node in members)
    if modules > (1 if is_flow and proposal.layers else 0) or not all(map(is_describable, members)):
        raise Refusal("this version of sparsify does not fuse such nodes")
    if proposal.layers:
        return proposal.as_flow(
            Choice(generated.AROUND_A_LAYER, generated.read_tile(hint["config"]))
        )
    config = generated.Loops.from_dict(hint["config"] if is_flow else {})
    return proposal.as_flow(Choice(generated.KERNEL, config))


def _read_join(
    part: TracedPart, entry: dict[str, Any], nodes: list[fx.Node], writable: dict[fx.Node, bool]
) -> Join | None:
    """Without the operands whose group has given way, and so left no kernel to write them."""
    node, widths = held_at(nodes, entry["node"], "node"), tuple(entry["widths"])
    listed = [held_at(nodes, number, "node") for number in entry.get("operands", ())]
    operands = tuple(listed or joined(node))
    others = entry.get("spans", ())
    spans = (
        Span(node, 0, len(operands)),
        *(Span(held_at(nodes, n, "node"), *at) for n, *at in others),
    )
    fits = are_whole(widths, 1) and len(widths) == len(operands) and sum(widths) <= _WIDEST_JOINED
    require(fits and operands, "a join does not fit its concatenation")
    for whole, first, length in spans:
        require(are_whole([first, length]), "a join has no place for a concatenation")
        if not holds(part, whole, operands[first : first + length]):
            return None

    def can_write(operand: fx.Node) -> bool:
        return writable.get(operand, isinstance(layer_of(part, operand), FusedLayer))

    in_place = tuple(i for i in entry["in_place"] if can_write(held_at(operands, i, "operand")))
    return Join(operands, widths, in_place, spans) if in_place else None
