"""`tiled` on layers back to back, where a tile's intermediate values fit on the chip."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, ConvChain
from sparsify.kernels.contract import Kernel
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.epilogue import pitch_of, pitched
from sparsify.kernels.triton.launch import ceil_div, launch, next_power_of_two
from sparsify.kernels.triton.product import (
    SIDES,
    STAGES,
    Product,
    depths,
    require_triton_layer,
    round_to_tf32,
)
from sparsify.kernels.triton.scaling import Numbers, numbers_of, terms_of
from sparsify.kernels.triton.tiled import convolution, space
from sparsify.kernels.triton.tiled.space import Tile

_WIDEST = 128  # channels of a pixel that stay on the chip; past this, the weights' traffic loses
_MOST_SUMS = 192  # in one thread's registers
# Pixels, filters of a chunk, the head's K, warps, the head's stages and the chunks' stages.
_FEW_PIXELS = ((32, 128, 64, 4, 4, 3),)
_MANY_PIXELS = ((64, 64, 64, 4, 3, 2), (128, 64, 64, 8, 3, 3), (64, 128, 64, 4, 3, 2))


@dataclass(frozen=True)
class StackTile(Tile):
    chunk_stages: int = 2

    def __str__(self) -> str:
        return f"{self.m} pixels, {self.n} filters at a time"

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        return ceil_div(layer.output_pixels, self.m), 0.0


@dataclass(frozen=True)
class Widths:
    """The body's and the shortcut's channels and the tail's filters, padded to whole tiles."""

    body: int
    shortcut: int
    tail: int

    @staticmethod
    def of(region: ConvChain) -> "Widths":
        body = region.body.geometry.in_channels
        shortcut = region.shortcut.geometry.in_channels if region.shortcut else 0
        tail = region.tail.geometry.out_channels if region.tail else 0
        least = depths(region.body)[0]
        return Widths(*(n and max(least, next_power_of_two(n)) for n in (body, shortcut, tail)))


@dataclass(frozen=True)
class Packed:
    region: ConvChain
    tile: StackTile
    head: convolution.Packed | None
    weight: Tensor
    bias: Tensor
    side: tuple[Tensor | None, Tensor | None]
    tail: tuple[Tensor | None, Tensor | None]
    numbers: tuple[Numbers, ...]
    constants: dict[str, object]


def _require_support(region: ConvChain) -> None:
    if not (region.head or region.tail):
        raise Refusal("tiled stacks only two layers or more")
    for layer in region.layers:
        require_triton_layer("tiled", layer)


def validate(region: ConvChain, saved: Any) -> StackTile:
    _require_support(region)
    ranges = {**space.ranges(region.body), "n": depths(region.body)}
    tile = StackTile.from_dict(saved, **ranges, chunk_stages=STAGES)
    if max(astuple(Widths.of(region))) > max(SIDES):
        raise Refusal("tiled cannot keep so many channels of a pixel on chip")
    return tile


def configs(region: ConvChain, masks: Sequence[Tensor]) -> list[StackTile]:
    body, widths = region.body, Widths.of(region)
    _require_support(region)
    widest = max(widths.body, widths.shortcut, widths.tail)
    if widest > _WIDEST:
        raise Refusal(f"tiled keeps at most {_WIDEST} channels of a pixel on chip, got {widest}")
    if body.dtype == torch.float32 and not body.allow_tf32:
        raise Refusal("tiled stacks layers only on tensor cores; allow TF32, or use fp16")
    is_small = body.output_pixels <= 64 * body.target.processors
    tiles = [
        StackTile(m, n, k, warps, stages, overlap=is_small, chunk_stages=chunk_stages)
        for m, n, k, warps, stages, chunk_stages in (_FEW_PIXELS if is_small else _MANY_PIXELS)
    ]
    offered = [fit for tile in tiles if (fit := fitted(region, tile))]
    if not offered:
        raise Refusal("tiled cannot fit these layers' tiles in shared memory")
    return list(dict.fromkeys(offered))


