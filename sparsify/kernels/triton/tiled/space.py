"""Which tiles are worth timing for a layer."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Geometry, Layer
from sparsify.kernels.contract import Config, optional
from sparsify.kernels.layouts import NHWC, Layout
from sparsify.kernels.triton.launch import ceil_div, next_power_of_two
from sparsify.kernels.triton.product import SIDES, STAGES, WARPS, depths, require_triton_layer

# M, N, K for 16-bit types, warps and stages: the winners of a sweep over ResNet-50 on an H200.
_FEW_PIXELS = (
    (64, 64, 64, 4, 4),
    (64, 32, 128, 4, 4),
    (64, 32, 64, 4, 5),
    (32, 32, 128, 4, 4),
    (32, 64, 64, 4, 4),
    (16, 32, 256, 4, 4),
)
_MANY_PIXELS = (
    (64, 128, 64, 4, 3),
    (128, 128, 64, 4, 3),
    (128, 128, 64, 8, 3),
    (128, 64, 64, 4, 3),
)
_SHALLOW = ((64, 128, 64, 4, 2),)
_DEEP = ((128, 256, 64, 8, 3),)
_DEEP_IN_ONE_WAVE = ((64, 128, 128, 4, 4), (64, 128, 64, 4, 4))
_FEW_CHANNELS = ((128, 64, 32, 4, 3), (256, 64, 16, 4, 4))
_WITHOUT_TENSOR_CORES = ((64, 64, 32, 4, 3), (32, 32, 64, 4, 3))
_TINY_GROUPS = ((128, 16, 16, 4, 2),)
_MERGED_WIDTHS = (32, 64)  # the most channels of groups that are taken as one


@dataclass(frozen=True)
class Tile(Config):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1
    overlap: bool = False  # start before the previous kernel ends, which pays on small grids
    merged_groups: int = optional(1)  # narrow ones share a tile, with zeros between them

    @property
    def layout(self) -> Layout:
        return NHWC

    @property
    def gathers(self) -> bool:
        """Whether it reads the input by its strides, one element at a time."""
        return False

    def __str__(self) -> str:
        split = f" split-K {self.splits}" if self.splits > 1 else ""
        merged = f", {self.merged_groups} groups at a time" if self.merged_groups > 1 else ""
        return f"{self.m}x{self.n}x{self.k}{split}{merged}"

    def blocks_per_pixel_tile(self, geometry: Geometry) -> int:
        groups = geometry.groups // self.merged_groups
        return ceil_div(geometry.out_channels // groups, self.n) * groups * self.splits

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        return _blocks(layer, self), 0.0


RANGES: dict[str, Container[int]] = {
    "m": SIDES,
    "n": SIDES,
    "k": SIDES,
    "warps": WARPS,
    "stages": STAGES,
    "splits": [1],
    "merged_groups": [1],
}


def validate(layer: Layer, saved: Any) -> Tile:
    require_triton_layer("tiled", layer)
    tile = Tile.from_dict(saved, **{**ranges(layer), "splits": range(1, 65)})
    if tile.splits > 1 and tile.merged_groups > 1:
        raise Refusal("tiled cannot both split its sums and merge groups")
    return tile


def ranges(layer: Layer) -> dict[str, Container[int]]:
    return {**RANGES, "k": depths(layer), "merged_groups": mergers(layer.geometry, max(SIDES))}


def mergers(geometry: Geometry, widest: int) -> list[int]:
    """How many groups could be taken as one of at most `widest` channels and filters."""
    width = max(geometry.in_channels, geometry.out_channels) // geometry.groups
    return [1] + [n for n in range(2, widest // width + 1) if geometry.groups % n == 0]


def aligned_channels(layer: Layer) -> int:
    """Input channels, rounded up so that loads are vectors. Groups cannot be padded by one copy."""
    channels = layer.geometry.in_channels
    if layer.geometry.groups > 1:
        return channels
    vector = 4 if channels <= 4 else 16 // layer.dtype.itemsize
    return ceil_div(channels, vector) * vector


def configs(layer: Layer, mask: Tensor) -> list[Tile]:
    require_triton_layer("tiled", layer)
    geometry, processors = layer.geometry, layer.target.processors
    blocks = _blocks(layer, Tile(64, 64, 64, 4, 1))
    is_small = blocks <= 1.5 * processors
    shapes: tuple[tuple[int, int, int, int, int], ...]
    if geometry.groups > 1 and geometry.weight_shape[1] < 8:
        shapes = _TINY_GROUPS
    elif layer.dtype == torch.float32 and not layer.allow_tf32:
        shapes = _WITHOUT_TENSOR_CORES
    elif geometry.in_channels < 16 and geometry.filter_length <= 512:
        shapes = _FEW_CHANNELS
    elif is_small:
        shapes = _FEW_PIXELS
    elif geometry.filter_length <= 256:
        shapes = _MANY_PIXELS + _SHALLOW
    else:
        shapes = _MANY_PIXELS + (_DEEP_IN_ONE_WAVE if blocks < 4 * processors else _DEEP)
    tiles = [_fitted(layer, Tile(*shape, overlap=is_small)) for shape in shapes]
    tiles += [_split(layer, tile) for tile in tiles[:3] if is_small]
    merged = [] if geometry.is_depthwise else _merged(layer)
    if merged:  # groups of under 16 channels never win alone
        tiles = tiles[:1] if geometry.weight_shape[1] >= 16 else []
    return list(dict.fromkeys(merged + tiles))


def _merged(layer: Layer) -> list[Tile]:
    """Tensor cores multiply the zeros between groups faster than narrow tiles can be loaded."""
    geometry, tiles = layer.geometry, []
    for widest in _MERGED_WIDTHS:
        if (count := mergers(geometry, widest)[-1]) > 1:
            as_one = replace(layer, geometry=replace(geometry, groups=geometry.groups // count))
            tile = _fitted(as_one, Tile(128, widest, widest, 4, 3))
            is_small = _blocks(as_one, tile) <= 1.5 * layer.target.processors
            tiles.append(replace(tile, overlap=is_small, merged_groups=count))
    return tiles


def _blocks(layer: Layer, tile: Tile) -> int:
    return ceil_div(layer.output_pixels, tile.m) * tile.blocks_per_pixel_tile(layer.geometry)


def _fitted(layer: Layer, tile: Tile) -> Tile:
    """No larger than the layer, nor than shared memory."""
    geometry, itemsize = layer.geometry, layer.dtype.itemsize
    n = min(tile.n, next_power_of_two(geometry.out_channels // geometry.groups))
    k = min(tile.k * 2 // itemsize, next_power_of_two(geometry.filter_length))
    if layer.formats and geometry.weight_shape[1] % k == k // 2 >= 64:
        k //= 2  # so that no step spans two taps
    n, k = max(16, n), max(depths(layer)[0], k)
    room = layer.target.shared_memory // ((tile.m + n) * k * itemsize)
    warps = 4 if tile.m * n <= 128 * 64 else tile.warps
    return replace(tile, n=n, k=k, warps=warps, stages=max(1, min(tile.stages, room)))


def _split(layer: Layer, tile: Tile) -> Tile:
    """Into as many parts as fill the GPU once. Short loops never repay the second launch."""
    steps = ceil_div(layer.geometry.filter_length, tile.k)
    if layer.geometry.filter_length < 1024:
        return tile
    most = max(1, min(16, steps // 2, layer.target.processors // _blocks(layer, tile)))
    even = [splits for splits in range(most // 2 + 1, most + 1) if steps % splits == 0]
    return replace(tile, splits=max(even, default=most))
