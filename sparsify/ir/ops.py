"""The operations that a region is made of, and the one interpreter of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from sparsify.ir.epilogues import Epilogue, Pool
from sparsify.ir.layer import Layer

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Input:
    position: int


@dataclass(frozen=True, eq=False)
class Conv:
    number: int  # among the region's layers, and so its weights
    layer: Layer
    x: "Op"
    residual: "Op | None"


@dataclass(frozen=True, eq=False)
class Pointwise:
    """An epilogue's steps, and its change of dtype."""

    epilogue: Epilogue
    x: "Op"
    addend: "Op | None"


@dataclass(frozen=True, eq=False)
class Pooling:
    pool: Pool
    x: "Op"


@dataclass(frozen=True, eq=False)
class Mean:
    """Of each channel of each image."""

    x: "Op"


@dataclass(frozen=True, eq=False)
class Gate:
    """Scales each channel of each image."""

    x: "Op"
    gates: "Op"


Op = Input | Conv | Pointwise | Pooling | Mean | Gate


class Semantics(Generic[Value]):
    """What each operation does to one kind of value: shapes, or tensors at some precision."""

    def conv(self, op: Conv, x: Value, residual: Value | None) -> Value:
        raise NotImplementedError

    def pointwise(self, op: Pointwise, x: Value, addend: Value | None) -> Value:
        raise NotImplementedError

    def pooling(self, op: Pooling, x: Value) -> Value:
        raise NotImplementedError

    def mean(self, x: Value) -> Value:
        raise NotImplementedError

    def gate(self, x: Value, gates: Value) -> Value:
        raise NotImplementedError

    def evaluate(self, outputs: Sequence[Op], inputs: Sequence[Value]) -> list[Value]:
        known: dict[Op, Value] = {}
        return [self._value(op, inputs, known) for op in outputs]

    def _value(self, op: Op, inputs: Sequence[Value], known: dict[Op, Value]) -> Value:
        if isinstance(op, Input):
            return inputs[op.position]
        if op not in known:
            x = self._value(op.x, inputs, known)

            def optional(other: Op | None) -> Value | None:
                return None if other is None else self._value(other, inputs, known)

            match op:
                case Conv():
                    known[op] = self.conv(op, x, optional(op.residual))
                case Pointwise():
                    known[op] = self.pointwise(op, x, optional(op.addend))
                case Pooling():
                    known[op] = self.pooling(op, x)
                case Mean():
                    known[op] = self.mean(x)
                case Gate():
                    known[op] = self.gate(x, self._value(op.gates, inputs, known))
        return known[op]
