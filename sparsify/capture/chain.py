"""Finds the largest parts of a model that graphs reproduce.

The model runs on the example. Whenever Python code calls a module, that module is traced with the
arguments at hand. A child that cannot be traced becomes one node of the graph, and when that node
runs, its own children get the same chance.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.capture.copying import has_hooks, stale_weights
from sparsify.capture.first_run import STATEFUL, first_run
from sparsify.capture.sizes import Untraceable
from sparsify.capture.tracer import StartAgain, Subject, Tracer
from sparsify.errors import SparsifyError, one_line
from sparsify.runtime.naming import free_name, names_of
from sparsify.runtime.operations import LAYER_OPERATIONS, operation
from sparsify.runtime.overrides import Override
from sparsify.runtime.part import TracedPart
from sparsify.runtime.python_part import Call, PythonPart, call_or_replay, replaying
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.runtime.source import SourceModel
from sparsify.runtime.state import Snapshot
from sparsify.support.comparison import mismatch, rounding
from sparsify.support.example import Example
from sparsify.support.log import logger
from sparsify.support.structure import build, cloned, tensors_in

HAS_HOOKS = "has hooks"


@dataclass(frozen=True)
class Captured:
    root: TracedPart
    python_parts: dict[str, str]  # each one's path, and why it stays Python


def capture(model: nn.Module, example: Example, original: nn.Module) -> Captured:
    """`model` is the copy of `original`. Traced parts replace the forwards of its modules."""
    paths, rehearse = {m: path for path, m in model.named_modules()}, Rehearsal(model)
    effects, shared = first_run(paths, example, rehearse, original)
    forwards = {module: module.forward for module in paths}
    chain = _Chain(Subject(paths, forwards, effects, shared, example.device, names_of(model)))
    with rehearse(), chain.intercepting():
        example.run(model)
    captured = chain.assemble()
    reads = (r for part in captured.root.parts if part.guard for r in part.guard.private_tensors)
    bypassed = {
        paths[r.owner]
        for r in reads
        if isinstance(r.owner, nn.Module) and r.owner not in effects.called
    }
    if stale := stale_weights(original) & bypassed:
        raise SparsifyError(
            f"{min(stale)!r} is used without being called, so the model never refreshes its pruned "
            "weight, which is no longer weight_orig * weight_mask; call "
            "torch.nn.utils.prune.remove on that module"
        )
    return captured


class _Chain:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._model = next(iter(subject.paths))
        self._untraceable = subject.effects.untraceable
        self._has_effects = set(self._untraceable)  # no shape makes these traceable
        self._parts: dict[nn.Module, TracedPart | None] = {}
        self._inlined: dict[nn.Module, set[nn.Module]] = {}
        self._covered: set[nn.Module] = set()  # by the graph that the running code stands for
        self._called: dict[nn.Module, None] = {}
        self._settled: list[Snapshot] = []
        self._is_busy = False
        self._tracer: Tracer | None = None

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Catches each module's call before its hooks, and its forward after them."""
        with contextlib.ExitStack() as stack:
            for module in self._subject.paths:
                for name, catch in (
                    ("_compiled_call_impl", self._on_call),
                    ("forward", self._on_forward),
                ):
                    stack.callback(
                        Override.install(module, name, functools.partial(catch, module)).remove
                    )
            yield

    def _on_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._tracer is not None and self._tracer.is_recording:
            return self._tracer.call_module(module, args, kwargs)
        return call_or_replay(module, args, kwargs)

    def _on_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._subject.forwards[module]
        if self._tracer is not None and self._tracer.is_recording:
            return self._tracer.call_forward(module, args, kwargs)
        if self._is_busy or module in self._covered:
            return forward(*args, **kwargs)
        self._called[module] = None
        if module not in self._parts:
            self._parts[module] = self._attempt(module, Example(args, kwargs, self._subject.device))
        part = self._parts[module]
        if part and part.convention and isinstance(part.convention.match(args, kwargs), str):
            part = self._parts[module] = None
            self._untraceable[module] = "is called with arguments of more than one kind"
        outer, self._covered = self._covered, self._inlined[module] if part else set()
        try:
            return forward(*args, **kwargs)
        finally:
            self._covered = outer

    def _attempt(self, module: nn.Module, call: Example) -> TracedPart | None:
        is_root = module is self._model
        if module in self._has_effects or not (is_root or _may_hold_a_layer(module)):
            return None
        # A lone layer that depends on shapes (TensorFlow's "same" padding, a cache for each size)
        # has no children to compile instead, so it gets a graph for shapes like the example's.
        is_lone = not any(map(_may_hold_a_layer, module.children()))
        for may_specialise in [False] * (module not in self._untraceable) + [True] * is_lone:
            self._is_busy = True
            try:
                with torch.no_grad():
                    part, settled = self._trace(module, call, may_specialise)
            except Untraceable as cause:
                logger.debug("%r cannot be traced: it %s", self._subject.paths[module], cause)
                self._untraceable.setdefault(module, str(cause))
                continue
            finally:
                self._is_busy = False
            has_layer = any(operation(node) in LAYER_OPERATIONS for node in part.graph.nodes)
            if not (has_layer or (is_root and not may_specialise)):
                return None
            settled.restore()
            self._settled.append(settled)
            return part
        return None

    def _trace(
        self, module: nn.Module, call: Example, may_specialise: bool
    ) -> tuple[TracedPart, Snapshot]:
        """The graph, and the state that it needs: what one call of the module leaves."""
        rehearse, forward = Rehearsal(module), self._subject.forwards[module]
        while True:
            with contextlib.suppress(StartAgain):
                settled = Snapshot(None)
                with rehearse():
                    part, first = self._run_tracer(module, call, may_specialise, is_warm=False)
                last = first
                if first.settles:
                    with rehearse(), replaying(first.calls, copies=True):
                        call.run(forward)
                        settled = rehearse.snapshot.changes()
                    with rehearse():
                        settled.restore()
                        part, last = self._run_tracer(module, call, may_specialise, is_warm=True)
                if first.stores_sizes and not last.reasons_to_specialise:
                    raise Untraceable(STATEFUL)  # it keeps the first size that it ever sees
                _verify(part, forward, call, last.calls, rehearse, settled)
                self._inlined[module] = set(last.inlined) - {module}
                return part, settled

    def _run_tracer(
        self, module: nn.Module, call: Example, may_specialise: bool, is_warm: bool
    ) -> tuple[TracedPart, Tracer]:
        self._tracer = tracer = Tracer(self._subject, may_specialise, is_warm)
        try:
            return tracer.trace(module, *call.fresh()), tracer
        finally:
            self._tracer = None

    def assemble(self) -> Captured:
        for settled in self._settled:
            settled.restore()
        parts = {module: part for module, part in self._parts.items() if part is not None}
        model, paths = self._model, self._subject.paths
        if type(model).__call__ is not nn.Module.__call__ and not isinstance(model, fx.GraphModule):
            self._untraceable.setdefault(model, "has its own __call__")
        root = None if has_hooks(model) or model in self._untraceable else parts.pop(model, None)
        if root is None:
            root = TracedPart.around(
                model, free_name("model", lambda _: False, self._subject.taken_names)
            )
            root.device = self._subject.device
        root.nested = tuple(parts.values())
        guards = [part.guard for part in root.parts if part.guard]
        root.assumed_names = frozenset(
            read.key
            for guard in guards
            for read in guard.reads
            if read.how == "attribute" and isinstance(read.owner, nn.Module)
        )
        for part in root.parts:
            part.is_compiling = True
        whole, by_id = SourceModel(model), {id(module): path for module, path in paths.items()}
        whole.set_by_forward = {
            (by_id[owner], name)
            for owner, how, name in self._subject.effects.volatile
            if how == "attribute" and owner in by_id
        }
        root.adopt(whole)
        opaque = [m.module for p in root.parts for m in p.children() if isinstance(m, PythonPart)]
        causes = {
            paths[module]: HAS_HOOKS if has_hooks(module) else self._untraceable[module]
            for module in dict.fromkeys([*self._called, *opaque])
            if module in self._untraceable or has_hooks(module)
        }
        return Captured(root, causes)


