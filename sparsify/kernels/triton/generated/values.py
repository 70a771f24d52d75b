"""Writes the code for one element of a value, from the elements of its operands that it needs."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Pool, Window
from sparsify.ir.primitives import (
    AveragePool,
    Concat,
    Dequantise,
    Elementwise,
    Normalize,
    Number,
    Pad,
    Quantise,
    Reduce,
    Reshape,
    Resize,
    Shape,
    Softmax,
    View,
)
from sparsify.kernels.triton.generated.indexing import (
    Index,
    Variable,
    combine,
    counter,
    flattened,
    reshaped,
)
from sparsify.kernels.triton.generated.source import Bound, Buffer, Source

TYPES = {
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
}
_MOST_LINES = 800  # compiling more takes seconds
_FUNCTIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "select": "tl.where({} > 0.0, {}, {})",
    "abs": "tl.abs({})",
    "exp": "tl.exp({})",
    "expm1": "expm1({})",
    "log": "tl.log({})",
    "log1p": "log1p({})",
    "sqrt": "tl.sqrt_rn({})",
}

Position = tuple[Index, ...]
Bounds = tuple[Bound, ...]  # what else must hold for a position to lie inside its value


@dataclass(eq=False)
class Value:
    op: object
    operands: tuple["Value", ...]
    shape: Shape
    dtype: torch.dtype
    buffer: Buffer | None = None  # once it is in memory

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        if isinstance(self.op, Softmax):
            return (self.op.axis,)
        return self.op.axes if isinstance(self.op, Reduce | Normalize) else ()

    @property
    def reduced_shape(self) -> Shape:
        return tuple(self.operands[0].shape[axis] for axis in self.reduced_axes)

    def unstored(self) -> list["Value"]:
        """This and all that a kernel would compute for it."""
        found: dict[Value, None] = {}
        waiting = [self]
        while waiting:
            if (value := waiting.pop()).buffer is None and value not in found:
                found[value] = None
                waiting += value.operands
        return list(found)


class Writer:
    """`columns` is the length of the rows that the kernel's tiles hold whole, or 0.

    `prepare` is given each value that this kernel cannot compute in place. It stores the value, or
    rewrites it in simpler primitives.
    """

    def __init__(self, source: Source, columns: int, prepare: Callable[[Value], None]) -> None:
        self._source, self._columns, self._prepare = source, columns, prepare
        self._names: dict[tuple[Value, Position, Bounds], str] = {}

    def element(
        self, value: Value, position: Position, bounds: Bounds = (), known: str | None = None
    ) -> str:
        """In fp32, even a byte. Lanes outside `bounds` read no memory, and hold anything.

        `known` names it, if the caller has computed it.
        """
        if (key := (value, position, bounds)) not in self._names:
            if len(self._source.lines) > _MOST_LINES:
                raise Refusal("these operations are too many for one kernel")
            self._names[key] = known or self._element(value, position, bounds)
        return self._names[key]

    def _element(self, value: Value, position: Position, bounds: Bounds) -> str:
        source, op = self._source, value.op
        if value.buffer is not None:
            return source.load(value.buffer, position, bounds)
        if isinstance(op, Number):
            return source.number(op.value)
        x = value.operands[0]
        match op:
            case Elementwise("cast"):
                wide = self.element(x, position, bounds)
                return source.assign(f"{wide}.to({TYPES[value.dtype]}).to(tl.float32)")
            case Elementwise():
                names = [self.element(v, _broadcast(position, v), bounds) for v in value.operands]
                return source.assign(_FUNCTIONS[op.function].format(*names))
            case Activation():
                name = self.element(x, position, bounds)
                return source.assign(f"activate({name}, {source.activation(op)})")
            case Quantise(form):
                name, zero = self.element(x, position, bounds), source.number(form.zero_point)
                numbers = f"{source.number(1 / form.scale)}, {zero}, {form.limits[0]:.1f}"
                return source.assign(f"quantise({name}, {numbers})")
            case Dequantise(form):
                name, zero = self.element(x, position, bounds), source.number(form.zero_point)
                return source.assign(f"({name} - {zero}) * {source.number(form.scale)}")
            case View():
                pairs = zip(op.steps, op.starts, strict=True)
                return self.element(x, tuple(combine(position, *pair) for pair in pairs), bounds)
            case Reshape():
                return self.element(x, reshaped(position, value.shape, x.shape), bounds)
            case Concat():
                return self._concat(value.operands, op.axis, position, bounds)
            case Pad():
                return self._pad(op, x, position, bounds)
            case Resize():
                return self._resize(op, x, position, bounds)
            case Pool() | AveragePool():
                return self._pool(op, x, position, bounds)
        return self._reduce(value, position, bounds)

    def within(self, x: Value, position: Position, bounds: Bounds, otherwise: str) -> str:
        """The element, or `otherwise` where `position` lies outside `x`."""
        own = [Bound(index, 0, size) for index, size in zip(position, x.shape, strict=True)]
        own = [bound for bound in own if not (bound.always_holds or bound in bounds)]
        if any(bound.never_holds for bound in own):
            return otherwise
        # An axis of one element has one position, whatever its stride.
        position = tuple(i if n > 1 else Index() for i, n in zip(position, x.shape, strict=True))
        name = self.element(x, position, (*bounds, *own))
        test = self._source.holds(own)
        return self._source.assign(f"tl.where({test}, {name}, {otherwise})") if test else name

    def _concat(self, parts: Sequence[Value], axis: int, position: Position, bounds: Bounds) -> str:
        name, start = self._source.number(0.0), 0
        for part in parts:
            name = self.within(
                part, _with(position, axis, position[axis].shifted(-start)), bounds, name
            )
            start += part.shape[axis]
        return name

    def _pad(self, op: Pad, x: Value, position: Position, bounds: Bounds) -> str:
        source, shifted = self._source, []
        for index, amounts, size in zip(position, op.amounts, x.shape, strict=True):
            index = index.shifted(-amounts[0])
            if op.mode == "circular" and any(amounts):
                index = index.shifted(size).digit(1, size, wraps=True)
            elif op.mode != "constant" and any(amounts):
                name, last = source.index(index), source.integer(size - 1)
                mirrored = f"{last} - tl.abs({last} - tl.abs({name}))"
                clamped = f"tl.minimum(tl.maximum({name}, 0), {last})"
                index = self._computed(mirrored if op.mode == "reflect" else clamped, size, index)
            shifted.append(index)
        return self.within(x, tuple(shifted), bounds, source.number(op.value))

    def _computed(self, expression: str, size: int, origin: Index) -> Index:
        return Index.of(Variable(self._source.assign(expression), size, origin.roots))

    def _resize(self, op: Resize, x: Value, position: Position, bounds: Bounds) -> str:
        if op.mode == "bilinear":
            self._store_if_dear(x)
        rows, columns = (self._samples(op, position[a], x.shape[a], op.size[a - 2]) for a in (2, 3))
        terms = [
            " * ".join([self.element(x, (*position[:2], h, w), bounds), *down, *across])
            for (h, down), (w, across) in itertools.product(rows, columns)
        ]
        return self._source.assign(" + ".join(terms))

    def _samples(
        self, op: Resize, index: Index, old: int, new: int
    ) -> list[tuple[Index, list[str]]]:
        """Where one axis reads, and with what weights."""
        source, factor = self._source, new // old
        if op.mode != "bilinear" and new == old * factor and factor.bit_count() == 1:
            return [(index.digit(factor, old, wraps=False), [])]
        scale = ((old - 1) / (new - 1) if new > 1 else 0.0) if op.align_corners else old / new
        is_centred = op.mode != "nearest" and not op.align_corners
        name = source.index(index)
        exact = f"({name}.to(tl.float32) + {0.5 * is_centred}) * {source.number(scale)}"
        if op.mode == "bilinear" and is_centred:
            exact = f"tl.maximum({exact} - 0.5, 0.0)"
        exact, last = source.assign(exact), source.integer(old - 1)
        first = source.assign(f"tl.minimum({exact}.to({name}.dtype), {last})")
        if op.mode != "bilinear":
            return [(self._computed(first, old, index), [])]
        share = source.assign(f"{exact} - {first}.to(tl.float32)")
        second = self._computed(f"tl.minimum({first} + 1, {last})", old, index)
        return [(self._computed(first, old, index), [f"(1.0 - {share})"]), (second, [share])]

    def _pool(self, op: Pool | AveragePool, x: Value, position: Position, bounds: Bounds) -> str:
        source, window = self._source, op.window
        if any(k > stride for k, stride in zip(window.kernel_size, window.stride, strict=True)):
            self._store_if_dear(x)
        taps = [list(_taps(window, position[2 + axis], axis)) for axis in (0, 1)]
        is_average = isinstance(op, AveragePool) or op.is_average
        nothing = source.number(0.0 if is_average else -math.inf)
        name = ""
        for h, w in itertools.product(*taps):
            tap = self.within(x, (*position[:2], h, w), bounds, nothing)
            both = _FUNCTIONS["add" if is_average else "maximum"].format(name, tap)
            name = source.assign(both) if name else tap
        if not is_average:
            return name
        counts = []
        for axis, own in enumerate(taps):
            border = window.padding[axis] if getattr(op, "counts_padding", False) else 0
            tests = [source.holds([Bound(i, -border, x.shape[2 + axis] + border)]) for i in own]
            counts.append(" + ".join(f"{test}.to(tl.float32)" if test else "1.0" for test in tests))
        return source.assign(f"{name} / (({counts[0]}) * ({counts[1]}))")

    def _store_if_dear(self, x: Value) -> None:
        """Before its elements are each read several times."""
        if not all(isinstance(value.op, View | Reshape) for value in x.unstored()):
            self._prepare(x)

    def _reduce(self, value: Value, position: Position, bounds: Bounds) -> str:
        source, op, axes, sizes = self._source, value.op, value.reduced_axes, value.reduced_shape
        column, inner = counter("column", self._columns), list(position)
        if isinstance(op, Reduce):
            for axis, digit in zip(axes, column.digits(sizes), strict=True):
                inner[axis] = digit
        others = [index for axis, index in enumerate(position) if axis not in axes]
        if (
            math.prod(sizes) != self._columns
            or flattened([inner[axis] for axis in axes], sizes) != column
            or any("column" in index.roots for index in (*others, *(b.value for b in bounds)))
        ):
            self._prepare(value)
            return self._element(value, position, bounds)
        x = self.element(value.operands[0], tuple(inner), bounds)
        if isinstance(op, Softmax):
            return source.assign(f"softmax({x}, column_inside, {bool(op.is_log)})")
        if isinstance(op, Normalize):
            numbers = f"{source.number(self._columns)}, {source.number(op.eps)}"
            return source.assign(f"normalize({x}, column_inside, {numbers}, {bool(op.is_centred)})")
        assert isinstance(op, Reduce)
        whole = f"{'largest' if op.function == 'amax' else 'total'}({x}, column_inside, 1)"
        divisor = f" / {source.number(self._columns)}" if op.function == "mean" else ""
        return source.assign(whole + divisor)


def _broadcast(position: Position, operand: Value) -> Position:
    own = position[len(position) - len(operand.shape) :]
    return tuple(index if n > 1 else Index() for index, n in zip(own, operand.shape, strict=True))


def _with(position: Position, axis: int, index: Index) -> Position:
    return (*position[:axis], index, *position[axis + 1 :])


def _taps(window: Window, index: Index, axis: int) -> Iterator[Index]:
    for tap in range(window.kernel_size[axis]):
        start = tap * window.dilation[axis] - window.padding[axis]
        yield combine([index], [window.stride[axis]], start)
