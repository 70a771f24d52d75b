"""`tiled` on a layer and its shortcut, as one product over both of their inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, ConvChain
from sparsify.kernels.contract import Kernel
from sparsify.kernels.triton.product import require_triton_layer
from sparsify.kernels.triton.tiled import convolution, space
from sparsify.kernels.triton.tiled.space import Tile

_MOST_SUMS = 64  # of each layer in one thread, where 8-bit layers keep theirs apart

Packed = tuple[convolution.Packed, convolution.Packed]


def _shortcut(region: ConvChain) -> Layer:
    if region.head or region.tail or region.shortcut is None:
        raise Refusal("tiled merges only a layer and its shortcut")
    return region.shortcut


def validate(region: ConvChain, saved: Any) -> Tile:
    for layer in (_shortcut(region), region.body):
        require_triton_layer("tiled", layer)
    return Tile.from_dict(saved, **space.ranges(region.body))


def configs(region: ConvChain, masks: Sequence[Tensor]) -> list[Tile]:
    body, shortcut = region.body, _shortcut(region)
    geometry = body.geometry
    taps = geometry.filter_length // geometry.in_channels
    channels = geometry.in_channels + shortcut.geometry.in_channels // taps
    as_one = replace(body, geometry=replace(geometry, in_channels=channels))
    tiles = [tile for tile in space.configs(as_one, masks[0]) if tile.splits == 1]
    return [t for t in tiles if not body.formats or t.m * t.n <= _MOST_SUMS * 32 * t.warps]


def pack(region: ConvChain, tile: Tile, constants: Constants) -> Packed:
    assert region.shortcut
    (weight, bias), (side_weight, side_bias) = constants.weights
    if not constants.scales:
        bias, side_bias = _summed(bias, side_bias), None
    return (
        convolution.pack(region.body, tile, weight, bias, *constants.scales[:1]),
        convolution.pack(region.shortcut, tile, side_weight, side_bias, *constants.scales[1:]),
    )


def _summed(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    return [convolution.run(packed[0], inputs[0], None, out, shortcut=(packed[1], inputs[1]))]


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
