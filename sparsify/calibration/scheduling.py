"""Gives each traced part a schedule for each size of input that it is called with."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import fx

from sparsify.calibration.contests import FusionMeasurer
from sparsify.calibration.explaining_groups import with_groups
from sparsify.calibration.floors import Ceilings
from sparsify.calibration.grouping import Verdict, choose_groups, make_bid
from sparsify.calibration.survey import Call
from sparsify.calibration.timer import Sampler, Timer
from sparsify.calibration.whole_model import Rehearse
from sparsify.calibration.witness import Run, witness
from sparsify.errors import is_out_of_memory, why_failed
from sparsify.fusion import propose
from sparsify.fusion.joins import find_joins
from sparsify.fusion.safety import is_safe
from sparsify.fusion.schedule import Schedule
from sparsify.ir.regions import TensorType
from sparsify.kernels.triton.launch import can_launch_on
from sparsify.options import Options
from sparsify.passes.nodes import layer_of
from sparsify.reporting.data import LayerReport
from sparsify.runtime.branches import SideBySide
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.runtime.replay import unpin_cached_blocks
from sparsify.support.cache import Cache
from sparsify.support.example import Example
from sparsify.support.log import logger, warn_of_fault

_WORTH_IT = 1.01
_SAMPLE_MICROSECONDS = 5000
# In bytes. Larger values fill the GPU by themselves, and each stream would keep its own.
_LARGEST_SIDE_BY_SIDE = 2**24
_LEAST_COPIED = 2**22  # less than this costs a replay less than launching one by one would

Place = tuple[TracedPart, tuple[int, int]]
Schedules = dict[Place, Schedule]


def plan_schedules(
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
    witnessed = {}
    for batch_size, example in examples.items():
        # A graph that fails here fails the check of the whole model too, which says why.
        with rehearse(), contextlib.suppress(Exception):
            witnessed[batch_size] = witness(root, example)
    runs: dict[Place, Run] = {}
    for parts in witnessed.values():
        for part, own in parts.items():
            for run in own:
                runs.setdefault((part, run.size), run)

    with torch.autocast(root.device.type, enabled=False):
        verdicts = _measure(runs, root.device, options, cache)
        chosen = {place: choose_groups(own) for place, own in verdicts.items()}
        unpin_cached_blocks(root.device)
        schedules = {
            place: Schedule(tuple((v.bid.proposal, v.plan()) for v in own))
            for place, own in chosen.items()
        }
    for batch_size, parts in witnessed.items():
        places = {(part, run.size): runs[part, run.size] for part in parts for run in parts[part]}
        with rehearse():
            race = functools.partial(_race, root, examples[batch_size], options)
            schedules |= _refined({p: schedules[p] for p in places}, places, race, options, cache)
    _install(root, schedules)

    ceilings, reports = Ceilings(root.device, cache), iter(layers)
    explained = []
    for batch_size, calls in surveys.items():
        for call, report in zip(calls, reports, strict=False):
            own = witnessed.get(batch_size, {}).get(call.part, [])
            if call.repeat < len(own):
                place = call.part, own[call.repeat].size
                found = verdicts[place], chosen[place], schedules[place]
                report = with_groups(report, call.node, *found, ceilings)
            explained.append(report)
    return explained


def _measure(
    runs: dict[Place, Run], device: torch.device, options: Options, cache: Cache
) -> dict[Place, list[Verdict]]:
    proposals = functools.cache(lambda part: [p for p in propose(part) if is_safe(p)])
    bids = {
        place: [bid for proposal in proposals(place[0]) if (bid := make_bid(proposal, run))]
        for place, run in runs.items()
    }
    timer = Timer(device, replayed=options.cuda_graphs)
    measurer = FusionMeasurer(options.kernels, timer, cache, options.progress)
    outcomes = measurer.measure({bid.contest: bid.entry for own in bids.values() for bid in own})
    return {
        place: [Verdict(bid, outcomes[bid.contest]) for bid in own] for place, own in bids.items()
    }


def _refined(
    schedules: Schedules,
    runs: dict[Place, Run],
    race: Callable[[Schedules, Schedules], float],
    options: Options,
    cache: Cache,
) -> Schedules:
    """Tries what only the whole model's time can judge, one change after another."""
    changes = [_with_joins, *([_with_branches, _without_replay] if options.cuda_graphs else [])]
    for change in changes:
        changed = {place: change(place[0], schedules[place], runs[place]) for place in schedules}
        if all(changed[place] is schedules[place] for place in schedules):
            continue
        subject = change.__name__, options.cuda_graphs, _outline(changed, runs)
        if type(gain := cache.get(subject)) is not float and (gain := race(schedules, changed)):
            cache.put(subject, gain)
        logger.debug("%s runs the model at %.3fx the speed", change.__name__, gain)
        if gain > _WORTH_IT:
            schedules = changed
    return schedules


