"""Adds to a layer's entry in the report what its program does with it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from sparsify.calibration.explaining import with_floor, with_tiling
from sparsify.calibration.floors import Ceilings, Floor
from sparsify.calibration.grouping import MeasuredProposal
from sparsify.passes.nodes import layer_of
from sparsify.reporting.data import GroupTrial, LayerReport, Member, Trial
from sparsify.runtime.operations import operation
from sparsify.runtime.program import Program

_UNREMARKABLE = frozenset(
    ("", "restore", "contiguous", "flatten", "view", "reshape", "squeeze", "unsqueeze", "getitem")
)


def with_groups(
    report: LayerReport,
    node: fx.Node,
    measured: Sequence[MeasuredProposal],
    chosen: Sequence[MeasuredProposal],
    program: Program,
    ceilings: Ceilings,
) -> LayerReport:
    result, groups = node, []
    if own := next((v for v in chosen if node in v.sized.proposal.nodes), None):
        report, result = _fused(report, node, own, ceilings), own.sized.proposal.outputs[0]
        groups.append(_trial("runs", own, node))
    elif tried := [v for v in measured if node in v.sized.proposal.nodes and v.best and v.unfused]:
        closest = max(tried, key=lambda fusion: fusion.saving)
        groups.append(_trial("overlaps" if closest.saving > 0 else "loses", closest, node))
    own_fusions = (
        v for v in measured if node in (*v.sized.proposal.nodes, v.sized.proposal.inputs[0])
    )
    remarks = list(dict.fromkeys(f"fused, {f}" for v in own_fusions for f in v.outcome.faults))
    for fusion in chosen:
        proposal = fusion.sized.proposal
        if not proposal.layers and proposal.inputs[0] is result:
            groups.append(_trial("follows", fusion, node))
            result = proposal.outputs[0]
    if any(join.operands[i] is result for join in program.joins for i in join.in_place):
        remarks.append("the result is written straight into its concatenation")
    return report.with_fusion(groups, remarks)


def _trial(outcome: Any, fusion: MeasuredProposal, node: fx.Node) -> GroupTrial:
    assert fusion.best and fusion.unfused
    proposal, best, members = fusion.sized.proposal, fusion.best, []
    for member in sorted(proposal.nodes):
        layer = layer_of(proposal.part, member)
        if layer is not None:
            members.append(Member(True, None if member is node else layer.name))
        elif _is_remarkable(member):
            members.append(Member(False, operation(member)))
    return GroupTrial(outcome, best.kernel.name, tuple(members), best.microseconds, fusion.unfused)


def _is_remarkable(node: fx.Node) -> bool:
    return operation(node) not in _UNREMARKABLE and not node.meta.get("from_shapes")


def _fused(
    report: LayerReport, node: fx.Node, fusion: MeasuredProposal, ceilings: Ceilings
) -> LayerReport:
    """The group's time and floor are shared among its layers, by their products."""
    assert fusion.best and fusion.unfused
    best, proposal, region = fusion.best, fusion.sized.proposal, fusion.sized.subject.region
    layers = dict(zip(proposal.layers, region.layers, strict=True))
    called = next(layer for layer in layers if layer is layer_of(proposal.part, node))
    work = {k: math.prod(v.geometry.weight_shape) * v.output_pixels for k, v in layers.items()}
    share = work[called] / sum(work.values())
    time, name = share * best.microseconds, best.kernel.name

    others = [layer for layer in layers if layer is not called]
    plain = [n for n in sorted(proposal.nodes) if layer_of(proposal.part, n) is None]
    plain = [n for n in plain if _is_remarkable(n)]
    modules = [module for layer in others for module in (layer.name, *layer.fused_with)]
    for module in (n.meta.get("module") for n in plain):
        if module and not f"{called.name}.".startswith(f"{module}."):
            modules.append(module)
    dense = [c.microseconds for c in fusion.outcome.candidates if not c.kernel.skips_zeros]
    is_sparse = best.kernel.skips_zeros
    report = replace(
        report,
        kernel=name,
        config=str(best.config),
        microseconds=time,
        sparsity_gain=min(dense, default=fusion.unfused) / best.microseconds if is_sparse else 1.0,
        reason=f"{name} wins, fused, at {fusion.unfused / best.microseconds:.2f}x the speed apart",
        faster_pattern=None if is_sparse else report.faster_pattern,
        fused_with=tuple(dict.fromkeys((*report.fused_with, *modules))),
        fused_operations=tuple(dict.fromkeys((*report.fused_operations, *map(operation, plain)))),
        trials=tuple(
            Trial(name, time, None, f"{best.config}, fused") if trial.kernel == name else trial
            for trial in report.trials
        ),
    )
    shapes = region.output_shapes(*(operand.shape for operand in region.inputs))
    moved = sum(map(math.prod, shapes)) * region.out_dtype.itemsize
    moved += sum(math.prod(operand.shape) * operand.dtype.itemsize for operand in region.inputs)
    kept = [(v, 1 - is_sparse * k.sparsity) for k, v in layers.items()]
    floor = ceilings.floor(kept, moved, best.config)
    report = with_floor(report, floor and Floor(share * floor.microseconds, floor.limit))
    return with_tiling(report, best.config, layers[called], called.weight)
