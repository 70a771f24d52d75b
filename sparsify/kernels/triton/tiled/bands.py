"""`tiled` on few channels, or narrow groups, where loading a pixel for every tap is the cost."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Epilogue
from sparsify.ir.layer import Layer
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.epilogue import pitch_of, pitched_or_none
from sparsify.kernels.triton.launch import ceil_div, launch, next_power_of_two
from sparsify.kernels.triton.product import depths, require_triton_layer
from sparsify.kernels.triton.scaling import as_constant, numbers_of
from sparsify.kernels.triton.tiled import space
from sparsify.kernels.triton.tiled.convolution import Packed
from sparsify.kernels.triton.tiled.space import Tile

_WIDEST = 32  # channels and filters of a tile; the sums of several rows share the registers
_MOST_TAPS = 9
_MOST_RESIDENT = 6  # blocks on one multiprocessor
_MOST_RESIDENT_IN_8_BITS = 4  # registers run out first
_SHORTEST_BAND = 4  # each loads the rows around it too
# For tiles of 16 and of 32 channels and filters: the columns and the stages.
_SHAPES = {16: ((128, 4), (64, 4)), 32: ((64, 4), (64, 3))}


@dataclass(frozen=True)
class Band(Tile):
    """`m` counts columns of the images, side by side."""

    band: int = 1  # rows

    def __str__(self) -> str:
        return f"bands of {self.band} rows, {super().__str__()}"

    def blocks(self, layer: Layer, batch: int, height: int, width: int) -> int:
        groups = layer.geometry.groups // self.merged_groups
        return ceil_div(batch * width, self.m) * ceil_div(height, self.band) * groups

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        batch, _, height, width = layer.output_shape
        return self.blocks(layer, batch, height, width), 0.0


def _widths(layer: Layer, merged: int) -> tuple[int, int] | None:
    """The filters and channels of a tile, if bands can compute this layer."""
    g = layer.geometry
    walks = g.stride[0] == g.dilation[0] == 1 < g.kernel_size[0]
    is_short = g.kernel_size[0] * g.kernel_size[1] <= _MOST_TAPS
    if not (walks and is_short) or space.aligned_channels(layer) != g.in_channels:
        return None
    sides = (side // g.groups * merged for side in (g.out_channels, g.in_channels))
    n, k = (max(16, next_power_of_two(side)) for side in sides)
    k = max(k, depths(layer)[0])
    return (n, k) if max(n, k) <= _WIDEST else None


def is_saved(saved: Any) -> bool:
    return isinstance(saved, dict) and "band" in saved


def validate(layer: Layer, saved: Any) -> Band:
    require_triton_layer("tiled", layer)
    tile = Band.from_dict(saved, **space.ranges(layer), band=range(1, 2**16))
    if _widths(layer, tile.merged_groups) != (tile.n, tile.k):
        raise Refusal(f"tiled cannot take this layer in {tile}")
    return tile


def configs(layer: Layer) -> list[Band]:
    """None for a layer that is too small to fill the GPU with long bands."""
    geometry, (batch, _, height, width) = layer.geometry, layer.output_shape
    merged = space.mergers(geometry, _WIDEST)[-1]
    widths = _widths(layer, merged)
    if widths is None or layer.dtype == torch.float32 or geometry.is_depthwise:
        return []
    offered = []
    n, k = widths
    for m, stages in _SHAPES[max(widths)]:
        tile = Band(m, n, k, 4, stages, merged_groups=merged, band=height)
        rows, columns = geometry.kernel_size
        held = (columns * k * (rows * n + stages * m) + m * n) * layer.dtype.itemsize
        # As many blocks as the GPU holds at once.
        most = _MOST_RESIDENT_IN_8_BITS if layer.formats else _MOST_RESIDENT
        room = min(most, layer.target.shared_memory // held) * layer.target.processors
        bands = max(1, room // tile.blocks(layer, batch, height, width))
        tile = replace(tile, band=max(_SHORTEST_BAND, ceil_div(height, bands)))
        if tile.blocks(layer, batch, height, width) >= layer.target.processors:
            offered.append(tile)
    return offered


def run(
    packed: Packed,
    x: Tensor,
    residual: Tensor | None,
    out: Tensor | None,
    epilogue: tuple[Epilogue, Tensor | None, Tensor | None] | None = None,
) -> Tensor:
    """The `epilogue` comes with its vectors and addend."""
    layer, tile = packed.layer, packed.tile
    assert isinstance(tile, Band)
    if out is None:
        out = NHWC.empty(layer.geometry.output_shape(len(x), *x.shape[2:]), x, layer.out_dtype)
    x, residual = packed.readable(x), pitched_or_none(residual)
    steps, vectors, addend = epilogue or (None, None, None)
    addend = pitched_or_none(addend)
    pitches = map(pitch_of, (x, residual, addend, out))
    sizes, numbers = (len(x), *x.shape[2:], *out.shape[2:]), numbers_of(layer, steps)
    launch(
        "sparsify.kernels.triton.tiled.band_programs:convolve_band",
        tile.blocks(layer, len(x), *out.shape[2:]),
        (x, packed.weight, packed.bias, residual, vectors, addend, out, numbers, *sizes, *pitches),
        {"L": packed.product, "EPILOGUE": as_constant(steps), "T": tile},
        warps=tile.warps,
        stages=tile.stages,
        overlap=True,
    )
    return out
