"""What a trace read and took as constant, and the check that it still is.

Each `Read` is one step from an earlier one's value, so every read has a path from a module of the
model or from an imported module. That is how a copy or a file finds it again.
"""

import collections
import contextlib
import enum
import functools
import hashlib
import itertools
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsify.runtime import memoized
from sparsify.runtime.overrides import MISSING, underlying
from sparsify.runtime.watched import Memory
from sparsify.support import private
from sparsify.support.storages import is_plain, same_tensor

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TABLES = ("_parameters", "_buffers", "_modules")
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_LITERALS = frozenset(
    (type(None), bool, int, float, complex, str, bytes, range, type(...))
    + (torch.dtype, torch.device, torch.memory_format, torch.layout)
)
# What these hold can never be replaced.
_FIXED = (
    tuple,
    frozenset,
    types.MethodType,
    functools.partial,
    property,
    staticmethod,
    classmethod,
)
PLUMBING = frozenset(vars(nn.Module())) - {"training"} | {"forward", "_compiled_call_impl"}
UNNAMED = "unnamed"  # how a file stands for a read that has no path; it never holds
_CPU = torch.device("cpu")
_ALL_MISSING = itertools.repeat(MISSING)
LAST = 2**31  # an epoch after all others

# torch's settings that a model may read. Those under `torch.backends` go by their own names.
MODES: dict[str, Callable[[], Any]] = {
    "default dtype": torch.get_default_dtype,
    # Only a mode can set it, and torch is slow to look for one.
    "default device": lambda: torch.get_default_device() if private.function_mode_count() else _CPU,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "matmul precision": torch.get_float32_matmul_precision,
    "number of threads": torch.get_num_threads,
    "anomaly detection": torch.is_anomaly_enabled,
    "process group": lambda: (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    ),
    "autocast": lambda: tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    ),
}


@dataclass(eq=False)
class Read:
    """`GETTERS[how](parent.value, key)` gave `value`. Without a parent, it is where paths start."""

    parent: "Read | None"
    how: str
    key: Any
    value: Any
    is_shared: bool = True  # with the world, where a private one lies inside the model's copy
    first: int = 0  # epochs: how many Python parts the graph had called when it read this
    last: int = LAST

    @property
    def owner(self) -> Any:
        return None if self.parent is None else self.parent.value

    @property
    def may_change(self) -> bool:
        is_fixed = isinstance(self.owner, _FIXED) or self.key in ("__closure__", "__globals__")
        return self.how in GETTERS and not is_fixed

    def lineage(self) -> Iterator["Read"]:
        """Itself, and back to the start of its path."""
        step: Read | None = self
        while step is not None:
            yield step
            step = step.parent

    def now(self) -> Any:
        return underlying(GETTERS[self.how](self.owner, self.key))

    def __str__(self) -> str:
        if self.how == UNNAMED:
            return "perhaps a cached object outside the model"
        if self.parent is None or self.how == "mode":
            return f"torch's {self.key}" if self.how == "mode" else str(self.key or "")
        if self.how == "item":
            return f"{self.parent}[{str(self.key)[:40]!r}]"
        if self.how == "result":
            return f"{self.parent}()"
        if self.how == "hooks":
            return f"the set of hooks on {str(self.parent) or 'the model'}"
        is_named = isinstance(self.key, str) and self.how != "field"
        return f"{self.parent}.{self.key}".lstrip(".") if is_named else str(self.parent)


@dataclass(frozen=True)
class Digest:
    """A saved read's value, which the model at hand does not have at present."""

    text: str

    @staticmethod
    def of(value: Any) -> "Digest":
        if isinstance(value, Digest):
            return value
        return Digest(hashlib.sha256(_described(value)).hexdigest()[:12])

    @staticmethod
    def is_exact_for(value: Any) -> bool:
        """Of other objects it tells only the kind."""
        if type(value) is tuple:
            return all(map(Digest.is_exact_for, value))
        is_array = isinstance(value, Tensor) and is_plain(value)
        return is_array or is_literal(value) or value is MISSING or isinstance(value, Digest)


def _described(value: Any) -> bytes:
    """Alike in any process."""
    if type(value) in (tuple, frozenset):
        items = [_described(item) for item in value]
        return b"(%s)" % b",".join(items if type(value) is tuple else sorted(items))
    if isinstance(value, Tensor) and is_plain(value):
        flat = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return f"{value.dtype} {value.shape}".encode() + flat.view(torch.uint8).numpy().tobytes()
    if is_literal(value) or value is MISSING:
        return f"{type(value).__name__} {value!r}".encode(errors="replace")
    is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | enum.Enum)
    name = value.name if isinstance(value, enum.Enum) else is_named and value.__name__
    return f"{type(value).__name__} {name}".encode(errors="replace")


