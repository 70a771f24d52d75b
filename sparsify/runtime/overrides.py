"""How sparsify takes over a module's method on its own copy of the model."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import nn


class _Missing:
    def __repr__(self) -> str:
        return "missing"


MISSING: Any = _Missing()


class Override(functools.partial[Any]):
    """The module keeps its class. A copy of it gets its own method back."""

    module: nn.Module
    name: str
    replaced: Any  # what the instance itself had under that name

    @staticmethod
    def install(module: nn.Module, name: str, function: Callable[..., Any]) -> "Override":
        override = Override(function)
        override.module, override.name = module, name
        override.replaced = underlying(vars(module).get(name, MISSING))
        vars(override)["__wrapped__"] = own_method(module, name)  # for `inspect.signature`
        vars(module)[name] = override
        return override

    def remove(self) -> None:
        if vars(self.module).get(self.name) is self:
            del vars(self.module)[self.name]
            if self.replaced is not MISSING:
                vars(self.module)[self.name] = self.replaced

    def __reduce__(self) -> Any:
        if self.replaced is MISSING:
            return getattr, (self.module, self.name)  # before the copy has attributes of its own
        return operator.itemgetter(0), ([self.replaced],)


def underlying(value: Any) -> Any:
    return value.replaced if type(value) is Override else value


def own_method(module: nn.Module, name: str) -> Any:
    """As it would be without an override."""
    found = getattr(module, name)
    return vars(found)["__wrapped__"] if type(found) is Override else found
