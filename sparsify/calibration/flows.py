"""Sizes the groups of nodes between the layers, and puts each on a bench."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from sparsify.calibration.bench import FlowBench, Unfused
from sparsify.calibration.grouping import SizedProposal
from sparsify.calibration.measuring import Subject
from sparsify.calibration.value_types import Run
from sparsify.errors import why_failed
from sparsify.fusion.flows import may_fuse, propose_flows
from sparsify.fusion.joins import find_joins
from sparsify.fusion.proposal import Proposal
from sparsify.ir.regions import TensorType
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.generated import TYPES, can_write
from sparsify.passes.nodes import layer_of
from sparsify.runtime.flows import Described, describe_flow
from sparsify.runtime.operations import is_in_place, operation
from sparsify.runtime.part import TracedPart
from sparsify.support.log import logger


def sized_flows(part: TracedPart, run: Run, rivals: Sequence[Proposal]) -> list[SizedProposal]:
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
    return [_sized(proposals[nodes], flow, run, placed) for nodes, flow in found.items()]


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
    bench = FlowBench(found.region, found.constants, proposal.part.device, unfused)
    return SizedProposal(proposal, Subject(found.region, f"{steps}, copying {copied}"), bench)
