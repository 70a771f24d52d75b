"""Stand-ins for the numbers and tuples that may differ from call to call, such as sizes.

Tensors need none: the model is traced with real ones.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, fx

from sparsify.capture import bytecode
from sparsify.runtime.functions import assume


class Untraceable(BaseException):
    """Completes "stays Python because it ...". A model's own `except Exception` must miss it."""


class Recorder(Protocol):
    is_recording: bool

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Adds a node to the graph, and returns its value."""

    def specialise(self, reason: str) -> None:
        """The graph is about to hold for sizes equal to the example's alone."""

    def branch(self, reason: str, place: str) -> None:
        """The graph is about to hold only for shapes that take the example's path."""

    def outcome_of(self, test: "Number", frame: FrameType) -> bool | None:
        """The way to take, if this tests a cache and so assumes nothing."""

    def hash_of(self, size: "Number", frame: FrameType) -> int | None:
        """Likewise, if this looks into a cache."""


class Number:
    """torch takes its subclasses wherever it takes a number. Outside a trace it is that number."""

    def __init__(self, tracer: Recorder, traced: fx.Node, example: Any) -> None:
        vars(self).update(tracer=tracer, traced=traced, example=example)

    tracer: Recorder
    traced: fx.Node
    example: Any

    @staticmethod
    def of(tracer: Recorder, traced: fx.Node, example: bool | int | float) -> "Number":
        return {bool: _Bool, int: _Int, float: _Float}[type(example)](tracer, traced, example)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)  # for `isinstance`

    def settled(self, need: str = "needs a size as a plain Python number") -> Any:
        """The example's value, which the graph then assumes."""
        if self.tracer.is_recording:
            place = bytecode.place_of(bytecode.models_frame())
            if not self.traced.meta["from_shapes"]:
                raise Untraceable(f"needs a tensor as a plain Python value {place}")
            self.tracer.specialise(f"{need} {place}")
            self.tracer.call(assume, self == self.example, True, place)
        return self.example

    def __bool__(self) -> bool:
        outcome = bool(self.example)
        if self.tracer.is_recording:
            place = bytecode.place_of(frame := bytecode.models_frame())
            if not self.traced.meta["from_shapes"]:
                raise Untraceable(f"branches on a tensor's value {place}")
            if (forced := self.tracer.outcome_of(self, frame)) is not None:
                return forced
            if not bytecode.is_checking(frame):
                self.tracer.branch(f"branches on a tensor's shape {place}", place)
            self.tracer.call(assume, self, outcome, place)
        return outcome

    def __index__(self) -> int:
        return operator.index(self.settled())

    def __int__(self) -> int:
        return int(self.settled())

    def __float__(self) -> float:
        return float(self.settled())

    def __hash__(self) -> int:
        is_size = self.traced.meta["from_shapes"]
        own = self.tracer.hash_of(self, sys._getframe(1)) if is_size else None
        return hash(self.settled(LOOKS_UP)) if own is None else own

    def __format__(self, spec: str = "") -> str:
        if "_assert" in bytecode.models_frame().f_code.co_names:
            return format(self.example, spec)  # for a message that is never shown
        return format(self.settled("turns a size into text"), spec)

    __str__ = __repr__ = __format__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(name)
        return getattr(self.settled(), name)

    def __reduce_ex__(self, _: Any) -> Any:
        return type(self.example), (self.settled(),)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)


LOOKS_UP = "looks something up by a tensor's shape"


def _recording(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if not all(isinstance(other, int | float | np.number | Tensor) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        return self.tracer.call(function, *operands)

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Number, f"__{_name}__", _recording(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _recording(getattr(operator, f"__{_name}__"), True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _recording(getattr(operator, _name)))
for _function in (math.ceil, math.floor, math.trunc, round):
    setattr(Number, f"__{_function.__name__}__", _recording(_function))


class _Int(Number, torch.SymInt):  # type: ignore[misc]
    pass


class _Float(Number, torch.SymFloat):  # type: ignore[misc]
    pass


class _Bool(Number, torch.SymBool):  # type: ignore[misc]
    pass


class Pieces(tuple[Any, ...]):
    """A tuple whose length may vary, as from `split`. What depends on that length assumes it."""

    tracer: Recorder
    traced: fx.Node
    example: tuple[Any, ...]
    is_steady: bool  # it is expected to keep its length at other batch and image sizes

    def __getitem__(self, index: Any) -> Any:
        return self.tracer.call(operator.getitem, self, index)

    def __len__(self) -> int:
        if self.tracer.is_recording:
            place = bytecode.place_of(frame := bytecode.models_frame())
            if not (self.is_steady or bytecode.is_unpacking(frame)):
                self.tracer.specialise(f"loops over a varying length {place}")
            self.tracer.call(assume, self.tracer.call(len, self) == len(self.example), True, place)
        return len(self.example)

    def __iter__(self) -> Iterator[Any]:
        return iter([self[index] for index in range(len(self))])

    def __add__(self, other: Any) -> Any:
        return (*self, *other)

    def __radd__(self, other: Any) -> Any:
        return (*other, *self)

    def __mul__(self, count: Any) -> Any:
        return (*self,) * count

    def __eq__(self, other: object) -> bool:
        return (*self,) == other

    def __ne__(self, other: object) -> bool:
        return (*self,) != other

    def __hash__(self) -> int:
        return hash((*self,))

    def __contains__(self, item: object) -> bool:
        return item in (*self,)

    def numel(self) -> Any:
        return math.prod(self)
