"""A graph's literals and a call's structures as JSON. Reading imports and calls nothing."""

import collections
import contextlib
import enum
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx

from sparsify.errors import SparsifyError
from sparsify.runtime.overrides import MISSING
from sparsify.storage.container import Damaged, require
from sparsify.support.structure import Container, Frozen, Slot, Structure, is_container

_TORCH_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.memory_format, torch.layout)
}
_MOST_FIELDS = 1024  # of a named tuple that has to be made up
_classes: ContextVar[dict[str, Any] | None] = ContextVar("classes", default=None)


@contextlib.contextmanager
def sharing_classes(classes: dict[str, Any]) -> Iterator[None]:
    """For copies: writing collects each class here and reading finds it, even a local one."""
    token = _classes.set(classes)
    try:
        yield
    finally:
        _classes.reset(token)


def shared_object(value: Any) -> Any:
    """For copies, a value that reads as this very object. A file cannot have one."""
    if (shared := _classes.get()) is None:
        return None
    shared[name := f"object {id(value)}"] = value
    return {"object": name}


def write_value(
    value: Any, device: torch.device, nodes: Mapping[fx.Node, int] | None = None
) -> Any:
    def write(item: Any) -> Any:
        return write_value(item, device, nodes)

    if isinstance(value, fx.Node) and nodes is not None:
        return {"node": nodes[value]}
    if isinstance(value, enum.Enum):
        return {"enum": [_class_name(type(value)), value.name]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [write(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [write(item) for item in value]}
    if type(value) is dict and nodes is None:
        return {"dict": [write(list(pair)) for pair in value.items()]}
    if isinstance(value, slice):
        return {"slice": [write(value.start), write(value.stop), write(value.step)]}
    if isinstance(value, torch.device):
        return {"device": "model" if value.type == device.type else "cpu"}
    if value is ... or str(value) in _TORCH_CONSTANTS:
        return {"constant": str(value)}
    raise SparsifyError(
        f"cannot save an argument of type {type(value).__name__}; pass a plainer one"
    )


def read_value(data: Any, device: torch.device, nodes: Sequence[fx.Node] = ()) -> Any:
    def read(item: Any) -> Any:
        return read_value(item, device, nodes)

    if isinstance(data, list):
        return [read(item) for item in data]
    if not isinstance(data, dict):
        return data
    match list(data.items()):
        case [("node", number)] if type(number) is int and 0 <= number < len(nodes):
            return nodes[number]
        case [("tuple", list(items))]:
            return tuple(read(items))
        case [("dict", list(pairs))] if not nodes:
            return dict(read(pairs))
        case [("slice", [start, stop, step])]:
            return slice(read(start), read(stop), read(step))
        case [("float", "inf" | "-inf" | "nan" as text)]:
            return float(text)
        case [("device", "model" | "cpu" as which)]:
            return device if which == "model" else torch.device("cpu")
        case [("constant", str(name))]:
            return ... if name == "Ellipsis" else _TORCH_CONSTANTS[name]
        case [("object", str(name))] if not nodes:
            return (_classes.get() or {}).get(name, MISSING)
        case [("enum", [str(kind), str(member)])] if not nodes:
            found = _imported_class(kind)
            require(issubclass(found, enum.Enum), f"{kind!r} is no enum")
            return found.__members__[member]
    raise Damaged(f"it holds the unknown value {str(data)[:60]}")


def write_structure(structure: Structure, device: torch.device) -> Any:
    if isinstance(structure, Slot):
        return structure.position
    if isinstance(structure, Frozen):
        return {"value": write_value(structure.value, device)}
    fields = getattr(structure.kind, "_fields", None)
    if fields is None and "<locals>" in structure.kind.__qualname__ and _classes.get() is None:
        raise SparsifyError(
            f"cannot save the class {structure.kind.__qualname__}, which load could not find; "
            "define it at the top level of a module"
        )
    return {
        "class": _class_name(structure.kind),
        "fields": fields,
        "keys": write_value(list(structure.keys), device),
        "items": [write_structure(item, device) for item in structure.items],
        "attributes": [[k, write_structure(v, device)] for k, v in structure.attributes],
    }


def read_structure(data: Any, device: torch.device) -> Structure:
    if type(data) is int:
        return Slot(data)
    if "value" in data:
        value = read_value(data["value"], device)
        return Frozen(type(value), value)
    try:
        kind = _imported_class(data["class"])
    except SparsifyError:
        if data["fields"] is None:
            raise
        is_sound = len(data["items"]) == len(data["fields"]) <= _MOST_FIELDS
        require(is_sound, "a named tuple does not fit its fields")
        name = data["class"].replace(":", ".").rpartition(".")[2]
        kind = _stand_in(name, data["fields"])
    require(is_container(kind), f"{data['class']!r} is no container")
    require(not any(name.startswith("__") for name, _ in data["attributes"]), "it sets a dunder")
    keys = tuple(read_value(data["keys"], device))
    fits = len(set(keys)) == len(keys) == (len(data["items"]) if issubclass(kind, dict) else 0)
    require(fits, "a container's keys do not fit its items")
    return Container(
        kind,
        keys,
        tuple(read_structure(item, device) for item in data["items"]),
        tuple((name, read_structure(item, device)) for name, item in data["attributes"]),
    )


def slots_in(structure: Structure) -> set[int]:
    if isinstance(structure, Container):
        inner = (*structure.items, *(item for _, item in structure.attributes))
        return set().union(*map(slots_in, inner))
    return {structure.position} if isinstance(structure, Slot) else set()


_stand_in: Any = collections.namedtuple  # which accepts only identifiers


def _class_name(kind: type) -> str:
    name, classes = f"{kind.__module__}:{kind.__qualname__}", _classes.get()
    while classes is not None and classes.setdefault(name, kind) is not kind:
        name += "_"  # local classes may share a name
    return name


def _imported_class(name: str) -> Any:
    if name in (shared := _classes.get() or {}):
        return shared[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if not isinstance(found, type):
        raise SparsifyError(
            f"the model takes or returns a {path}, and load imports nothing; import {module} first"
        )
    return found
