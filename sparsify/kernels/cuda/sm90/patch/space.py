"""Which tiles are worth timing for `patch`."""

import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.kernels.cuda.sm90.shapes import sharings, shortlist, tile_shapes
from sparsify.kernels.cuda.sm90.tiling import SHARED_BYTES, SHORT_STAGE, DenseTile, Plan, Tile
from sparsify.kernels.cuda.work import BLOCK, Work
from sparsify.kernels.triton.launch import ceil_div

_MOST_CONFIGS = 3
_MOST_SPLIT_PIXELS = 64  # that one block finishes from its registers


def choose_tiles(layer: Layer, work: Work, masks: Sequence[Tensor]) -> list[Tile]:
    return shortlist(ranked_tiles(work, layer.input_size, layer.target.processors), _MOST_CONFIGS)


@functools.lru_cache(maxsize=256)
def ranked_tiles(
    work: Work, size: tuple[int, int, int], processors: int
) -> tuple[tuple[float, Tile], ...]:
    """The tiles that fit, with their estimated cycles, fastest first."""
    plans = _plans(work, size, processors)
    estimates = [(_cycles(plan, size, processors), plan.tile) for plan in plans]
    return tuple(sorted(estimates, key=lambda estimate: estimate[0]))


def _plans(work: Work, size: tuple[int, int, int], processors: int) -> Iterator[Plan]:
    for (shares_rows, shares_columns), down, across in sharings(work):
        longest = min(work.chunk_cells * (down.halo + 1) * (across.halo + 1), SHORT_STAGE)
        for shape in tile_shapes(work, size, across):
            single = DenseTile(*shape, 1, longest, shares_rows, shares_columns)
            tiles = Plan(work, single, down, across).tiles(size)
            for warpgroups, teams, splits in _kinds(work, single.pixels, tiles, processors):
                for steps in (longest, min(longest, 3)):
                    tile = DenseTile(
                        *shape, warpgroups, steps, shares_rows, shares_columns, True, teams, splits
                    )
                    if (plan := Plan(work, tile, down, across)).fits():
                        yield plan
                        break


def _kinds(work: Work, pixels: int, tiles: int, processors: int) -> Iterator[tuple[int, int, int]]:
    """Warpgroups, teams and splits, for a shape that makes `tiles` tiles of 64 filters."""
    yield 1, 1 + (tiles > processors), 0
    if work.geometry.out_channels > BLOCK and tiles > processors:
        yield 2, 1, 0
    for splits in (1, 2, 4, 8):
        if tiles * splits <= processors and pixels <= _MOST_SPLIT_PIXELS * min(splits, 2):
            yield 1, 1, splits


def _cycles(plan: Plan, size: tuple[int, int, int], processors: int) -> float:
    """A rough time, only to rank tiles by. The constants were fitted on an H200."""
    tile, work, patches = plan.tile, plan.work, plan.block_patches
    blocks, steps = plan.tiles(size) * tile.shares, work.cells / tile.shares
    stages = max(patches, steps / tile.stage_steps)
    multiplying = steps * 0.475 * plan.step_parts * max(plan.pixels, 40 + plan.pixels / 2)
    products = max(multiplying * tile.warpgroups, 200 * stages + 0.7 * multiplying)
    loads = (patches * plan.patch_bytes + steps * tile.warpgroups * tile.step_bytes) / 70
    main = max(products, loads) + 0.2 * min(products, loads)
    extras = work.has_residual + work.pools
    if tile.splits:
        cycles = 2700 + main + 17 * tile.pixels * (1 + 0.3 * extras) + 800 * (tile.splits > 1)
        # Large clusters leave some multiprocessors out, so the last ones may have to wait.
        is_crowded = tile.splits >= 4 and blocks > 0.85 * processors
        is_alone = 2 * plan.shared_bytes(plan.slots) > SHARED_BYTES
        return cycles * (1.6 if is_alone else 1.1) if is_crowded else cycles
    epilogue = 400 + 8.5 * tile.pixels * (1 + 1.3 * extras)
    computing = max(main + 200, epilogue) if tile.teams > 1 else main + 0.6 * epilogue
    storing = plan.storing_cycles(size) + (0 if plan.has_spare_results else epilogue)
    return 2800 + ceil_div(blocks, processors) * max(computing, storing) + epilogue
