"""Which masks `two_four` takes, and which tiles are worth timing for them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.kernels.cuda.cells import accepted_steps
from sparsify.kernels.cuda.sm90.shapes import sharings, shortlist, tile_shapes
from sparsify.kernels.cuda.sm90.tiling import LONG_STAGE, SHORT_STAGE, Plan, Tile
from sparsify.kernels.cuda.work import BLOCK, Work
from sparsify.kernels.triton.launch import ceil_div

_MOST_CONFIGS = 3


def choose_tiles(layer: Layer, work: Work, masks: Sequence[Tensor]) -> list[Tile]:
    has_conflicts = bool(accepted_steps(masks, work.cell_channels).max() > 1)
    ranked = ranked_tiles(work, layer.input_size, has_conflicts, layer.target.processors)
    tiles = shortlist(ranked, _MOST_CONFIGS)
    if tiles and work.geometry.is_pointwise:
        # Overlapping was up to 30% slower on some of these, and the choice needs no new program.
        tiles.append(replace(tiles[0], overlap=False))
    return tiles


@functools.lru_cache(maxsize=256)
def ranked_tiles(
    work: Work, size: tuple[int, int, int], has_conflicts: bool, processors: int
) -> tuple[tuple[float, Tile], ...]:
    """The tiles that fit, with their estimated cycles, fastest first."""
    plans = [plan for plan in _plans(work, size, has_conflicts, processors) if plan.fits()]
    estimates = [(_cycles(plan, size, processors), plan.tile) for plan in plans]
    return tuple(sorted(estimates, key=lambda estimate: estimate[0]))


def _plans(
    work: Work, size: tuple[int, int, int], has_conflicts: bool, processors: int
) -> Iterator[Plan]:
    for shares, down, across in sharings(work):
        patch_steps = work.chunk_cells * (down.halo + 1) * (across.halo + 1) * (1 + has_conflicts)
        for shape in tile_shapes(work, size, across):
            for warpgroups in (1, 2) if work.geometry.out_channels > BLOCK else (1,):
                tile = Tile(*shape, warpgroups, min(patch_steps, SHORT_STAGE), *shares)
                plan = Plan(work, tile, down, across)
                if warpgroups == 1 and plan.tiles(size) > processors:
                    plan = replace(plan, tile=replace(tile, teams=2))
                yield _with_long_stages(plan, min(patch_steps, LONG_STAGE))


def _with_long_stages(plan: Plan, steps: int) -> Plan:
    """A lone warpgroup with brief steps has nothing to hide the start of a stage behind."""
    if plan.tile.warpgroups > 1 or plan.tile.pixels > 128:
        return plan
    longer = replace(plan, tile=replace(plan.tile, stage_steps=steps))
    return longer if longer.fits() else plan


def _cycles(plan: Plan, size: tuple[int, int, int], processors: int) -> float:
    """A rough time, only to rank tiles by. The constants were fitted on an H100."""
    tile, tiles, patches, steps = plan.tile, plan.tiles(size), plan.block_patches, plan.work.cells
    stages = max(patches, steps / tile.stage_steps)

    products = max(steps * tile.warpgroups * (plan.pixels / 2 + 32), 250 * stages + 16 * steps)
    loaded = patches * plan.patch_bytes + steps * tile.warpgroups * 1.125 * tile.step_bytes
    loads = loaded / min(56, 40 * processors / min(tiles, processors))
    epilogue = 400 + 6 * tile.pixels * tile.warpgroups * (1 + plan.work.has_residual)
    overlapped = max(products, loads) + 0.1 * min(products, loads)
    each = max(overlapped + 200, epilogue) if tile.teams > 1 else overlapped + epilogue
    storing = plan.storing_cycles(size) + (0 if plan.has_spare_results else epilogue)
    return 3000 + ceil_div(tiles, processors) * max(each, storing) + epilogue * (tile.teams > 1)
