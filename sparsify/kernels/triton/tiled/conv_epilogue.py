"""`tiled` with a general epilogue, and reading a first layer's input as it lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Window
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, ConvEpilogue
from sparsify.kernels.contract import Kernel, powers_of_two
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.epilogue import pitch_of, pitched_or_none
from sparsify.kernels.triton.launch import ceil_div, launch, next_power_of_two
from sparsify.kernels.triton.product import SIDES, require_triton_layer
from sparsify.kernels.triton.scaling import as_constant, numbers_of
from sparsify.kernels.triton.tiled import bands, convolution, space
from sparsify.kernels.triton.tiled.space import Tile

_MOST_GATHERED_CHANNELS = 8
_MOST_RECOMPUTED = 2.5  # pixels computed for each that is needed


@dataclass(frozen=True)
class FinishingTile(Tile):
    columns: int = 0  # of the rectangle that is pooled
    reads_strides: bool = False  # where a copy would first pad the input and make it NHWC

    @property
    def gathers(self) -> bool:
        return self.reads_strides

    def __str__(self) -> str:
        return super().__str__() + " from the input as it lies" * self.gathers


@dataclass(frozen=True)
class Span:
    """One axis of a tile, and the pooling windows that lie wholly within it."""

    length: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @staticmethod
    def both(tile: FinishingTile, w: Window) -> tuple["Span", "Span"]:
        lengths = tile.m // tile.columns, tile.columns
        down, across = zip(lengths, w.kernel_size, w.stride, w.padding, w.dilation, strict=True)
        return Span(*down), Span(*across)

    @property
    def windows(self) -> int:
        return (self.length - self.dilation * (self.taps - 1) - 1) // self.stride + 1

    @property
    def slots(self) -> int:
        return next_power_of_two(self.windows)

    @property
    def padded_taps(self) -> int:
        return next_power_of_two(self.taps)

    @property
    def is_in_order(self) -> bool:
        """The windows follow one another, so that a reshape finds them."""
        return self.taps == self.stride == self.padded_taps and self.dilation == 1

    def tiles(self, size: int, pooled: int, covers_all: bool) -> int:
        """Enough for every window, and if `covers_all`, for the pixels past the last one too."""
        if covers_all:
            pooled = max(pooled, ceil_div(size + self.padding, self.stride))
        return ceil_div(pooled, self.windows)


@dataclass(frozen=True)
class Packed:
    region: ConvEpilogue
    tile: Tile
    layer: convolution.Packed
    vectors: Tensor | None


def _layer(region: ConvEpilogue) -> Layer:
    if (layer := region.layer) is None:
        raise Refusal("tiled needs a layer to finish")
    require_triton_layer("tiled", layer)
    if region.epilogue.pool and layer.geometry.groups > 1:
        raise Refusal(f"tiled pools only with groups=1, got {layer.geometry.groups}")
    return layer


def validate(region: ConvEpilogue, saved: Any) -> Tile:
    layer = _layer(region)
    if bands.is_saved(saved) and not region.epilogue.pool:
        return bands.validate(layer, saved)
    columns = powers_of_two(1, max(SIDES)) if region.epilogue.pool else [0]
    tile = FinishingTile.from_dict(saved, **space.ranges(layer), columns=columns)
    if region.epilogue.pool and not (0 < tile.columns <= tile.m and _covered(region, tile)):
        raise Refusal(f"tiled cannot pool a tile of {tile} in {tile.columns} columns")
    return tile


def configs(region: ConvEpilogue, masks: Sequence[Tensor]) -> list[Tile]:
    layer, epilogue = _layer(region), region.epilogue
    tiles = [FinishingTile(**t.to_dict()) for t in space.configs(layer, masks[0]) if t.splits == 1]
    if epilogue.pool:
        tiles = [shaped for tile in tiles for shaped in _rectangle(region, tile)]
        if not tiles:
            raise Refusal("tiled's tiles are too small for these pooling windows")
    is_narrow = layer.geometry.in_channels <= _MOST_GATHERED_CHANNELS
    gathering = [replace(tile, reads_strides=True) for tile in tiles[:1] if is_narrow]
    has_steps = bool(epilogue.steps or epilogue.output)
    rounds = layer.formats is not None and region.inputs[0].dtype.is_floating_point
    offered = gathering + tiles[: 2 if epilogue.pool else 4 if has_steps else 1 if rounds else 0]
    if not offered:
        raise Refusal("tiled has nothing to add to this layer")
    banded = bands.configs(layer)[:1] if has_steps and not epilogue.pool else []
    return [*banded, *offered]


def _rectangle(region: ConvEpilogue, tile: FinishingTile) -> list[FinishingTile]:
    """The shape of this many pixels that wastes the fewest, if any will do."""
    assert region.layer
    assert region.epilogue.pool
    window, size = region.epilogue.pool.window, region.layer.output_shape[2:]
    costs = {}
    for columns in (1 << bits for bits in range(tile.m.bit_length())):
        shaped = replace(tile, columns=columns)
        if _covered(region, shaped) * _MOST_RECOMPUTED >= tile.m:
            counts = _tile_counts(region, Span.both(shaped, window), size)
            costs[shaped] = math.prod(counts), -min(columns, 16)
    return [min(costs, key=costs.__getitem__)] if costs else []


def _covered(region: ConvEpilogue, tile: FinishingTile) -> int:
    """The pixels that one tile advances by; 0 if it would leave out some that are kept."""
    assert region.epilogue.pool
    spans = Span.both(tile, region.epilogue.pool.window)
    has_gaps = any(span.windows * span.stride > span.length for span in spans)
    if has_gaps and region.epilogue.keeps_unpooled:
        return 0
    return math.prod(max(0, span.windows) * span.stride for span in spans)


def _tile_counts(region: ConvEpilogue, spans: Sequence[Span], size: Sequence[int]) -> list[int]:
    assert region.epilogue.pool
    pooled = region.epilogue.pool.output_size(*size)
    return [
        span.tiles(length, windows, region.epilogue.keeps_unpooled)
        for span, length, windows in zip(spans, size, pooled, strict=True)
    ]


def pack(region: ConvEpilogue, tile: Tile, constants: Constants) -> Packed:
    assert region.layer
    layer = convolution.pack(region.layer, tile, *constants.weights[0], *constants.scales)
    return Packed(region, tile, layer, constants.vectors)


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    epilogue, tile, layer = packed.region.epilogue, packed.tile, packed.layer
    x = inputs[0]
    residual = inputs[1] if layer.layer.has_residual else None
    addend = inputs[-1] if epilogue.has_addend else None
    shape = layer.layer.geometry.output_shape(len(x), *x.shape[2:])
    first, *others = epilogue.output_shapes(shape)
    results = [NHWC.empty(first, x, epilogue.dtype) if out is None else out]
    results += [NHWC.empty(other, x, epilogue.dtype) for other in others]
    if epilogue.pool is None:
        own = bands.run if isinstance(tile, bands.Band) else convolution.run
        own(layer, x, residual, results[0], epilogue=(epilogue, packed.vectors, addend))
        return results

    assert isinstance(tile, FinishingTile)
    (down, across), steps = Span.both(tile, epilogue.pool.window), as_constant(epilogue)
    counts = _tile_counts(packed.region, (down, across), shape[2:])
    x, residual, addend = layer.readable(x), pitched_or_none(residual), pitched_or_none(addend)
    launch(
        "sparsify.kernels.triton.tiled.pooling_programs:convolve_and_pool",
        len(x) * math.prod(counts) * ceil_div(shape[1], tile.n),
        (
            *(x, layer.weight, layer.bias, residual, packed.vectors, addend),
            *(results[0] if others else None, results[-1], numbers_of(layer.layer, epilogue)),
            *(*x.shape[2:], *shape[2:]),
            *(*results[-1].shape[2:], *counts, *map(pitch_of, (residual, addend, results[0]))),
            *layer.strides(x),
        ),
        {"L": layer.product, "EPILOGUE": steps, "DOWN": down, "ACROSS": across, "T": tile},
        warps=tile.warps,
        stages=tile.stages,
        overlap=tile.overlap,
    )
    return results


KERNEL = Kernel(
    "tiled",
    "cuda",
    ConvEpilogue,
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_int8=True,
)
