"""Which stacks of layers chain.cu takes, and which tiles are worth timing for them."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.quantisation import EIGHT_BITS
from sparsify.ir.regions import ConvChain
from sparsify.kernels.cuda.cells import accepted_steps
from sparsify.kernels.cuda.sm90.chain.arguments import MAX_TAPS
from sparsify.kernels.cuda.sm90.chain.tiling import (
    GROUP_PIXELS,
    REGISTERS,
    ChainPlan,
    ChainTile,
    DensePlan,
    Links,
    SparseChainTile,
    SparsePlan,
    finishes_of,
)
from sparsify.kernels.cuda.sm90.family import require_wide_layer
from sparsify.kernels.cuda.sm90.shapes import sharings, tile_shapes
from sparsify.kernels.cuda.sm90.tiling import Tile
from sparsify.kernels.cuda.work import BLOCK
from sparsify.kernels.triton.launch import ceil_div

Size = tuple[int, int, int]


def configs(is_sparse: bool, region: ConvChain, masks: Sequence[Tensor]) -> list[Tile]:
    _require_support(is_sparse, region)
    _require_narrow_ends(is_sparse, region)
    where = Links.of(region), region.layers[0].input_size, region.target.processors
    if is_sparse:
        accepted_steps(masks, where[0].work.cell_channels)
        tiles = _sparse_tiles(*where)
    else:
        tiles = _dense_tiles(*where)
    if not tiles:
        raise Refusal(f"{_name(is_sparse)} cannot keep a tile of all these layers on chip")
    return list(tiles)


def validate(is_sparse: bool, region: ConvChain, saved: Any) -> Tile:
    _require_support(is_sparse, region)
    kind = SparseChainTile if is_sparse else ChainTile
    return plan_of(region, kind.validated(Links.of(region).work, saved, max(REGISTERS))).tile


def plan_of(region: ConvChain, tile: Tile) -> ChainPlan:
    plan = (SparsePlan if tile.is_sparse else DensePlan).of_links(Links.of(region), tile)
    if not plan.fits():
        name = _name(tile.is_sparse)
        raise Refusal(f"{name} cannot keep a tile of {tile} on chip for these layers")
    return plan


def _name(is_sparse: bool) -> str:
    return "two_four" if is_sparse else "patch"


def _require_support(is_sparse: bool, region: ConvChain) -> None:
    name = _name(is_sparse)
    for layer in region.layers:
        require_wide_layer(name, layer)
    _require_one_width(is_sparse, region)
    if head := region.head:
        rows, columns = head.geometry.kernel_size
        if head.has_residual or rows * columns > MAX_TAPS:
            raise Refusal(f"{name} starts a stack with at most {MAX_TAPS} taps and no residual")
    # A filter of padding would turn an infinite input into a NaN, which the next layer would read.
    for inner in (region.head, region.tail and region.body):
        if inner and (filters := inner.geometry.out_channels) % BLOCK:
            raise Refusal(f"{name} passes on filters in multiples of {BLOCK}, got {filters}")


def _require_narrow_ends(is_sparse: bool, region: ConvChain) -> None:
    """Wider ones can run, but in tiles so small that they lose to the layers apart."""
    most_head = 256 if region.has_int8 and not is_sparse else 128
    for end, most in ((region.head, most_head), (region.tail, 256)):
        if end and (filters := end.geometry.out_channels) > most:
            raise Refusal(f"{_name(is_sparse)} keeps up to {most} filters on chip, got {filters}")


def _require_one_width(is_sparse: bool, region: ConvChain) -> None:
    finishes = finishes_of(region)
    dtypes = {dtype for finish in finishes for dtype in finish.dtypes}
    if is_sparse and region.has_int8 and region.shortcut:
        raise Refusal("two_four takes no 8-bit shortcut among layers back to back")
    if len(dtypes) > 1 and not dtypes <= set(EIGHT_BITS):
        found = " and ".join(sorted(map(str, dtypes)))
        raise Refusal(f"{_name(is_sparse)} needs all of a stack in 8 bits or none, got {found}")


@functools.lru_cache(maxsize=256)
def _dense_tiles(links: Links, size: Size, processors: int) -> tuple[Tile, ...]:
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
            plan = DensePlan(links.work, tile, down, across, links)
            if plan.fits() and (groups not in best or cost(plan) < cost(best[groups])):
                best[groups] = plan
    # A lone warpgroup cannot hide its epilogues, but spreads a small layer over more blocks.
    if 1 in best and cost(best[1])[0] == 1:
        best = {1: best[1]}
    elif 2 in best:
        best.pop(1, None)
    return tuple(best[groups].tile for groups in sorted(best))


@functools.lru_cache(maxsize=256)
def _sparse_tiles(links: Links, size: Size, processors: int) -> tuple[Tile, ...]:
    """The likeliest tile with one warpgroup for the body, and with two.

    A head wants the larger tiles that leave room for only one.
    """
    tiles = []
    for bodies in (1, 2) if links.head_blocks else (2, 1):
        plans = [
            SparsePlan(links.work, SparseChainTile(*shape, bodies, 4, *shares), down, across, links)
            for shares, down, across in sharings(links.work)
            for shape in tile_shapes(links.work, size, across)
        ]
        if plans := [plan for plan in plans if plan.fits()]:
            best = min(plans, key=lambda plan: _cycles(plan, size, processors))
            tiles.append(_with_deep_rings(best).tile)
    return tuple(tiles)


def _with_deep_rings(plan: SparsePlan) -> SparsePlan:
    """While the memory is busy, weights arrive late in a ring of under four stages."""
    shorter = replace(plan, tile=replace(plan.tile, stage_steps=3))
    return shorter if plan.slots.weights < 4 <= shorter.slots.weights else plan


def _cycles(plan: SparsePlan, size: Size, processors: int) -> float:
    """A rough time, only to rank tiles by: that of passing every byte through shared memory."""
    links, pixels, itemsize = plan.links, plan.pixels, plan.work.in_itemsize
    head_cells = links.head_blocks * plan.work.chunk_cells * plan.work.chunks * len(plan.taps())
    cells = head_cells + itemsize * links.body_blocks * (links.body_panels + links.tail_blocks)
    blocks = itemsize * (links.body_blocks * (1 + plan.work.has_residual) + links.tail_blocks)
    loaded = plan.block_patches * plan.patch_bytes / 128
    weights = 34 if plan.first_pixels == pixels else 50
    each = cells * (pixels / 2 + weights) + blocks * pixels + loaded
    return ceil_div(plan.tiles(size), processors) * (each + 1000)