def _with_joins(part: TracedPart, schedule: Schedule, run: Run) -> Schedule:
    members = {node for proposal, _ in schedule.groups for node in proposal.nodes}
    firsts = {proposal.outputs[0] for proposal, _ in schedule.groups}

    def can_write(node: fx.Node) -> bool:
        layer = layer_of(part, node)
        if node in members or not isinstance(layer, FusedLayer):
            return node in firsts
        return any(plan.takes_out for plan in layer.plans.values())

    joins = tuple(find_joins(part, can_write))
    return replace(schedule, joins=joins) if joins else schedule


def _with_branches(part: TracedPart, schedule: Schedule, run: Run) -> Schedule:
    made = [value for node, value in run.values.items() if node.op != "get_attr"]
    # A loaded graph does not know these writes, and finds its branches again by itself.
    hides_writes = any(node.meta.get("writes_all") for node in part.graph.nodes)
    if hides_writes or max(map(_bytes, made), default=0) > _LARGEST_SIDE_BY_SIDE:
        return schedule
    changed = replace(schedule, side_by_side=True)
    has_any = any(isinstance(child, SideBySide) for child in changed.twin(part).children())
    return changed if has_any else schedule


def _without_replay(part: TracedPart, schedule: Schedule, run: Run) -> Schedule:
    ends = [*part.graph.find_nodes(op="placeholder"), *part.graph.output_node().all_input_nodes]
    copied = sum(_bytes(run.values.get(node)) for node in ends)
    return schedule if copied < _LEAST_COPIED else replace(schedule, is_replayed=False)


def _bytes(value: object) -> int:
    return math.prod(value.shape) * value.dtype.itemsize if isinstance(value, TensorType) else 0


def _outline(schedules: Schedules, runs: dict[Place, Run]) -> list[object]:
    """What the whole model's time depends on, without the weights' values."""
    return [
        (
            part.code,
            [value for value in runs[part, size].values.values() if isinstance(value, TensorType)],
            [
                (plan.layer.without_mask(), plan.kernel.name, plan.config)
                for _, layer in part.layers()
                for plan in getattr(layer, "plans", {}).values()
            ],
            [(plan.fusion.without_mask(), plan.config) for _, plan in schedule.groups],
            (schedule.joins, schedule.side_by_side),
        )
        for (part, size), schedule in schedules.items()
    ]


def _race(
    root: TracedPart, example: Example, options: Options, old: Schedules, new: Schedules
) -> float:
    """How many times as fast the model is with the new schedules; 0 if it fails with them."""
    timer = Timer(root.device)

    def sampler(schedules: Schedules) -> Sampler:
        _install(root, schedules)
        with root.warming_up(options.cuda_graphs):
            run = example.repeated(root)
            for _ in range(2):
                run()
        twins = [(part, part.twins) for part in root.parts]
        sample = timer.sampler(run, _SAMPLE_MICROSECONDS)

        def sample_with_twins() -> float:
            for part, own in twins:
                part.twins = own
            return sample()

        return sample_with_twins

    try:
        before, after = timer.interleaved([sampler(old), sampler(new)], rounds=9, seconds=0.3)
    except Exception as error:
        if not is_out_of_memory(error):
            warn_of_fault(why_failed("a schedule of the whole model", error))
        return 0.0
    finally:
        for part in root.parts:
            part.twins = {}
    return before / after


def _install(root: TracedPart, schedules: Schedules) -> None:
    for part in root.parts:
        own = {size: schedule for (owner, size), schedule in schedules.items() if owner is part}
        part.schedules = {} if all(s == Schedule() for s in own.values()) else dict(own)
