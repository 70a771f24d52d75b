"""Finds the block or vector structure in a mask, and the tiles worth timing for it."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Layer
from sparsify.kernels.contract import Config
from sparsify.kernels.layouts import CHWN, NHWC, Layout
from sparsify.kernels.triton.block_sparse.packing import MAX_TAPS, occupied
from sparsify.kernels.triton.launch import ceil_div
from sparsify.kernels.triton.product import SIDES, STAGES, WARPS, depths, require_triton_layer

# The time of one product, relative to that in a 64x64 block. One channel means vectors.
_FILTER_COSTS = {128: 0.75, 64: 1.0, 32: 1.5, 16: 2.6}
_CHANNEL_COSTS = {64: 1.0, 32: 1.1, 16: 1.3, 1: 1.35}
_HOPELESS_COST = 0.72
_MAX_CHANNELS = 2**23
# The bytes of a pixel in one step, the pixels of a block, and the stages of the pipeline.
_SHAPES = ((64, 128, 3), (128, 128, 3), (64, 256, 3), (128, 64, 3), (128, 64, 4))


@dataclass(frozen=True)
class Blocks(Config):
    filters: int
    depth: int  # columns of a step
    pixels: int
    warps: int
    stages: int
    gathers: bool = False  # single columns, which are runs of memory only with the batch innermost
    channels_last: bool = True  # of the output

    @property
    def layout(self) -> Layout:
        return NHWC if self.channels_last else CHWN

    def __str__(self) -> str:
        pattern = f"vectors, {self.layout.name}" if self.gathers else "blocks"
        return f"{self.pixels}x{self.filters}x{self.depth} in {self.stages} stages, {pattern}"

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        tiles = ceil_div(layer.output_pixels, self.pixels) * ceil_div(len(mask), self.filters)
        kept = occupied(mask, self.filters, 1 if self.gathers else self.depth)
        return tiles, 1 - float(kept.float().mean())


def _require_support(layer: Layer) -> None:
    geometry = layer.geometry
    require_triton_layer("block_sparse", layer)
    if geometry.groups > 1:
        raise Refusal(f"block_sparse needs groups=1, got {geometry.groups}")
    if max(geometry.kernel_size) > MAX_TAPS or geometry.in_channels > _MAX_CHANNELS:
        raise Refusal(
            f"block_sparse needs filters of at most {_MAX_CHANNELS}x{MAX_TAPS}x{MAX_TAPS}, "
            f"got {'x'.join(map(str, geometry.weight_shape[1:]))}"
        )


def validate(layer: Layer, saved: Any) -> Blocks:
    _require_support(layer)
    return Blocks.from_dict(
        saved, filters=SIDES, depth=depths(layer), pixels=SIDES, warps=WARPS, stages=STAGES
    )


def configs(layer: Layer, mask: Tensor) -> list[Blocks]:
    _require_support(layer)
    costs = {block: c for block, c in _costs(mask).items() if block[1] in (1, *depths(layer))}
    filters, channels = min(costs, key=costs.__getitem__)
    if costs[filters, channels] > _HOPELESS_COST:
        empty = 1 - float(occupied(mask, 64, 1).float().mean())
        raise Refusal(
            f"block_sparse needs zeros in blocks or vectors, but only {empty:.0%} of the vectors "
            'of 64 filters are empty; prune with pattern="block" or "vector"'
        )
    if channels > 1:
        return _tilings(layer, filters, channels)
    gathering = [replace(blocks, gathers=True) for blocks in _tilings(layer, filters, 64)]
    return [replace(blocks, channels_last=False) for blocks in gathering] + gathering[:2]


def _costs(mask: Tensor) -> dict[tuple[int, int], float]:
    """For each shape of block, the work left, as a share of the whole layer in 64x64 blocks."""
    finest = min(_FILTER_COSTS)
    columns = occupied(mask, finest, 1).cpu()
    costs = {}
    for filters, filter_cost in _FILTER_COSTS.items():
        for channels, channel_cost in _CHANNEL_COSTS.items():
            products = (
                int(occupied(columns, filters // finest, channels).sum()) * filters * channels
            )
            costs[filters, channels] = products / mask.numel() * filter_cost * channel_cost
    return costs


def _tilings(layer: Layer, filters: int, channels: int) -> list[Blocks]:
    """Small footprints win: the loop is short, and only other blocks can hide its ends."""
    groups = ceil_div(layer.geometry.out_channels, filters)
    tilings = []
    for row_bytes, pixels, stages in _SHAPES:
        depth = min(channels, row_bytes // layer.dtype.itemsize)
        shared_bytes = stages * (pixels + filters) * depth * layer.dtype.itemsize
        fills_gpu = 2 * groups * ceil_div(layer.output_pixels, pixels) >= layer.target.processors
        if shared_bytes <= layer.target.shared_memory and (fills_gpu or pixels == 64):
            tilings.append(Blocks(filters, depth, pixels, max(4, filters * pixels // 4096), stages))
    return list(dict.fromkeys(tilings))[:4]
