"""Keeps a cache of the source model's as its own `forward` would, while a graph runs in its place.

The graph always computes what the source would on a miss. That is right unless the source would
hit and find something else, because its key leaves a size out or a user has edited it. The source
then takes the call.
"""

import operator
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsify.runtime.functions import AssumptionFailed
from sparsify.runtime.guard import ANCHORS, GETTERS, PLUMBING, Checks, Read, table_of
from sparsify.runtime.memo import MOST_ENTRIES
from sparsify.runtime.overrides import MISSING
from sparsify.runtime.settings import has_settings
from sparsify.runtime.watched import Watched, watch
from sparsify.support import private
from sparsify.support.comparison import mismatch, rounding
from sparsify.support.modes import is_being_transformed
from sparsify.support.structure import Frozen, Structure, build, tensors_in

Step = tuple[str, Any]  # "attribute" or "item", and which

_NUMBERS = frozenset((bool, int, float))
_writing = threading.Lock()


class Place(NamedTuple):
    """One attribute or item that `forward` sets. The structures' slots are the graph's values."""

    module: str
    steps: tuple[Step, ...]  # from the module to what has the attribute or item
    how: str
    key: Structure  # has slots where a dict is keyed by sizes
    value: Structure

    def __str__(self) -> str:
        last = [(self.how, self.key.value)] if isinstance(self.key, Frozen) else []
        steps = (*self.steps, *last)
        text = "".join(f".{key}" if how == "attribute" else f"[{key!r}]" for how, key in steps)
        return f"{self.module}{text}".lstrip(".")


class Test(NamedTuple):
    """A hit needs a number that the cache holds to equal one of the graph's values."""

    place: int
    indices: tuple[Any, ...]  # into what the place holds
    axis: int | None  # if that is a tensor, whose size is meant
    value: int


@dataclass
class _Seen:
    """What the places held when they were last found right for a graph's values."""

    given: list[Tensor]  # among the values
    places: Checks
    tensors: list[Tensor]
    is_written: bool = False

    def before_write(self) -> None:
        self.is_written = True

    def lend(self, tensor: Tensor) -> Tensor:
        self.is_written = True
        return tensor

    def still_holds(self, values: Sequence[Any]) -> bool:
        return (
            not self.is_written
            and all(map(operator.is_, _tensors_among(values), self.given))
            and all(vars(tensor).get("_watcher") is self for tensor in self.tensors)
            and self.places.is_untouched()
        )


class Cache(nn.Module):
    """One of the source's. A graph ends by calling it with what it has computed in its stead."""

    _model: nn.Module | None = None

    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def keep_in(self, model: nn.Module | None) -> None:
        vars(self)["_model"] = model  # not a child


