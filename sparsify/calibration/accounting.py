"""Says where the time of one call goes, by timing each step of what finally runs."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from sparsify.calibration.floors import Ceilings
from sparsify.calibration.timer import Timer
from sparsify.calibration.whole_model import Rehearse, unforgiving
from sparsify.errors import is_out_of_memory, why_failed
from sparsify.reporting.data import LayerReport, ModelTime, StepReport, in_shares, plain
from sparsify.reporting.reading import InvalidReport, read
from sparsify.runtime.branches import SideBySide
from sparsify.runtime.layers import CompiledLayer, nearest
from sparsify.runtime.operations import VIEWS, is_in_place, is_shape_query, operation
from sparsify.runtime.part import TracedPart, input_size
from sparsify.runtime.python_part import PythonPart
from sparsify.runtime.replay import Replayed
from sparsify.runtime.taping import Taped
from sparsify.support.cache import Cache
from sparsify.support.example import Example
from sparsify.support.log import warn_of_fault
from sparsify.support.storages import is_plain, memory_of
from sparsify.support.structure import tensors_in

_ROUNDS = 3
_ENOUGH_MICROSECONDS = 400_000
_ALIASES = {"join": "cat", "restore": "layout"}
_SELECTING = {"getitem", "embedding", "gather", "index_select", "take"}


def account_for(
    root: TracedPart,
    example: Example,
    whole: ModelTime,
    layers: list[LayerReport],
    rehearse: Rehearse,
    cache: Cache,
    plan: object,
) -> list[StepReport]:
    """The slowest first. They add up to the compiled model's time."""
    if (total := whole.compiled_microseconds) is None:
        return []
    if whole.note:
        return in_shares([StepReport(whole.batch_size, "source", total)])
    subject = "steps", plan, whole.batch_size
    steps = _known(cache.get(subject), whole.batch_size)
    if steps is None:
        ledger = _Ledger(root, whole.batch_size, layers, Ceilings(root.device, cache))
        steps = _measured(ledger, root, example, rehearse)
        cache.remember(subject, plain([dataclasses.asdict(step) for step in steps]))
    spent = _total(steps)
    # Steps that are timed one by one lose what overlapping gains.
    scale = min(1.0, total / spent) if spent else 1.0
    steps = [replace(step, microseconds=step.microseconds * scale) for step in steps]
    steps = [step.with_floor(step.floor_microseconds) for step in steps]
    return in_shares([*steps, StepReport(whole.batch_size, "overhead", max(0.0, total - spent))])


def _total(steps: list[StepReport]) -> float:
    return sum(step.microseconds for step in steps)


def _known(entry: Any, batch_size: int) -> list[StepReport] | None:
    with contextlib.suppress(InvalidReport):
        steps: list[StepReport] = read(list[StepReport], entry, "steps")
        if all(step.batch_size == batch_size for step in steps):
            return steps
    return None


def _measured(
    ledger: "_Ledger", root: TracedPart, example: Example, rehearse: Rehearse
) -> list[StepReport]:
    rounds: list[list[StepReport]] = []
    try:
        while len(rounds) < _ROUNDS and sum(map(_total, rounds)) < _ENOUGH_MICROSECONDS:
            with rehearse(), unforgiving(root):
                rounds.append(ledger.steps_of(example))
    except Exception as error:
        if not is_out_of_memory(error):
            warn_of_fault(why_failed("timing the model's steps for the report", error))
        return []
    # Whatever disturbs a step, a slow host included, only adds to its time.
    alike = zip(*(own for own in rounds if len(own) == len(rounds[0])), strict=True)
    least = [min(same, key=lambda step: step.microseconds) for same in alike]
    return [step for step in least if step.microseconds or step.layers]


