"""Looks into a `functools.lru_cache` without calling it, through what it shows the collector."""

import functools
import gc
from typing import Any

from sparsify.runtime.overrides import MISSING

CACHED_FUNCTION = type(functools.cache(len))
_KEYWORDS = "<keywords>"  # stands for the nameless object before a key's keyword arguments


def _contents(function: Any) -> tuple[list[Any], list[Any], object]:
    """Its keys, their results, and its mark for keywords."""
    _, *links, table, _, mark, _, _, _ = gc.get_referents(function)
    if links:  # a bounded cache has a key, a result and a type for each
        return links[::3], links[1::3], mark
    entries = table.copy()  # at once, since another thread may add to it
    return list(entries), list(entries.values()), mark


def _swapped(key: Any, old: object, new: object) -> Any:
    if not isinstance(key, tuple):
        return key
    return tuple(new if type(item) is type(old) and item == old else item for item in key)


def key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a cache that is not `typed`."""
    named = [_KEYWORDS, *(item for pair in kwargs.items() for item in pair)] if kwargs else []
    key = (*args, *named)
    return key[0] if len(key) == 1 and type(key[0]) in (int, str) else key


def keys_of(function: Any) -> list[Any]:
    keys, _, mark = _contents(function)
    return [_swapped(key, mark, _KEYWORDS) for key in keys]


def result_for(function: Any, key: Any) -> Any:
    if type(function) is not CACHED_FUNCTION:
        return MISSING
    keys, results, mark = _contents(function)
    return dict(zip(keys, results, strict=True)).get(_swapped(key, _KEYWORDS, mark), MISSING)
