"""Which layers `two_four` takes, and which tiles are worth timing for them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.kernels.contract import require_dtype
from sparsify.kernels.gpu.launch import ceil_div
from sparsify.kernels.layer import Geometry, Layer
from sparsify.kernels.two_four import nvrtc
from sparsify.kernels.two_four.packing import steps_per_cell
from sparsify.kernels.two_four.tiling import (
    BLOCK,
    LONG_STAGE,
    MAX_PIXELS,
    MAX_STRIDE,
    SHORT_STAGE,
    VALUES_BYTES,
    Axis,
    Plan,
    Tile,
    round_up,
    tiled_size,
)

MIN_CHANNELS = 16
_MOST_CONFIGS = 4
_MOST_CONFLICTS = 0.1  # of the non-zeros; a random mask reaches it at about 65% zeros


def configs(layer: Layer, mask: Tensor) -> list[Tile]:
    _require_support(layer)
    steps = steps_per_cell(mask)
    # A mask with few conflicting cells, or with many empty ones, gains however dense the rest is.
    if steps.sum() > 1.5 * (steps > 0).sum() and steps.mean() > 0.75:
        _require_few_conflicts(mask)
    ranked = ranked_tiles(
        layer.geometry,
        layer.input_size,
        layer.has_residual,
        bool(steps.max() > 1),
        layer.target.processors,
    )
    if not ranked:
        size = "x".join(map(str, layer.geometry.kernel_size))
        raise Refusal(f"two_four has no tile that fits a {size} filter in shared memory")
    tiles = _shortlist(ranked)
    if layer.geometry.is_pointwise:
        # Overlapping was up to 30% slower on some of these, and the choice needs no new program.
        tiles.append(replace(tiles[0], overlap=False))
    return tiles


def _require_support(layer: Layer) -> None:
    geometry, capability = layer.geometry, layer.target.capability
    if capability != 90:
        found = f"sm_{capability}" if capability else "another vendor's"
        raise Refusal(f"two_four needs a Hopper GPU (sm_90, such as the H100), got {found}")
    require_dtype("two_four", layer, torch.float16, torch.bfloat16)
    if geometry.groups > 1:
        raise Refusal(f"two_four needs groups=1, got {geometry.groups}")
    if geometry.in_channels < MIN_CHANNELS:
        raise Refusal(
            f"two_four needs at least {MIN_CHANNELS} input channels, got {geometry.in_channels}"
        )
    if max(geometry.stride) > MAX_STRIDE:
        raise Refusal(f"two_four needs a stride of at most {MAX_STRIDE}, got {geometry.stride}")
    if (nvrtc.version() or (0, 0)) < (12, 0):
        raise Refusal("two_four needs NVRTC 12 or later, which torch's CUDA wheels for Linux bring")


def _require_few_conflicts(mask: Tensor) -> None:
    quads = torch.nn.functional.pad(mask.permute(0, 2, 3, 1), (0, -mask.shape[1] % 4))
    counts = quads.reshape(-1, 4).sum(1)
    share = float((counts - 2).clamp(min=0).sum() / counts.sum())
    if share > _MOST_CONFLICTS:
        raise Refusal(
            f"two_four needs a mask close to 2:4, but {share:.0%} of the non-zeros break that "
            'pattern; prune further, or with pattern="2:4"'
        )


@functools.lru_cache(maxsize=256)
def ranked_tiles(
    geometry: Geometry,
    size: tuple[int, int, int],
    has_residual: bool,
    has_conflicts: bool,
    processors: int,
) -> tuple[tuple[float, Tile], ...]:
    """The tiles that fit, with their estimated cycles, fastest first."""
    size = tiled_size(geometry, *size)
    plans = [plan for plan in _plans(geometry, size, has_residual, has_conflicts) if plan.fits()]
    estimates = [(_cycles(plan, size, processors), plan.tile) for plan in plans]
    return tuple(sorted(estimates, key=lambda estimate: estimate[0]))


def _shortlist(ranked: tuple[tuple[float, Tile], ...]) -> list[Tile]:
    """The best few that differ by more than the estimate can tell apart."""
    chosen: list[Tile] = []
    for cycles, tile in ranked:
        if len(chosen) == _MOST_CONFIGS or cycles > 1.3 * ranked[0][0]:
            break
        rivals = [other.pixels for other in chosen if other.warpgroups == tile.warpgroups]
        if len(rivals) < 3 and all(abs(tile.pixels - rival) > 0.1 * rival for rival in rivals):
            chosen.append(tile)
    return chosen


def _plans(
    geometry: Geometry, size: tuple[int, int, int], has_residual: bool, has_conflicts: bool
) -> Iterator[Plan]:
    batch, height, width = size
    out_height, out_width = geometry.output_size(height, width)
    sharing = [
        (True, False) if taps > 1 and (dilation > 1 or taps > 7) else (True,)
        for taps, dilation in zip(geometry.kernel_size, geometry.dilation, strict=True)
    ]
    for shares in itertools.product(*sharing):
        down, across = Axis.of(geometry, 0, shares[0]), Axis.of(geometry, 1, shares[1])
        patch_steps = 2 * (down.halo + 1) * (across.halo + 1) * (1 + has_conflicts)
        stage_steps = min(patch_steps, SHORT_STAGE)
        for columns, pitch in _widths(geometry, across, width, out_width):
            for rows in _even_parts(out_height, (MAX_PIXELS - columns) // pitch + 1):
                most_images = MAX_PIXELS // ((rows - 1) * pitch + columns)
                for images in _even_parts(batch, most_images):
                    if images > 4 and columns < out_width:
                        break
                    for warpgroups in (1, 2) if geometry.out_channels > BLOCK else (1,):
                        tile = Tile(rows, columns, images, pitch, warpgroups, stage_steps, *shares)
                        plan = Plan(geometry, tile, has_residual, down, across)
                        yield _with_long_stages(plan, min(patch_steps, LONG_STAGE))


def _with_long_stages(plan: Plan, steps: int) -> Plan:
    """A lone warpgroup with brief steps has nothing to hide the start of a stage behind."""
    if plan.tile.warpgroups > 1 or plan.tile.pixels > 128:
        return plan
    longer = replace(plan, tile=replace(plan.tile, stage_steps=steps))
    return longer if longer.fits() else plan


def _widths(geometry: Geometry, across: Axis, width: int, out_width: int) -> list[tuple[int, int]]:
    """Pairs of a tile's columns and its pitch."""
    if geometry.is_pointwise:
        most = min(round_up(out_width, 16), MAX_PIXELS)
        return [(columns, columns) for columns in range(16, most + 1, 16)]
    parts = [part for part in _even_parts(out_width, MAX_PIXELS) if 7 <= part < out_width]
    widths = [(columns, columns + across.halo) for columns in parts]
    if out_width <= MAX_PIXELS:
        pitches = itertools.count(out_width)
        pitch = next(pitch for pitch in pitches if across.fits_one_patch(width, out_width, pitch))
        widths.append((out_width, pitch))
    return widths


