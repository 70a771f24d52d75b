"""Runs what finally runs one step at a time, and times each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from sparsify.calibration.timer import Timer
from sparsify.runtime.branches import SideBySide
from sparsify.runtime.layers import nearest
from sparsify.runtime.memo import recall
from sparsify.runtime.operations import VIEWS, is_in_place, operation
from sparsify.runtime.part import TracedPart, input_size
from sparsify.runtime.python_part import PythonPart
from sparsify.runtime.replay import Replayed
from sparsify.runtime.taping import Taped
from sparsify.support.example import Example
from sparsify.support.storages import is_plain, memory_of
from sparsify.support.structure import tensors_in

_SELECTING = {"getitem", "embedding", "gather", "index_select", "take"}


class Timing(NamedTuple):
    microseconds: float
    work: Sequence[fx.Node] | str  # or the path of a Python part
    bytes_moved: int = 0  # 0 where that is unknown


def time_steps(root: TracedPart, example: Example, timer: Timer) -> tuple[list[Timing], float]:
    """In the order that they end, and the microseconds that the call took between them."""
    runners = {part: part.runners for part in root.parts}
    clock, (args, kwargs) = _Clock(timer, runners), example.fresh()
    call = functools.partial(root, *args, **kwargs)
    if not root.is_traced:
        call = functools.partial(clock.run_python, "", call)
    preferences = {part: part.prefers_source for part in root.parts}
    try:
        for part in root.parts:
            part.prefers_source = {}
        with root.run_by(clock.run_part):
            _, whole = timer.wall_time_of(call)
    finally:
        for part in root.parts:
            part.runners, part.prefers_source = runners[part], preferences[part]
    return clock.timings, max(0.0, whole - sum(timing.microseconds for timing in clock.timings))


class _Clock:
    def __init__(self, timer: Timer, runners: dict[TracedPart, Any]) -> None:
        self.timings: list[Timing] = []
        self._timer, self._runners = timer, runners
        self._in_graphs = 0.0  # microseconds that the innermost Python part has spent in graphs

    def run_part(self, part: TracedPart, *tensors: Tensor) -> Any:
        runners, before = self._runners[part], self._in_graphs
        forward = runners[nearest(runners, input_size(tensors))]
        result, spent = self._timer.wall_time_of(lambda: self._step_through(forward, tensors))
        self._in_graphs = before + spent
        return result

    def run_python(self, path: str, call: Callable[[], Any]) -> Any:
        self._in_graphs = 0.0
        result, microseconds = self._timer.wall_time_of(call)
        self.timings.append(Timing(max(0.0, microseconds - self._in_graphs), path))
        return result

    def run_node(self, node: fx.Node, args: Any, call: Callable[[], Any]) -> Any:
        module = module_of(node)
        if isinstance(module, PythonPart):
            return self.run_python(module.path, call)
        if isinstance(module, Replayed):
            return self._step_through(module.body, args)
        if isinstance(module, SideBySide):
            return [self._step_through(branch, args)[0] for branch in module.branches]
        if isinstance(module, Taped):
            return self._run_tape(module, args)
        result, microseconds = self._timer.time_of(call, node)
        if module is not None or _does_work(node, args, result):
            self.timings.append(Timing(microseconds, [node], _bytes_moved(node, args, result)))
        return result

    def _run_tape(self, tape: Taped, args: Any) -> Any:
        if (found := tape.profile(*args)) is None:
            return self._step_through(tape.body.forward, args)
        result, clocks = found
        self.timings += [Timing(microseconds, nodes) for nodes, microseconds in clocks]
        return result

    def _step_through(self, forward: Any, values: Sequence[Any]) -> Any:
        return _Stepper(forward.__self__, self).run(*values)


class _Stepper(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, clock: _Clock) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._clock = clock

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call_"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        call = functools.partial(getattr(self, node.op), node.target, args, kwargs)
        return self._clock.run_node(node, args, call)


def module_of(node: fx.Node) -> Any:
    return getattr(node.graph.owning_module, str(node.target)) if node.op == "call_module" else None


def _does_work(node: fx.Node, args: Any, result: Any) -> bool:
    """Views, arithmetic on sizes and looking up what is cached for them count as overhead."""
    made = tensors_in(result)
    if is_in_place(node) and tensors_in(args[:1]):
        return True
    if operation(node) in VIEWS:
        return not set(map(memory_of, made)) <= set(map(memory_of, tensors_in(args)))
    return bool(made) and node.target is not recall


def _bytes_moved(node: fx.Node, args: Any, result: Any) -> int:
    """At the least. An operation that selects need not read all that it is given."""
    taken, given = (sum(map(_bytes_of, set(tensors_in(side)))) for side in (args, result))
    return given + (min(taken, given) if operation(node) in _SELECTING else taken)


def _bytes_of(tensor: Tensor) -> int:
    """An expanded tensor repeats its memory."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if is_plain(tensor) else 0
