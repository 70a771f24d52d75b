"""A graph's literals and a call's structures as JSON. Reading imports and calls nothing."""

import collections
import enum
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from sparsify.errors import SparsifyError
from sparsify.storage.container import Damaged, require
from sparsify.structure import Container, Frozen, Slot, Structure, is_container

_TORCH_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.memory_format, torch.layout)
}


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
        case [("node", int(number))] if 0 <= number < len(nodes):
            return nodes[number]
        case [("tuple", list(items))]:
            return tuple(read(items))
        case [("slice", [start, stop, step])]:
            return slice(read(start), read(stop), read(step))
        case [("float", "inf" | "-inf" | "nan" as text)]:
            return float(text)
        case [("device", "model" | "cpu" as which)]:
            return device if which == "model" else torch.device("cpu")
        case [("constant", str(name))]:
            return ... if name == "Ellipsis" else _TORCH_CONSTANTS[name]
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
    if fields is None and "<locals>" in structure.kind.__qualname__:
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
    if isinstance(data, int):
        return Slot(data)
    if "value" in data:
        value = read_value(data["value"], device)
        return Frozen(type(value), value)
    try:
        kind = _imported_class(data["class"])
    except SparsifyError:
        if data["fields"] is None:
            raise
        name = data["class"].replace(":", ".").rpartition(".")[2]
        kind = _stand_in(name, data["fields"])
    require(is_container(kind), f"{data['class']!r} is no container")
    require(not any(name.startswith("__") for name, _ in data["attributes"]), "it sets a dunder")
    return Container(
        kind,
        tuple(read_value(data["keys"], device)),
        tuple(read_structure(item, device) for item in data["items"]),
        tuple((name, read_structure(item, device)) for name, item in data["attributes"]),
    )


_stand_in: Any = collections.namedtuple  # which accepts only identifiers


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _imported_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if not isinstance(found, type):
        raise SparsifyError(
            f"the model takes or returns a {path}, and load imports nothing; import {module} first"
        )
    return found
