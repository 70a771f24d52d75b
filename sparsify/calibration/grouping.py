"""Measures the fusions that a run allows, and picks those that save the most together."""

import graphlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.calibration.choice import NOISE
from sparsify.calibration.contests import APART, Contest, Entry
from sparsify.calibration.measuring import Candidate, Outcome
from sparsify.calibration.witness import Run
from sparsify.fusion.proposal import Proposal
from sparsify.fusion.schedule import in_order
from sparsify.ir.regions import ShapeMismatch, TensorType
from sparsify.kernels.layouts import LAYOUTS
from sparsify.passes.nodes import layer_of
from sparsify.runtime.groups import GroupPlan
from sparsify.runtime.layers import FusedLayer, Plan
from sparsify.runtime.operations import is_in_place, operation

_BEAM = 64
_LEAST_SPARSITY = 0.25  # below this, all masks are alike to every kernel


@dataclass(frozen=True, eq=False)
class Bid:
    """A proposal at one size."""

    proposal: Proposal
    contest: Contest
    entry: Entry
    plans: dict[FusedLayer, Plan]  # that run its layers apart


@dataclass(frozen=True, eq=False)
class Verdict:
    bid: Bid
    outcome: Outcome

    @property
    def apart(self) -> float | None:
        """None if the nodes themselves disagree with the description, which then must not run."""
        return next((c.microseconds for c in self.outcome.candidates if c.kernel is APART), None)

    @property
    def best(self) -> Candidate | None:
        fused = (c for c in self.outcome.candidates if c.kernel is not APART)
        return min(fused, key=lambda candidate: candidate.microseconds, default=None)

    @property
    def saving(self) -> float:
        apart, best = self.apart, self.best
        return apart - NOISE * best.microseconds if apart and best else 0.0

    def plan(self) -> GroupPlan:
        assert self.best is not None
        kernel: Any = self.best.kernel
        fusion, config = self.bid.contest.fusion, self.best.config
        return GroupPlan(
            kernel, config, fusion, kernel.pack(fusion, config, self.bid.entry.constants)
        )


def make_bid(proposal: Proposal, run: Run) -> Bid | None:
    """None if the values in this run are not of a kind that the proposal is for."""
    count, ranks = len(proposal.inputs), proposal.ranks
    if not run.values.keys() >= {*proposal.arguments, *proposal.outputs}:
        return None
    values = [run.values[node] for node in proposal.arguments]
    inputs, extras = values[:count], values[count:]
    results = [run.values[node] for node in proposal.outputs]
    if [isinstance(value, TensorType) for value in values] != [True] * count + [False] * len(
        extras
    ):
        return None
    if not all(o.dtype.is_floating_point for o in inputs + results):
        return None
    if ranks.takes_rows:
        inputs = [replace(operand, shape=(*operand.shape, 1, 1)) for operand in inputs]
    try:
        fusion, constants = proposal.describe(tuple(inputs), results[0].dtype)
    except ShapeMismatch:
        return None
    plans = {
        layer: layer.plans.get(described.input_size)
        for layer, described in zip(proposal.layers, fusion.layers, strict=True)
    }
    known = {layer: plan for layer, plan in plans.items() if plan is not None}
    if len(known) < len(plans):
        return None
    if all(k.sparsity < _LEAST_SPARSITY and not p.kernel.skips_zeros for k, p in known.items()):
        fusion = fusion.without_mask()
    nodes, part = proposal.apart(), proposal.part
    autocast = part.convention.autocast if part.convention else None

    def apart(*images: Tensor) -> Sequence[Tensor]:
        with torch.autocast(part.device.type, autocast, autocast is not None, cache_enabled=False):
            outputs = nodes(*(x.flatten(1) if ranks.takes_rows else x for x in images), *extras)
        return [x[..., None, None] for x in outputs] if ranks.gives_rows else outputs

    steps = "; ".join(_doing(proposal, node, known) for node in sorted(proposal.nodes))
    sources = [proposal.inputs.index(node) for node in proposal.inputs]
    contest = Contest(
        fusion, f"{steps} of {sources}", tuple(LAYOUTS[result.layout] for result in results)
    )
    overwrites = any(map(is_in_place, proposal.nodes))
    return Bid(proposal, contest, Entry(constants, part.device, apart, sources, overwrites), known)


def _doing(proposal: Proposal, node: fx.Node, plans: dict[FusedLayer, Plan]) -> str:
    layer = layer_of(proposal.part, node)
    if isinstance(layer, FusedLayer):
        return f"{plans[layer].kernel.name} {plans[layer].config!r}"
    return operation(node)


def choose_groups(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Dynamic programming along the graph, over the nodes ahead that are already taken."""
    winners = [verdict for verdict in verdicts if verdict.saving > 0]
    states: dict[frozenset[fx.Node], tuple[float, tuple[Verdict, ...]]] = {frozenset(): (0.0, ())}
    for verdict in sorted(winners, key=lambda verdict: min(verdict.bid.proposal.nodes)):
        nodes = verdict.bid.proposal.nodes
        first = min(nodes)
        options = list(states.items())
        options += [
            (taken | nodes, (saved + verdict.saving, (*chosen, verdict)))
            for taken, (saved, chosen) in states.items()
            if taken.isdisjoint(nodes)
        ]
        states = {}
        for taken, state in sorted(options, key=lambda option: -option[1][0]):
            if len(states) < _BEAM:
                states.setdefault(frozenset(node for node in taken if node >= first), state)
    return _without_cycles(list(next(iter(states.values()))[1]))


def _without_cycles(chosen: list[Verdict]) -> list[Verdict]:
    """Two groups on crossing branches can each need a result of the other."""

    def can_be_ordered(verdicts: list[Verdict]) -> bool:
        try:
            in_order(verdicts[0].bid.proposal.part.graph, [v.bid.proposal for v in verdicts])
        except graphlib.CycleError:
            return False
        return True

    if not chosen or can_be_ordered(chosen):
        return chosen
    kept: list[Verdict] = []
    for verdict in sorted(chosen, key=lambda verdict: -verdict.saving):
        if can_be_ordered([*kept, verdict]):
            kept.append(verdict)
    return kept
