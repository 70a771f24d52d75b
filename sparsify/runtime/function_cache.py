"""Checks that a function under `functools.lru_cache` holds what a graph has computed in its place.

The function is never called, so a file that names one runs nothing.
"""

import operator
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from sparsify.runtime import memoized
from sparsify.runtime.guard import ANCHORS, GETTERS
from sparsify.runtime.memo import MOST_ENTRIES
from sparsify.runtime.overrides import MISSING
from sparsify.runtime.source_cache import Cache, require_alike
from sparsify.runtime.watching import Watch
from sparsify.support.modes import is_being_transformed
from sparsify.support.structure import Structure, build, flatten


class CachedCall(NamedTuple):
    """The structures' slots are the graph's values."""

    home: str  # the Python module
    name: str
    owner: str | None  # for a method, the path of its `self`
    arguments: Structure  # the others, by position and by keyword
    result: Structure


@dataclass(frozen=True)
class _Checked:
    structure: Structure
    tensors: list[Tensor]
    watch: Watch

    def still_holds(self, structure: Structure, tensors: list[Tensor]) -> bool:
        is_same = structure == self.structure and all(map(operator.is_, tensors, self.tensors))
        return is_same and self.watch.holds(tensors)


class FunctionCache(Cache):
    def __init__(self, call: CachedCall) -> None:
        super().__init__()
        self.call = call
        self._checked: dict[Any, _Checked] = {}

    def __deepcopy__(self, _: Any) -> "FunctionCache":
        return FunctionCache(self.call)

    def forward(self, *values: Any) -> None:
        if self._model is None or is_being_transformed():
            return
        call = self.call
        args, kwargs = build(call.arguments, values)
        owner = () if call.owner is None else (ANCHORS["module"](self._model, call.owner),)
        key = memoized.key_of((*owner, *args), kwargs)
        if (held := memoized.result_for(function_named(call.home, call.name), key)) is MISSING:
            return
        structure, tensors = flatten(held, strict=False)
        if (checked := self._checked.get(key)) and checked.still_holds(structure, tensors):
            return
        require_alike(held, build(call.result, values), f"{call.name}()")
        if tensors:
            if len(self._checked) >= MOST_ENTRIES:
                self._checked.clear()
            (watch := Watch(tensors)).settle(tensors, may_mark=tensors[0].is_cuda)
            self._checked[key] = _Checked(structure, tensors, watch)


def function_named(home: str, name: str) -> Any:
    found: Any = sys.modules.get(home, MISSING)
    for step in name.split("."):
        found = GETTERS["class attribute" if isinstance(found, type) else "attribute"](found, step)
    return found.__func__ if type(found) is staticmethod else found