def is_literal(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_literal, value))
    return type(value) in _LITERALS or isinstance(value, np.generic)


def is_same(now: Any, then: Any) -> bool:
    """Whether a graph that was traced with `then` is right for `now`."""
    if now is then:
        return True
    if isinstance(then, Digest):
        return Digest.is_exact_for(now) and Digest.of(now) == then
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        return same_tensor(now, then)
    if type(now) is not type(then):
        return False
    if type(now) in (tuple, torch.Size):
        return len(now) == len(then) and all(map(is_same, now, then))
    if type(now) is list:  # an equal one in its place, as after `self.size = [h, w]`
        return is_same(tuple(now), tuple(then))
    return (is_literal(now) or isinstance(now, types.MethodType | frozenset)) and bool(now == then)


def own_attributes(owner: Any) -> dict[str, Any]:
    """Without running any of the object's own code."""
    found = class_attribute(type(owner), "__dict__")
    if isinstance(owner, type):
        return {}
    if type(owner).__module__ == "_thread" or _is_thread_local(owner):
        return getattr(owner, "__dict__", {})
    return found.__get__(owner) if isinstance(found, _FIELDS) else {}


def _is_thread_local(owner: Any) -> bool:
    return issubclass(type(owner), threading.local)


def table_of(owner: Any, name: str) -> dict[str, Any]:
    """The dict in which an object keeps, or would keep, an attribute."""
    own = own_attributes(owner)
    if name in own or not issubclass(type(owner), nn.Module):
        return own
    return next((own[table] for table in _TABLES if name in own.get(table, ())), own)


def class_attribute(kind: Any, name: str) -> Any:
    for base in kind.__mro__:
        if name in (own := vars(base)):
            return own[name]
    return MISSING


def _field(owner: Any, name: str) -> Any:
    """A slot, or what a function or another built-in object holds."""
    descriptor = class_attribute(type(owner), name)
    if name == "__class__":
        return type(owner)
    with contextlib.suppress(AttributeError, ValueError):
        return descriptor.__get__(owner) if isinstance(descriptor, _FIELDS) else MISSING
    return MISSING


def _item(owner: Any, key: Any) -> Any:
    if isinstance(owner, dict):
        return dict.get(owner, key, MISSING)
    is_sequence = isinstance(owner, list | tuple | collections.deque)
    return owner[key] if is_sequence and 0 <= key < len(owner) else MISSING


def _content(owner: Any, _: None) -> Any:
    if isinstance(owner, np.ndarray):
        return owner.shape, str(owner.dtype), owner.tobytes()
    if isinstance(owner, set | bytearray):
        return frozenset(owner) if isinstance(owner, set) else bytes(owner)
    return owner  # a tensor, which is compared with a copy


def _referent(owner: Any, _: None) -> Any:
    if isinstance(owner, ContextVar):
        with contextlib.suppress(LookupError):
            return owner.get()
    return owner() if isinstance(owner, weakref.ref) else MISSING


def _mode(_: None, name: str) -> Any:
    if name in MODES:
        return MODES[name]()
    if not name.startswith("backends.") or "._" in name:
        return MISSING
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        found = operator.attrgetter(name)(torch)
        return found() if name.endswith("_enabled") and callable(found) else found
    return MISSING


def _submodule(model: nn.Module, path: str) -> Any:
    """Missing if it has been taken out, which the read of its name notices."""
    with contextlib.suppress(AttributeError):
        return model.get_submodule(path)
    return MISSING


GETTERS: dict[str, Callable[[Any, Any], Any]] = {
    "attribute": lambda owner, name: table_of(owner, name).get(name, MISSING),
    "class attribute": class_attribute,
    "field": _field,
    "item": _item,
    "length": lambda owner, _: len(owner),
    "hooks": lambda owner, _: tuple(len(vars(owner)[table]) for table in HOOK_TABLES),
    "content": _content,
    "referent": _referent,
    "result": memoized.result_for,
    "environment": lambda _, name: os.environ.get(name),
    "mode": _mode,
    UNNAMED: lambda *_: MISSING,
}
ANCHORS: dict[str, Callable[[Any, str], Any]] = {
    "module": _submodule,
    "import": lambda _, name: sys.modules.get(name, MISSING),
}


