"""Everything that a model holds, and how to put it back as it was."""

import collections
import enum
import functools
import operator
import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from sparsify.runtime.guard import HOOK_TABLES, is_literal, is_same, own_attributes
from sparsify.runtime.overrides import MISSING, Override, underlying
from sparsify.support import private
from sparsify.support.storages import is_plain, same_tensor

_COLLECTIONS = (list, set, collections.deque, tuple, frozenset)
_TABLES = (dict, collections.OrderedDict, set)
# A copy of a model shares these, or they are the handles of libraries.
_NOT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, fx.Graph)
_HANDLES = ("logging", "_io", "threading", "sparsify")
# How to read and write the state of each kind of generator that a module may own.
GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (
        lambda own: own.get_state().numpy(),
        lambda own, state: own.set_state(torch.from_numpy(state)),
    ),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}
Contents = list[tuple[Any, Any]]


def reachable(root: nn.Module, through_hooks: bool = False) -> Iterator[tuple[nn.Module, Any]]:
    """Each object inside a model once, with the nearest module. Hooks belong to others."""
    seen = {id(root)}
    waiting = collections.deque[tuple[nn.Module, Any, bool]]([(root, root, False)])
    while waiting:
        owner, value, is_hook_table = waiting.popleft()
        yield owner, value
        if isinstance(value, Tensor) or (is_hook_table and not through_hooks):
            continue
        contents = contents_of(value)
        if isinstance(value, functools.partial):
            contents += [(None, value.func), (None, value.args), (None, value.keywords)]
        for key, item in contents:
            item = item.__self__ if type(item) is types.MethodType else item
            if id(item) not in seen and _is_state(item):
                seen.add(id(item))
                is_table = value is owner and key in HOOK_TABLES
                waiting.append((item if isinstance(item, nn.Module) else owner, item, is_table))


def _is_state(value: Any) -> bool:
    if is_literal(value) or isinstance(value, _NOT_STATE):
        return False
    library = str(type(value).__module__).partition(".")[0]
    return library not in _HANDLES or isinstance(value, Tensor | nn.Module)


class Snapshot:
    """The attributes, containers, tensors and generators of a model, as they are now."""

    def __init__(self, root: nn.Module | None) -> None:
        held = () if root is None else reachable(root)
        self._saved = [(owner, value, _save(value)) for owner, value in held]

    def changes(self) -> "Snapshot":
        """Of only what has changed since, as it is now."""
        changes = Snapshot(None)
        changes._saved = [(owner, value, _save(value)) for owner, value, _ in self._changed()]
        return changes

    def differs_from(self, changes: "Snapshot") -> bool:
        """Whether the model is now anything but this with `changes`. Equal values count as one."""
        expected = {id(value): saved for _, value, saved in (*self._saved, *changes._saved)}
        objects = {id(value): value for _, value, _ in (*self._saved, *changes._saved)}
        with private.without_torch_function():
            return not all(_is_unchanged(objects[k], expected[k], is_same) for k in expected)

    def restore(self) -> set[nn.Module]:
        """Undoes every change, and returns the modules that had any."""
        changed = self._changed()
        for _, value, saved in changed:
            _put_back(value, saved)
        return {owner for owner, _, _ in changed}

    def has_only_set_up(self) -> bool:
        """Whether modules have gained hooks or turned flags on, and nothing that holds data."""

        def is_set_up(owner: nn.Module, value: Any, saved: Any) -> bool:
            if value is not owner:
                return any(value is vars(owner).get(name) for name in HOOK_TABLES)
            old = dict(saved)
            return all(new is True or new is old.get(name) for name, new in contents_of(owner))

        return bool(changed := self._changed()) and all(is_set_up(*entry) for entry in changed)

    def _changed(self) -> list[tuple[nn.Module, Any, Any]]:
        with private.without_torch_function():
            return [entry for entry in self._saved if not _is_unchanged(*entry[1:])]


def _save(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_kept = is_plain(value) and not value.is_inference()
        if not is_kept:
            return None
        return value.detach().clone().requires_grad_(value.requires_grad), value.data
    if isinstance(value, np.ndarray):
        return value.copy()
    return GENERATORS[type(value)][0](value) if type(value) in GENERATORS else contents_of(value)


def _is_unchanged(value: Any, saved: Any, are_alike: Any = operator.is_) -> bool:
    if type(value) in _TABLES and not value:  # most of what a model holds: its modules' hooks
        return not saved
    if isinstance(value, Tensor):
        return saved is None or same_tensor(value, saved[0])
    if isinstance(value, np.ndarray):
        return value.tobytes() == saved.tobytes()
    if type(value) in GENERATORS:
        return pickle.dumps(_save(value)) == pickle.dumps(saved)
    if not isinstance(value, (dict, *_COLLECTIONS)):
        own = _attributes(value)
        return own.keys() == dict(saved).keys() and all(are_alike(own[k], old) for k, old in saved)
    now = contents_of(value)
    return len(now) == len(saved) and all(
        (key is old_key or key == old_key) and are_alike(item, old)
        for (key, item), (old_key, old) in zip(now, saved, strict=True)
    )


def _put_back(value: Any, saved: Any) -> None:
    if isinstance(value, Tensor):
        values, memory = saved
        # A graph may hold what `forward` has assigned to `.data`, so that is not written to.
        if (value.dtype, value.device) != (memory.dtype, memory.device) or not value.is_set_to(
            memory
        ):
            value.data = memory
        value.data.copy_(values.data)
        if value.is_leaf:
            value.requires_grad_(values.requires_grad)
    elif isinstance(value, np.ndarray):
        value[...] = saved
    elif type(value) in GENERATORS:
        GENERATORS[type(value)][1](value, saved)
    elif isinstance(value, dict):
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        base.clear(value)
        for key, item in saved:
            base.__setitem__(value, key, item)
    elif isinstance(value, set | list | collections.deque):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(item for _, item in saved)
    else:
        _put_back_attributes(value, dict(saved))


def _put_back_attributes(value: Any, saved: dict[str, Any]) -> None:
    own, slots = own_attributes(value), _slots(type(value))
    for name in {*dict(contents_of(value)), *saved}:
        if type(own.get(name)) is Override:
            continue
        if name not in slots:
            own.update({name: saved[name]}) if name in saved else own.pop(name)
        else:
            slots[name].__set__(value, saved[name]) if name in saved else slots[name].__delete__(
                value
            )


def contents_of(value: Any) -> Contents:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, _COLLECTIONS):
        return list(enumerate(list(value)))
    # Sorted, since putting an attribute back does not keep its place.
    own = _attributes(value)
    return [(name, own[name]) for name in sorted(own, key=str)]


def _attributes(value: Any) -> dict[Any, Any]:
    slots = {name: getattr(value, name, MISSING) for name in _slots(type(value))}
    own = own_attributes(value) | slots
    own |= {name: underlying(item) for name, item in own.items() if type(item) is Override}
    return {name: item for name, item in own.items() if item is not MISSING}


def _slots(kind: type) -> dict[str, Any]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {
        n: d for own in declared for n, d in own.items() if type(d) is types.MemberDescriptorType
    }
