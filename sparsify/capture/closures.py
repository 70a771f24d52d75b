"""`deepcopy` shares functions, so a copy's hooks would still write to the original model."""

import functools
import types
from typing import Any

from torch import nn

from sparsify.runtime.guard import HOOK_TABLES


def rebind_closures(twin: nn.Module, copies: dict[int, Any]) -> None:
    """`copies` is `deepcopy`'s memo: each copied object, by its original's id."""
    rebound: dict[int, Any] = {}

    def rebind(value: Any) -> Any:
        if id(value) in rebound:
            return rebound[id(value)]
        if isinstance(value, types.FunctionType):
            rebound[id(value)] = value  # a function may refer to itself
            rebound[id(value)] = _with_contents(value, rebind)
            return rebound[id(value)]
        if isinstance(value, types.MethodType) and id(value.__self__) in copies:
            return types.MethodType(value.__func__, copies[id(value.__self__)])
        if isinstance(value, functools.partial) and rebind(value.func) is not value.func:
            return functools.partial(rebind(value.func), *value.args, **value.keywords)
        return copies.get(id(value), value)

    for module in twin.modules():
        for table in (vars(module), *(getattr(module, name) for name in HOOK_TABLES)):
            for key, value in table.items():
                if isinstance(value, types.FunctionType | functools.partial):
                    table[key] = rebind(value)


def _with_contents(function: types.FunctionType, rebind: Any) -> types.FunctionType:
    def cell_for(cell: types.CellType) -> types.CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # not assigned yet
            return cell
        return cell if (new := rebind(contents)) is contents else types.CellType(new)

    old = (*(function.__closure__ or ()), *(function.__defaults__ or ()))
    cells = tuple(map(cell_for, function.__closure__ or ()))
    defaults = tuple(map(rebind, function.__defaults__ or ()))
    if all(a is b for a, b in zip(old, cells + defaults, strict=True)):
        return function
    copy = types.FunctionType(function.__code__, function.__globals__, None, defaults, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy
