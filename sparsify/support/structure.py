"""Takes nested arguments and results apart, and puts them together again.

Unlike torch's pytree, this knows dataclasses, keeps a tensor that appears twice as one, and
rebuilds containers without running their constructors, so a saved structure runs no code.
"""

import copy
import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, type(...), enum.Enum),
    *(torch.dtype, torch.device, torch.memory_format),
)


class Slot(NamedTuple):
    position: int


class Frozen(NamedTuple):
    kind: type  # tells 1 from 1.0 and True
    value: Any


class Container(NamedTuple):
    kind: type
    keys: tuple[Any, ...]  # of a mapping
    items: tuple["Structure", ...]
    attributes: tuple[tuple[str, "Structure"], ...]


Structure = Slot | Frozen | Container


class UnknownObject(Exception):
    """Something that might hide a tensor or change between calls."""


def flatten(
    value: Any, slots: type | tuple[type, ...] = Tensor, *, strict: bool = True
) -> tuple[Structure, list[Any]]:
    """The structure of `value` and its distinct `slots`. Unless strict, other objects freeze."""
    leaves: list[Any] = []
    return _describe(value, slots, strict, leaves, {}), leaves


def _describe(
    value: Any, slots: Any, strict: bool, leaves: list[Any], seen: dict[int, int]
) -> Structure:
    if isinstance(value, slots):
        position = seen.setdefault(id(value), len(leaves))
        if position == len(leaves):
            leaves.append(value)
        return Slot(position)
    kind = type(value)
    if isinstance(value, _IMMUTABLE):
        return Frozen(kind, value)
    if not is_container(kind):
        if strict:
            raise UnknownObject(f"a {kind.__name__}")
        return Frozen(kind, value)
    keys: tuple[Any, ...] = ()
    items: Any = value if isinstance(value, tuple | list) else ()
    if isinstance(value, dict):
        keys, items = tuple(value.keys()), value.values()
    attributes = getattr(value, "__dict__", {})
    if dataclasses.is_dataclass(kind) and not hasattr(value, "__dict__"):
        attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    return Container(
        kind,
        keys,
        tuple([_describe(item, slots, strict, leaves, seen) for item in items]),
        tuple([(k, _describe(v, slots, strict, leaves, seen)) for k, v in attributes.items()]),
    )


def is_container(kind: type) -> bool:
    if kind in (tuple, list, dict, OrderedDict, torch.Size):
        return True
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields") or hasattr(kind, "n_sequence_fields")
    return dataclasses.is_dataclass(kind) and not issubclass(kind, list)


def build(
    structure: Structure, leaves: Sequence[Any], thaw: Callable[[Any], Any] | None = None
) -> Any:
    if isinstance(structure, Slot):
        return leaves[structure.position]
    if isinstance(structure, Frozen):
        return structure.value if thaw is None else thaw(structure.value)
    kind = structure.kind
    items = [build(item, leaves, thaw) for item in structure.items]
    value: Any
    if kind in (tuple, list, torch.Size) or hasattr(kind, "n_sequence_fields"):
        return kind(items)
    if issubclass(kind, tuple):
        value = tuple.__new__(kind, items)
    elif issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        value = base.__new__(kind)
        for key, item in zip(structure.keys, items, strict=True):
            base.__setitem__(value, key, item)
    else:
        value = object.__new__(kind)
    for name, attribute in structure.attributes:
        object.__setattr__(value, name, build(attribute, leaves, thaw))
    return value


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of `value` that shares nothing with it but what `change` shares."""
    structure, tensors = flatten(value, strict=False)
    return build(structure, [change(tensor) for tensor in tensors], _copy_if_possible)


def cloned(value: Any) -> Any:
    return map_tensors(value, lambda tensor: tensor.detach().clone())


def tensors_in(value: Any) -> list[Tensor]:
    return flatten(value, strict=False)[1]


def _copy_if_possible(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
