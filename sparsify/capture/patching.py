"""Replaces attributes for a while."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def patched(replacements: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """Each is an owner, a name and a value. An inherited attribute is uncovered again after."""
    originals = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in replacements]
    try:
        for owner, name, value in replacements:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, original in originals:
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
