"""Gives each traced part a program for each size of input that it is called with."""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import fx

from sparsify.calibration.explaining_groups import with_groups
from sparsify.calibration.floors import Ceilings
from sparsify.calibration.flows import sized_flows
from sparsify.calibration.grouping import MeasuredProposal, at_size, choose_groups, on_equal_terms
from sparsify.calibration.measuring import Measurer
from sparsify.calibration.survey import Call
from sparsify.calibration.timer import Sampler, Timer
from sparsify.calibration.value_types import Run, value_types
from sparsify.calibration.whole_model import Rehearse
from sparsify.errors import is_out_of_memory, why_failed
from sparsify.fusion import propose
from sparsify.fusion.joins import find_joins
from sparsify.fusion.safety import is_safe
from sparsify.ir.quantisation import without_scales
from sparsify.ir.regions import TensorType
from sparsify.kernels.triton.launch import can_launch_on
from sparsify.options import Options
from sparsify.passes.nodes import layer_of
from sparsify.reporting.data import LayerReport
from sparsify.runtime.branches import SideBySide
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.runtime.program import Program
from sparsify.runtime.replay import unpin_cached_blocks
from sparsify.support.cache import Cache
from sparsify.support.example import Example
from sparsify.support.log import logger, warn_of_fault

_WORTH_IT = 1.01
_SAMPLE_MICROSECONDS = 5000
# In bytes. Larger values fill the GPU by themselves, and each stream would keep its own.
_LARGEST_SIDE_BY_SIDE = 2**24
_SCALES = re.compile(r"(?<=quantise\()\w+, [^,]+, -?\d+")  # in a graph's code

Place = tuple[TracedPart, tuple[int, int]]
Programs = dict[Place, Program]


def plan_programs(
    root: TracedPart,
    examples: dict[int, Example],
    surveys: dict[int, list[Call]],
    layers: list[LayerReport],
    rehearse: Rehearse,
    options: Options,
    cache: Cache,
) -> list[LayerReport]:
    """`layers` has an entry for each surveyed call, and comes back with the fusions in it."""
    if not can_launch_on(root.device):
        return layers
    recorded = {}
    for batch_size, example in examples.items():
        # A graph that fails here fails the check of the whole model too, which says why.
        with rehearse(), contextlib.suppress(Exception):
            recorded[batch_size] = value_types(root, example)
    runs: dict[Place, Run] = {}
    for parts in recorded.values():
        for part, own in parts.items():
            for run in own:
                runs.setdefault((part, run.size), run)

    calls = [(batch_size, call) for batch_size, own in surveys.items() for call in own]
    homes: list[Place | None] = []
    alone: dict[Place | None, dict[fx.Node, float]] = collections.defaultdict(dict)
    for (batch_size, call), report in zip(calls, layers, strict=True):
        own = recorded.get(batch_size, {}).get(call.part, [])
        homes.append((call.part, own[call.repeat].size) if call.repeat < len(own) else None)
        if report.microseconds:
            alone[homes[-1]][call.node] = report.microseconds

    with torch.autocast(root.device.type, enabled=False):
        measured = _measure(runs, root.device, options, cache)
        measured = {place: on_equal_terms(own, alone[place]) for place, own in measured.items()}
        chosen = {place: choose_groups(own) for place, own in measured.items()}
        unpin_cached_blocks(root.device)
        programs = {
            place: Program.of(place[1], [v.step() for v in own]) for place, own in chosen.items()
        }
    for batch_size, parts in recorded.items():
        places = {(part, run.size): runs[part, run.size] for part in parts for run in parts[part]}
        with rehearse():
            race = functools.partial(_race, root, examples[batch_size], options)
            programs |= _refined({p: programs[p] for p in places}, places, race, options, cache)
    _install(root, programs)

    ceilings = Ceilings(root.device, cache)
    return [
        with_groups(report, call.node, measured[at], chosen[at], programs[at], ceilings)
        if at
        else report
        for (_, call), report, at in zip(calls, layers, homes, strict=True)
    ]


