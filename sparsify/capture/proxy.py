"""The stand-in for a value during tracing. It carries the example's value along."""

import math
import operator
import sys
from builtins import isinstance, len  # noqa: UP029 (the real ones, even while replaced)
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from sparsify.capture import bytecode
from sparsify.runtime.functions import assume
from sparsify.runtime.operations import AUGMENTED, operation

if TYPE_CHECKING:
    from sparsify.capture.tracer import Tracer

# Guarded at the graph's entry, or fixed by what is.
_SETTLED_ATTRIBUTES = ("device", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "layout")
_SETTLED_METHODS = ("is_floating_point", "is_complex", "get_device")
_NEEDS_PYTHON = (
    "requires_grad_",
    "retain_grad",
    "backward",
    "numpy",
    "data_ptr",
    "grad",
    "grad_fn",
)


class Untraceable(BaseException):
    """Completes "stays Python because it ...". A model's own `except Exception` must miss it."""


class Value(fx.Proxy):
    tracer: "Tracer"
    example: Any
    has_fixed_rank: bool  # False after `squeeze()`, whose result's rank depends on the sizes
    has_fixed_type: bool  # False for what Python parts return

    def __init__(
        self, node: fx.Node, tracer: "Tracer", example: Any, fixed_rank: bool, fixed_type: bool
    ) -> None:
        vars(self).update(
            node=node,
            tracer=tracer,
            example=example,
            has_fixed_rank=fixed_rank,
            has_fixed_type=fixed_type,
        )

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, args, {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.example, name)
        if isinstance(self.example, Tensor):
            if name in _NEEDS_PYTHON:
                raise Untraceable(f"uses Tensor.{name}")
            if name == "dtype":
                if not self.has_fixed_type:
                    raise Untraceable("reads the dtype of what a Python part returned")
                self.tracer.fixes_dtypes = True
            if name == "requires_grad":
                self.tracer.hides_grad_mode = True
            if name in ("dtype", "requires_grad", *_SETTLED_ATTRIBUTES, *_SETTLED_METHODS):
                return value
            if name in ("dim", "ndim", "ndimension") and self.has_fixed_rank:
                return value
        if callable(value):
            return lambda *args, **kwargs: self.tracer.create_proxy(
                "call_method", name, (self, *args), kwargs
            )
        return self.call(getattr, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Untraceable(f"sets .{name} on a tensor")

    def __bool__(self) -> bool:
        caller = sys._getframe(1)
        if not self.node.meta["from_shapes"]:
            raise Untraceable(f"branches on a tensor's value {bytecode.place_of(caller)}")
        outcome = bool(self.example)
        if not bytecode.other_branch_raises(caller, outcome):
            self.tracer.specialise(f"branches on a tensor's shape {bytecode.place_of(caller)}")
        self.call(assume, self, outcome, bytecode.place_of(caller))
        return outcome

    def __len__(self) -> int:
        if isinstance(self.example, torch.Size) and self.has_fixed_rank:
            return len(self.example)
        # `list(value)` asks only for a hint, and goes on without one after a TypeError.
        raise TypeError("the length of a traced value is not known")

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        if not isinstance(self.example, tuple | list | Tensor):
            raise Untraceable(f"loops over a result of Python code {bytecode.place_of(caller)}")
        length = len(self.example)
        is_shape = isinstance(self.example, torch.Size) and self.has_fixed_rank
        if not (is_shape or hasattr(self.example, "n_sequence_fields")):
            axis = self.node.kwargs.get("dim", self.node.args[2:3] and self.node.args[2])
            splits_channels = operation(self.node) == "chunk" and axis == 1
            if not (bytecode.is_unpacking(caller) or splits_channels):
                self.tracer.specialise(f"loops over a varying length {bytecode.place_of(caller)}")
            same = self.call(operator.eq, self.call(len, self), length)
            self.call(assume, same, True, bytecode.place_of(caller))
        return iter([self.call(operator.getitem, self, index) for index in range(length)])

    def __hash__(self) -> int:
        if not isinstance(self.example, Tensor):
            raise Untraceable("looks something up by a tensor's shape")
        return id(self)

    def __format__(self, spec: str = "") -> str:
        if "_assert" not in sys._getframe(1).f_code.co_names:
            raise Untraceable("turns a tensor or its shape into text")
        return "<a message that torch._assert never shows>"

    __str__ = __format__

    def __setitem__(self, key: Any, value: Any) -> None:
        self.call(operator.setitem, self, key, value)

    def __index__(self) -> int:
        return operator.index(self._as_python())

    def __int__(self) -> int:
        return int(self._as_python())

    def __float__(self) -> float:
        return float(self._as_python())

    def _as_python(self) -> Any:
        place = bytecode.place_of(sys._getframe(2))
        if not self.node.meta["from_shapes"]:
            raise Untraceable(f"needs a tensor as a plain Python value {place}")
        self.tracer.specialise(f"needs a size as a plain Python number {place}")
        self.call(assume, self.call(operator.eq, self, self.example), True, place)
        return self.example

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise Untraceable(f"hands a tensor to Python code {bytecode.place_of(sys._getframe(1))}")

    __contains__ = __deepcopy__ = __array__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = None, kwargs: Any = None
    ) -> Any:
        if function is torch._assert:
            return args[0].call(assume, args[0], True, bytecode.place_of(sys._getframe(3)))
        if function in (torch.is_floating_point, torch.is_complex):
            return function(args[0].example)
        name = getattr(function, "__name__", "")
        if torch.overrides.is_tensor_method_or_property(function) and name.startswith("__"):
            # `constant * value` arrives as Tensor.__mul__; name it as `value * constant` is named.
            function = getattr(operator, name, function)
        return super().__torch_function__(function, types, args, kwargs)


def _recording(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: self.call(function, self, *others)


def _augmenting(function: Callable[..., Any]) -> Callable[..., Any]:
    """fx records `x += y` as `x + y`, which other names for the same tensor would miss."""

    def augment(self: Value, other: Any) -> Any:
        if isinstance(self.example, list | dict | set):
            raise Untraceable("changes a container that a Python part returned")
        is_tensor = isinstance(self.example, Tensor)
        return self.call(function, self, other) if is_tensor else NotImplemented

    return augment


for _name in AUGMENTED:
    setattr(Value, f"__{_name}__", _augmenting(getattr(operator, _name)))
for _function in (math.ceil, math.floor, math.trunc, round):
    setattr(Value, f"__{_function.__name__}__", _recording(_function))
