"""Records one call of a module as a graph, with a guard for all that it took as constant."""

import gc
import operator
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.capture import bytecode
from sparsify.capture.builtins import SizeAware
from sparsify.capture.constants import Constants
from sparsify.capture.copying import has_hooks
from sparsify.capture.first_run import CHANGES_OUTSIDE, STATEFUL
from sparsify.capture.hoisting import hoist_sizes
from sparsify.capture.observer import Key, Scope
from sparsify.capture.sizes import LOOKS_UP, Number, Pieces, Untraceable
from sparsify.capture.subject import DependsOnShapes, Leeway, StartAgain, Subject
from sparsify.errors import one_line
from sparsify.runtime.convention import Convention, Parameters, kind_of
from sparsify.runtime.function_cache import CachedCall, FunctionCache, function_named
from sparsify.runtime.guard import Guard, Read, is_literal, is_same
from sparsify.runtime.memoized import CACHED_FUNCTION
from sparsify.runtime.part import TracedPart
from sparsify.runtime.python_part import Call, PythonPart, noted_call
from sparsify.runtime.source_cache import Cache, remember
from sparsify.support import private
from sparsify.support.modes import Dispatched, autocast_dtype, has_global_hooks
from sparsify.support.storages import version_of
from sparsify.support.structure import Container as Nest
from sparsify.support.structure import (
    Frozen,
    Structure,
    UnknownObject,
    build,
    cloned,
    flatten,
)

STAND_INS = (Tensor, Number, Pieces)