def _verify(
    part: TracedPart,
    forward: Callable[..., Any],
    call: Example,
    python_calls: list[Call],
    rehearse: Rehearsal,
    settled: Snapshot,
) -> None:
    """Two calls in a row, with different values, must do what they do in eager.

    Python parts do not run, since their hooks must see nothing but the user's own data.
    """
    convention = part.convention
    assert convention is not None

    def graph(*args: Any, **kwargs: Any) -> Any:
        result = part.run_graph(*convention.match(args, kwargs))
        return build(convention.result, result if type(result) is tuple else (result,))

    def outcome(run: Callable[..., Any], examples: list[Example]) -> tuple[Any, ...]:
        calls = [example.fresh() for example in examples]
        with rehearse(), replaying(python_calls * len(calls), copies=True):
            if run is graph:
                settled.restore()
            results = [cloned(run(*args, **kwargs)) for args, kwargs in calls]
            return (results, calls), rehearse.drawn(), rehearse.snapshot.differs_from(settled)

    examples = [call.with_other_values(), call]
    try:
        try:
            expected, should_draw, is_stateful = outcome(forward, examples)
        except Exception:  # it may insist on meaningful values
            expected, should_draw, is_stateful = outcome(forward, examples := [call, call])
        actual, drawn, _ = outcome(graph, examples)
    except Exception as error:
        raise Untraceable(f"could not be checked once traced ({one_line(error)})") from None
    if drawn != should_draw:
        raise Untraceable("draws random numbers that do not depend on its input")
    if is_stateful:
        raise Untraceable(STATEFUL)
    dtypes = [tensor.dtype for tensor in tensors_in(expected)]
    tolerance = 4 * max((rounding(dtype) for dtype in dtypes), default=0.0)
    if problem := mismatch(actual, expected, tolerance):
        raise Untraceable(f"behaves differently when traced: the result {problem}")


def _may_hold_a_layer(module: nn.Module) -> bool:
    plain = (v for m in module.modules() for v in vars(m).values() if isinstance(v, Tensor))
    return any(t.dim() >= 2 for t in (*module.parameters(), *module.buffers(), *plain))
