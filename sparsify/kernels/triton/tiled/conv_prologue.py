"""`tiled` with steps on its input, taken between the loads and the products."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, ConvPrologue
from sparsify.kernels.contract import Kernel
from sparsify.kernels.triton.product import require_triton_layer
from sparsify.kernels.triton.tiled import convolution, space
from sparsify.kernels.triton.tiled.space import Tile

_MOST_TILES, _WIDE = 3, 128
Packed = tuple[convolution.Packed, Tensor | None]


def _layer(region: ConvPrologue) -> Layer:
    require_triton_layer("tiled", layer := region.layer)
    if space.aligned_channels(layer) != layer.geometry.in_channels:
        raise Refusal("tiled takes steps before a layer only on whole vectors of channels")
    return layer


def validate(region: ConvPrologue, saved: Any) -> Tile:
    return space.validate(_layer(region), saved)


def configs(region: ConvPrologue, masks: Sequence[Tensor]) -> list[Tile]:
    tiles = space.configs(layer := _layer(region), masks[0])
    # Each tile of filters takes the steps again, so wide ones gain more than they do otherwise.
    wide = space.fitted(layer, Tile(64, _WIDE, 64, 4, 4, overlap=tiles[0].overlap))
    tiles = [tiles[0], wide, *[tile for tile in tiles if tile.splits > 1][:1], *tiles]
    return list(dict.fromkeys(tiles))[:_MOST_TILES]


def pack(region: ConvPrologue, tile: Tile, constants: Constants) -> Packed:
    layer = convolution.pack(region.layer, tile, *constants.weights[0])
    product = replace(layer.product, prologue=region.prologue)
    return replace(layer, product=product), constants.vectors


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    layer, vectors = packed
    residual = inputs[1] if layer.layer.has_residual else None
    return [convolution.run(layer, inputs[0], residual, out, gates=vectors)]


KERNEL = Kernel(
    "tiled",
    "cuda",
    ConvPrologue,
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
)