def _even_parts(total: int, most: int) -> list[int]:
    """The sizes up to `most` that are the smallest to cover `total` in their number of parts."""
    return sorted({ceil_div(total, ceil_div(total, part)) for part in range(1, most + 1)})


def _cycles(plan: Plan, size: tuple[int, int, int], processors: int) -> float:
    """A rough time, only to rank tiles by. The constants were fitted on an H100."""
    geometry, tile = plan.geometry, plan.tile
    out_height, out_width = geometry.output_size(*size[1:])
    tiles = plan.filter_tiles * ceil_div(size[0], tile.images)
    tiles *= ceil_div(out_height, tile.rows) * ceil_div(out_width, tile.columns)
    patches = ceil_div(geometry.in_channels, BLOCK) * plan.patches
    steps = ceil_div(geometry.in_channels, 32) * len(plan.down.taps) * len(plan.across.taps)
    stages = max(patches, steps / tile.stage_steps)

    products = max(steps * tile.warpgroups * (tile.pixels / 2 + 16), 250 * stages + 16 * steps)
    loaded = patches * plan.patch_bytes + steps * tile.warpgroups * 1.125 * VALUES_BYTES
    loads = loaded / min(56, 40 * processors / min(tiles, processors))
    epilogue = 6 * tile.pixels * tile.warpgroups * (1 + plan.has_residual)
    overlapped = max(products, loads) + 0.1 * min(products, loads)
    return 3000 + ceil_div(tiles, processors) * (overlapped + epilogue)