def _measure(
    runs: dict[Place, Run], device: torch.device, options: Options, cache: Cache
) -> dict[Place, list[MeasuredProposal]]:
    proposals = functools.cache(lambda part: [p for p in propose(part) if is_safe(p)])
    all_sized = {
        place: [sized for proposal in proposals(place[0]) if (sized := at_size(proposal, run))]
        for place, run in runs.items()
    }
    for (part, size), own in all_sized.items():
        rivals = [sized.proposal for sized in own if sized.proposal.layers]
        own += sized_flows(part, runs[part, size], rivals, "tiled" in options.kernels)
    timer = Timer(device, replayed=options.cuda_graphs)
    measurer = Measurer(options.kernels, timer, cache, options.progress)
    outcomes = measurer.measure(
        {sized.subject: sized.bench for own in all_sized.values() for sized in own},
        "Measuring fusions",
    )
    return {
        place: [MeasuredProposal(sized, outcomes[sized.subject]) for sized in own]
        for place, own in all_sized.items()
    }


def _refined(
    programs: Programs,
    runs: dict[Place, Run],
    race: Callable[[Programs, Programs], float],
    options: Options,
    cache: Cache,
) -> Programs:
    """Tries what only the whole model's time can judge, one change after another."""
    changes = [_with_joins, _with_branches] if options.cuda_graphs else [_with_joins]
    for change in changes:
        changed = {place: change(place[0], programs[place], runs[place]) for place in programs}
        if all(changed[place] is programs[place] for place in programs):
            continue
        subject = change.__name__, options.cuda_graphs, _outline(changed, runs)
        if type(gain := cache.get(subject)) is not float and (gain := race(programs, changed)):
            cache.put(subject, gain)
        logger.debug("%s runs the model at %.3fx the speed", change.__name__, gain)
        if gain > _WORTH_IT:
            programs = changed
    return programs


def _with_joins(part: TracedPart, program: Program, run: Run) -> Program:
    writable = program.writable

    def can_write(node: fx.Node) -> bool:
        layer = layer_of(part, node)
        if node in writable or not isinstance(layer, FusedLayer):
            return writable.get(node, False)
        return any(plan.takes_out for plan in layer.plans.values())

    joins = tuple(find_joins(part, can_write, writable))
    return replace(program, joins=joins) if joins else program


def _with_branches(part: TracedPart, program: Program, run: Run) -> Program:
    made = [value for node, value in run.values.items() if node.op != "get_attr"]
    # A loaded graph does not know these writes, and finds its branches again by itself.
    hides_writes = any(node.meta.get("writes_all") for node in part.graph.nodes)
    if hides_writes or max(map(_bytes, made), default=0) > _LARGEST_SIDE_BY_SIDE:
        return program
    changed = replace(program, side_by_side=True)
    has_any = any(
        isinstance(child, SideBySide) for child in changed.module(part, part.device).children()
    )
    return changed if has_any else program


def _bytes(value: object) -> int:
    return math.prod(value.shape) * value.dtype.itemsize if isinstance(value, TensorType) else 0


def _outline(programs: Programs, runs: dict[Place, Run]) -> list[object]:
    """What the whole model's time depends on, without the weights' values."""
    return [
        (
            _SCALES.sub("", part.code),
            [value for value in runs[part, size].values.values() if isinstance(value, TensorType)],
            [
                (without_scales(plan.layer.without_mask()), plan.kernel.name, plan.config)
                for _, layer in part.layers()
                for plan in getattr(layer, "plans", {}).values()
            ],
            [
                (without_scales(step.plan.region.without_mask()), step.plan.config)
                for step in program.fused
            ],
            [(sorted(step.nodes), step.choice.config) for step in program.flows],
            (program.joins, program.side_by_side),
        )
        for (part, size), program in programs.items()
    ]


def _race(
    root: TracedPart, example: Example, options: Options, old: Programs, new: Programs
) -> float:
    """How many times as fast the model is with the new programs; 0 if it fails with them."""
    timer = Timer(root.device)

    def sampler(programs: Programs) -> Sampler:
        _install(root, programs)
        with root.warming_up(options.cuda_graphs):
            run = example.repeated(root)
            for _ in range(2):
                run()
        runners = [(part, part.runners) for part in root.parts]
        sample = timer.sampler(run, _SAMPLE_MICROSECONDS)

        def sample_with_runners() -> float:
            for part, own in runners:
                part.runners = own
            return sample()

        return sample_with_runners

    try:
        before, after = timer.interleaved([sampler(old), sampler(new)], rounds=9, seconds=0.3)
    except Exception as error:
        if not is_out_of_memory(error):
            warn_of_fault(why_failed("a program of the whole model", error))
        return 0.0
    finally:
        for part in root.parts:
            part.runners = {}
    return before / after


def _install(root: TracedPart, programs: Programs) -> None:
    for part in root.parts:
        own = {size: program for (owner, size), program in programs.items() if owner is part}
        part.programs = {} if all(s.is_plain for s in own.values()) else dict(own)
