"""Measures the fusions that a run allows, and picks those that save the most together."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, fx

from sparsify.calibration.bench import UNFUSED, Bench, Unfused
from sparsify.calibration.choice import NOISE
from sparsify.calibration.measuring import Candidate, Outcome, Subject
from sparsify.calibration.value_types import Run
from sparsify.fusion.proposal import Proposal
from sparsify.ir.quantisation import EIGHT_BITS
from sparsify.ir.regions import ConvChain, Flow, Region, ShapeMismatch, TensorType
from sparsify.kernels.contract import Choice, Plan
from sparsify.kernels.layouts import LAYOUTS
from sparsify.passes.nodes import layer_of
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import is_in_place, operation
from sparsify.runtime.program import FlowStep, FusedStep, in_order

_BEAM = 64
_LEAST_SPARSITY = 0.25  # below this, all masks are alike to every kernel


@dataclass(frozen=True, eq=False)
class SizedProposal:
    """A proposal at one size."""

    proposal: Proposal
    subject: Subject
    bench: Bench


@dataclass(frozen=True, eq=False)
class MeasuredProposal:
    sized: SizedProposal
    outcome: Outcome
    apart: float | None = None  # the nodes' time as its rivals count it, if that differs

    @property
    def unfused(self) -> float | None:
        """None if the nodes themselves disagree with the description, which then must not run."""
        return next((c.microseconds for c in self.outcome.candidates if c.kernel is UNFUSED), None)

    @property
    def best(self) -> Candidate | None:
        fused = (c for c in self.outcome.candidates if c.kernel is not UNFUSED)
        return min(fused, key=lambda candidate: candidate.microseconds, default=None)

    @property
    def saving(self) -> float:
        unfused, best = self.unfused, self.best
        return (self.apart or unfused) - NOISE * best.microseconds if unfused and best else 0.0

    def step(self) -> FusedStep | FlowStep:
        assert self.best is not None
        choice, bench = Choice(self.best.kernel, self.best.config), self.sized.bench
        if isinstance(bench.region, Flow):
            return self.sized.proposal.as_flow(choice)
        return self.sized.proposal.as_step(Plan.of(*choice, bench.region, bench.constants))


def at_size(proposal: Proposal, run: Run) -> SizedProposal | None:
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
    if not all(o.dtype.is_floating_point or o.dtype in EIGHT_BITS for o in inputs + results):
        return None
    if ranks.takes_rows:
        inputs = [replace(operand, shape=(*operand.shape, 1, 1)) for operand in inputs]
    try:
        region, constants = proposal.describe(tuple(inputs), results[0].dtype)
    except ShapeMismatch:
        return None
    plans = {
        layer: layer.plans.get(described.input_size)
        for layer, described in zip(proposal.layers, region.layers, strict=True)
    }
    known = {layer: plan for layer, plan in plans.items() if plan is not None}
    if len(known) < len(plans):
        return None
    if all(k.sparsity < _LEAST_SPARSITY and not p.kernel.skips_zeros for k, p in known.items()):
        region = region.without_mask()
    nodes = proposal.body().forward

    def run_nodes(*images: Tensor) -> Sequence[Tensor]:
        with proposal.autocasting():
            outputs = nodes(*(x.flatten(1) if ranks.takes_rows else x for x in images), *extras)
        return [x[..., None, None] for x in outputs] if ranks.gives_rows else outputs

    steps = "; ".join(_doing(proposal, node, known) for node in sorted(proposal.nodes))
    sources = [proposal.inputs.index(node) for node in proposal.inputs]
    layouts = tuple(LAYOUTS[str(result.layout)] for result in results)
    overwrites = any(map(is_in_place, proposal.nodes))
    unfused = Unfused(run_nodes, sources, overwrites, layouts, _as_stored(region, proposal))
    subject = Subject(region, f"{steps} of {sources} into {[layout.name for layout in layouts]}")
    return SizedProposal(proposal, subject, Bench(region, constants, proposal.part.device, unfused))


def _as_stored(region: Region, proposal: Proposal) -> Region | None:
    """By itself, an 8-bit shortcut rounds its result, and made-up inputs often saturate it."""
    if not (isinstance(region, ConvChain) and region.shortcut and region.has_int8):
        return None
    body, shortcut = proposal.layers[region.head is not None :][:2]
    return replace(
        region,
        body=replace(region.body, formats=body.formats),
        shortcut=replace(region.shortcut, formats=shortcut.formats),
    )


def _doing(proposal: Proposal, node: fx.Node, plans: dict[FusedLayer, Plan]) -> str:
    layer = layer_of(proposal.part, node)
    if isinstance(layer, FusedLayer):
        return f"{plans[layer].kernel.name} {plans[layer].config!r}"
    return operation(node)


def on_equal_terms(
    measured: Sequence[MeasuredProposal], alone: Mapping[fx.Node, float]
) -> list[MeasuredProposal]:
    """Flows are timed at their real strides, and against a copy into their join. So a group of
    layers and a flow starts from the flow's own time apart, plus that of the layers `alone`."""
    flows = {v.sized.proposal.nodes: v.unfused for v in measured if not v.sized.proposal.layers}
    times = dict(alone)
    for fusion in measured:  # a stem's own time includes converting its input
        if len(nodes := fusion.sized.proposal.nodes) == 1 and nodes <= times.keys():
            times[min(nodes)] = fusion.unfused or times[min(nodes)]

    def adjusted(fusion: MeasuredProposal) -> MeasuredProposal:
        nodes = fusion.sized.proposal.nodes
        layers = nodes & alone.keys()
        rest = flows.get(nodes - layers) if layers else None
        return replace(fusion, apart=rest + sum(map(times.__getitem__, layers))) if rest else fusion

    return list(map(adjusted, measured))


def choose_groups(measured: Sequence[MeasuredProposal]) -> list[MeasuredProposal]:
    """Dynamic programming along the graph, over the nodes ahead that are already taken."""
    winners = [fusion for fusion in measured if fusion.saving > 0]
    states: dict[frozenset[fx.Node], tuple[float, tuple[MeasuredProposal, ...]]] = {
        frozenset(): (0.0, ())
    }
    for fusion in sorted(winners, key=lambda fusion: min(fusion.sized.proposal.nodes)):
        nodes = fusion.sized.proposal.nodes
        first = min(nodes)
        options = list(states.items())
        options += [
            (taken | nodes, (saved + fusion.saving, (*chosen, fusion)))
            for taken, (saved, chosen) in states.items()
            if taken.isdisjoint(nodes)
        ]
        states = {}
        for taken, state in sorted(options, key=lambda option: -option[1][0]):
            if len(states) < _BEAM:
                states.setdefault(frozenset(node for node in taken if node >= first), state)
    return _without_cycles(list(next(iter(states.values()))[1]))


def _without_cycles(chosen: list[MeasuredProposal]) -> list[MeasuredProposal]:
    """Two groups on crossing branches can each need a result of the other."""

    def can_be_ordered(measured: list[MeasuredProposal]) -> bool:
        try:
            in_order(measured[0].sized.proposal.part.graph, [v.sized.proposal for v in measured])
        except graphlib.CycleError:
            return False
        return True

    if not chosen or can_be_ordered(chosen):
        return chosen
    kept: list[MeasuredProposal] = []
    for fusion in sorted(chosen, key=lambda fusion: -fusion.saving):
        if can_be_ordered([*kept, fusion]):
            kept.append(fusion)
    return kept