class SourceCache(Cache):
    """Places that are filled together. With neither tests nor sizes for a key, every call does."""

    def __init__(self, places: Sequence[Place], tests: Sequence[Test]) -> None:
        super().__init__()
        self.places, self.tests = tuple(places), tuple(tests)
        self._is_dict = not isinstance(places[0].key, Frozen)
        self.keep_in(None)

    def __deepcopy__(self, _: Any) -> "SourceCache":
        return SourceCache(self.places, self.tests)

    def keep_in(self, model: nn.Module | None) -> None:
        """Without the source, tables of its own show when that would have answered otherwise."""
        super().keep_in(model)
        self._own: list[dict[Any, Any]] = [{} for _ in self.places]
        self._seen: dict[tuple[Any, ...], _Seen] = {}
        self._added: dict[Any, None] = {}  # a dict's keys, the oldest first

    def tensors(self) -> list[Tensor]:
        """Those that the source holds as attributes of its modules."""
        owners = (
            (ANCHORS["module"](self._model, place.module), place.key.value)
            for place in self.places
            if not place.steps and isinstance(place.key, Frozen)
        )
        return tensors_in([GETTERS["attribute"](owner, name) for owner, name in owners])

    def forward(self, *values: Any) -> None:
        if is_being_transformed():
            return  # the values are not real
        numbers = tuple([value for value in values if type(value) in _NUMBERS])
        if (seen := self._seen.get(numbers)) is not None and seen.still_holds(values):
            return
        keys = [build(place.key, values) for place in self.places]
        with _writing, torch.inference_mode(False), private.without_torch_function():
            reads: list[Read] = []
            owners = [self._owner(index, key, reads) for index, key in enumerate(keys)]
            hows = ["item" if self._model is None else place.how for place in self.places]
            places = list(zip(owners, hows, keys, strict=True))
            held = [GETTERS[how](owner.value, key) for owner, how, key in places]
            if self._is_a_hit(held, values):
                for place, theirs in zip(self.places, held, strict=True):
                    require_alike(theirs, build(place.value, values), place)
            else:
                tables = [
                    table_of(o.value, k) if h == "attribute" else o.value for o, h, k in places
                ]
                held = self._fill(tables, keys, values)
            reads += (read for found in places for read in _reads_of(_read(*found)))
            self._watch(numbers, _Seen(_tensors_among(values), Checks(reads), tensors_in(held)))

    def _owner(self, index: int, key: Any, reads: list[Read]) -> Read:
        """Adds the steps to it to `reads`. A file may name any place, so only data is replaced."""
        if self._model is None:
            return Read(None, "object", None, self._own[index])
        place, owner = self.places[index], Read(None, "module", "", self._model)
        children = [("attribute", name) for name in place.module.split(".") if name]
        for how, step in (*children, *place.steps):
            if not _may_enter(owner.value, how, step):
                break
            reads.append(owner := _read(owner, how, step))
        else:
            if _may_enter(owner.value, place.how, key):
                held = GETTERS[place.how](owner.value, key)
                is_data = not (callable(held) or isinstance(held, nn.Parameter))
                if is_data and (held is not MISSING or not isinstance(owner.value, list)):
                    return owner
        raise AssumptionFailed(f"{place} is no longer a cache")

    def _is_a_hit(self, held: list[Any], values: Sequence[Any]) -> bool:
        if self._is_dict:
            is_hit = held[0] is not MISSING
        else:
            found = ((_number_in(held[test.place], test), test) for test in self.tests)
            is_hit = bool(self.tests) and all(n == values[test.value] for n, test in found)
        # Moving a model leaves plain attributes behind.
        devices = {value.device for value in values if isinstance(value, Tensor)}
        return is_hit and all(tensor.device in devices for tensor in tensors_in(held))

    def _fill(self, tables: list[Any], keys: list[Any], values: Sequence[Any]) -> list[Any]:
        own = [value.clone() if isinstance(value, Tensor) else value for value in values]
        held = [build(place.value, own) for place in self.places]
        # The key goes last, for a thread that is running the source.
        tested = {test.place for test in self.tests}
        for index in sorted(range(len(held)), key=tested.__contains__):
            tables[index][keys[index]] = held[index]
        if self._is_dict:
            self._added[keys[0]] = None
            if len(self._added) > MOST_ENTRIES:  # the source may have a limit too
                del self._added[oldest := next(iter(self._added))]
                tables[0].pop(oldest, None)
        return held

    def _watch(self, numbers: tuple[Any, ...], seen: _Seen) -> None:
        for tensor in seen.tensors:
            if not isinstance(tensor, Watched) or isinstance(tensor._watcher, _Seen):
                watch(tensor, seen)
        if not self._is_dict or len(self._seen) >= MOST_ENTRIES:
            self._seen.clear()
        self._seen[numbers] = seen


def require_alike(theirs: Any, ours: Any, place: object) -> None:
    tolerance = max((rounding(tensor.dtype) for tensor in tensors_in(ours)), default=0.0)
    if mismatch(theirs, ours, tolerance):
        raise AssumptionFailed(f"{place} holds what was cached for another input, or set")


def _may_enter(owner: Any, how: str, key: Any) -> bool:
    if how == "item":
        return isinstance(owner, dict) or (isinstance(owner, list) and type(key) is int)
    is_own = type(key) is str and key not in PLUMBING and not key.startswith("__")
    is_object = isinstance(owner, nn.Module) or (owner is not MISSING and has_settings(owner))
    return how == "attribute" and is_own and is_object


def _tensors_among(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if type(value) not in _NUMBERS]


def _read(parent: Read, how: str, key: Any) -> Read:
    return Read(parent, how, key, GETTERS[how](parent.value, key))


def _reads_of(read: Read) -> Iterator[Read]:
    """With those of all that could be replaced inside it."""
    if read.may_change:
        yield read
    if isinstance(read.value, list | dict):
        yield _read(read, "length", None)
    if isinstance(read.value, list | tuple | dict):
        for key in list(read.value) if isinstance(read.value, dict) else range(len(read.value)):
            yield from _reads_of(_read(read, "item", key))


def _number_in(value: Any, test: Test) -> Any:
    for index in test.indices:
        value = GETTERS["item"](value, index) if isinstance(value, tuple | list | dict) else None
    if test.axis is not None:
        has_axis = isinstance(value, Tensor) and -value.dim() <= test.axis < value.dim()
        return value.shape[test.axis] if has_axis else None
    return value if isinstance(value, int | float) else None


def remember(cache: Cache, *values: Any) -> None:
    cache.forward(*values)
