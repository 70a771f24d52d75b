"""Says where a value is wanted in the end, so that whatever makes it can write it there.

That is a result, its part of a concatenation, or its place in a shuffle of channels.
"""

import collections
import math

from sparsify.ir.primitives import Concat, Dataflow, Reshape, Step, View
from sparsify.kernels.cpu.tape.values import IMAGES, ROW, Order, Value


class Homes:
    def __init__(self, flow: Dataflow, results: dict[int, Value]) -> None:
        self._steps, self._results = flow.steps, results
        self._readers: dict[int, list[int]] = collections.defaultdict(list)
        for index, step in enumerate(flow.steps):
            for operand in dict.fromkeys(step.operands):
                self._readers[operand].append(index)
        self._returns = collections.Counter(result.step for result in flow.results)
        self._slots: dict[int, tuple[int, int]] = {}  # a concatenation, and where in it
        self._wholes: dict[int, Value] = {}
        joins = [n for n, step in enumerate(flow.steps) if isinstance(step.op, Concat)]
        prefixes: dict[tuple[int, ...], int] = {}
        for join in sorted(joins, key=lambda n: -math.prod(flow.steps[n].shape)):
            self._assign_slots(join, prefixes)

    def uses(self, index: int) -> int:
        return len(self._readers[index]) + self._returns[index]

    def sole_reader(self, index: int) -> int | None:
        readers = self._readers[index]
        return readers[0] if readers and self.uses(index) == 1 else None

    def of(self, index: int, natural: Value) -> Value | None:
        """`natural` shows how the value would otherwise lie."""
        home = self._find(index, natural, index)
        return home if home and home.dtype is natural.dtype else None

    def whole(self, join: int, order: Order) -> Value:
        """A concatenation's memory, which is laid out for the first part that asks."""
        if join not in self._wholes:
            self._wholes[join] = self.for_any_writer(join, order)
        return self._wholes[join]

    def for_any_writer(self, index: int, order: Order) -> Value:
        """Its home, unless that would slow down other readers."""
        natural = Value.new(self._steps[index].shape, order, self._steps[index].dtype)
        home = self.of(index, natural)
        return home if home and (self.uses(index) == 1 or _lies_like(home, natural)) else natural

    def _assign_slots(self, join: int, prefixes: dict[tuple[int, ...], int]) -> None:
        step = self._steps[join]
        axis, start = _axis(step), 0
        # As in a dense block, where each concatenation is the start of the next.
        if (larger := prefixes.get((axis, *step.operands))) is not None:
            self._slots.setdefault(join, (larger, 0))
        for position, operand in enumerate(step.operands):
            prefixes.setdefault((axis, *step.operands[: position + 1]), join)
            source = self._rejoined(step.operands[position:], axis)
            self._slots.setdefault(operand if source is None else source, (join, start))
            start += self._steps[operand].shape[axis]

    def _rejoined(self, parts: tuple[int, ...], axis: int) -> int | None:
        """The value that the first few parts were split from, if they are all of it."""
        sources, start = self._steps[parts[0]].operands, 0
        for part in (self._steps[index] for index in parts):
            if not isinstance(part.op, View) or part.operands != sources:
                break
            whole = self._steps[sources[0]].shape
            if len(whole) != len(part.shape):
                break
            if part.op != View.narrowing(whole, axis, start, part.shape[axis]):
                break
            if (start := start + part.shape[axis]) == whole[axis]:
                return sources[0]
        return None

    def _find(self, index: int, natural: Value, origin: int) -> Value | None:
        step = self._steps[index]
        if index in self._results:
            return self._results[index]
        if index in self._slots:
            join, start = self._slots[index]
            axis = _axis(self._steps[join])
            return self.whole(join, natural.order).narrowed(axis, start, step.shape[axis])
        is_alike = len(step.shape) == 4 and step.shape == self._steps[origin].shape
        if is_alike and len(natural.axes[1]) > 1 and natural.order == IMAGES:
            return Value.new(step.shape, IMAGES, step.dtype)
        if (reader := self.sole_reader(index)) is None:
            return None
        op = self._steps[reader].op
        if isinstance(op, Reshape) and (ahead := natural.reshaped(op.shape)):
            home = self._find(reader, ahead, origin)
            return home and home.reshaped(step.shape)
        if isinstance(op, View) and (order := _permutation(op, step.shape)):
            home = self._find(reader, natural.permuted(order), origin)
            return home and home.permuted([order.index(axis) for axis in range(len(order))])
        return None


def _axis(join: Step) -> int:
    assert isinstance(join.op, Concat)
    return join.op.axis


def _lies_like(x: Value, natural: Value) -> bool:
    pairs = zip(x.strides, natural.strides, strict=True)
    return x.is_simple and all(own == wanted for own, wanted in pairs if wanted < ROW)


def _permutation(view: View, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    moves = {steps.index(1): axis for axis, steps in enumerate(view.steps) if 1 in steps}
    singles = [axis for axis in range(len(shape)) if axis not in moves.values()]
    if len(view.shape) != len(shape):
        return None
    order = tuple(moves[a] if a in moves else singles.pop(0) for a in range(len(shape)))
    return order if View.permuting(shape, order) == view else None
