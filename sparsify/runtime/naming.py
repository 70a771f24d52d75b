"""Attribute names for a graph's layers and constants."""

import functools
import keyword
import re
from collections.abc import Callable, Container

from torch import fx, nn

from sparsify.runtime.part import TracedPart


def free_name(wish: str, is_taken: Callable[[str], bool], sources: Container[str] = ()) -> str:
    """An identifier like `wish`. Only these reach generated code, never a user's own names.

    None is among the `sources`, so that `fast.conv1` is what it is in the source model.
    """
    stem = re.sub(r"[^0-9a-zA-Z]+", "_", wish).strip("_")
    if not stem[:1].isalpha() or stem in _reserved() or keyword.iskeyword(stem):
        stem = f"layer_{stem}".rstrip("_")
    stem = f"{stem}_layer" if stem in sources else stem
    name, count = stem, 0
    while is_taken(name) or name in _reserved() or name in sources:
        count += 1
        name = f"{stem}_{count}"
    return name


def names_of(model: nn.Module) -> frozenset[str]:
    return frozenset(dir(model))


@functools.cache
def _reserved() -> frozenset[str]:
    bare = TracedPart({}, fx.Graph())
    return frozenset([*dir(bare), "meta", "self"])
