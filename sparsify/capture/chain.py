"""Finds the largest parts of a model that graphs reproduce.

The model runs on the example. Whenever Python code calls a module, that module is traced with the
arguments at hand. A child that cannot be traced becomes one node of the graph, and when that node
runs, its own children get the same chance.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from sparsify.capture.caches import CacheTracer
from sparsify.capture.copying import has_hooks, stale_weights
from sparsify.capture.first_run import STATEFUL, first_run, undo
from sparsify.capture.sizes import Untraceable
from sparsify.capture.subject import DependsOnShapes, Leeway, StartAgain, Subject
from sparsify.capture.tracer import Tracer
from sparsify.errors import SparsifyError, one_line
from sparsify.runtime.functions import AssumptionFailed
from sparsify.runtime.guard import Read
from sparsify.runtime.naming import free_name, names_of
from sparsify.runtime.operations import HOLD_LAYERS, operation
from sparsify.runtime.overrides import MISSING, Override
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


def capture(
    model: nn.Module,
    example: Example,
    original: nn.Module,
    batch_sizes: Sequence[int] = (),
    every_branch: bool = False,
) -> Captured:
    """`model` is the copy of `original`. Traced parts replace the forwards of its modules."""
    paths, rehearse = {m: path for path, m in model.named_modules()}, Rehearsal(model)
    effects, shared = first_run(paths, example, rehearse, original)
    forwards = {module: module.forward for module in paths}
    subject = Subject(paths, forwards, effects, shared, example.device, names_of(model))
    chain = _Chain(subject, batch_sizes, every_branch)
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
    def __init__(self, subject: Subject, batch_sizes: Sequence[int], every_branch: bool) -> None:
        self._subject, self._batch_sizes, self._every_branch = subject, batch_sizes, every_branch
        self._model = next(iter(subject.paths))
        self._untraceable = subject.effects.untraceable
        self._has_effects = set(self._untraceable)  # no shape makes these traceable
        self._parts: dict[nn.Module, TracedPart | None] = {}
        self._inlined: dict[nn.Module, set[nn.Module]] = {}
        self._covered: set[nn.Module] = set()  # by the graph that the running code stands for
        self._called: dict[nn.Module, None] = {}
        self._settled: list[Snapshot] = []
        self._stands_alone: set[nn.Module] = set()  # a graph, but no part of its parent's
        self._is_busy = self._depends_on_shapes = False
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
            self._stands_alone.discard(module)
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
        self._is_busy = True
        try:
            with torch.no_grad():
                found = self._first_that_traces(module, call)
        finally:
            self._is_busy = False
        if found is None:
            return None
        part, settled, leeway = found
        has_layer = any(operation(node) in HOLD_LAYERS for node in part.graph.nodes)
        if not (has_layer or (is_root and leeway is not Leeway.SIZES)):
            return None
        if leeway is not Leeway.SIZES and module in self._untraceable:
            self._stands_alone.add(module)
        settled.restore()
        self._settled.append(settled)
        return part

    def _first_that_traces(
        self, module: nn.Module, call: Example
    ) -> tuple[TracedPart, Snapshot, Leeway] | None:
        is_traceable = module not in self._untraceable
        leeways = (
            [Leeway.BRANCHES] if is_traceable or module in self._subject.may_stand_alone else []
        )
        # A lone layer that needs its sizes as numbers has no children to compile instead.
        if _is_lone(module):
            leeways.append(Leeway.SIZES)
        reason = ""
        while leeways:
            leeway, self._depends_on_shapes = leeways.pop(0), False
            try:
                return *self._trace(module, call, leeway), leeway
            except Untraceable as cause:
                logger.debug("%r cannot be traced: it %s", self._subject.paths[module], cause)
                if not (reason and isinstance(cause, DependsOnShapes)):  # which would say less
                    reason = str(cause)
                if leeway is Leeway.BRANCHES and is_traceable and self._depends_on_shapes:
                    leeways.insert(0, Leeway.NONE)  # then the children that do stay Python
                else:
                    self._untraceable.setdefault(module, reason)
        return None

    def _trace(
        self, module: nn.Module, call: Example, leeway: Leeway
    ) -> tuple[TracedPart, Snapshot]:
        """The graph, and the state that it needs: what one call of the module leaves."""
        rehearse, forward = Rehearsal(module), self._subject.forwards[module]
        while True:
            with contextlib.suppress(StartAgain):
                settled, last = Snapshot(None), Tracer(self._subject, leeway, is_warm=False)
                with rehearse():
                    part, first = self._run_tracer(last, module, call), last
                may_cache = bool(first.suspects or first.may_have_hit)
                if first.settles or may_cache:
                    with rehearse(), replaying(first.calls, copies=True):
                        call.run(forward)
                        settled = rehearse.snapshot.changes()
                    with rehearse():
                        settled.restore()
                        if may_cache:
                            part, last = self._trace_caches(first, module, call)
                        else:
                            last = Tracer(self._subject, leeway, is_warm=True)
                            part = self._run_tracer(last, module, call)
                if first.stored_sizes and not (may_cache or last.reasons_to_specialise):
                    raise Untraceable(STATEFUL)  # it keeps the first size that it ever sees
                _verify(part, forward, call, last.calls, rehearse, settled)
                if last.branches and not _is_lone(module):
                    if self._every_branch:
                        self._blame(module, dict(last.branches.values()))
                    self._try_other_batches(part, last, module, call, rehearse)
                if isinstance(last, CacheTracer):
                    filled = (read for key, read in first.overwritten.items() if key in last.cached)
                    unfilled = _before_filling(filled, forward, call, rehearse, settled)
                    if unfilled is None:
                        self._blame(module, dict.fromkeys(last.caching or [module], STATEFUL))
                    settled = unfilled
                self._inlined[module] = set(last.inlined) - {module}
                return part, settled

    def _run_tracer(self, tracer: Tracer, module: nn.Module, call: Example) -> TracedPart:
        self._tracer = tracer
        try:
            return tracer.trace(module, *call.fresh())
        finally:
            self._tracer = None
            self._depends_on_shapes |= tracer.depends_on_shapes

    def _trace_caches(
        self, first: Tracer, module: nn.Module, call: Example
    ) -> tuple[TracedPart, Tracer]:
        tracer = CacheTracer(self._subject)
        try:
            part = self._run_tracer(tracer, module, call)
        except Untraceable as cause:
            logger.debug("%r keeps more than a cache: it %s", self._subject.paths[module], cause)
            culprits = dict.fromkeys(tracer.culprits, STATEFUL)
            self._blame(module, culprits or first.suspects or {module: STATEFUL})
        # These stored a size the first time, and never again.
        forgotten = {
            m: STATEFUL for key, m in first.stored_sizes.items() if key not in tracer.cached
        }
        forgotten |= {m: why for m, why in first.suspects.items() if m not in tracer.caching}
        if forgotten:
            self._blame(module, forgotten)
        return part, tracer

    def _try_other_batches(
        self,
        part: TracedPart,
        tracer: Tracer,
        module: nn.Module,
        call: Example,
        rehearse: Rehearsal,
    ) -> None:
        """Batches vary in any server, and must not all go to the source."""
        assert part.convention is not None
        sizes = {2 if call.batch_size == 1 else 1, *self._batch_sizes} - {call.batch_size}
        for size in sorted(sizes):
            try:
                with rehearse():
                    part.run_graph(*part.convention.match(*call.at_batch_size(size).fresh()))
            except AssumptionFailed as error:
                for place, (owner, reason) in tracer.branches.items():
                    if str(error).endswith(place):
                        self._blame(module, {owner: reason})
            except Exception:  # its first axis is no batch
                return

    def _blame(self, root: nn.Module, reasons: dict[nn.Module, str]) -> NoReturn:
        """These modules stay Python."""
        if root in reasons:
            raise Untraceable(reasons[root])
        self._untraceable |= reasons
        raise StartAgain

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
        whole = SourceModel(model)
        whole.made_by_forward = self._subject.effects.made
        root.adopt(whole)
        opaque = [m.module for p in root.parts for m in p.children() if isinstance(m, PythonPart)]
        causes = {
            paths[module]: HAS_HOOKS if has_hooks(module) else self._untraceable[module]
            for module in dict.fromkeys([*self._called, *opaque])
            if module in opaque or module not in self._stands_alone or has_hooks(module)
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


def _before_filling(
    caches: Iterable[Read],
    forward: Callable[..., Any],
    call: Example,
    rehearse: Rehearsal,
    settled: Snapshot,
) -> Snapshot | None:
    """`settled`, with its caches as the user left them: a key may leave out a size that counts."""
    with rehearse():
        settled.restore()
        for read in caches:
            # A graph could not register a buffer in the source's stead.
            if read.value is not MISSING or read.key not in getattr(read.owner, "_buffers", ()):
                undo(read)
        unfilled = rehearse.snapshot.changes()
        with contextlib.suppress(Exception):  # a flag may say that they are full
            call.run(forward)
            if not rehearse.snapshot.differs_from(settled):
                return unfilled
    return None


def _is_lone(module: nn.Module) -> bool:
    return not any(map(_may_hold_a_layer, module.children()))


def _may_hold_a_layer(module: nn.Module) -> bool:
    plain = (v for m in module.modules() for v in vars(m).values() if isinstance(v, Tensor))
    return any(t.dim() >= 2 for t in (*module.parameters(), *module.buffers(), *plain))
