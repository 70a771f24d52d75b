"""Runs the model as it is, to see which modules have effects that no graph could repeat.

Those are never traced, so no stand-in for a size ends up in anyone's state.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.capture.copying import has_hooks
from sparsify.capture.observer import Key, Observer, Scope
from sparsify.errors import SparsifyError
from sparsify.runtime.guard import Read, is_same, table_of
from sparsify.runtime.operations import IGNORE_VALUES
from sparsify.runtime.overrides import MISSING, Override, own_method
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.runtime.settings import MadeByForward, made_by_forward, settings_of
from sparsify.runtime.state import reachable
from sparsify.support import private
from sparsify.support.example import Example
from sparsify.support.modes import Dispatched
from sparsify.support.storages import is_plain
from sparsify.support.structure import tensors_in

STATEFUL = "changes its own state when it runs"
CHANGES_OUTSIDE = "changes something outside the model when it runs"
_IGNORE_VALUES = frozenset(f"aten::{name}" for name in (*IGNORE_VALUES, "new_empty"))
_CHANGES_ORIGINAL = (
    "sparsify works on a copy of the model, but running the copy changed the model itself, as a "
    "hook that names it by a global does; make the hook a method"
)


@dataclass
class Effects:
    untraceable: dict[nn.Module, str] = field(default_factory=dict)
    called: set[nn.Module] = field(default_factory=set)
    maskers: set[nn.Module] = field(default_factory=set)  # their hooks only set weights
    # What some module sets on every call, and to what may depend on the input, by its writer.
    volatile: dict[Key, nn.Module] = field(default_factory=dict)
    made: MadeByForward = field(default_factory=dict)
    keeps_alive: list[Any] = field(default_factory=list)  # the owners, since keys hold their ids


def first_run(
    paths: dict[nn.Module, str], example: Example, rehearse: Rehearsal, original: nn.Module
) -> tuple[Effects, Container[int]]:
    """Also returns the ids of all that the original holds."""
    model = next(iter(paths))
    theirs = {id(value): value for _, value in reachable(original, through_hooks=True)}
    ours = {id(value) for _, value in reachable(model, through_hooks=True)}
    run = _Run(paths, theirs, {key: theirs[key] for key in theirs.keys() - ours})
    with rehearse():
        run.watch(model, example)
        if run.saw_a_write:  # what is set up once does not count
            run.is_steady = True
            run.effects.untraceable = {
                m: why for m, why in run.effects.untraceable.items() if why == STATEFUL
            }
            once = settings_of(model)
            run.watch(model, example)
            twice = settings_of(model)
    if run.is_steady:
        run.effects.made = made_by_forward(settings_of(model), once, twice)
    return run.effects, theirs


class _Run:
    def __init__(
        self, paths: dict[nn.Module, str], shared: Container[int], forbidden: dict[int, Any]
    ) -> None:
        self.effects = Effects()
        self.saw_a_write = False
        self.is_steady = False
        self._paths = paths
        self._shared = shared
        self._forbidden = forbidden
        tensors = (t for t in forbidden.values() if isinstance(t, Tensor) and is_plain(t))
        self._forbidden_memory = {tensor.untyped_storage() for tensor in tensors}
        self._from_input: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._fresh: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._writes: list[list[bool]] = [[]]  # for each open scope: whether each came from input

    def watch(self, model: nn.Module, example: Example) -> None:
        self._observer = Observer(self._paths, self._shared)

        def run(*args: Any, **kwargs: Any) -> Any:
            self._fresh.update(_storages((args, kwargs)))
            self._from_input.update(_storages((args, kwargs)))
            with self._observer.observing(), Dispatched(self._on_operator):
                return model(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            for module in self._paths:
                forward = functools.partial(self._forward, module, own_method(module, "forward"))
                stack.callback(Override.install(module, "forward", forward).remove)
                call = functools.partial(self._call, module)
                stack.callback(Override.install(module, "_compiled_call_impl", call).remove)
            example.try_on(model, run=run)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.effects.called.add(module)
        if not has_hooks(module):
            return module._call_impl(*args, **kwargs)
        with self._scope(module, "_forward_pre_hooks", "_forward_hooks") as verdict:
            result = module._call_impl(*args, **kwargs)
        is_before = not (
            module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
        )
        if verdict.sets_weights and not (verdict.reason or verdict.sets_others) and is_before:
            self.effects.maskers.add(module)
        else:
            self.effects.maskers.discard(module)
        return result

    def _forward(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._scope(module, "forward") as verdict:
            result = forward(*args, **kwargs)
        if verdict.reason:
            self.effects.untraceable.setdefault(module, verdict.reason)
        return result

    @contextlib.contextmanager
    def _scope(self, module: nn.Module, *entries: str) -> Iterator["_Verdict"]:
        verdict = _Verdict()
        writes: list[bool] = []
        self._writes.append(writes)
        try:
            with self._observer.scope(module, *entries) as scope:
                yield verdict
        finally:
            self._writes.pop()
            was_paused, self._observer.is_paused = self._observer.is_paused, True
            try:
                self._judge(module, scope, writes, verdict)
            finally:
                self._observer.is_paused = was_paused

    def _judge(
        self, module: nn.Module, scope: Scope, writes: list[bool], verdict: "_Verdict"
    ) -> None:
        verdict.sets_weights, reasons = bool(writes), [STATEFUL] if any(writes) else []
        reaches_original = False
        for key, read, now in list(scope.written()):
            self.saw_a_write = True
            has_changed = not is_same(now, read.value)
            if id(read.owner) in self._forbidden and has_changed:
                reaches_original = True
                undo(read)
            is_from_input = not self._from_input.isdisjoint(_storages(now))
            if isinstance(now, Tensor) and not is_from_input:
                verdict.sets_weights = True
            else:
                verdict.sets_others = True
                self.effects.volatile.setdefault(key, module)
                self.effects.keeps_alive.append(read.owner)
            if read.is_shared and (has_changed or is_from_input):
                reasons.append(CHANGES_OUTSIDE)
            elif is_from_input or (has_changed and self.is_steady):
                reasons.append(STATEFUL)
        if reaches_original:
            raise SparsifyError(_CHANGES_ORIGINAL)
        self.saw_a_write |= scope.refusal is not None
        verdict.reason = next(iter(reasons), scope.refusal)

    def _on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = _storages((args, kwargs))
        read = _storages(args[:1]) if func.name() == "aten::type_as" else given
        is_from_input = not (self._from_input.isdisjoint(read) or func.name() in _IGNORE_VALUES)
        written = _storages(written_by(func, args, kwargs))
        if not self._forbidden_memory.isdisjoint(written):
            raise SparsifyError(_CHANGES_ORIGINAL)
        self._writes[-1] += [is_from_input for storage in written if storage not in self._fresh]
        result = func(*args, **kwargs)
        made = [storage for storage in _storages(result) if storage not in given]
        self._fresh.update(made)
        if is_from_input:
            self._from_input.update((*made, *written))
        return result


@dataclass
class _Verdict:
    reason: str | None = None
    sets_weights: bool = False
    sets_others: bool = False


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    schema = getattr(operator, "_schema", None)
    if schema is None or not (schema.is_mutable or "batch_norm" in schema.name):
        return []
    given = {**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs}
    names = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if "batch_norm" in schema.name and given.get("training"):  # its schema does not say so
        names += ["running_mean", "running_var"]
    return tensors_in([given.get(name) for name in names])


def _storages(value: Any) -> list[torch.UntypedStorage]:
    with private.without_torch_function():
        return [tensor.untyped_storage() for tensor in tensors_in(value) if is_plain(tensor)]


def undo(read: Read) -> None:
    """Only what this thread's code wrote. Other threads' changes to the original stay."""
    owner = read.owner
    if read.how == "length" and isinstance(owner, list | dict):
        while len(owner) > read.value:
            owner.popitem() if isinstance(owner, dict) else owner.pop()
    elif read.how in ("attribute", "item"):
        table = table_of(owner, read.key) if read.how == "attribute" else owner
        if read.value is MISSING:
            del table[read.key]
        else:
            table[read.key] = read.value
