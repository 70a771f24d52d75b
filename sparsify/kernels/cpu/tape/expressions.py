"""Pointwise operations that wait until their result is needed, and then run in one pass."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sparsify.ir.activations import Activation
from sparsify.ir.primitives import Quantise, Shape
from sparsify.kernels.cpu import abi
from sparsify.kernels.cpu.tape.values import ROW, Order, Value


@dataclass(frozen=True)
class Expression:
    """All its values have its shape."""

    function: abi.Function
    operands: tuple["Lazy", ...]
    node: str = field(default="", compare=False)

    @property
    def shape(self) -> Shape:
        return self.operands[0].shape

    @property
    def dtype(self) -> torch.dtype:
        function = self.function
        return function.quantisation.dtype if isinstance(function, Quantise) else torch.float32


Lazy = Value | Expression


class Prologue(NamedTuple):
    """What a layer does to each channel as it reads."""

    scale: Value | None = None
    shift: Value | None = None
    low: float = -math.inf
    high: float = math.inf


def terms(x: Lazy) -> Iterator[Lazy]:
    """Operands come first, and may come several times."""
    if isinstance(x, Expression):
        for operand in x.operands:
            yield from terms(operand)
    yield x


def values_in(x: Lazy) -> list[Value]:
    return list(dict.fromkeys(term for term in terms(x) if isinstance(term, Value)))


def nodes_in(x: Lazy) -> list[str]:
    return [term.node for term in terms(x) if isinstance(term, Expression)]


def moved(x: Lazy, move: Callable[[Value], Value | None]) -> Lazy | None:
    """The same view of each value, if each has one."""
    if isinstance(x, Value):
        return move(x)
    operands = [found for operand in x.operands if (found := moved(operand, move))]
    is_whole = len(operands) == len(x.operands)
    return Expression(x.function, tuple(operands), x.node) if is_whole else None


def order_of(*operands: Lazy) -> Order:
    """That of the largest value, and among equals of one that is in the engine's layout."""

    def weight(value: Value) -> tuple[int, bool, bool]:
        elements = math.prod(size for axis in value.axes for size, stride in axis if stride)
        return elements, max(value.strides, default=0) >= ROW, value.buffer.constant is None

    return max((value for x in operands for value in values_in(x)), key=weight).order


def as_prologue(images: Lazy) -> tuple[Value, Prologue] | None:
    """For a value that is scaled, shifted and clamped by channel, in that order."""
    x, prologue = images, Prologue()
    if isinstance(x, Expression) and isinstance(clamp := x.function, Activation):
        if clamp.name not in ("relu", "hardtanh"):
            return None
        low, high = (0.0, math.inf) if clamp.name == "relu" else (clamp.alpha, clamp.beta)
        x, prologue = x.operands[0], Prologue(low=low, high=high)
    x, shift = _peeled(x, "add")
    x, scale = _peeled(x, "mul")
    return (x, prologue._replace(scale=scale, shift=shift)) if isinstance(x, Value) else None


def _peeled(x: Lazy, function: str) -> tuple[Lazy, Value | None]:
    if isinstance(x, Expression) and x.function == function:
        for rest, vector in (x.operands, x.operands[::-1]):
            is_strided = isinstance(vector, Value) and vector.is_simple
            if is_strided and not any(vector.strides[axis] for axis in (0, 2, 3)):  # type: ignore[union-attr]
                return rest, vector  # type: ignore[return-value]
    return x, None


def instructions(x: Lazy, values: list[Value]) -> list[abi.Instruction]:
    """Slot 0 is the output. Then come `values`, and then each instruction's result."""
    slots: dict[Lazy, int] = {value: slot for slot, value in enumerate(values, 1)}
    listed: list[abi.Instruction] = []

    def slot_of(term: Lazy) -> int:
        if isinstance(term, Expression) and term not in slots:
            function, operands = term.function, term.operands
            if function == "add":
                for product, addend in (operands, operands[::-1]):
                    if isinstance(product, Expression) and product.function == "mul":
                        function, operands = "multiply_add", (*product.operands, addend)
            read = [slot_of(operand) for operand in operands]
            listed.append(abi.Instruction.of(function, read))
            slots[term] = len(values) + len(listed)
        return slots[term]

    slot_of(x)
    return listed
