"""A layer as an implicit GEMM that computes its input as it loads, and its result as it stores."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.primitives import Convolve, Dequantise, Elementwise, Quantise, Reshape, View
from sparsify.kernels.contract import Config
from sparsify.kernels.layouts import NHWC, Layout
from sparsify.kernels.triton.generated.indexing import Index, combine, counter, reshaped
from sparsify.kernels.triton.generated.source import Bound, Buffer, Launch, Source
from sparsify.kernels.triton.generated.tiles import begin, drafted, position_in
from sparsify.kernels.triton.generated.values import TYPES, Bounds, Position, Value, Writer
from sparsify.kernels.triton.launch import ceil_div

Place = tuple[Position, Bounds]


@dataclass(frozen=True)
class Tile(Config):
    m: int
    n: int
    k: int
    warps: int
    stages: int

    @property
    def layout(self) -> Layout:
        return NHWC

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}, generated"


def product(
    result: Value, buffer: Buffer, layer: Value, tile: Tile, prepare: Callable[[Value], None]
) -> Launch:
    """Rows are the layer's pixels, and columns its filters."""
    pixels, filters = math.prod(layer.shape) // layer.shape[1], layer.shape[1]
    places = _places(result, layer)

    def write(source: Source) -> None:
        begin(source, filters, pixels)
        if layer.operands[1].shape[1] % tile.k == 0:
            source.even |= {"depth", "down"}
        _sum(source, layer, places[layer][0], prepare)
        writer, names = Writer(source, 0, prepare), {layer: "sums.to(tl.float32)"}
        for value, place in places.items():
            if isinstance(value.op, View | Reshape):
                names[value] = names[value.operands[0]]
            names[value] = writer.element(value, *place, known=names.get(value))
        source.store(buffer, places[result][0], names[result], ["row", "column"], places[result][1])

    blocks = ceil_div(pixels, tile.m) * ceil_div(filters, tile.n)
    sides = {"ROWS": tile.m, "COLUMNS": tile.n, "DEPTH": tile.k}
    return drafted(write).finish(blocks, sides, tile.warps, tile.stages)


def _sum(
    source: Source, layer: Value, position: Position, prepare: Callable[[Value], None]
) -> None:
    assert isinstance(layer.op, Convolve)
    (x, weight), geometry = layer.operands, layer.op.geometry
    channels, taps = geometry.in_channels, math.prod(geometry.kernel_size)
    count = source.size(channels, ["depth"])
    source.write(f"chunks = tl.cdiv({count}, DEPTH)")
    is_int8 = weight.dtype == torch.int8
    source.write(f"sums = tl.zeros((ROWS, COLUMNS), {'tl.int32' if is_int8 else 'tl.float32'})")
    with source.loop(f"turn in range(0, chunks * {taps})"):
        source.write("tap, chunk = turn // chunks, turn % chunks" if taps > 1 else "chunk = turn")
        source.write("start = chunk * DEPTH + block * 0")  # as wide as the other offsets
        for name, axes in (("depth", "None, :"), ("down", ":, None")):
            source.write(f"{name} = start + tl.arange(0, DEPTH)[{axes}]")
            source.write(f"{name}_inside = {name} < {count}")
        tap = counter("tap", taps).digits(geometry.kernel_size)
        steps = zip(position[2:], tap, geometry.stride, geometry.dilation, strict=True)
        pixel = [
            combine((index, own), (stride, dilation), -padding)
            for (index, own, stride, dilation), padding in zip(
                steps, geometry.padding[::2], strict=True
            )
        ]
        read = (position[0], counter("depth", channels), *pixel)
        fill = source.number(layer.op.fill) if is_int8 else "0.0"
        name = Writer(source, 0, prepare).within(x, read, (), fill)
        # Lanes past the last channel hold anything, even NaN.
        is_masked = x.buffer is not None and channels > 1 and x.buffer.strides[1]
        if not is_masked and "depth" not in source.even:
            name = f"tl.where(depth_inside, {name}, 0.0)"
        assert weight.buffer is not None
        whole, kind = f"tl.broadcast_to({name}, ROWS, DEPTH)", TYPES[weight.dtype]
        left = source.assign(f"to_bytes({whole}, False)" if is_int8 else f"{whole}.to({kind})")
        place = position[1], counter("down", channels), *tap
        right = f"tl.broadcast_to({source.as_stored(weight.buffer, place, ())}, DEPTH, COLUMNS)"
        source.write(f"sums = multiply({left}, {right}, sums, False)")


def _places(result: Value, layer: Value) -> dict[Value, Place]:
    """Where each element of the tile goes in every value that follows from it, in order."""
    places: dict[Value, Place] = {layer: (position_in(layer.shape, row=(0, 2, 3), column=(1,)), ())}
    seen = {layer}

    def visit(value: Value) -> None:
        if value in seen or value.buffer is not None:
            return
        seen.add(value)
        for operand in value.operands:
            visit(operand)
        if sources := [operand for operand in value.operands if operand in places]:
            moved = {_moved(value, x, *places[x]) for x in sources}
            if len(moved) > 1 or (place := moved.pop()) is None:
                raise Refusal("what follows the layer does not take each of its elements once")
            places[value] = place

    visit(result)
    return places


def _moved(value: Value, x: Value, position: Position, bounds: Bounds) -> Place | None:
    op = value.op
    if isinstance(op, Elementwise | Activation | Quantise | Dequantise):
        return (position, bounds) if value.shape == x.shape else None
    if isinstance(op, Reshape):
        return reshaped(position, x.shape, value.shape), bounds
    if not isinstance(op, View):
        return None
    moved, taken = [Index()] * len(value.shape), set[int]()
    for index, start, steps in zip(position, op.starts, op.steps, strict=True):
        axes = [axis for axis, step in enumerate(steps) if step]
        if sum(map(abs, steps)) > 1 or not taken.isdisjoint(axes):
            return None
        bound = Bound(index.shifted(-start), 0, value.shape[axes[0]] if axes else 1)
        bounds += () if bound.always_holds else (bound,)
        for axis in axes:
            moved[axis] = bound.value
        taken.update(axes)
    is_whole = all(size == 1 or axis in taken for axis, size in enumerate(value.shape))
    return (tuple(moved), bounds) if is_whole else None
