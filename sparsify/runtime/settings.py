"""What a model's modules hold besides their own tensors, and what of it has changed."""

import argparse
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from sparsify.runtime.guard import (
    GETTERS,
    HOOK_TABLES,
    PLUMBING,
    Digest,
    is_literal,
    is_same,
    own_attributes,
)
from sparsify.runtime.overrides import MISSING, underlying
from sparsify.runtime.state import contents_of

Name = tuple[str, str]  # a module's path and a name, such as "config.threshold"
_DEEPEST_OBJECT = 3
_DEEPEST_CONTAINER = 16


@dataclass(frozen=True)
class Setting:
    value: Any
    digest: str  # of all that it held at one time; alike in any process
    is_split: bool = False  # an object whose attributes are settings of their own

    def differs_from(self, old: "Setting") -> bool:
        if self.is_split and old.is_split:
            return type(self.value) is not type(old.value)
        is_child = isinstance(self.value, nn.Module)
        return self.digest != old.digest or (is_child and not is_same(self.value, old.value))


Settings = dict[Name, Setting]
ABSENT = Setting(MISSING, "absent")
UNKNOWN = Setting(MISSING, "unknown")
_OWN_TENSOR = Setting(MISSING, "a module's own tensor")
# What `forward` builds once, with its digest, and what it replaces on every call, with None.
MadeByForward = dict[Name, str | None]


def has_settings(value: Any) -> bool:
    """A config or a helper, as opposed to code or a library's own object, such as a logger."""
    return _is_users(value) and not (callable(value) or isinstance(value, Tensor | enum.Enum))


def _is_users(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("torch", "numpy", "sparsify")
    return not is_library or isinstance(value, types.SimpleNamespace | argparse.Namespace)


class _Describer:
    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._digests: dict[int, tuple[Any, str]] = {}  # many modules may share one config

    def settings(self, name: str, value: Any, depth: int) -> Iterator[tuple[str, Setting]]:
        own = own_attributes(value) if depth and has_settings(value) else {}
        is_split = bool(own) and dict(contents_of(value)).keys() == own.keys()
        is_split &= not isinstance(value, dict)
        yield name, Setting(value, self.digest(value), is_split)
        for inner, held in list(own.items()) if is_split else ():
            yield from self.settings(f"{name}.{inner}", held, depth - 1)

    def digest(self, value: Any, depth: int = _DEEPEST_CONTAINER) -> str:
        if is_literal(value) or isinstance(value, enum.Enum):
            return repr(value)
        if isinstance(value, Tensor) and not value.is_meta:
            return Digest.of(value).text
        if id(value) in self._paths or not depth:
            return type(value).__name__
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "a cycle"
            parts = [self.digest(part, depth - 1) for part in _parts_of(value)]
            ordered = sorted(parts) if isinstance(value, set | frozenset) else parts
            text = repr((type(value).__name__, ordered)).encode(errors="replace")
            self._digests[id(value)] = value, hashlib.sha256(text).hexdigest()[:16]
        return self._digests[id(value)][1]


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.ravel().tolist()
    if isinstance(value, np.ndarray | bytearray):
        return [GETTERS["content"](value, None)]
    if isinstance(value, set | frozenset):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        cells = [GETTERS["field"](cell, "cell_contents") for cell in value.__closure__ or ()]
        code, fixed = value.__code__, [cell for cell in cells if is_literal(cell)]
        return [code.co_qualname, code.co_code, code.co_names, code.co_consts, fixed]
    if isinstance(value, type | types.BuiltinFunctionType | types.ModuleType):
        return [value.__name__]
    is_container = hasattr(type(value), "__len__") and type(value).__module__ != "weakref"
    is_open = is_container or _is_users(value) or isinstance(value, nn.Module)
    return [part for pair in contents_of(value) for part in pair] if is_open else []


def settings_of(model: nn.Module) -> Settings:
    settings: Settings = {}
    describer = _Describer(model)
    for path, module in model.named_modules():
        own = {name: underlying(value) for name, value in vars(module).items()}
        held = {**own, **module._parameters, **module._buffers, **module._modules}
        for name, value in held.items():
            if isinstance(value, Tensor):
                settings[path, name] = _OWN_TENSOR
            elif value is not MISSING and (name not in PLUMBING or callable(value)):
                found = describer.settings(name, value, _DEEPEST_OBJECT)
                settings |= {(path, inner): setting for inner, setting in found}
        for table in HOOK_TABLES[:2]:
            settings[path, table] = Setting(MISSING, repr(list(own[table])))
    return settings


def changes(now: Settings, then: Settings) -> Settings:
    """An object that has been replaced, or a child that has gone, stands for its attributes."""
    paths = {path for path, _ in now}
    changed = {
        name: new
        for name in {**then, **now}
        if (new := now.get(name, ABSENT)).differs_from(then.get(name, ABSENT))
        if new is not _OWN_TENSOR and name[0] in paths
    }
    return {name: new for name, new in changed.items() if changed.keys().isdisjoint(owners(name))}


def owners(name: Name) -> Iterator[Name]:
    """The objects that a setting lies inside."""
    path, steps = name
    while steps := steps.rpartition(".")[0]:
        yield path, steps


def made_by_forward(before: Settings, once: Settings, twice: Settings) -> MadeByForward:
    """From the settings around two calls alike."""
    made: MadeByForward = {}
    for name, setting in twice.items():
        first = once.get(name, ABSENT)
        if first.value is not setting.value and not is_literal(setting.value):
            made[name] = None
        elif first.digest == setting.digest != before.get(name, ABSENT).digest:
            made[name] = setting.digest
    return made
