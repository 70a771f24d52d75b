"""Builds dataclasses from plain data that anyone may have written, checking every type."""

import dataclasses
import functools
import reprlib
import types
import typing
from typing import Any

from sparsify.errors import SparsifyError

LARGEST = 2**63
_hints = functools.cache(typing.get_type_hints)


class InvalidReport(SparsifyError, ValueError):
    """A ValueError too, which `load` takes as a sign that its file is damaged."""

    @staticmethod
    def at(place: str, problem: str) -> "InvalidReport":
        return InvalidReport(f"{place} {problem}; pass what Findings.to_dict returned")


def read(kind: Any, value: Any, place: str) -> Any:
    """`value` as a `kind`. No number in a report is negative, infinite or NaN."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else read(arguments[0], value, place)
    if dataclasses.is_dataclass(kind):
        _require(isinstance(value, dict), place, "a mapping", value)
        return _record(kind, value, place)
    if origin in (list, tuple):
        _require(isinstance(value, list | tuple), place, "a list", value)
        return origin(read(arguments[0], item, f"{place}[{i}]") for i, item in enumerate(value))
    if origin is typing.Literal:
        _require(type(value) is str and value in arguments, place, f"one of {arguments}", value)
    elif kind in (int, float):
        is_sound = type(value) in (int, kind) and 0 <= value < LARGEST
        _require(is_sound, place, "a count" if kind is int else "a finite number from 0", value)
    else:
        _require(type(value) is kind, place, f"a {kind.__name__}", value)
    return value


def _record(kind: Any, entry: dict[Any, Any], place: str) -> Any:
    hints = _hints(kind)
    for name in entry:
        if name not in hints:
            raise InvalidReport.at(place, f"has the unknown field {reprlib.repr(name)}")
    for field in dataclasses.fields(kind):
        if field.name not in entry and field.default is field.default_factory:
            raise InvalidReport.at(place, f"lacks the field {field.name!r}")
    return kind(**{name: read(hints[name], entry[name], f"{place}.{name}") for name in entry})


def _require(holds: bool, place: str, wanted: str, value: Any) -> None:
    if not holds:
        found = "a huge number" if type(value) is int and abs(value) >= LARGEST else None
        raise InvalidReport.at(place, f"must be {wanted}, got {found or reprlib.repr(value)}")
