"""Which stacks of layers chain.cu takes, and which tiles are worth timing for them."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.regions import ConvChain
from sparsify.kernels.cuda.sm90.chain.arguments import MAX_TAPS
from sparsify.kernels.cuda.sm90.chain.tiling import (
    GROUP_PIXELS,
    REGISTERS,
    ChainPlan,
    ChainTile,
    Links,
)
from sparsify.kernels.cuda.sm90.family import require_wide_layer
from sparsify.kernels.cuda.sm90.shapes import sharings, tile_shapes
from sparsify.kernels.cuda.sm90.tiling import Tile
from sparsify.kernels.cuda.work import BLOCK
from sparsify.kernels.triton.launch import ceil_div

_HEAD_FILTERS = (BLOCK, 2 * BLOCK)


def configs(region: ConvChain, masks: Sequence[Tensor]) -> list[Tile]:
    _require_support(region)
    size = region.layers[0].input_size
    if tiles := _best_tiles(Links.of(region), size, region.target.processors):
        return list(tiles)
    raise Refusal("patch cannot keep a tile of all these layers on chip")


def validate(region: ConvChain, saved: Any) -> Tile:
    _require_support(region)
    links = Links.of(region)
    tile = ChainTile.validated(links.work, saved, max(REGISTERS))
    if tile.stage_steps != links.stage_panels or not ChainPlan.of_links(links, tile).fits():
        raise Refusal(f"patch cannot keep a tile of {tile} on chip for these layers")
    return tile


def _require_support(region: ConvChain) -> None:
    for layer in region.layers:
        require_wide_layer("patch", layer)
    # A filter of padding would turn an infinite input into a NaN, which the next layer would read.
    if head := region.head:
        filters, _, rows, columns = head.geometry.weight_shape
        if filters not in _HEAD_FILTERS:
            raise Refusal(f"patch keeps 64 or 128 filters in registers, got {filters}")
        if head.has_residual or rows * columns > MAX_TAPS:
            raise Refusal(f"patch starts a stack with at most {MAX_TAPS} taps and no residual")
    if region.tail and (filters := region.body.geometry.out_channels) % BLOCK:
        raise Refusal(f"patch passes on filters in multiples of {BLOCK}, got {filters}")


@functools.lru_cache(maxsize=256)
def _best_tiles(links: Links, size: tuple[int, int, int], processors: int) -> tuple[Tile, ...]:
    """For each number of warpgroups that is of use, the tile that wastes the fewest pixels."""
    best: dict[int, ChainPlan] = {}

    def cost(plan: ChainPlan) -> tuple[int, int]:
        tiles = plan.tiles(size)
        return ceil_div(tiles, processors), tiles * plan.patch_bytes

    for (shares_rows, shares_columns), down, across in sharings(links.work):
        for shape in tile_shapes(links.work, size, across):
            groups = ceil_div(ChainTile(*shape, 1, 1).pixels, GROUP_PIXELS)
            if groups not in REGISTERS:
                continue
            tile = ChainTile(*shape, groups, links.stage_panels, shares_rows, shares_columns)
            plan = ChainPlan(links.work, tile, down, across, links)
            if plan.fits() and (groups not in best or cost(plan) < cost(best[groups])):
                best[groups] = plan
    # A lone warpgroup cannot hide its epilogues, but spreads a small layer over more blocks.
    if 1 in best and cost(best[1])[0] == 1:
        best = {1: best[1]}
    elif 2 in best:
        best.pop(1, None)
    return tuple(best[groups].tile for groups in sorted(best))
