"""The last check: the compiled model against the source, in output and in time."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sparsify.calibration.timer import Timer
from sparsify.errors import SparsifyWarning, one_line
from sparsify.passes.nodes import example as value_of
from sparsify.reporting.data import ModelTime
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart, leading_size
from sparsify.support.cache import Cache
from sparsify.support.comparison import last_bit, mismatch, model_tolerance
from sparsify.support.example import Example
from sparsify.support.modes import has_global_hooks
from sparsify.support.structure import cloned, map_tensors

_SAMPLE_MICROSECONDS = 10_000
_SLOWER = 1.03
_ROOM = (1.5, 2, 3, 4)  # factors by which the tolerance may grow
_TIMES_THE_SOURCES = 3
_WARM_CALLS = 2  # the second records the CUDA graphs

Rehearse = Callable[[], contextlib.AbstractContextManager[None]]


def check_whole_model(
    root: TracedPart,
    example: Example,
    rehearse: Rehearse,
    is_forced: bool,
    cache: Cache,
    plan: object,
) -> ModelTime:
    """Where the result is wrong, or slower without being forced, the source takes over.

    The result is always checked. Times that `cache` knows for this `plan` are not taken again.
    """
    with rehearse(), _standard(root):
        expected = _outcome(root, example)
    with rehearse(), contextlib.suppress(Exception):
        for _ in range(_WARM_CALLS):
            example.run(root)
    problem = _differs(root, example, functools.partial(_outcome, root), expected, rehearse)
    if not problem and root.quantisation and root.convention:
        with rehearse(), all_source(root):
            source = _without_indices(_outcome(root, example))
        problem = mismatch(_without_indices(expected), source, math.inf)  # all but the values
    del expected
    if not problem and not _has_own_code(root):
        problem = _differs_on_other_values(root, example.with_other_values(), rehearse)
    with rehearse():
        sizes = _leading_sizes(root, example)
    if problem and root.convention is None:
        # Python code such as a top-k magnifies rounding, so let each part answer for itself.
        with unforgiving(root):
            problem = _parts_differ(root, example, rehearse)
    subject = ("model", plan, example.batch_size)
    if not (problem or _are_times(cache.get(subject))):
        with rehearse():
            cache.remember(subject, _times(root, example))
    before, after = (None, None) if problem else cache.get(subject)
    note = overruled = None
    if problem:
        note = f"the source model runs, because the compiled model's result {problem}"
        warnings.warn(f"at batch {example.batch_size} {note}", SparsifyWarning, stacklevel=4)
    elif before and after and after > _SLOWER * before and not is_forced and sizes:
        note = f"the source model runs, because the compiled model took {after:.0f} us"
        after, overruled = before, after
    for part, size in sizes:
        part.prefers_source[size] = note is not None
    return ModelTime(example.batch_size, before, after, note, overruled)


def _has_own_code(root: TracedPart) -> bool:
    """A user's code sees only the user's data. Capture has tried others without running it."""
    return root.calls_python or has_global_hooks()


def _differs(
    root: TracedPart,
    example: Example,
    outcome: Callable[[Example], Any],
    expected: Any,
    rehearse: Rehearse,
) -> str | None:
    """Some networks magnify rounding. They get more room, by how far the source's result moves
    when its input changes in the last bit."""

    def problem_at(tolerance: float) -> str | None:
        with rehearse(), unforgiving(root):
            return _difference(lambda: outcome(example), expected, tolerance)

    tolerance = _tolerance(root)
    if not (problem := problem_at(tolerance)) or _has_own_code(root):
        return problem
    room: list[float] = []
    with rehearse(), _standard(root), contextlib.suppress(Exception):
        moved = outcome(example.nudged(last_bit(tolerance)))
        room = [k for k in _ROOM if mismatch(moved, expected, k * tolerance / _TIMES_THE_SOURCES)]
    return None if room and not problem_at(max(room) * tolerance) else problem


def _differs_on_other_values(root: TracedPart, other: Example, rehearse: Rehearse) -> str | None:
    def outcome(example: Example) -> Any:
        return _without_indices(_outcome(root, example))

    try:
        with rehearse(), _standard(root):
            expected = outcome(other)
    except Exception:  # it may insist on meaningful values
        return None
    problem = _differs(root, other, outcome, expected, rehearse)
    return problem and f"on a second input {problem}"


def _without_indices(outcome: Any) -> Any:
    """A tie could turn them either way."""
    return map_tensors(outcome, lambda t: t if t.is_floating_point() else t.new_zeros(()))


def differs_from_source(root: TracedPart, example: Example, rehearse: Rehearse) -> str | None:
    """For graphs that are yet to be quantised, when a small fault would pass for rounding."""
    if root.convention is None:
        with unforgiving(root):
            return _parts_differ(root, example, rehearse)
    with rehearse(), all_source(root):
        expected = _outcome(root, example)
    return _differs(root, example, functools.partial(_outcome, root), expected, rehearse)


def _are_times(entry: Any) -> bool:
    is_pair = isinstance(entry, list) and len(entry) == 2
    return is_pair and all(isinstance(time, float) and time > 0 for time in entry)


def _outcome(model: Callable[..., Any], example: Example) -> Any:
    """The result, and the arguments as the call leaves them."""
    args, kwargs = example.fresh()
    return model(*args, **kwargs), args, kwargs


def _difference(run: Callable[[], Any], expected: Any, tolerance: float) -> str | None:
    try:
        actual = run()
    except Exception as error:
        return f"could not be computed ({one_line(error)})"
    return mismatch(actual, expected, tolerance)


def _tolerance(root: TracedPart) -> float:
    layers = [layer for part in root.parts for _, layer in part.layers()]
    plans = [p for r in layers if isinstance(r, FusedLayer) for p in r.plans.values()]
    tf32 = any(plan.layer.allow_tf32 for plan in plans) or (
        not plans and root.device.type == "cuda"
    )
    values = [value_of(node) for part in root.parts for node, _ in part.layers()]
    dtypes = [layer.dtype for layer in layers] + [v.dtype for v in values if v is not None]
    # Once two bytes differ, later layers round apart, as far as each is from the source.
    rounding = root.quantisation.tolerance if root.quantisation else 0.0
    return max(model_tolerance(dtypes, tf32), rounding)


@contextlib.contextmanager
def unforgiving(root: TracedPart) -> Iterator[None]:
    """Otherwise the source would answer for a graph that raises, and pass the check for it."""
    for part in root.parts:
        part.forgives_errors = False
    try:
        yield
    finally:
        for part in root.parts:
            part.forgives_errors = True


@contextlib.contextmanager
def all_source(root: TracedPart) -> Iterator[None]:
    saved = [(part, part.prefers_source) for part in root.parts]
    for part in root.parts:
        part.prefers_source = {(1,): True}
    try:
        yield
    finally:
        for part, choices in saved:
            part.prefers_source = choices


def _standard(root: TracedPart) -> contextlib.AbstractContextManager[None]:
    """What the compiled model is held to. The example may lie outside an 8-bit model's ranges."""
    return _without_kernels(root) if root.quantisation else all_source(root)