class Checks:
    """Some reads, arranged so that the usual answer takes no Python for each."""

    def __init__(self, reads: Iterable[Read]) -> None:
        self._reads = list(reads)
        self._slow: list[Read] = []
        lookups: dict[Any, list[tuple[Any, Any, Any]]] = {dict.get: [], getattr: []}
        lengths: list[tuple[Any, int]] = []
        for read in self._reads:
            owner, key = read.owner, read.key
            if read.how == "hooks" and type(read.value) is tuple:
                lengths += zip((vars(owner)[t] for t in HOOK_TABLES), read.value, strict=True)
            elif read.how == "length":
                lengths.append((owner, read.value))
            elif (lookup := _quick_lookup(read)) and is_same(read.now(), read.value):
                get, table = lookup
                found = get(table, key, MISSING)
                if found is read.value or underlying(found) is read.value:
                    lookups[get].append((table, key, found))
                    lookups[get] += [(other, key, MISSING) for other in _other_homes(read)]
                else:
                    self._slow.append(read)
            else:
                self._slow.append(read)
        self._lookups: list[Any] = [
            (get, *zip(*rows, strict=True)) for get, rows in lookups.items() if rows
        ]
        self._sized = [table for table, _ in lengths]
        self._lengths = [length for _, length in lengths]

    def is_untouched(self) -> bool:
        """Unlike `changes`, this does not take an equal value for the same."""
        return self._passes_quickly() and all(read.now() is read.value for read in self._slow)

    def _passes_quickly(self) -> bool:
        if self._sized and list(map(len, self._sized)) != self._lengths:
            return False
        try:
            for get, tables, keys, values in self._lookups:
                if not all(map(operator.is_, map(get, tables, keys, _ALL_MISSING), values)):
                    return False
        except ValueError:  # a closure's variable has been deleted
            return False
        return True

    def changes(self) -> list[Read]:
        is_quick = self._passes_quickly()
        if is_quick and not self._slow:
            return []
        suspects = self._slow if is_quick else self._reads
        changed = [read for read in suspects if not is_same(read.now(), read.value)]
        if not (is_quick or changed):
            vars(self).update(vars(Checks(self._reads)))  # only equal values have come in
        return changed


def _other_homes(read: Read) -> list[dict[str, Any]]:
    """Where a name that a module lacks would go as a child, a parameter or a buffer."""
    is_lacking = read.how == "attribute" and read.value is MISSING
    if not (is_lacking and isinstance(read.owner, nn.Module)):
        return []
    is_inherited = class_attribute(type(read.owner), read.key) is not MISSING
    return [] if is_inherited else [vars(read.owner)[table] for table in _TABLES]


def _quick_lookup(read: Read) -> tuple[Any, Any] | None:
    if read.how == "attribute" and not _is_thread_local(read.owner):
        return dict.get, table_of(read.owner, read.key)
    if read.how == "item" and isinstance(read.owner, dict):
        return dict.get, read.owner
    has_no_code = isinstance(read.value, types.FunctionType | property) or not hasattr(
        type(read.value), "__get__"
    )
    if read.how == "class attribute" and has_no_code:
        return getattr, read.owner
    is_plain_field = (
        type(read.owner) in (types.FunctionType, types.CellType) and read.value is not MISSING
    )
    return (getattr, read.owner) if read.key == "__class__" or is_plain_field else None


class Guard:
    """Private reads are checked only once something could have changed the model's copy."""

    def __init__(self, reads: Iterable[Read]) -> None:
        self.reads = list(reads)  # each after its parent
        self._checks: Checks | None = None
        self._is_exposed = False
        self._suspects: set[Memory] = set()
        self._tensors: dict[Memory, Read] = {}

    @property
    def is_unmatched(self) -> bool:
        """Whether the model that it was loaded with differs from the one that was traced."""
        return any(isinstance(read.value, Digest) and not read.is_shared for read in self.reads)

    @property
    def private_tensors(self) -> list[Read]:
        return [r for r in self.reads if not r.is_shared and isinstance(r.value, Tensor)]

    def expose(self, memories: dict[int, Memory], suspects: set[Memory]) -> None:
        """`memories` are by their tensors' ids, and enter `suspects` when they are written to."""
        watched = (read for read in self.private_tensors if id(read.value) in memories)
        self._tensors = {memories[id(read.value)]: read for read in watched}
        self._suspects, self._is_exposed, self._checks = suspects, True, None

    def changes(self) -> list[Read]:
        if (checks := self._checks) is None:
            due = (r for r in self.reads if r.may_change and (r.is_shared or self._is_exposed))
            checks = self._checks = Checks(due)
        changed = checks.changes()
        if self._suspects:
            written = (memory for memory in list(self._suspects) if memory in self._tensors)
            changed += [self._tensors[memory] for memory in written if memory.has_changed()]
        return changed
