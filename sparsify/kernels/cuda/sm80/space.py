"""Which tiles are worth timing."""

import functools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from sparsify.ir.layer import Layer, Target
from sparsify.kernels.cuda.cells import accepted_steps
from sparsify.kernels.cuda.sm80.tiling import BANK, MOST_WARPS, DenseWarpTile, Plan, WarpTile
from sparsify.kernels.cuda.work import CELL_BYTES, Work
from sparsify.kernels.triton.launch import ceil_div

_MOST_CONFIGS = 4
_MOST_SLOWDOWN = 1.3  # by the estimate, of a tile that is still timed
_WARP_SHAPES = ((4, 8), (4, 7), (4, 4), (2, 14), (2, 8), (2, 7), (2, 4), (4, 2), (2, 2))
# Warps along the filters, the pixels and the channels. The last few are for very large filters.
_ARRANGEMENTS = (
    (2, 2, 1), (1, 4, 1), (4, 1, 1), (2, 4, 1), (4, 2, 1),
    (1, 2, 2), (2, 1, 2), (2, 2, 2), (4, 1, 2), (1, 1, 4), (2, 1, 4), (1, 2, 1), (2, 1, 1),
)  # fmt: skip


def choose_tiles(
    is_sparse: bool, layer: Layer, work: Work, masks: Sequence[Tensor]
) -> list[WarpTile]:
    """The best few that differ in their warps, since other cards rank them otherwise."""
    if is_sparse:
        accepted_steps(masks, work.cell_channels)
    ranked = ranked_tiles(is_sparse, work, layer.input_size, layer.target)
    chosen: dict[object, WarpTile] = {}
    for cycles, tile in ranked:
        if len(chosen) < _MOST_CONFIGS and cycles <= _MOST_SLOWDOWN * ranked[0][0]:
            chosen.setdefault((tile.filters, tile.strips * tile.rows, tile.warps, tile.banks), tile)
    return list(chosen.values())


@functools.lru_cache(maxsize=256)
def ranked_tiles(
    is_sparse: bool, work: Work, size: tuple[int, int, int], target: Target
) -> tuple[tuple[float, WarpTile], ...]:
    """The tiles that fit, with their estimated cycles, fastest first."""
    plans = (Plan(work, tile, target) for tile in _tiles(is_sparse, work, size))
    estimates = [(_cycles(plan, size), plan.tile) for plan in plans if plan.fits()]
    return tuple(sorted(estimates, key=lambda estimate: estimate[0]))


def _tiles(is_sparse: bool, work: Work, size: tuple[int, int, int]) -> Iterator[WarpTile]:
    geometry, kind = work.geometry, WarpTile if is_sparse else DenseWarpTile
    height, width = geometry.output_size(*size[1:])
    sideways = height < min(4, width) and not work.is_flat
    width = 1 if work.is_flat else height if sideways else width
    widest = max(part.in_channels for part in (geometry, work.shortcut) if part)
    cells = ceil_div(widest * work.in_itemsize, CELL_BYTES)
    # A stage needs a few units, to hide its barrier.
    least = 2 if geometry.kernel_size[sideways] == 1 and cells > 1 else 1
    for banks, rows in _WARP_SHAPES:
        for filter_warps, pixel_warps, splits in _ARRANGEMENTS:
            is_idle = filter_warps > 1 and BANK * banks * filter_warps >= 2 * geometry.out_channels
            if is_idle or (depth := least * splits) > min(4, max(cells, least)):
                continue
            warps = filter_warps, pixel_warps, splits
            most = _most_warps(work, banks, rows) // math.prod(warps)
            for blocks in range(most, max(0, most - 2), -1):
                yield kind(
                    banks, rows, *warps, depth, blocks, min(width, 8 * pixel_warps), sideways
                )


def _most_warps(work: Work, banks: int, rows: int) -> int:
    """That have registers on one multiprocessor, for sums, pixels, and three units' weights."""
    registers = 4 * banks * rows * (2 if work.sums_twice else 1) + 4 * rows + 14 * banks + 32
    return 0 if registers > 255 else min(MOST_WARPS, 65536 // (32 * registers) // 4 * 4)


def _cycles(plan: Plan, size: tuple[int, int, int]) -> float:
    """A rough time, only to rank tiles by. The constants were fitted on an H100."""
    tile, tiles, processors = plan.tile, plan.grid(size).tiles, plan.target.processors
    sums = tile.banks * tile.rows
    issued, loaded = 65 * sums * (1 + plan.work.has_residual) / tile.splits, 0.0
    for own in plan.passes:
        patches = len(own.across.starts) / len(own.across.taps)
        copied = own.stage_bytes(plan.mask) + patches * own.patch_bytes
        reads = len(own.offsets) * tile.banks + sum(own.slides)
        products = len(own.offsets) * sums * (8.1 if tile.is_sparse else 6.1)
        issued += own.stage_count * (70 + products + 3.3 * reads + copied / 55 / tile.warps)
        loaded += own.stage_count * copied
    blocks = ceil_div(tiles, processors)
    together = min(blocks, plan.resident_blocks)
    stalls = 1 + 0.13 * (together * tile.warps < 8) + 0.24 * (plan.stages == 2) / together
    computing = issued * stalls * blocks * max(tile.warps / 4, 1 / together)
    loading = loaded * max(blocks / 2, tiles / processors) / 30
    latency = 900 + 3000 * ceil_div(blocks, together) / together
    return latency + max(computing, loading) + 0.03 * min(computing, loading)
