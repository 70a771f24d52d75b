"""Squeeze-and-excite in three launches, of which two may be its neighbours'.

The depthwise layer sums its own output, one small program makes the gates, and the projection
applies them as it loads its input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Epilogue
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, SqueezeExcite
from sparsify.kernels.contract import Kernel
from sparsify.kernels.layouts import allocate
from sparsify.kernels.triton import depthwise
from sparsify.kernels.triton.depthwise import Strip
from sparsify.kernels.triton.epilogue import pitched
from sparsify.kernels.triton.launch import ceil_div, launch, next_power_of_two
from sparsify.kernels.triton.pointwise.global_pool import partial_sums
from sparsify.kernels.triton.pointwise.one_pass import sweep
from sparsify.kernels.triton.pointwise.support import OnePass, require_support
from sparsify.kernels.triton.product import Product, depths
from sparsify.kernels.triton.tiled import convolution, space
from sparsify.kernels.triton.tiled.space import Tile

_MOST_HIDDEN = 512
_TILE = 16384  # weights that a block holds at a time
_MOST_TILES = 2


@dataclass(frozen=True)
class Neighbours(OnePass):
    strip: Strip | None
    tile: Tile | None

    def __str__(self) -> str:
        return ", then ".join(str(part) for part in (self.strip, "gates", self.tile) if part)

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float] | None:
        own = self.strip if layer.geometry.is_depthwise else self.tile
        return own.tiling(layer, mask) if own and layer.input_size[1:] != (1, 1) else None


@dataclass(frozen=True)
class Packed:
    depthwise: depthwise.Packed | None
    weights: tuple[Tensor | None, ...]
    constants: dict[str, Product | int]
    gate_blocks: int
    project: convolution.Packed | None


def _require_support(region: SqueezeExcite) -> None:
    require_support(region)
    if (hidden := region.reduce.geometry.out_channels) > _MOST_HIDDEN:
        raise Refusal(f"tiled excites through at most {_MOST_HIDDEN} channels, got {hidden}")
    project = region.project
    if project and space.aligned_channels(project) != project.geometry.in_channels:
        raise Refusal("tiled gates only whole vectors of channels")


def validate(region: SqueezeExcite, saved: Any) -> Neighbours:
    _require_support(region)
    if not isinstance(saved, dict) or saved.keys() != {"strip", "tile"}:
        raise Refusal("the saved config does not have strip, tile")
    return Neighbours(
        depthwise.validate(region.depthwise, saved["strip"]) if region.depthwise else None,
        space.validate(region.project, saved["tile"]) if region.project else None,
    )


def configs(region: SqueezeExcite, masks: Sequence[Tensor]) -> list[Neighbours]:
    _require_support(region)
    strips: Sequence[Strip | None] = [None]
    if region.depthwise:
        strips = depthwise.configs(region.depthwise, masks[0])
    if (project := region.project) is None:
        return [Neighbours(strip, None) for strip in strips]
    tiles = space.configs(project, masks[-1])
    if project.formats:  # what it loads is wider than what it multiplies
        tiles = [replace(tile, k=max(tile.k // 2, depths(project)[0])) for tile in tiles]
    tiles = [tile for tile in tiles if tile.splits > 1][:1] + tiles
    return [Neighbours(s, tile) for s in strips for tile in dict.fromkeys(tiles[:_MOST_TILES])]


def pack(region: SqueezeExcite, config: Neighbours, constants: Constants) -> Packed:
    weights, first, last = list(constants.weights), None, None
    if region.depthwise and config.strip:
        first = depthwise.pack(
            region.depthwise, config.strip, *weights.pop(0), *constants.scales[:1]
        )
    if region.project and config.tile:
        last = convolution.pack(region.project, config.tile, *weights.pop(), *constants.scales[-1:])
    (reduce, reduce_bias), (expand, expand_bias) = weights
    matrices = reduce.flatten(1).contiguous(), expand.flatten(1).T.contiguous()
    hidden, channels = (max(8, next_power_of_two(n)) for n in matrices[0].shape)
    block_c = min(channels, _TILE // hidden, 512)
    block_gates = min(block_c, 256)
    sizes: dict[str, Product | int] = {
        "REDUCE": Product.of(region.reduce),
        "EXPAND": Product.of(region.expand),
        "BLOCK_PARTS": min(64, 4096 // block_c),
        "BLOCK_HIDDEN": hidden,
        "BLOCK_C": block_c,
        "BLOCK_GATES": block_gates,
    }
    operands = matrices[0], reduce_bias, matrices[1], expand_bias
    return Packed(first, operands, sizes, ceil_div(len(expand), block_gates), last)


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    x = pitched(inputs[0])
    batch, channels = x.shape[:2]
    if first := packed.depthwise:
        tiles = first.strip.tiles_of_image(*first.layer.geometry.output_size(*x.shape[2:]))
        sums = allocate((batch, tiles, channels), x, dtype=torch.float32)
        x = depthwise.run(first, x, None, sums=sums)
    else:
        sums = partial_sums(x)
    gates = allocate((batch, channels), x)
    launch(
        "sparsify.kernels.triton.pointwise.programs:excite",
        batch * packed.gate_blocks,
        (sums, *packed.weights, gates, sums.shape[1], x.shape[2] * x.shape[3]),
        packed.constants,
        warps=8,
        overlap=True,
    )
    if packed.project is None:
        return [sweep(x, Epilogue(x.dtype), out=out, gates=gates)]
    residual = inputs[1] if packed.project.layer.has_residual else None
    return [convolution.run(packed.project, x, residual, out, gates=gates)]


KERNEL = Kernel(
    "tiled",
    "cuda",
    SqueezeExcite,
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_int8=True,
)
