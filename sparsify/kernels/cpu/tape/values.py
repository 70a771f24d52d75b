"""Tensors that will exist when a tape plays, as addresses in buffers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sparsify.ir.primitives import Shape, View
from sparsify.kernels.cpu.abi import LINE
from sparsify.kernels.cpu.layout import channel_pitch

ROW = 2**44  # stands for the distance between a buffer's rows, which is settled last
Factors = tuple[tuple[int, int], ...]  # sizes and strides, outermost first


@dataclass(eq=False)
class Buffer:
    """Rows of pixels. Memory that torch laid out counts as one row, without padding."""

    rows: int
    pixels: int
    is_padded: bool = True
    is_scratch: bool = True
    constant: Tensor | None = None
    dtype: torch.dtype = torch.float32

    @property
    def pitch(self) -> int:
        return channel_pitch(self.pixels, self.dtype)

    @property
    def elements(self) -> int:
        return self.rows * self.pitch if self.is_padded else self.pixels


class Order(NamedTuple):
    """The axes that run across a buffer's rows, and those within one; outermost first."""

    rows: tuple[int, ...]
    pixels: tuple[int, ...]

    @staticmethod
    def dense(rank: int) -> "Order":
        return Order((), tuple(range(rank)))


IMAGES = Order((1,), (0, 2, 3))


