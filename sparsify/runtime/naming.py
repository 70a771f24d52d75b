"""Attribute names for a graph's layers and constants."""

import keyword
import re
from collections.abc import Callable

from torch import nn

from sparsify.runtime.module import CompiledModule

_RESERVED = frozenset(
    [*dir(CompiledModule), *vars(nn.Module()), *CompiledModule.__annotations__, "meta", "self"]
)


def free_name(wish: str, is_taken: Callable[[str], bool]) -> str:
    """An identifier like `wish`. Only these reach generated code, never a user's own names."""
    stem = re.sub(r"[^0-9a-zA-Z]+", "_", wish).strip("_")
    if not stem[:1].isalpha() or stem in _RESERVED or keyword.iskeyword(stem):
        stem = f"layer_{stem}".rstrip("_")
    name, count = stem, 0
    while is_taken(name) or name in _RESERVED:
        count += 1
        name = f"{stem}_{count}"
    return name
