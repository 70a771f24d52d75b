"""Sizes the groups of nodes between the layers, and puts each on a bench."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from sparsify.calibration.bench import FlowBench, Unfused
from sparsify.calibration.grouping import SizedProposal
from sparsify.calibration.measuring import Subject
from sparsify.calibration.value_types import Run
from sparsify.errors import why_failed
from sparsify.fusion.flows import around_layers, may_fuse, propose_flows
from sparsify.fusion.joins import find_joins
from sparsify.fusion.proposal import Proposal
from sparsify.ir.epilogues import Pool
from sparsify.ir.primitives import AveragePool, Concat, Normalize, Reduce, Softmax, View
from sparsify.ir.regions import LayerFlow, TensorType
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.generated import TYPES, can_write
from sparsify.passes.nodes import layer_of
from sparsify.runtime.flows import Described, describe_flow
from sparsify.runtime.operations import is_in_place, operation
from sparsify.runtime.part import TracedPart
from sparsify.support.log import logger

_NARROW = 32  # fewer filters than this take no less time
_MOST_REPEATS = 9 * 64


def sized_flows(
    part: TracedPart, run: Run, rivals: Sequence[Proposal], takes_layers: bool
) -> list[SizedProposal]:
    """Groups with and without the nodes that `rivals` would run in a layer's kernel."""
    joins = find_joins(
        part, lambda n: n not in run.views and bool(layer_of(part, n) or may_fuse(n))
    )
    # Where most of the operands must be copied anyway, that may as well fuse with what follows.
    joins = [j for j in joins if 2 * sum(j.widths[i] for i in j.in_place) > sum(j.widths)]
    placed = {join.operands[index] for join in joins for index in join.in_place}
    excluded = {span.node for join in joins for span in join.spans}
    for node, value in run.values.items():
        if isinstance(value, TensorType) and value.dtype not in TYPES:
            excluded |= {node, *node.users}

    @functools.cache
    def described(nodes: frozenset[fx.Node]) -> Described | None:
        return _describe(proposals[nodes], run)

    proposals: dict[frozenset[fx.Node], Proposal] = {}
    found: dict[frozenset[fx.Node], Described] = {}
    for taken in (set(), {node for rival in rivals for node in rival.nodes}):
        while True:
            own = {p.nodes: p for p in propose_flows(part, run.views, excluded | taken)}
            proposals = own | proposals
            flows = {nodes: flow for nodes in own if (flow := described(nodes))}
            unwritable = {n for nodes, flow in flows.items() for n in _unwritable(nodes, flow)}
            if not unwritable:
                break
            excluded |= unwritable
        found |= flows
    for nodes, alone in [pair for pair in found.items() if takes_layers and _folds(pair[1])]:
        for proposal in around_layers(proposals[nodes]):
            if not _may_gain(proposal, proposals[nodes], alone):
                continue
            proposals[proposal.nodes] = proposal
            if (whole := described(proposal.nodes)) and isinstance(whole.region, LayerFlow):
                found[proposal.nodes] = whole
    return [_sized(proposals[nodes], flow, run, placed) for nodes, flow in found.items()]


def _folds(flow: Described) -> bool:
    """Each element of its result comes from a few others, whatever tile it lies in."""
    reducing = Reduce | Normalize | Softmax | Pool | AveragePool
    return not any(isinstance(step.op, reducing) for step in flow.region.flow.steps)


def _may_gain(whole: Proposal, flow: Proposal, described: Described) -> bool:
    (layer,), (call,) = whole.layers, whole.nodes - flow.nodes
    geometry, is_before = layer.geometry, not flow.nodes.issuperset(call.users)
    # A flow before the layer is computed again for each tap and each tile of filters.
    repeats = math.prod(geometry.kernel_size) * max(geometry.out_channels, _NARROW)
    # After it, a conv epilogue takes what is only pointwise.
    kinds = {type(step.op) for step in described.region.flow.steps}
    moves = View in kinds and Concat not in kinds
    is_quick = layer.dtype.itemsize <= 2 and geometry.groups == 1
    return is_quick and (repeats <= _MOST_REPEATS if is_before else moves)


def _arguments(proposal: Proposal, run: Run) -> list[Any]:
    return [
        replace(run.values[node], layout=None, strides=run.strides[node])
        if node in run.strides
        else run.values[node]
        for node in proposal.inputs
    ]


def _describe(proposal: Proposal, run: Run) -> Described | None:
    if not run.values.keys() >= set(proposal.inputs) or run.strides.keys().isdisjoint(
        proposal.inputs
    ):
        return None
    part = proposal.part
    try:
        with proposal.autocasting():
            arguments = _arguments(proposal, run)
            return describe_flow(proposal.body(), arguments, proposal.free, part.device)[0]
    except Exception as error:  # a refusal, or nodes that cannot take made-up values
        logger.debug("%s", why_failed(f"describing {sorted(proposal.nodes)}", error))
        return None


def _unwritable(nodes: frozenset[fx.Node], described: Described) -> Iterator[fx.Node]:
    """The nodes that make a step which no kernel is generated for, or that read such an input."""
    steps = described.region.flow.steps
    names = {s.node for s in steps if not all(map(can_write, (s, *(steps[i] for i in s.operands))))}
    return (node for node in nodes if node.name in names)


def _sized(proposal: Proposal, found: Described, run: Run, placed: set[fx.Node]) -> SizedProposal:
    nodes, arguments = proposal.body().forward, _arguments(proposal, run)
    copied = [k for position, k in found.free.items() if proposal.outputs[position] in placed]

    def run_nodes(*tensors: Tensor) -> Sequence[Tensor]:
        given = iter(tensors)
        with proposal.autocasting():
            outputs = nodes(*(next(given) if isinstance(x, TensorType) else x for x in arguments))
        results = found.description.results_in(outputs)
        for k in found.free.values():  # what its readers would then have to do
            results[k] = (
                NHWC.pad(results[k], results[k].shape[1], (0, 0, 0, 0))
                if k in copied
                else NHWC.convert(results[k])
            )
        return results

    unfused = Unfused(run_nodes, (), any(map(is_in_place, proposal.nodes)), ())
    steps = "; ".join(map(operation, sorted(proposal.nodes)))
    for layer, own in zip(proposal.layers, found.region.layers, strict=True):
        plan = layer.plans.get(own.input_size)
        steps += f"; {plan.kernel.name} {plan.config!r}" if plan else ""
    bench = FlowBench(found.region, found.constants, proposal.part.device, unfused)
    return SizedProposal(proposal, Subject(found.region, f"{steps}, copying {copied}"), bench)
