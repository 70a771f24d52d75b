"""What one launch tells the kernel. The structures mirror those of arguments.cu."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sparsify.errors import SparsifyError
from sparsify.kernels.cuda.finishing import Numbers
from sparsify.kernels.cuda.launch import Divisor, fields
from sparsify.kernels.cuda.operands import padded_channels
from sparsify.kernels.cuda.sm80.tiling import Grid, Pass, Plan
from sparsify.kernels.triton.epilogue import pitch_of

_MOST_PIXELS = 2**31 - 2**16  # which the kernel counts in 31 bits


class View(ctypes.Structure):
    _fields_ = fields(ctypes.c_uint64, "start image_bytes row_bytes pixel_bytes")


class Source(ctypes.Structure):
    _fields_ = [
        ("input", View),
        *fields(ctypes.c_uint64, "stages second_steps padding"),
        *fields(ctypes.c_uint32, "height width channel_bytes stage_count"),
        ("band_columns", Divisor),
    ]


class Arguments(ctypes.Structure):
    _fields_ = [
        *fields(View, "output pooled residual"),
        ("vectors", ctypes.c_uint64),
        *fields(ctypes.c_uint32, "vector_length filters batch out_height out_width"),
        *fields(Divisor, "filter_tiles bands width"),
        ("numbers", Numbers),
        ("sources", Source * 2),
    ]


class Operand(NamedTuple):
    """An NHWC tensor, or a range of the channels of one."""

    address: int
    size: tuple[int, int, int]  # batch, height, width
    pixel_bytes: int

    @staticmethod
    def of(x: Tensor) -> "Operand":
        batch, _, height, width = x.shape
        return Operand(x.data_ptr(), (batch, height, width), pitch_of(x) * x.element_size())

    def view(self, plan: Plan) -> View:
        (_, height, width), pixel = self.size, self.pixel_bytes
        is_turned = plan.tile.sideways or plan.work.is_flat
        steps = (pixel, width * pixel) if is_turned else (width * pixel, pixel)
        return View(self.address, height * width * pixel, *steps)


def describe_launch(
    plan: Plan, numbers: Numbers, operands: Sequence[Operand], constants: Sequence[int]
) -> tuple[Arguments, Grid]:
    """`operands` are the input, the addend, the result and the pooled result.

    `constants` are the addresses of the vectors, the padding, and each layer's stages and second
    steps.
    """
    x, addend, output, pooled = operands
    vectors, padding, *weights = constants
    work, grid = plan.work, plan.grid(x.size)
    if grid.batch * grid.bands * grid.width * plan.tile.rows >= _MOST_PIXELS:
        raise SparsifyError(f"an input of {x.size} has too many pixels; split the batch")
    sources = [
        _source(plan, own, grid, operands[number], *weights[2 * number :][:2], padding)
        for number, own in enumerate(plan.passes)
    ]
    arguments = Arguments(
        *(operand.view(plan) for operand in (output, pooled, addend)),
        vectors=vectors,
        vector_length=plan.filter_tiles * plan.tile.filters,
        filters=padded_channels(work.geometry.out_channels, work.out_itemsize),
        filter_tiles=Divisor.of(plan.filter_tiles),
        batch=grid.batch,
        out_height=grid.out_height,
        out_width=grid.out_width,
        bands=Divisor.of(grid.bands),
        width=Divisor.of(grid.width),
        numbers=numbers,
        sources=tuple(sources),
    )
    return arguments, grid


def _source(plan: Plan, own: Pass, grid: Grid, x: Operand, *addresses: int) -> Source:
    _, height, width = plan.seen(*x.size)
    return Source(
        x.view(plan),
        *addresses,
        height=height,
        width=width,
        channel_bytes=padded_channels(own.geometry.in_channels, own.itemsize) * own.itemsize,
        stage_count=own.stage_count,
        band_columns=Divisor.of(grid.width + own.across.halo),
    )