@contextlib.contextmanager
def _without_kernels(root: TracedPart) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for part in root.parts:
            stack.callback(
                vars(part).update, runners=part.runners, prefers_source=part.prefers_source
            )
            part.runners, part.prefers_source = {}, {}
            for _, layer in part.layers():
                if isinstance(layer, FusedLayer):
                    stack.enter_context(layer.without_plans())
        yield


@contextlib.contextmanager
def _watching(root: TracedPart, watch: Callable[..., None]) -> Iterator[None]:
    """Runs the source, and shows `watch` each part with the arguments that it is called with."""

    def watched(part: TracedPart, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        watch(part, args, kwargs)
        return forward(*args, **kwargs)

    sources = [(part, part.source, part.source.forward) for part in root.parts if part.source]
    for part, source, forward in sources:
        source.forward = functools.partial(watched, part, forward)
    try:
        with all_source(root):
            yield
    finally:
        for _, source, forward in sources:
            source.forward = forward


def _leading_sizes(root: TracedPart, example: Example) -> list[tuple[TracedPart, tuple[int]]]:
    sizes = []

    def note(part: TracedPart, args: Any, kwargs: Any) -> None:
        tensors: list[Tensor] | str = part.convention.match(args, kwargs) if part.convention else ""
        if not isinstance(tensors, str):
            sizes.append((part, leading_size(tensors)))

    if root.convention is not None and not root.nested:
        note(root, example.args, example.kwargs)
    else:
        with _watching(root, note):
            example.run(root)
    return sizes


def _parts_differ(root: TracedPart, example: Example, rehearse: Rehearse) -> str | None:
    calls: dict[TracedPart, Example] = {}

    def note(part: TracedPart, args: Any, kwargs: Any) -> None:
        if part not in calls:
            calls[part] = Example(cloned(args), cloned(kwargs), example.device)

    with rehearse(), _watching(root, note):
        example.run(root)
    for part, call in calls.items():
        assert part.convention is not None
        autocast = part.convention.autocast
        with torch.autocast(example.device.type, autocast, enabled=autocast is not None):
            with rehearse(), _standard(root):
                expected = _outcome(part, call)
            with rehearse():
                actual = functools.partial(_outcome, part, call)
                if problem := _difference(actual, expected, _tolerance(root)):
                    return f"in {part.path!r} {problem}"
    return None


def _times(root: TracedPart, example: Example) -> list[float]:
    timer = Timer(example.device)
    run = example.repeated(root)
    with all_source(root):
        if example.device.type != "cpu":
            run()  # so that its allocations do not set the number of repeats
        source = timer.sampler(run, _SAMPLE_MICROSECONDS)

    def time_source() -> float:
        with all_source(root):
            return source()

    return timer.interleaved(
        [time_source, timer.sampler(run, _SAMPLE_MICROSECONDS)], rounds=9, seconds=0.3
    )
