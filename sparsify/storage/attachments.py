"""The hooks and attributes that a user hangs on a compiled model, which no document holds."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from sparsify.runtime.module import CompiledModule
from sparsify.state import HOOK_TABLES

_TABLES = (
    *HOOK_TABLES,
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
    "_forward_hooks_always_called",
)
_Place = tuple[str, int] | None  # a layer's part and position, or None for the model


def attachments(root: CompiledModule) -> dict[str, Any]:
    hooks = {
        place: {name: dict(getattr(module, name)) for name in _TABLES}
        | {"_is_full_backward_hook": module._is_full_backward_hook}
        for place, module in _hookable(root)
        if any(getattr(module, name) for name in HOOK_TABLES)
    }
    own = _own_names()
    attributes = {k: v for k, v in vars(root).items() if k not in own and not k.startswith("_")}
    return {"hooks": hooks, "attributes": attributes}


def attach(root: CompiledModule, extras: dict[str, Any]) -> None:
    for name, value in extras["attributes"].items():
        vars(root).setdefault(name, value)
    for place, module in _hookable(root):
        for name, value in extras["hooks"].get(place, {}).items():
            if name in _TABLES:
                getattr(module, name).update(value)  # in place: `_dispatch` watches these
            else:
                setattr(module, name, value)


def hand_over(old: CompiledModule, new: CompiledModule) -> None:
    """Like `attach`, but gives `new` the very tables, so that the hooks' handles still work."""
    attach(new, attachments(old))
    givers = dict(_hookable(old))
    tables = {}
    for place, module in _hookable(new):
        for name in _TABLES if place in givers else ():
            mine = getattr(module, name)
            tables[id(mine)] = mine, getattr(givers[place], name)
            vars(module)[name] = tables[id(mine)][1]
    for part in new.parts:
        watched = vars(part).get("_hooks", [])
        watched[:] = [tables[id(table)][1] if id(table) in tables else table for table in watched]


def _hookable(root: CompiledModule) -> Iterator[tuple[_Place, nn.Module]]:
    yield None, root
    for part in root.parts:
        for position, (_, region) in enumerate(part.regions()):
            yield (part.path, position), region


@functools.cache
def _own_names() -> frozenset[str]:
    declared = (inspect.get_annotations(kind) for kind in CompiledModule.__mro__)
    bare = CompiledModule({}, fx.Graph())
    return frozenset([*dir(bare), *(name for names in declared for name in names)])