def fitted(region: ConvChain, tile: StackTile) -> StackTile | None:
    """No larger than the layers, the registers or shared memory."""
    body, widths = region.body, Widths.of(region)
    itemsize, room = body.dtype.itemsize, body.target.shared_memory // body.dtype.itemsize
    least = depths(body)[0]
    n = max(
        least, min(tile.n * 2 // max(2, itemsize), next_power_of_two(body.geometry.out_channels))
    )
    depth = region.head.geometry.filter_length if region.head else 16
    k = max(least, min(tile.k * 2 // itemsize, next_power_of_two(depth)))
    sums = n * (2 if body.formats and region.shortcut else 1)
    if tile.m * (sums + max(widths.body, widths.tail)) > _MOST_SUMS * 32 * tile.warps:
        return None
    resident = tile.m * (widths.body + widths.shortcut + n)
    chunk = n * (widths.body + widths.tail + (widths.shortcut or tile.m))
    chunk_stages = min(tile.chunk_stages, (room - resident) // chunk)
    stages = min(tile.stages, room // (k * (tile.m + widths.body))) if region.head else 1
    if min(stages, chunk_stages) < 1:
        return None
    return replace(tile, n=n, k=k, stages=stages, chunk_stages=chunk_stages)


def pack(region: ConvChain, tile: StackTile, constants: Constants) -> Packed:
    widths = Widths.of(region)
    scales: Sequence[Tensor | None] = constants.scales or (None,) * len(region.layers)
    filters = ceil_div(region.body.geometry.out_channels, tile.n) * tile.n
    parts = (
        (layer, weight, terms_of(layer, weight, bias, own))
        for layer, (weight, bias), own in zip(region.layers, constants.weights, scales, strict=True)
    )

    def padded(rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """The next layer's weight and bias."""
        layer, weight, bias = next(parts)
        weight = weight.flatten(1)
        if weight.shape != (rows, columns):
            weight = F.pad(weight, (0, columns - weight.shape[1], 0, rows - len(weight)))
        weight = round_to_tf32(weight) if Product.of(layer).tf32 else weight
        return weight.contiguous(), _lengthened(bias, rows, weight)

    head = None
    if region.head:
        next(parts)
        head = convolution.pack(region.head, tile, *constants.weights[0], scales[0])
        head = replace(head, bias=_lengthened(head.bias, widths.body, head.weight))
    weight, bias = padded(filters, widths.body)
    side_weight, side_bias = padded(filters, widths.shortcut) if region.shortcut else (None, None)
    if side_bias is not None and not region.has_int8:
        bias, side_bias = bias + side_bias, None
    tail = padded(widths.tail, filters) if region.tail else (None, None)
    numbers = tuple(map(numbers_of, (region.head, region.body, region.tail)))
    products = {
        "HEAD": head and head.product,
        "BODY": Product.of(region.body),
        "SHORTCUT": region.shortcut and Product.of(region.shortcut),
        "TAIL": region.tail and Product.of(region.tail),
    }
    fixed: dict[str, object] = {**products, "WIDTHS": widths, "T": tile}
    return Packed(region, tile, head, weight, bias, (side_weight, side_bias), tail, numbers, fixed)


def _lengthened(bias: Tensor | None, length: int, like: Tensor) -> Tensor:
    bias = like.new_zeros(length, dtype=torch.float32) if bias is None else bias
    return F.pad(bias, (0, length - bias.shape[-1]))


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    region, tile, head = packed.region, packed.tile, packed.head
    shape, *others = region.output_shapes(*(x.shape for x in inputs))
    x = head.readable(inputs[0]) if head else pitched(inputs[0])
    head_residual = pitched(inputs[1]) if head and head.layer.has_residual else None
    residual = pitched(inputs[-1]) if region.body.has_residual else None
    out = NHWC.empty(shape, x, region.body.out_dtype) if out is None else out
    tails = [NHWC.empty(others[0], x, region.tail.out_dtype)] if region.tail else []
    pixels = out.numel() // shape[1]
    launch(
        "sparsify.kernels.triton.tiled.chain_programs:stack",
        ceil_div(pixels, tile.m),
        (
            *(x, *((head.weight, head.bias) if head else (None, None)), head_residual),
            *(packed.weight, packed.bias, residual, *packed.side, *packed.tail),
            *(out, tails[0] if tails else None, *packed.numbers, pixels, *x.shape[2:], *shape[2:]),
            *(*inputs[-1].shape[2:], *map(pitch_of, (x, head_residual, residual, out))),
        ),
        packed.constants,
        warps=tile.warps,
        stages=tile.stages,
        overlap=tile.overlap,
    )
    return [out, *tails]


KERNEL = Kernel(
    "tiled",
    "cuda",
    ConvChain,
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_int8=True,
)
