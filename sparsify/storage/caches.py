"""Where a source model keeps a cache, to and from the file. Its contents are never saved."""

from collections.abc import Iterable
from typing import Any

import torch

from sparsify.runtime.function_cache import CachedCall, FunctionCache
from sparsify.runtime.part import TracedPart
from sparsify.runtime.source_cache import Cache, Place, SourceCache, Test
from sparsify.storage.container import are_whole, require
from sparsify.storage.values import read_structure, read_value, write_structure, write_value


def write_cache(cache: Cache, device: torch.device) -> dict[str, Any]:
    if isinstance(cache, FunctionCache):
        home, name, owner, *structures = cache.call
        return {"call": [home, name, owner, *(write_structure(s, device) for s in structures)]}
    assert isinstance(cache, SourceCache)
    places = [
        [module, write_value(steps, device), how, *(write_structure(s, device) for s in structures)]
        for module, steps, how, *structures in cache.places
    ]
    return {"places": places, "tests": write_value(list(cache.tests), device)}


def read_cache(entry: dict[str, Any], device: torch.device) -> Cache:
    if "call" in entry:
        home, name, owner, *rest = entry["call"]
        require(all(type(text) is str for text in (home, name, owner or "")), "a bad cached call")
        structures = (read_structure(structure, device) for structure in rest)
        return FunctionCache(CachedCall(home, name, owner, *structures))
    places = [
        Place(module, read_value(steps, device), how, *(read_structure(s, device) for s in rest))
        for module, steps, how, *rest in entry["places"]
    ]
    tests = [Test(*test) for test in read_value(entry["tests"], device)]
    is_sound = all(
        type(place.module) is str
        and {place.how, *(how for how, _ in place.steps)} <= {"attribute", "item"}
        for place in places
    ) and all(are_whole([test.place, test.value]) and test.place < len(places) for test in tests)
    require(places and is_sound, "a cache is badly described")
    return SourceCache(places, tests)


def cached_names(parts: Iterable[TracedPart]) -> set[str]:
    return {str(place) for part in parts for cache in part.caches for place in cache.places}
