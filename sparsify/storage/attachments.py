"""The hooks and attributes that a user hangs on a compiled model, which no document holds."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from sparsify.errors import SparsifyError
from sparsify.runtime.guard import HOOK_TABLES
from sparsify.runtime.part import Observer
from sparsify.runtime.stand_in import StandIn

_TABLES = (
    *HOOK_TABLES,
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
    "_forward_hooks_always_called",
)
_Place = tuple[str, int] | None  # a layer's part and position, or None for the model


def attachments(fast: StandIn) -> dict[str, Any]:
    hooks = {
        place: {name: dict(getattr(module, name)) for name in _TABLES}
        | {"_is_full_backward_hook": module._is_full_backward_hook}
        | {name: value for name, value in vars(module).items() if name == "forward"}
        for place, module in _hookable(fast)
        if _is_hooked(module)
    }
    added = (name for name in fast._added if name in vars(fast))
    return {"hooks": hooks, "attributes": {name: vars(fast)[name] for name in added}}


def attach(fast: StandIn, extras: dict[str, Any]) -> None:
    # An old pickle may hold an assignment that never took effect, and must not start to.
    for name, value in extras["attributes"].items():
        vars(fast).setdefault(name, value)
        fast._added.add(name)
    for place, module in _hookable(fast):
        for name, value in extras["hooks"].get(place, {}).items():
            if name in _TABLES:
                getattr(module, name).update(value)  # in place: `_dispatch` watches these
            else:
                setattr(module, name, value)


def hand_over(old: StandIn, new: StandIn) -> None:
    """Like `attach`, but gives `new` the very tables, so that the hooks' handles still work."""
    attach(new, attachments(old))
    givers = dict(_hookable(old))
    tables = {}
    for place, module in _hookable(new):
        for name in _TABLES if place in givers else ():
            mine = getattr(module, name)
            tables[id(mine)] = mine, getattr(givers[place], name)
            vars(module)[name] = tables[id(mine)][1]
    for part in new._root.parts:
        watched = vars(part).get("_hooks", [])
        watched[:] = [tables[id(table)][1] if id(table) in tables else table for table in watched]


def require_none(fast: StandIn, function: str) -> None:
    """A file would answer without them, and so perhaps differently."""
    for place, module in _hookable(fast):
        if _is_hooked(module):
            subject = "the compiled model" if place is None else f"the layer {module.name!r}"
            raise SparsifyError(
                f"{subject} has a hook or a replaced forward, and sparsify.{function} writes no "
                "code; remove it and add it again after loading, or use torch.save"
            )


def _is_hooked(module: nn.Module) -> bool:
    hooks = (hook for name in HOOK_TABLES for hook in getattr(module, name).values())
    return "forward" in vars(module) or not all(isinstance(hook, Observer) for hook in hooks)


def _hookable(fast: StandIn) -> Iterator[tuple[_Place, nn.Module]]:
    yield None, fast
    for part in fast._root.parts:
        for position, (_, layer) in enumerate(part.layers()):
            yield (part.path, position), layer
