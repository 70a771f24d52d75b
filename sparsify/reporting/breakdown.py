"""Where the time goes and what to do next, in words and rows that the formats share."""

import collections
from typing import NamedTuple

from sparsify.reporting.data import Advice, Findings, ModelTime, StepReport, percent
from sparsify.reporting.text import call_name

_LEAST_GAIN = 0.02  # of the whole time
_MOST_ADVICE = 3
_MOST_NAMES = 6  # of the operations in one step
_KINDS = {
    "layer": "layers",
    "python": "Python parts",
    "overhead": "launches, copies and calls",
    "source": "the source model",
}


class Row(NamedTuple):
    name: str
    detail: str
    microseconds: float
    share: float
    floor: float | None = None


def steps_at(report: Findings, time: ModelTime) -> list[StepReport]:
    return [step for step in report.steps if step.batch_size == time.batch_size]


def totals(steps: list[StepReport]) -> list[Row]:
    """The layers together, and each other operation by itself; the slowest first."""
    alike = collections.defaultdict(list)
    for step in steps:
        alike[_KINDS.get(step.kind) or _work(step)].append(step)
    rows = [
        _sum(name, "" if own[0].kind in ("overhead", "source") else _count(len(own), "step"), own)
        for name, own in alike.items()
    ]
    return sorted(rows, key=lambda row: -row.microseconds)


def slowest(steps: list[StepReport], most: int) -> list[Row]:
    """One last row stands for the rest."""
    rest = steps[most:] if len(steps) > most + 1 else []
    rows = [_sum(_name(s), _work(s), [s]) for s in steps[: len(steps) - len(rest)]]
    return [*rows, _sum(f"{len(rest)} others", "", rest)] if rest else rows


def _sum(name: str, detail: str, steps: list[StepReport]) -> Row:
    floors = [step.floor_microseconds for step in steps]
    floor = None if None in floors else sum(filter(None, floors))
    time, share = sum(step.microseconds for step in steps), sum(step.share for step in steps)
    return Row(name, detail, time, share, floor)


def _name(step: StepReport) -> str:
    if step.kind in ("overhead", "source"):
        return _KINDS[step.kind]
    others = f" and {_count(len(step.layers) - 1, 'more layer')}" if step.layers[1:] else ""
    return call_name(step.name, step.call_index) + others


def _work(step: StepReport) -> str:
    if step.kind == "python":
        return "Python"
    names = step.operations
    return "+".join(names if len(names) <= _MOST_NAMES else [*names[: _MOST_NAMES - 1], "..."])


def next_steps(report: Findings, time: ModelTime) -> list[str]:
    """Nothing for a report that has no account of the time."""
    whole = time.compiled_microseconds
    if not (whole and steps_at(report, time)):
        return []
    own = [advice for advice in report.advice if advice.batch_size == time.batch_size]
    worthwhile = [advice for advice in own if advice.saved_microseconds >= _LEAST_GAIN * whole]
    causes = {part.name: part.cause for part in report.python_parts}
    sentences = [
        f"{'Or' if rank else 'Next step'}: {_action(advice, causes)}. {_size(advice, whole)}."
        for rank, advice in enumerate(worthwhile[:_MOST_ADVICE])
    ]
    return sentences or [f"Next step: none is known that would gain {_LEAST_GAIN:.0%} or more."]


def _action(advice: Advice, causes: dict[str, str]) -> str:
    part, layers = advice.part or "the model", _count(advice.layers, "layer")
    match advice.kind:
        case "dtype":
            return f"compile with dtype=torch.float16, since {layers} run in fp32"
        case "cuda_graphs":
            return "compile with cuda_graphs=True"
        case "unhook":
            return f"remove the hooks of {part} before compiling, since they keep it in Python"
        case "trace":
            return (
                f"bring {part} into the graph. It {causes.get(advice.part, 'stays Python')}; move "
                "that out of its forward, or into a small child module that returns tensors"
            )
    amount = "" if advice.amount is None else f"{advice.amount:g}, "
    return (
        f'prune with sparsify.prune(model, {amount}pattern="{advice.pattern}", data=loader) and '
        f"fine-tune what that loses, which should speed up {layers}"
    )


def _size(advice: Advice, whole: float) -> str:
    share = min(advice.saved_microseconds / whole, 0.99)
    is_bound = advice.kind in ("cuda_graphs", "unhook", "trace")
    return (
        f"That saves {'up to' if is_bound else 'an estimated'} {share * whole:,.0f} us, "
        f"{percent(share)} of the time, for {1 / (1 - share):.2f}x the speed"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
