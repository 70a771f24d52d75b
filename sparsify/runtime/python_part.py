"""A module that could not be traced, as a node of a graph.

A graph can turn out not to fit a call after such a part has run, and it must not run twice. So
each call is noted, and the source model then takes over with the noted results.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.runtime.convention import TensorKind, kind_of
from sparsify.runtime.functions import AssumptionFailed
from sparsify.runtime.guard import Guard
from sparsify.runtime.overrides import Override
from sparsify.support.storages import version_of
from sparsify.support.structure import Structure, build, flatten, tensors_in


@dataclass
class Call:
    module: nn.Module
    arguments: Sequence[Tensor]
    written: Sequence[bool]  # whether it may have changed each
    result: Any = None
    error: Exception | None = None

    def replay(self, arguments: Sequence[Tensor], copies: bool) -> Any:
        for new, old, is_written in zip(arguments, self.arguments, self.written, strict=False):
            if is_written and new.shape == old.shape and not torch.equal(new, old):
                new.copy_(old)
        if self.error is not None:
            raise self.error
        counterparts = dict(zip(map(id, self.arguments), arguments, strict=False))
        structure, tensors = flatten(self.result, strict=False)
        if not copies and counterparts.keys().isdisjoint(map(id, tensors)):
            return self.result
        own = (tensor.clone() if copies else tensor for tensor in tensors)
        return build(structure, list(map(counterparts.get, map(id, tensors), own)))


class Journal:
    """The Python parts that one call of a graph has run."""

    def __init__(self, guard: Guard | None) -> None:
        self.calls: list[Call] = []
        self._guard = guard

    def __enter__(self) -> "Journal":
        self._token = _journal.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _journal.reset(self._token)

    def check(self) -> None:
        """That no part has changed what the rest of the graph takes as constant."""
        for read in self._guard.changes() if self._guard else ():
            if read.last >= len(self.calls):
                raise AssumptionFailed(f"a Python part has changed {read}")

    def may_start_again(self) -> bool:
        """False if the source would now read something else than the graph did."""
        changed = self._guard.changes() if self._guard and self.calls else ()
        return all(read.first >= len(self.calls) for read in changed)


_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)
_script: ContextVar[tuple[collections.deque[Call], bool] | None] = ContextVar(
    "script", default=None
)


@contextlib.contextmanager
def replaying(calls: Sequence[Call], copies: bool = False) -> Iterator[None]:
    """Inside, these calls are answered in order without running their modules."""
    for module in {call.module for call in calls}:
        if type(vars(module).get("_compiled_call_impl")) is not Override:
            Override.install(module, "_compiled_call_impl", _Caller(module))
    token = _script.set((collections.deque(calls), copies))
    try:
        yield
    finally:
        _script.reset(token)


@dataclass(frozen=True)
class _Caller:
    module: nn.Module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_or_replay(self.module, args, kwargs)


def call_or_replay(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    script = None if torch.compiler.is_dynamo_compiling() else _script.get()
    if script is not None and script[0] and script[0][0].module is module:
        return script[0].popleft().replay(tensors_in((args, kwargs)), script[1])
    return module._call_impl(*args, **kwargs)


def noted_call(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Call:
    arguments = tensors_in((args, kwargs))
    versions = list(map(version_of, arguments))
    call = Call(module, arguments, ())
    try:
        call.result = call_or_replay(module, args, kwargs)
    except Exception as error:
        call.error = error
    pairs = zip(arguments, versions, strict=True)
    call.written = [tensor.is_inference() or version_of(tensor) != old for tensor, old in pairs]
    return call


class PythonPart(nn.Module):
    """Calls `module` as its parent did, hooks and all, from a flat list of the graph's values.

    It returns the tensors of the result, provided that this is still like the one that was traced.
    Files before version 3 do not say what that was, and their graphs take the result as it is.
    """

    def __init__(
        self,
        path: str,
        module: nn.Module,
        arguments: Structure,
        result: tuple[Structure, tuple[TensorKind, ...]] | None,
    ) -> None:
        super().__init__()
        self.path = path
        self.module = module
        self.arguments = arguments
        self.result = result
        self.training = False

    def forward(self, *values: Any) -> Any:
        call = noted_call(self.module, *build(self.arguments, values))
        if (journal := _journal.get()) is not None:
            journal.calls.append(call)
        if call.error is not None:
            raise call.error
        if journal is not None:
            journal.check()
        if self.result is None:
            return call.result
        structure, tensors = flatten(call.result, strict=False)
        if (structure, tuple(map(kind_of, tensors))) != self.result:
            raise AssumptionFailed(f"{self.path!r} returned another kind of result")
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


class WholeModel(nn.Module):
    """The same for the model itself, whose arguments may be anything."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.path = ""
        self.module = module
        self.training = False

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.module(*args, **kwargs)
