"""Says where the time of one call goes."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import fx

from sparsify.calibration.floors import Ceilings
from sparsify.calibration.stepping import Timing, module_of, time_steps
from sparsify.calibration.timer import Timer
from sparsify.calibration.whole_model import Rehearse, unforgiving
from sparsify.errors import is_out_of_memory, why_failed
from sparsify.reporting.data import LayerReport, ModelTime, StepReport, in_shares, plain
from sparsify.reporting.reading import InvalidReport, read
from sparsify.runtime.layers import CompiledLayer
from sparsify.runtime.operations import VIEWS, is_shape_query, operation
from sparsify.runtime.part import TracedPart
from sparsify.support.cache import Cache
from sparsify.support.example import Example
from sparsify.support.log import warn_of_fault

_ROUNDS = 3
_ENOUGH_MICROSECONDS = 400_000
_ALIASES = {"join": "cat", "restore": "layout"}


def account_for(
    root: TracedPart,
    example: Example,
    whole: ModelTime,
    layers: list[LayerReport],
    rehearse: Rehearse,
    cache: Cache,
    plan: object,
) -> list[StepReport]:
    """The slowest first. They add up to the compiled model's time, even if that was overruled."""
    size, total = whole.batch_size, whole.overruled_microseconds or whole.compiled_microseconds
    if total is None:
        return []
    subject = "steps", plan, size
    if (steps := _known(cache.get(subject), size)) is None:
        try:
            timings, between = _least_timings(root, example, rehearse)
            steps = list(_named(timings, size, layers, Ceilings(root.device, cache)))
        except Exception as error:
            if not is_out_of_memory(error):
                warn_of_fault(why_failed("timing the model's steps for the report", error))
            steps, between = [], total
        steps = _adding_up(steps, StepReport(size, "overhead", between), total)
        cache.remember(subject, plain([dataclasses.asdict(step) for step in steps]))
    return in_shares(steps)


def _known(entry: Any, batch_size: int) -> list[StepReport] | None:
    with contextlib.suppress(InvalidReport):
        steps: list[StepReport] = read(list[StepReport], entry, "steps")
        if all(step.batch_size == batch_size for step in steps):
            return steps
    return None


def _least_timings(
    root: TracedPart, example: Example, rehearse: Rehearse
) -> tuple[list[Timing], float]:
    """Whatever disturbs a step, a slow host included, only adds to its time."""
    timer, rounds, spent = Timer(root.device), list[tuple[list[Timing], float]](), 0.0
    while len(rounds) < _ROUNDS and spent < _ENOUGH_MICROSECONDS:
        with rehearse(), unforgiving(root):
            rounds.append(time_steps(root, example, timer))
        spent += sum(timing.microseconds for timing in rounds[-1][0])
    alike = zip(*(own for own, _ in rounds if len(own) == len(rounds[0][0])), strict=True)
    least = [min(same, key=lambda timing: timing.microseconds) for same in alike]
    return least, min(between for _, between in rounds)


def _adding_up(steps: list[StepReport], between: StepReport, total: float) -> list[StepReport]:
    """Overhead is what the steps leave over, up to what passed `between` them as they were timed.

    All of them share what remains: the gain of running side by side, or the loss to a busy machine.
    """
    spent = sum(step.microseconds for step in steps)
    overhead = min(max(0.0, total - spent), between.microseconds) if spent else total
    scale = (total - overhead) / spent if spent else 1.0
    scaled = (replace(step, microseconds=step.microseconds * scale) for step in steps)
    floored = [step.with_floor(step.floor_microseconds) for step in scaled]
    return [*floored, replace(between, microseconds=overhead)]


def _named(
    timings: list[Timing], size: int, reports: list[LayerReport], ceilings: Ceilings
) -> Iterator[StepReport]:
    known = {(k.name, k.call_index): k.floor_microseconds for k in reports if k.batch_size == size}
    calls: collections.Counter[str] = collections.Counter()
    for microseconds, nodes, moved in timings:
        if isinstance(nodes, str):
            yield StepReport(size, "python", microseconds, nodes)
            continue
        members = list(_members(nodes))
        layers = [own.name for node in members if isinstance(own := module_of(node), CompiledLayer)]
        # Otherwise it is a view that has to copy.
        members = members or [node for node in nodes if node.op != "call_module"]
        names = dict.fromkeys(name for node in members for name in _operations(node))
        name = next(iter(layers or [node.meta.get("module", "") for node in members]), "")
        floors = [known.get((layer, calls[layer])) for layer in layers]
        floors = floors or [ceilings.moving(moved) if moved else None]
        if microseconds or layers:
            yield StepReport(
                size,
                "layer" if layers else "operation",
                microseconds,
                name,
                call_index=calls[name] if layers else 0,
                layers=tuple(layers),
                operations=tuple(names) or ("layout",),
                floor_microseconds=None if None in floors else sum(filter(None, floors)),
            )
        calls.update(layers)


def _members(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """The source's nodes that work in these."""
    for node in sorted(nodes):
        is_idle = operation(node) in VIEWS or is_shape_query(node) or node.meta.get("from_shapes")
        if (unfused := getattr(module_of(node), "unfused", None)) is not None:
            yield from _members(unfused.__self__.graph.nodes)
        elif node.op.startswith("call_") and not is_idle:
            yield node


def _operations(node: fx.Node) -> list[str]:
    module = module_of(node)
    if isinstance(module, CompiledLayer):
        return [module.operation, *module.fused_operations]
    if module is not None:
        return [type(module).__name__.lower()]
    name = operation(node) or str(getattr(node.target, "__name__", node.target))
    return [_ALIASES.get(name, name)]
