"""Lets a model's code call `len`, `int`, `max`, a cached function and the like on sizes.

Each would fix the size, and Python has no hook for that. So the model's functions run as copies
that see other globals. Code that this misses is right too: it only assumes the example's sizes.
"""

import builtins
import contextlib
import functools
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from sparsify.capture import bytecode, outside
from sparsify.capture.sizes import Number, Recorder
from sparsify.runtime.guard import class_attribute
from sparsify.runtime.memoized import CACHED_FUNCTION
from sparsify.runtime.overrides import Override

_NAMES = frozenset(("len", "max", "min", "int", "float", "sqrt", "super"))


class SizeAware:
    def __init__(
        self, tracer: Recorder, is_traced: Callable[[Any], bool], call_cached: Callable[..., Any]
    ) -> None:
        self._tracer = tracer
        self._call_cached = call_cached
        self._is_traced = is_traced
        self._needs: dict[types.FunctionType, bool] = {}
        self._replacements: dict[Any, Any] = {
            len: self._length,
            super: self._super,
            **{f: functools.partial(self._over_sizes, f) for f in (max, min, math.sqrt)},
        }

    def adapted(self, value: Any) -> Any:
        if type(value) is types.MethodType:
            function = self._as_callee(value.__func__)
            return (
                value if function is value.__func__ else types.MethodType(function, value.__self__)
            )
        if type(value) is types.FunctionType and self._is_in_need(value):
            scope = _Globals(value.__globals__, self.adapted, self._as_callee)
            copy = types.FunctionType(
                value.__code__, scope, None, value.__defaults__, value.__closure__
            )
            copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, vars(value)
            return copy
        if value is math:
            return _Through(math, self.adapted)
        is_builtin = type(value) is types.BuiltinFunctionType or value is super
        return self._replacements.get(value, value) if is_builtin else value

    def _as_callee(self, value: Any) -> Any:
        """These have other uses too, as in `isinstance`, for which nothing could stand in."""
        if value is int or value is float:
            return functools.partial(self._convert, value)
        if type(value) is CACHED_FUNCTION:
            return functools.partial(self._call_cached, value, self.adapted(value.__wrapped__))
        return self.adapted(value)

    def _convert(self, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(number := args[0], Number):
            return kind(*args, **kwargs)
        if not number.traced.meta["from_shapes"]:
            return kind(number)
        if type(number.example) is kind:
            return number
        return math.trunc(number * 1) if kind is int else number * 1.0  # type: ignore[operator]

    @contextlib.contextmanager
    def methods_of(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        names: Any = functools.cache(self._methods_in_need)
        with contextlib.ExitStack() as stack:
            for module in modules:
                for name in names(type(module)) - vars(module).keys():
                    method = self._as_callee(getattr(module, name))
                    stack.callback(Override.install(module, name, method).remove)
            yield

    def _methods_in_need(self, kind: type) -> set[str]:
        return {
            name
            for base in kind.__mro__
            for name, value in vars(base).items()
            if not name.startswith("__") and class_attribute(kind, name) is value
            if self._is_in_need(value.__func__ if type(value) is staticmethod else value)
        }

    def _is_in_need(self, function: Any) -> bool:
        if type(function) is not types.FunctionType:
            return type(function) is CACHED_FUNCTION
        if function not in self._needs:
            self._needs[function] = False  # it may call itself
            module = str(function.__globals__.get("__name__"))
            if outside.kind_of_code(module) == "model":
                names = bytecode.names_in(function.__code__)
                called = (function.__globals__.get(name) for name in names)
                self._needs[function] = not bytecode.assigns_globals(function.__code__) and (
                    not _NAMES.isdisjoint(names) or any(map(self._is_in_need, called))
                )
        return self._needs[function]

    def _length(self, value: Any) -> Any:
        return self._tracer.call(len, value) if self._is_traced(value) else len(value)

    def _over_sizes(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_sequence = (
            function is not math.sqrt and len(args) == 1 and isinstance(args[0], tuple | list)
        )
        numbers = list(args[0]) if is_sequence else args
        are_numbers = all(isinstance(number, int | float) for number in numbers)
        if kwargs or not are_numbers or not any(isinstance(n, Number) for n in numbers):
            return function(*args, **kwargs)
        return self._tracer.call(function, *([numbers] if is_sequence else numbers))

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return _Through(super(*args), self.adapted)


class _Globals(dict[str, Any]):
    def __init__(
        self, real: dict[str, Any], adapted: Callable[[Any], Any], as_callee: Callable[[Any], Any]
    ) -> None:
        kept = ("__name__", "__package__", "__spec__", "__builtins__", "__warningregistry__")
        super().__init__({name: real[name] for name in kept if name in real})
        self.real, self._adapted, self._as_callee = real, adapted, as_callee

    def __missing__(self, name: str) -> Any:
        adapted = self._as_callee if bytecode.loads_a_callee(sys._getframe(1)) else self._adapted
        return adapted(self.real[name] if name in self.real else vars(builtins)[name])


class _Through:
    """Has the attributes of another object, adapted."""

    def __init__(self, inner: Any, adapted: Callable[[Any], Any]) -> None:
        vars_of = object.__getattribute__(self, "__dict__")
        vars_of.update(inner=inner, adapted=adapted)

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        return own["adapted"](getattr(own["inner"], name))