@dataclass(frozen=True)
class Value:
    """An axis may have several strides, so that hardly any reshape needs a copy."""

    buffer: Buffer
    offset: int
    axes: tuple[Factors, ...]
    shape: Shape = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(_size, self.axes)))

    @staticmethod
    def new(shape: Sequence[int], order: Order, dtype: torch.dtype = torch.float32) -> "Value":
        strides = [0] * len(shape)
        for axes, stride in ((order.rows, ROW), (order.pixels, 1)):
            for axis in reversed(axes):
                strides[axis], stride = stride, stride * shape[axis]
        rows, pixels = (math.prod(shape[axis] for axis in axes) for axes in order)
        return Value(Buffer(rows, pixels, dtype=dtype), 0, _simple(shape, strides))

    @staticmethod
    def outside(
        shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> "Value":
        extent = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        buffer = Buffer(1, extent, is_padded=False, is_scratch=False, dtype=dtype)
        return Value(buffer, 0, _simple(shape, strides))

    @staticmethod
    def of(constant: Tensor) -> "Value":
        value = Value.outside(constant.shape, constant.stride(), constant.dtype)
        value.buffer.constant = constant
        return value

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def is_simple(self) -> bool:
        return all(len(axis) <= 1 for axis in self.axes)

    @property
    def strides(self) -> Shape:
        """Each axis's largest; 0 for one element."""
        return tuple(max((stride for _, stride in axis), default=0) for axis in self.axes)

    @property
    def order(self) -> Order:
        """For a new value that should lie like this one."""
        strides = self.strides
        axes = sorted(range(len(strides)), key=lambda axis: -(strides[axis] or ROW - 1))
        rows = tuple(axis for axis in axes if strides[axis] >= ROW)
        if not rows and len(axes) == 4 and (strides[1] != 1 or self.shape[2:] == (1, 1)):
            return IMAGES
        return Order(rows, tuple(axes[len(rows) :]))

    def tensor(self) -> Tensor | None:
        """If it is a constant."""
        if (whole := self.buffer.constant) is None:
            return None
        factors = [factor for axis in self.axes for factor in axis]
        sizes, strides = [n for n, _ in factors], [stride for _, stride in factors]
        start = whole.storage_offset() + self.offset
        return whole.as_strided(sizes, strides, start).reshape(self.shape)

    def reshaped(self, shape: Sequence[int]) -> "Value | None":
        left = list(reversed(merged(factor for axis in self.axes for factor in axis)))
        axes = []
        for wanted in shape:
            taken = []
            while wanted > 1:
                size, stride = left.pop()
                if wanted % size:
                    if size % wanted:
                        return None
                    left.append((size // wanted, stride))
                    size, stride = wanted, stride * (size // wanted)
                taken.append((size, stride))
                wanted //= size
            axes.append(tuple(taken))
        return Value(self.buffer, self.offset, tuple(axes))

    def viewed(self, view: View) -> "Value | None":
        offset, strides, compound = self.offset, [0] * len(view.shape), {}
        for own, start, steps in zip(self.axes, view.starts, view.steps, strict=True):
            moving = [axis for axis, step in enumerate(steps) if step]
            if len(own) == 1:
                offset += start * own[0][1]
                for axis in moving:
                    strides[axis] += steps[axis] * own[0][1]
            elif own:
                length = view.shape[moving[0]] if moving else 1
                if sum(steps) > 1 or (found := _narrowed(own, start, length)) is None:
                    return None
                offset += found[0]
                for axis in moving:
                    if sum(bool(other[axis]) for other in view.steps) > 1:
                        return None
                    compound[axis] = found[1]
        axes = _simple(view.shape, strides)
        return Value(self.buffer, offset, tuple(compound.get(a, f) for a, f in enumerate(axes)))

    def narrowed(self, axis: int, start: int, length: int) -> "Value | None":
        if (found := _narrowed(self.axes[axis], start, length)) is None:
            return None
        axes = (*self.axes[:axis], found[1], *self.axes[axis + 1 :])
        return Value(self.buffer, self.offset + found[0], axes)

    def permuted(self, order: Sequence[int]) -> "Value":
        return Value(self.buffer, self.offset, tuple(self.axes[axis] for axis in order))

    def expanded(self, shape: Sequence[int]) -> "Value":
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        wide = (own or merged([(n, 0)]) for own, n in zip(axes, shape, strict=True))
        return Value(self.buffer, self.offset, tuple(wide))

    def doubled(self) -> "Value":
        """Images with each pixel twice over, both ways."""
        rows, columns = ((*axis, (2, 0)) for axis in self.axes[2:])
        return Value(self.buffer, self.offset, (*self.axes[:2], rows, columns))

    @property
    def is_doubled(self) -> bool:
        """Images whose rows and columns each have two phases: upsampled, or a pixel shuffle."""
        match self.axes:
            case images, channels, (_, (2, _)), ((_, 1), (2, _)):
                return len(images) <= 1 and len(channels) == 1 and channels[0][1] > 0
        return False

    @property
    def pixels(self) -> int:
        """Of images, in each channel."""
        return math.prod(self.shape) // self.shape[1]

    @property
    def is_channel_major(self) -> bool:
        """Images in the engine's layout, at any pitch."""
        run = merged(self.axes[0] + self.axes[2] + self.axes[3])
        return len(self.axes[1]) <= 1 and run in ((), ((self.pixels, 1),))

    @property
    def takes_vectors(self) -> bool:
        """Images whose channels may be written as whole, aligned vectors."""
        is_aligned = self.offset % LINE == 0 == self.strides[1] % LINE
        has_room = self.pixels % LINE == 0 or self.fills_rows(self.pixels)
        return self.is_channel_major and is_aligned and has_room

    def fills_rows(self, run: int) -> bool:
        """Whether its runs of that many neighbours are whole rows of a padded buffer."""
        within = math.prod(n for axis in self.axes for n, stride in axis if stride % ROW)
        is_whole = run == within == self.buffer.pixels and self.offset % ROW == 0
        return self.buffer.is_padded and is_whole


def merged(factors: Iterable[tuple[int, int]]) -> Factors:
    result: list[tuple[int, int]] = []
    for size, stride in factors:
        if result and result[-1][1] == size * stride and size > 1:
            result[-1] = (result[-1][0] * size, stride)
        elif size > 1:
            result.append((size, stride))
    return tuple(result)


def _size(factors: Factors) -> int:
    return math.prod([size for size, _ in factors])


def _simple(shape: Sequence[int], strides: Sequence[int]) -> tuple[Factors, ...]:
    return tuple(((n, stride),) if n > 1 else () for n, stride in zip(shape, strides, strict=True))


def _narrowed(factors: Factors, start: int, length: int) -> tuple[int, Factors] | None:
    """An offset and what is left of the axis; None if the range cuts unevenly across a factor."""
    if not factors:
        return 0, ()
    stride, inner = factors[0][1], _size(factors[1:])
    outer, rest = divmod(start, inner)
    if rest == 0 == length % inner:
        return outer * stride, merged([(length // inner, stride), *factors[1:]])
    found = _narrowed(factors[1:], rest, length) if rest + length <= inner else None
    return found and (outer * stride + found[0], found[1])
