"""What a model's modules hold besides tensors, and what of it has changed."""

import argparse
import sys
import types
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from sparsify.runtime.guard import HOOK_TABLES, PLUMBING, is_literal, is_same, own_attributes
from sparsify.runtime.overrides import MISSING, underlying

Settings = dict[tuple[str, str], Any]  # by a module's path and a name, such as "config.threshold"
_DEEPEST_OBJECT = 3
_DEEPEST_CONTAINER = 8
_ARRAY = "array"


@dataclass(frozen=True)
class _Contents:
    """A container or an object, as it was at one time."""

    leaves: tuple[Any, ...]
    has_arrays: bool
    value: Any = field(compare=False)


def is_data(value: Any, depth: int = _DEEPEST_CONTAINER) -> bool:
    """Literals, in lists and dicts."""
    if depth and type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else value
        return all(is_data(item, depth - 1) for item in items)
    return is_literal(value)


def has_settings(value: Any) -> bool:
    """A config or a helper, as opposed to code or a library's own object, such as a logger."""
    package = str(type(value).__module__).partition(".")[0]
    is_users = package not in sys.stdlib_module_names and package not in ("torch", "numpy")
    is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    return (is_users or is_namespace) and not (callable(value) or isinstance(value, Tensor))


def _leaves(value: Any, depth: int = _DEEPEST_CONTAINER) -> Iterator[Any]:
    if type(value) is not tuple and is_literal(value):
        yield value
    elif isinstance(value, Tensor | np.ndarray):
        yield _ARRAY, id(value)
    else:
        yield type(value)
        if depth and isinstance(value, list | tuple | dict):
            yield len(value)
            for item in list(dict.items(value) if isinstance(value, dict) else value):
                yield from _leaves(item, depth - 1)


def _held(name: str, value: Any, seen: dict[int, _Contents], depth: int) -> Iterator[Any]:
    is_object = has_settings(value)
    if is_literal(value):
        yield name, value
    elif is_object or isinstance(value, list | tuple | dict):
        if id(value) not in seen:  # many modules may share one config
            leaves = tuple(_leaves(value))
            seen[id(value)] = _Contents(leaves, tuple in map(type, leaves), value)
        yield name, seen[id(value)]
        for inner, held in list(own_attributes(value).items()) if is_object and depth else ():
            yield from _held(f"{name}.{inner}", held, seen, depth - 1)


def settings_of(model: nn.Module) -> Settings:
    settings: Settings = {}
    seen: dict[int, _Contents] = {}
    for path, module in model.named_modules():
        own = {name: underlying(value) for name, value in vars(module).items()}
        for name, value in {**own, **module._modules}.items():
            if callable(value):
                settings[path, name] = value
            elif name not in PLUMBING and value is not MISSING:
                found = _held(name, value, seen, _DEEPEST_OBJECT)
                settings |= {(path, inner): held for inner, held in found}
        settings |= {(path, table): frozenset(own[table]) for table in HOOK_TABLES[:2]}
    return settings


def changes(now: Settings, then: Settings, set_by_forward: Container[tuple[str, str]]) -> Settings:
    """Without the caches and helpers that `forward` makes, which it can make again."""
    changed: Settings = {}
    caching: set[str] = set()
    for key in {**then, **now}:
        new, old = now.get(key, MISSING), then.get(key, MISSING)
        is_held = isinstance(new, _Contents)
        if new == old if is_held else is_same(new, old):
            continue
        if new is MISSING and (is_literal(old) or isinstance(old, _Contents)):
            continue  # a tensor has taken its place
        is_made = key in set_by_forward and not is_data(new.value if is_held else new)
        if is_made or (is_held and new.has_arrays):
            caching.add(key[0])
        else:
            changed[key] = new
    # What changed beside such a cache may be its index, which would be wrong without it.
    return {
        (path, name): value.value if isinstance(value, _Contents) else value
        for (path, name), value in changed.items()
        if path not in caching or not (isinstance(value, _Contents) or "." in name)
    }