class _Ledger:
    """Runs the model one node at a time."""

    def __init__(
        self, root: TracedPart, batch_size: int, layers: list[LayerReport], ceilings: Ceilings
    ) -> None:
        self._root, self._batch_size, self._ceilings = root, batch_size, ceilings
        self._floors = {
            (layer.name, layer.call_index): layer.floor_microseconds
            for layer in layers
            if layer.batch_size == batch_size
        }
        self._timer = Timer(root.device)
        self._runners = {part: part.runners for part in root.parts}
        self._steps: list[StepReport] = []
        self._calls: collections.Counter[str] = collections.Counter()
        self._in_graphs = 0.0  # microseconds that the innermost Python part has spent in graphs

    def steps_of(self, example: Example) -> list[StepReport]:
        self._steps, self._calls = [], collections.Counter()
        args, kwargs = example.fresh()
        call = functools.partial(self._root, *args, **kwargs)
        try:
            with self._root.run_by(self._run_part):
                call() if self._root.is_traced else self._run_python("", call)
        finally:
            for part, runners in self._runners.items():
                part.runners = runners
        return self._steps

    def _run_part(self, part: TracedPart, *tensors: Tensor) -> Any:
        def run() -> Any:
            runners = self._runners[part]
            return self._step_through(runners[nearest(runners, input_size(tensors))], tensors)

        before = self._in_graphs
        result, microseconds = self._timer.wall_time_of(run)
        self._in_graphs = before + microseconds
        return result

    def _step_through(self, forward: Any, values: Sequence[Any]) -> Any:
        return _Stepper(forward.__self__, self).run(*values)

    def _run_python(self, path: str, call: Callable[[], Any]) -> Any:
        self._in_graphs = 0.0
        result, microseconds = self._timer.wall_time_of(call)
        own = max(0.0, microseconds - self._in_graphs)
        self._steps.append(StepReport(self._batch_size, "python", own, path))
        return result

    def run(self, node: fx.Node, module: Any, args: Any, call: Callable[[], Any]) -> Any:
        if isinstance(module, PythonPart):
            return self._run_python(module.path, call)
        if isinstance(module, Replayed):
            return self._step_through(module.body, args)
        if isinstance(module, SideBySide):
            return [self._step_through(branch, args)[0] for branch in module.branches]
        if isinstance(module, Taped):
            return self._run_tape(module, args)
        result, microseconds = self._timer.time_of(call)
        if module is not None or _does_work(node, args, result):
            self._note([node], microseconds, _bytes_moved(node, args, result))
        return result

    def _run_tape(self, tape: Taped, args: Any) -> Any:
        if (found := tape.profile(*args)) is None:
            return self._step_through(tape.body.forward, args)
        result, clocks = found
        for nodes, microseconds in clocks:
            self._note(nodes, microseconds)
        return result

    def _note(self, nodes: Sequence[fx.Node], microseconds: float, moved: int = 0) -> None:
        members = list(_members(nodes))
        layers = [own for _, own in members if isinstance(own, CompiledLayer)]
        names = [name for member in members for name in _operations(*member)]
        # A view that has to copy.
        names = names or [_name_of(node) for node in nodes if node.op != "call_module"]
        homes = [layer.name for layer in layers]
        homes += [node.meta.get("module", "") for node in (*(n for n, _ in members), *nodes)]
        name = next(iter(homes), "")
        floors = [self._floors.get((layer.name, self._calls[layer.name])) for layer in layers]
        floors = floors or [self._ceilings.moving(moved) if moved else None]
        step = StepReport(
            self._batch_size,
            "layer" if layers else "operation",
            microseconds,
            name,
            call_index=self._calls[name] if layers else 0,
            layers=tuple(layer.name for layer in layers),
            operations=tuple(dict.fromkeys(names)) or ("layout",),
            floor_microseconds=None if None in floors else sum(filter(None, floors)),
        )
        self._steps.append(step)
        self._calls.update(step.layers)


class _Stepper(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, ledger: _Ledger) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._ledger = ledger

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call_"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        call = functools.partial(getattr(self, node.op), node.target, args, kwargs)
        return self._ledger.run(node, _module_of(node), args, call)


def _module_of(node: fx.Node) -> Any:
    return getattr(node.graph.owning_module, str(node.target)) if node.op == "call_module" else None


def _does_work(node: fx.Node, args: Any, result: Any) -> bool:
    """Views and arithmetic on sizes count as overhead."""
    made = tensors_in(result)
    if is_in_place(node) and tensors_in(args[:1]):
        return True
    if operation(node) in VIEWS:
        return not set(map(memory_of, made)) <= set(map(memory_of, tensors_in(args)))
    return bool(made)


def _bytes_moved(node: fx.Node, args: Any, result: Any) -> int:
    """At the least. An operation that gives less than it takes may not read it all."""
    taken, given = (sum(map(_bytes_of, set(tensors_in(side)))) for side in (args, result))
    return given + (min(taken, given) if operation(node) in _SELECTING else taken)


def _bytes_of(tensor: Tensor) -> int:
    """An expanded tensor repeats its memory."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if is_plain(tensor) else 0


def _members(nodes: Iterable[fx.Node]) -> Iterator[tuple[fx.Node, Any]]:
    """The source's nodes that work in these, each with its module if it has one."""
    for node in nodes:
        module = _module_of(node)
        is_idle = operation(node) in VIEWS or is_shape_query(node) or node.meta.get("from_shapes")
        if (unfused := getattr(module, "unfused", None)) is not None:
            yield from _members(unfused.__self__.graph.nodes)
        elif node.op.startswith("call_") and not is_idle:
            yield node, module


def _operations(node: fx.Node, module: Any) -> list[str]:
    if isinstance(module, CompiledLayer):
        return [module.operation, *module.fused_operations]
    return [_name_of(node)]


def _name_of(node: fx.Node) -> str:
    if (module := _module_of(node)) is not None:
        return type(module).__name__.lower()
    name = operation(node) or str(getattr(node.target, "__name__", node.target))
    return _ALIASES.get(name, name)
