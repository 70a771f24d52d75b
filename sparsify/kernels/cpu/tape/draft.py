"""Collects a tape's steps, and the copies that bring their operands into a layout they can read."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsify.kernels.cpu import abi
from sparsify.kernels.cpu.bands import band_pixels
from sparsify.kernels.cpu.tape.expressions import (
    Expression,
    Lazy,
    instructions,
    moved,
    nodes_in,
    order_of,
    values_in,
)
from sparsify.kernels.cpu.tape.nests import Dimension, Nest, pointwise_nest, reduction_nest
from sparsify.kernels.cpu.tape.scratch import Site
from sparsify.kernels.cpu.tape.steps import Encoder, Looped, Step, TorchCall
from sparsify.kernels.cpu.tape.values import IMAGES, Order, Value
from sparsify.kernels.triton.launch import ceil_div
from sparsify.support.storages import memory_of

_POOLED_FLOATS = 4096  # in a block of rows that are each summed


class Draft:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.clocks: dict[str, list[str]] = {"": []}  # by node, the others that it runs too
        self._node = ""

    def start_clock(self, node: str) -> None:
        self._node = node
        self.clocks.setdefault(node, [])

    def credit(self, *nodes: str) -> None:
        self.clocks[self._node] += nodes

    def add(self, step: Step) -> Value:
        self.steps.append(replace(step, node=self._node))
        return step.out

    def write(self, x: Lazy, out: Value) -> Value:
        values = values_in(x)
        if (nest := pointwise_nest([out, *values])) is None:
            simple = moved(x, self.simple)
            assert simple is not None
            return self.write(simple, out)
        listed = instructions(x, values)

        def plan(loop: abi.Loop, encoder: Encoder) -> abi.Pointwise:
            program = encoder.array(listed, abi.Instruction)
            return abi.Pointwise(loop, 1 + len(values), len(listed), program)

        self.credit(*nodes_in(x))
        operands = tuple(values)
        return self.add(
            Looped(function="pointwise", out=out, operands=operands, nest=nest, plan=plan)
        )

    def copy(self, x: Lazy, order: Order) -> Value:
        return self.write(x, Value.new(x.shape, order, x.dtype))

    def held(self, x: Lazy) -> Value:
        return x if isinstance(x, Value) else self.copy(x, order_of(x))

    def simple(self, x: Lazy) -> Value:
        """In memory, with one stride for each axis."""
        return x if isinstance(x, Value) and x.is_simple else self.copy(x, order_of(x))

    def in_rows(self, images: Lazy) -> Value:
        """With each row's pixels side by side."""
        if isinstance(images, Value) and images.is_simple and images.axes[3] in _row(images):
            return images
        return self.copy(images, IMAGES)

    def reshaped(self, x: Lazy, shape: Sequence[int]) -> Lazy:
        if found := moved(x, lambda value: value.reshaped(shape)):
            return found
        if isinstance(x, Expression):
            return self.reshaped(self.held(x), shape)
        orders = [IMAGES, Order.dense(4)] if len(shape) == 4 else [Order.dense(len(shape))]
        news = (Value.new(shape, order, x.dtype) for order in orders)
        new, out = next((new, out) for new in news if (out := new.reshaped(x.shape)))
        self.write(x, out)
        return new

    def reduce(
        self, function: str, x: Lazy, axes: Sequence[int], shape: Sequence[int], eps: float = 0
    ) -> Value:
        x = self.held(x)
        out = Value.new(shape, x.order)
        if out.buffer.pixels == 1 < x.buffer.pixels:  # or each element would take a cache line
            out = Value.new(shape, Order((), x.order.rows + x.order.pixels))
        if (nest := reduction_nest(out.expanded(x.shape), x, axes)) is None:
            kept = tuple(axis for axis in range(len(shape)) if axis not in axes)
            is_single = math.prod(x.shape[axis] for axis in axes) == 1
            order = Order.dense(len(shape)) if is_single else Order(kept, tuple(axes))
            x, out = self.copy(x, order), Value.new(shape, order)
            nest = reduction_nest(out.expanded(x.shape), x, axes)
            assert nest is not None
        is_sum = function in ("sum", "mean")
        if is_sum and not nest.block_columns and nest.rows.size == 1 and nest.outer:
            return self._sum_rows(function, x, out, nest)
        return self._reduce(function, x, out, nest, not nest.block_columns, False, eps)

    def _sum_rows(self, function: str, x: Value, out: Value, nest: Nest) -> Value:
        """Of a single image, each thread sums its own band."""
        (rows, *outer), columns = nest.outer, nest.columns
        band = band_pixels(columns.size, torch.get_num_threads())
        nest = Nest(outer, rows, columns, 0, max(1, _POOLED_FLOATS // min(band, columns.size)))
        if outer or band >= columns.size or not (x.is_simple and x.fills_rows(columns.size)):
            return self._reduce(function, x, out, nest, True, True)
        shape = ceil_div(columns.size, band), rows.size
        nest = nest._replace(rows=Dimension(rows.size, (1, rows.strides[1])), block_columns=band)
        sums = self._reduce(function, x, Value.new(shape, Order((0,), (1,))), nest, True, True)
        total = self.reduce("sum", sums, [0], (1, rows.size))
        kept = sorted(range(len(out.shape)), key=lambda axis: -x.strides[axis])
        laid = total.reshaped([out.shape[axis] for axis in kept])
        assert laid is not None
        return laid.permuted([kept.index(axis) for axis in range(len(kept))])

    def _reduce(self, function: str, x: Value, out: Value, nest: Nest, *fields: float) -> Value:
        def plan(loop: abi.Loop, encoder: Encoder) -> abi.Reduction:
            if nest.block_columns and not nest.columns.strides[0]:  # a row of sums for each band
                abi.Operand.from_address(loop.operands).gap = encoder.strides(out)[0]
            return abi.Reduction(loop, abi.REDUCTION_CODES.index(function), *fields)

        return self.add(Looped(function="reduce", out=out, operands=(x,), nest=nest, plan=plan))

    def call(
        self,
        function: Callable[..., Tensor],
        operands: Sequence[Lazy],
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
    ) -> Value:
        """Leaves something to torch. Without `strides`, a trial on zeros shows which it prefers."""
        given = tuple(map(self.simple, operands))
        if strides is None:
            strides = _preferred_strides(function, given, shape)
        out = Value.outside(shape, strides, dtype)
        call = functools.partial(_call, function, tuple(strides), dtype)
        return self.add(TorchCall(function=call, out=out, operands=given))


def _row(images: Value) -> tuple[Any, ...]:
    return (), ((images.shape[3], 1),)


def _call(
    function: Callable[..., Tensor], strides: tuple[int, ...], dtype: torch.dtype, *operands: Tensor
) -> Tensor:
    x = function(*operands)
    is_new = memory_of(x) not in map(memory_of, operands)  # these strides may spare it a copy
    if is_new and x.stride() == strides and x.dtype is dtype:
        return x
    return torch.empty_strided(x.shape, strides, dtype=dtype, device="cpu").copy_(x)


def _preferred_strides(
    function: Callable[..., Tensor], operands: Sequence[Value], shape: Sequence[int]
) -> Sequence[int]:
    def zeros(value: Value) -> Tensor:
        if (constant := value.tensor()) is not None:
            return constant
        site = Site.whole(value.buffer, 0)
        memory = torch.zeros(site.extent, dtype=value.buffer.dtype, device="cpu")
        return memory.as_strided(value.shape, site.strides(value), site.real(value.offset))

    try:
        x = function(*map(zeros, operands))
    except (RuntimeError, IndexError):  # it may insist on meaningful values
        x = torch.empty(shape, device="meta")
    return torch.empty_like(x).stride() if 0 in x.stride() else x.stride()
