"""Cuts a dataflow into kernels, each over tiles of rows and columns.

A value is computed where it is read, unless it is a result, or a window or reduction needs it in
memory first.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from sparsify.ir.primitives import (
    Concat,
    Constant,
    Convolve,
    Dataflow,
    Elementwise,
    Input,
    Normalize,
    Number,
    Reduce,
    Reshape,
    Shape,
    Softmax,
    View,
)
from sparsify.kernels.triton.generated.indexing import Index, counter
from sparsify.kernels.triton.generated.products import Tile, product
from sparsify.kernels.triton.generated.source import Buffer, Launch, Source
from sparsify.kernels.triton.generated.tiles import begin, drafted, position_in
from sparsify.kernels.triton.generated.values import Value, Writer
from sparsify.kernels.triton.launch import ceil_div, next_power_of_two
from sparsify.kernels.triton.pointwise.support import channel_block

_LONGEST_ROW = 8192  # that a tile reduces
_LONGEST_STRIDED_ROW = 512  # whose tiles need many rows as well
_MOST_PARTS = 256
_BLOCKS_TO_FILL = 512

Store = tuple[Value, Buffer]


class _Misfit(Exception):
    """A reduction does not lie along the columns that were tried."""


class Schedule:
    """`strides` are those of the inputs, the constants and the results, in that order.

    With `splits_concats`, each part of a result that is a concatenation gets its own kernel. A flow
    with a layer has one result, and a `tile`.
    """

    def __init__(
        self,
        flow: Dataflow,
        strides: Sequence[Shape],
        splits_concats: bool,
        tile: Tile | None = None,
    ) -> None:
        self.launches: list[Launch] = []
        self.scratch: list[tuple[int, torch.dtype]] = []
        self._tensors, self._splits_concats = len(strides), splits_concats
        # Tiles of bytes need more elements to fill the same lines of memory.
        self._stretch = 2 if any(step.dtype.itemsize == 1 for step in flow.steps) else 1
        inputs = sum(isinstance(step.op, Input) for step in flow.steps)
        values: list[Value] = []
        for step in flow.steps:
            value = Value(step.op, tuple(values[i] for i in step.operands), step.shape, step.dtype)
            if isinstance(step.op, Input | Constant):
                tensor = step.op.position + (inputs if isinstance(step.op, Constant) else 0)
                value.buffer = Buffer(tensor, strides[tensor])
            values.append(value)
        first = len(strides) - len(flow.results)
        if tile is not None:
            layer = next(value for value in values if isinstance(value.op, Convolve))
            store = values[flow.results[0].step], Buffer(first, strides[first])
            self.launches.append(product(*store, layer, tile, self._prepare))
            return
        siblings: dict[object, list[Store]] = {}
        for tensor, result in sorted(enumerate(flow.results, first), key=lambda r: r[1].step):
            value, buffer = values[result.step], Buffer(tensor, strides[tensor])
            is_split = splits_concats and isinstance(value.op, Concat)
            key = tensor if is_split else (value.shape, _order(value.shape, buffer.strides))
            siblings.setdefault(key, []).append((value, buffer))
        for stores in siblings.values():
            self._write(stores)
            for value, buffer in stores:
                value.buffer = buffer

    def _write(self, stores: list[Store]) -> None:
        value, buffer = stores[0]
        is_split = self._splits_concats and len(stores) == 1 and value.buffer is None
        if is_split and isinstance(value.op, Concat):
            for part in value.operands:
                self._write([(part, buffer)])
                step = part.shape[value.op.axis] * buffer.strides[value.op.axis]
                buffer = buffer._replace(offset=buffer.offset + step)
            return
        reductions = [v for own, _ in stores for v in own.unstored() if v.reduced_axes]
        for reduction in filter(self._fits_a_tile, reductions[:1]):
            length = math.prod(reduction.reduced_shape)
            for axes in _runs_of(value.shape, length):
                with contextlib.suppress(_Misfit):
                    return self._tiles(stores, axes, length, self._all_but_reductions)
        order = _order(value.shape, buffer.strides)
        axes = _columns(order, value.shape, lambda n: n < 8 or (n % 8 > 0 and n < 128))
        read = self._memory_order(value)
        if read and read[-1] not in axes:  # a transpose reads whole lines if rows run along that
            axes = order[order.index(read[-1]) + 1 :]
        self._tiles(stores, axes, 0, self._prepare)

    def _all_but_reductions(self, value: Value) -> None:
        if value.reduced_axes:
            raise _Misfit
        self._prepare(value)

    def _prepare(self, value: Value) -> None:
        op, axes = value.op, value.reduced_axes
        if axes and not self._fits_a_tile(value):
            simpler = (
                self._in_parts(value, op) if isinstance(op, Reduce) else self._spelt_out(value)
            )
            value.op, value.operands = simpler.op, simpler.operands
            return
        is_reduced = isinstance(op, Reduce)
        order = self._memory_order(value.operands[0] if axes else value)
        buffer = self._allocate(value.shape, order, torch.float32 if is_reduced else value.dtype)
        if value.reduced_axes:
            length = math.prod(value.reduced_shape)
            self._tiles([(value, buffer)], () if is_reduced else axes, length, self._prepare)
        else:
            self._write([(value, buffer)])
        value.buffer = buffer

    def _allocate(self, shape: Shape, order: Sequence[int], dtype: torch.dtype) -> Buffer:
        strides = [0] * len(shape)
        for place, axis in enumerate(order):
            strides[axis] = math.prod(shape[inner] for inner in order[place + 1 :])
        self.scratch.append((math.prod(shape), dtype))
        return Buffer(self._tensors + len(self.scratch) - 1, tuple(strides))

    def _fits_a_tile(self, reduction: Value) -> bool:
        if (length := math.prod(reduction.reduced_shape)) <= _LONGEST_STRIDED_ROW:
            return True
        order = self._memory_order(reduction.operands[0])
        return length <= _LONGEST_ROW and order[-1] in reduction.reduced_axes

    def _memory_order(self, value: Value) -> tuple[int, ...]:
        """Of the largest tensor that it reads, outermost first."""
        source = Source()
        position = tuple(counter(f"{axis}", size) for axis, size in enumerate(value.shape))
        Writer(source, 0, self._prepare).element(value, position)
        widest = max(source.addresses, key=lambda index: index.largest, default=Index())
        strides = [
            min((f for atom, f in widest.terms if f"{axis}" in atom.roots), default=2**62 - axis)
            for axis in range(len(value.shape))
        ]
        return _order(value.shape, strides)

    def _tiles(
        self,
        stores: list[Store],
        axes: Sequence[int],
        length: int,
        prepare: Callable[[Value], None],
    ) -> None:
        """Columns run along `axes`. With a `length`, a tile holds that many, to reduce them."""
        shape = stores[0][0].shape
        others = [axis for axis in _order(shape, stores[0][1].strides) if axis not in axes]
        rows, columns = math.prod(shape[a] for a in others), math.prod(shape[a] for a in axes)
        position = position_in(shape, row=others, column=axes)
        columns = length or columns
        width = next_power_of_two(length) if length else channel_block(columns, 128)

        def write(source: Source) -> None:
            begin(source, columns, rows)
            writer = Writer(source, length, prepare)
            names = [writer.element(value, position) for value, _ in stores]
            counters = ["row"] if length and not axes else ["row", "column"]
            for name, (_, buffer) in zip(names, stores, strict=True):
                source.store(buffer, position, name, counters)

        source = drafted(write, 8 if length else 8 * self._stretch)
        is_transposing = source.runs >= {"row"}
        if is_transposing and not length:
            width = min(width, 64)
        elements = 2048 if rows * columns >= 2048 * _BLOCKS_TO_FILL else 1024
        elements = 512 if len(source.addresses) > 8 else elements
        least = min(16 * self._stretch**2, 8192 // width) if is_transposing else 1
        height = max(elements * self._stretch // width, least)
        blocks = ceil_div(rows, height) * ceil_div(columns, width)
        warps = 8 if height * width > 2048 * self._stretch else 4
        self.launches.append(source.finish(blocks, {"ROWS": height, "COLUMNS": width}, warps))

    def _in_parts(self, value: Value, op: Reduce) -> Value:
        """Blocks reduce a share of the rows each. What is returned reduces their results."""
        (x,) = value.operands
        order = self._memory_order(x)
        axes = _columns_of_parts(order, x.shape)
        if set(axes) >= set(op.axes) & set(order):
            axes = tuple(axis for axis in axes if axis not in op.axes)
        looped = [axis for axis in order if axis in op.axes and axis not in axes]
        kept = [axis for axis in order if axis not in op.axes and axis not in axes]
        rows, images, columns = (math.prod(x.shape[a] for a in own) for own in (looped, kept, axes))
        width = channel_block(columns, 64)
        height, per_part = 2048 // width, images * ceil_div(columns, width)
        count = min(_MOST_PARTS, ceil_div(_BLOCKS_TO_FILL, per_part), ceil_div(rows, 2 * height))
        # Where the columns are reduced too, each tile leaves one number.
        is_whole = set(op.axes) >= set(axes)
        shares, gone = (count * ceil_div(columns, width), op.axes) if is_whole else (count, looped)
        shape = (shares, *(1 if axis in gone else n for axis, n in enumerate(x.shape)))
        buffer = self._allocate(shape, (0, *(axis + 1 for axis in order)), torch.float32)
        position = position_in(x.shape, row=looped, column=axes, image=kept)
        is_largest = op.function == "amax"

        def write(source: Source) -> None:
            begin(source, columns)
            parts, start = source.integer(count), 'float("-inf")' if is_largest else "0.0"
            source.write(f"part, image = block % {parts}, block // {parts}")
            source.write(f"so_far = tl.full((ROWS, COLUMNS), {start}, tl.float32)")
            end = source.size(rows, ["row"])
            with source.loop(f"tile in range(0, tl.cdiv({end} - part * ROWS, {parts} * ROWS))"):
                source.write(f"row = (tile * {parts} + part) * ROWS + tl.arange(0, ROWS)[:, None]")
                source.write(f"row_inside = row < {end}")
                name = Writer(source, 0, self._prepare).element(x, position)
                largest = f"tl.maximum(so_far, {name}, tl.PropagateNan.ALL)"
                more = largest if is_largest else f"so_far + {name}"
                source.write(f"so_far = tl.where(row_inside, {more}, so_far)")
            reduce = "largest" if is_largest else "total"
            name, left = f"{reduce}(so_far, column_inside, 0)", () if is_whole else axes
            if is_whole:
                source.write("part = part * across + block_index(WIDE) % across")
                name = f"{reduce}({name}, column_inside, 1)"
            place = (counter("part", shares), *position_in(x.shape, column=left, image=kept))
            source.store(buffer, place, name, ["column"])

        tile = {"ROWS": height, "COLUMNS": width}
        self.launches.append(drafted(write).finish(count * per_part, tile, 4))
        parts = Value(None, (), shape, torch.float32, buffer)
        rest = Reduce("amax" if is_largest else "sum", (0, *(axis + 1 for axis in op.axes)))
        whole = Value(rest, (parts,), (1, *value.shape), torch.float32)
        whole = Value(Reshape(value.shape), (whole,), value.shape, torch.float32)
        size = math.prod(value.reduced_shape)
        return _map("div", whole, size) if op.function == "mean" else whole

    def _spelt_out(self, value: Value) -> Value:
        """A norm or a softmax over more than a tile can hold."""
        (x,), op, axes = value.operands, value.op, value.reduced_axes
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        order = self._memory_order(x)

        def reduced(function: str, operand: Value) -> Value:
            whole = Value(Reduce(function, axes), (operand,), shape, torch.float32)
            self._prepare(whole)
            return whole

        # A channels-last group's are stored for each channel, so that tiles need not gather them.
        columns = _columns_of_parts(order, x.shape)
        repeated = () if set(axes) >= set(columns) else columns
        wide = tuple(x.shape[axis] if axis in repeated else n for axis, n in enumerate(shape))

        def stored(statistic: Value) -> Value:
            own = Value(View.expanding(shape, wide), (statistic,), wide, torch.float32)
            self._write([(own, buffer := self._allocate(wide, order, own.dtype))])
            own.buffer = buffer
            return own

        if isinstance(op, Normalize):
            x = _map("sub", x, stored(reduced("mean", x))) if op.is_centred else x
            spread = _map("sqrt", _map("add", reduced("mean", _map("mul", x, x)), op.eps))
            one = Value(Number(1.0), (), (), torch.float32)
            return _map(
                "mul", x, stored(Value(Elementwise("div"), (one, spread), shape, one.dtype))
            )
        assert isinstance(op, Softmax)
        x = _map("sub", x, stored(reduced("amax", x)))
        sums = reduced("sum", powers := _map("exp", x))
        return (
            _map("sub", x, stored(_map("log", sums)))
            if op.is_log
            else _map("div", powers, stored(sums))
        )


def _order(shape: Shape, strides: Sequence[int]) -> tuple[int, ...]:
    """The axes of several elements, outermost first."""
    return tuple(sorted((a for a, n in enumerate(shape) if n > 1), key=lambda a: -strides[a]))


def _columns(
    order: Sequence[int], shape: Shape, is_short: Callable[[int], bool]
) -> tuple[int, ...]:
    first = len(order)
    while first and is_short(math.prod(shape[axis] for axis in order[first:])):
        first -= 1
    return tuple(order[first:])


def _columns_of_parts(order: Sequence[int], shape: Shape) -> tuple[int, ...]:
    return _columns(order, shape, lambda n: n < 16)


def _runs_of(shape: Shape, length: int) -> Iterator[tuple[int, ...]]:
    """Neighbouring axes with `length` elements together, the last ones first; and then none."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for first, end in reversed(list(itertools.combinations(range(len(axes) + 1), 2))):
        if math.prod(shape[axis] for axis in axes[first:end]) == length:
            yield tuple(axes[first:end])
    yield ()


def _map(function: str, x: Value, *others: Value | float) -> Value:
    rest = [v if isinstance(v, Value) else Value(Number(v), (), (), x.dtype) for v in others]
    return Value(Elementwise(function), (x, *rest), x.shape, x.dtype)