class Tracer(Constants):
    """A trace may `settle` the model's state, as by applying a mask in place or filling a cache.

    It then has to be repeated from that state, `is_warm`, where it must change nothing more. A
    trace that has `suspects` is no graph to keep: they may cache by size, as `caches` finds out.
    """

    def __init__(self, subject: Subject, leeway: Leeway, is_warm: bool) -> None:
        super().__init__(subject, is_warm)
        self.stored_sizes: dict[Key, nn.Module] = {}  # with each one's writer
        self.overwritten: dict[Key, Read] = {}  # attributes and items, as they first were
        self.suspects: dict[nn.Module, str] = {}  # why each would otherwise stay Python
        self.may_have_hit = False  # a cache, which was full already
        self.branches: dict[str, tuple[nn.Module, str]] = {}  # by place, whose and what it does
        self.reasons_to_specialise: list[str] = []
        self.calls: list[Call] = []  # of Python parts
        self.inlined: list[nn.Module] = []
        self._leeway = leeway
        self._aware = SizeAware(
            self, lambda v: isinstance(v, Tensor) and self.is_traced(v), self._call_cached
        )
        self._cached_calls: list[tuple[Any, CachedCall, list[fx.Node]]] = []

    @property
    def depends_on_shapes(self) -> bool:
        return any((self.reasons_to_specialise, self.branches, self.suspects, self._cached_calls))

    @property
    def _holds_sizes(self) -> bool:
        return self.depends_on_shapes or bool(self.stored_sizes)

    def trace(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> TracedPart:
        """Raises `Untraceable` or `StartAgain`. The arguments may be written to."""
        subject, parameters = self._subject, Parameters.of(self._subject.forwards[module])
        try:
            arguments, tensors = flatten(parameters.bind(args, kwargs))
            versions = list(map(version_of, tensors))
            result = self._record(module, args, kwargs, tensors)
        except UnknownObject as error:
            raise Untraceable(f"takes or returns {error}") from None
        except Exception as error:
            raise Untraceable(f"cannot be traced ({one_line(error)})") from None
        self._judge_weights(module)
        if not self.suspects:
            self._reject_kept_values()
        if self.depends_on_shapes and (self.calls or versions != list(map(version_of, tensors))):
            raise Untraceable("depends on its input's shape, and has effects that cannot be undone")
        self.drop_unused_items()
        if not self.suspects:
            self.fixes_dtypes |= hoist_sizes(self.graph, self._attributes, self._hold, self._device)
        part = TracedPart(self._attributes, self.graph)
        part.path, part.device, part.guard = subject.paths[module], subject.device, self._guard()
        part.convention = Convention(
            parameters,
            arguments,
            tuple(kind_of(tensor) for tensor in tensors),
            result,
            subject.device,
            autocast_dtype(subject.device),
            self.fixes_dtypes,
            self.hides_grad_mode,
        )
        return part

    def _record(
        self, module: nn.Module, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Structure:
        self._stack.append(module)
        inputs = {}
        for index, tensor in enumerate(tensors):
            self.annotate(node := self.graph.placeholder(f"input_{index}"), tensor)
            inputs[id(tensor)] = self.follow(node, tensor)
        call, given = flatten((args, kwargs))

        def run() -> Any:
            own = build(call, [inputs[id(tensor)] for tensor in given])
            result = self._inline(module, *own)
            with self._aside():
                if flatten(own, STAND_INS, strict=False)[0] != call:
                    raise Untraceable("changes a container that it was given")
            return result

        # With gradients on, a `no_grad` block or a custom autograd function shows as a change.
        with (
            self._aware.methods_of(module.modules()),
            torch.enable_grad(),
            self,
            Dispatched(self._on_operator),
            self._observer.observing(),
        ):
            self.is_recording = True
            try:
                result = self._call_root(run)
            finally:
                self.is_recording = False
        structure, outputs = flatten(result, STAND_INS)
        for _, cached_call, values in self._cached_calls:
            self._end_with(FunctionCache(cached_call), values)
        for output in (output for output in outputs if isinstance(output, Tensor)):
            if self.may_have_hit and not self._is_warm:
                break  # it may be what is cached, and this trace is not the last
            if not self.is_traced(output) or output.untyped_storage() in self._used:
                raise Untraceable("returns a constant, which a caller could change")
        nodes = tuple(map(self._argument, outputs))
        self.graph.output(nodes[0] if len(nodes) == 1 and nodes[0].meta["on_device"] else nodes)
        return structure

    def _call_root(self, run: Callable[[], Any]) -> Any:
        return run()

    # ------------------------------------------------------------------------------- modules

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Traces through `module`, or else records a call to it."""
        effects = self._subject.effects
        if self._may_inline(module):
            with self._aside():
                call = flatten((args, kwargs), STAND_INS, strict=False)[0]
            last = next(iter(reversed(self.graph.nodes)))
            histories: tuple[list[Any], ...] = (
                self.written,
                self.calls,
                self.inlined,
                self._scopes,
            )
            lengths = list(map(len, histories))
            self._stack.append(module)
            try:
                return self._inline(module, args, kwargs, has_hooks(module))
            except Untraceable as cause:
                effects.untraceable[module] = str(cause)
                if isinstance(cause, DependsOnShapes):
                    self._subject.may_stand_alone.add(module)
            except Exception as error:
                effects.untraceable[module] = f"cannot be traced ({one_line(error)})"
            finally:
                self._stack.pop()
            has_overwritten = any(node <= last for node in self.written[lengths[0] :])
            if has_overwritten or len(self.calls) > lengths[1] or self._holds_sizes:
                raise StartAgain
            for history, length in zip(histories, lengths, strict=True):
                del history[length:]
            while (node := next(iter(reversed(self.graph.nodes)))) is not last:
                self.graph.erase_node(node)
            with self._aside():
                if flatten((args, kwargs), STAND_INS, strict=False)[0] != call:
                    raise Untraceable("shares a container with a Python part")
        return self._call_python(module, args, kwargs)

    def _may_inline(self, module: nn.Module) -> bool:
        self._check_modes()
        effects = self._subject.effects
        only_masks = module in effects.maskers and not has_global_hooks()
        return module not in effects.untraceable and (only_masks or not has_hooks(module))

    def call_forward(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """For code that calls a child's forward itself, and so none of its hooks."""
        self.inlined.append(module)
        forward = self._subject.forwards[module]
        result = self._aware.adapted(forward)(*args, **kwargs)
        if getattr(forward, "__func__", None) is nn.MultiheadAttention.forward:
            # Tracing turns off its fused path, whose result has other strides.
            with self._aside(), private.without_torch_function():
                is_turned = not result[0].is_contiguous() and not module.training
                is_fused = is_turned and forward(*args, **kwargs)[0].is_contiguous()
            return (result[0].contiguous(), result[1]) if is_fused else result
        return result

    def _inline(self, module: nn.Module, args: Any, kwargs: Any, runs_hooks: bool = False) -> Any:
        entries = ("forward", "_forward_pre_hooks") if runs_hooks else ("forward",)
        with self._observer.scope(module, *entries) as scope:
            self._open.append(scope)
            try:
                if len(self._stack) > 1:  # the outermost one's hooks have run by now
                    self._observer.note(self._observer.known[id(module)], "hooks", None)
                for hook in module._forward_pre_hooks.values() if runs_hooks else ():
                    nodes = len(self.graph.nodes)
                    if hook(module, args) is not None or len(self.graph.nodes) > nodes:
                        raise Untraceable("has hooks")
                result = self.call_forward(module, args, kwargs)
            finally:
                self._open.pop()
        self._scopes.append(scope)
        self._judge(scope)
        return result

    def _judge(self, scope: Scope) -> None:
        """Of what a module's own code has done to Python state."""
        if scope.refusal:
            raise Untraceable(scope.refusal)
        with self._aside():
            written = [
                (key, read, now, flatten(now, STAND_INS, strict=False)[1])
                for key, read, now in scope.written()
            ]
        for key, read, now, held in written:
            self.overwritten.setdefault(key, read)
            nodes = [self._argument(value) for value in held if self.is_traced(value)]
            if any(node.meta["from_values"] for node in nodes):
                raise Untraceable(STATEFUL)
            if nodes:
                self.stored_sizes[key] = self._stack[-1]
                if not read.is_shared and self._suspect(STATEFUL):
                    continue
                self.specialise(STATEFUL)
            numbers = [value for value in held if isinstance(value, Number)]
            for number in numbers:
                number.settled()
            self.stand_ins = [r for r in self.stand_ins if not any(r() is value for value in held)]
            with self._aside():
                plain = (
                    build(
                        flatten(now, STAND_INS, strict=False)[0],
                        [getattr(v, "example", v) for v in held],
                    )
                    if numbers
                    else now
                )
                has_changed = not is_same(plain, read.value)
            if has_changed and (read.is_shared or self._is_warm):
                raise Untraceable(CHANGES_OUTSIDE if read.is_shared else STATEFUL)
            self.settles |= has_changed
        self._judge_reads(scope)

    def _judge_reads(self, scope: Scope) -> None:
        volatile = self._subject.effects.volatile
        for key in scope.reads.keys() & volatile.keys():
            is_ours = volatile[key] in self.inlined or volatile[key] in self._stack
            if not is_ours and not self._may_fix_sizes:
                raise Untraceable(f"reads {scope.reads[key]}, which Python code sets on each call")

    def _call_python(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._aside():
            try:
                structure, values = flatten((args, kwargs), STAND_INS)
            except UnknownObject as error:
                raise Untraceable(f"passes {error} to a Python part") from None
            if self._is_warm and any(self._has_changed(scope) for scope in self._open):
                raise Untraceable("changes its state for as long as a Python part runs")
        part = PythonPart(self._subject.paths[module], module, structure, None)

        def run(*examples: Any) -> Any:
            # It may keep what it is given, and what the graph follows must not outlive the trace.
            given = build(structure, [v.detach() if isinstance(v, Tensor) else v for v in examples])
            before = flatten(given, strict=False)[0]
            with self._aside():
                call = noted_call(module, *given)
            if call.error is not None:
                raise call.error
            if flatten(given, strict=False)[0] != before:
                raise Untraceable("shares a container with a Python part")
            result, tensors = flatten(call.result, strict=False)
            if not _is_steady(result):
                raise Untraceable("calls a Python part that returns a list, a number or an object")
            part.result = result, tuple(map(kind_of, tensors))
            self.calls.append(replace(call, **_copies_of(call)))
            return tensors[0] if len(tensors) == 1 else tuple(tensors)

        with self._inside():
            self._before(
                "", [v for v in values if isinstance(v, Tensor) and not self.is_traced(v)], (), {}
            )
        flat = self.emit("call_module", self._hold(part.path, part), run, values, {})
        self._observer.epoch = len(self.calls)
        assert part.result is not None
        return build(part.result[0], (flat,) if isinstance(flat, Tensor) else flat)

    def _has_changed(self, scope: Scope) -> bool:
        return not all(is_same(now, read.value) for _, read, now in scope.written())

    # -------------------------------------------------------------------------------- shapes

    @property
    def _may_fix_sizes(self) -> bool:
        return self._leeway is Leeway.SIZES and len(self._stack) == 1

    def specialise(self, reason: str) -> None:
        if not self._may_fix_sizes:
            raise (DependsOnShapes if self._leeway is Leeway.NONE else Untraceable)(reason)
        self.reasons_to_specialise.append(reason)

    def branch(self, reason: str, place: str) -> None:
        if self._leeway is Leeway.BRANCHES:
            self.branches[place] = self._stack[-1], reason
        else:
            self.specialise(reason)

    def _suspect(self, reason: str) -> bool:
        if may_cache := self._leeway is Leeway.BRANCHES and not self._is_warm:
            self.suspects.setdefault(self._stack[-1], reason)
        return may_cache

    def _may_test_a_cache(self, test: Number, frame: types.FrameType) -> bool:
        """Whether a size has been found equal to a number that `forward` may have kept."""
        node = test.traced
        is_equal = node.target is (operator.eq if test.example else operator.ne)
        if not is_equal or bytecode.site_of(frame) in self._subject.plain_branches:
            return False
        has_number = any(not isinstance(side, fx.Node) and side for side in node.args)
        return has_number and not bytecode.is_checking(frame) and bytecode.may_store(frame)

    def outcome_of(self, test: Number, frame: types.FrameType) -> bool | None:
        if self._leeway is Leeway.BRANCHES:
            self.may_have_hit |= self._may_test_a_cache(test, frame)
        return None

    def hash_of(self, size: Number, frame: types.FrameType) -> int | None:
        if not self.is_recording or self._leeway is not Leeway.BRANCHES:
            return None
        if self._stack[-1] not in self.suspects and not self._may_fill_a_dict(frame):
            return None
        is_suspect = self._suspect(f"{LOOKS_UP} {bytecode.place_of(frame)}")
        return hash(size.example) if is_suspect else None

    def _call_cached(self, function: Any, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Traces `inner`, which is `function` without its cache, if it is given sizes."""
        with self._aside():
            owner = (
                self._subject.paths.get(args[0])
                if args and isinstance(args[0], nn.Module)
                else None
            )
            given = args[owner is not None :], kwargs
            arguments, sizes = flatten(given, STAND_INS, strict=False)
            home, name = (str(getattr(function, n, "")) for n in ("__module__", "__qualname__"))
            may_look_inside = (
                sizes
                and all(isinstance(n, Number) and n.traced.meta["from_shapes"] for n in sizes)
                and is_plain_data(arguments)
                and function_named(home, name) is function
                and not function.cache_parameters()["typed"]
            )
        if not (may_look_inside and self.is_recording and self._leeway is Leeway.BRANCHES):
            return function(*args, **kwargs)
        result = inner(*args, **kwargs)
        with self._aside():
            both, held = flatten((given, result), STAND_INS, strict=False)
            if not is_plain_data(both) or any(isinstance(value, Pieces) for value in held):
                raise Untraceable(f"caches an object by a tensor's shape in {name}")
            assert isinstance(both, Nest)
            call = CachedCall(home, name, owner, *both.items)
            self._cached_calls.append((function, call, list(map(self._argument, held))))
        return result

    def _end_with(self, cache: Cache, values: list[Any]) -> None:
        """Last in the graph, once every assumption is known to hold."""
        held = self.graph.get_attr(self._hold("cache", cache))
        for node in (held, self.graph.call_function(remember, (held, *values))):
            self.annotate(node, None)

    def _may_fill_a_dict(self, frame: types.FrameType) -> bool:
        """Not a cached function's, which would keep the stand-ins."""
        values = (read.value for read in self._open[-1].reads.values())
        return bytecode.may_store(frame) and CACHED_FUNCTION not in map(type, values)

    # -------------------------------------------------------------------------------- the end

    def _reject_kept_values(self) -> None:
        if any(value() is not None for value in self.stand_ins):
            gc.collect()
        if any(value() is not None for value in self.stand_ins):
            raise Untraceable("keeps a tensor or a size after it returns")

    def _guard(self) -> Guard:
        merged: dict[Key, Read] = {}
        is_cache = any(reason.startswith(LOOKS_UP) for reason in self.reasons_to_specialise)

        def add(read: Read) -> Read:
            key = id(read.value if read.how == "object" else read.owner), read.how, read.key
            if key not in merged:
                merged[key] = replace(read, parent=read.parent and add(read.parent))
            own = merged[key]
            own.first, own.last = min(own.first, read.first), max(own.last, read.last)
            return own

        reads = (read for scope in self._scopes for read in scope.reads.values())
        for read in sorted(reads, key=lambda read: read.first):
            # Other shapes may add to a cache, as long as this one's entry stays.
            if self._is_guarded(read) and not (
                is_cache and read.how == "length" and isinstance(read.owner, dict) and read.value
            ):
                add(read)
        return Guard(merged.values())

    def _is_guarded(self, read: Read) -> bool:
        """What a function has cached for some size is checked when that size comes."""
        traced = {id(function) for function, _, _ in self._cached_calls}
        results = (step for step in read.lineage() if step.how == "result")
        return read.how == "content" or not any(id(step.owner) in traced for step in results)


def is_plain_data(structure: Structure) -> bool:
    if isinstance(structure, Nest):
        is_bare = not structure.attributes and is_literal(structure.keys)
        return is_bare and all(map(is_plain_data, structure.items))
    return not isinstance(structure, Frozen) or is_literal(structure.value)


def _is_steady(result: Structure) -> bool:
    """Whether a Python part is likely to return the same kind of thing at any size."""
    if isinstance(result, Nest):
        inner = (*result.items, *(value for _, value in result.attributes))
        return result.kind is not list and all(map(_is_steady, inner))
    return not isinstance(result, Frozen) or result.value is None


def _copies_of(call: Call) -> dict[str, Any]:
    """The model's later operations may overwrite both."""
    arguments, result = cloned((list(call.arguments), call.result))
    return {"arguments": arguments, "result": result}
