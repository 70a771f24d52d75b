"""The shapes that a tile of the output may take, and which of them to time."""

import itertools
import math
from collections.abc import Iterator, Sequence

from sparsify.kernels.cuda.sm90.tiling import MAX_PIXELS, Tile
from sparsify.kernels.cuda.work import Axis, Work, round_up
from sparsify.kernels.triton.launch import ceil_div

Shape = tuple[int, int, int, int]  # rows, columns, images, pitch


def sharings(work: Work) -> Iterator[tuple[tuple[bool, ...], Axis, Axis]]:
    """Whether the taps along each axis share patches, and the axes that follow."""
    geometry = work.geometry
    options = [
        (True, False) if taps > 1 and (dilation > 1 or taps > 7) else (True,)
        for taps, dilation in zip(geometry.kernel_size, geometry.dilation, strict=True)
    ]
    for shares in itertools.product(*options):
        yield shares, Axis.of(geometry, 0, shares[0]), Axis.of(geometry, 1, shares[1])


def tile_shapes(work: Work, size: tuple[int, int, int], across: Axis) -> Iterator[Shape]:
    batch, height, width = work.tiled_size(*size)
    out_height, out_width = work.geometry.output_size(height, width)
    unit = 1 + work.pools
    for columns, pitch in _widths(work, across, width, out_width):
        for rows in _even_parts(out_height, (MAX_PIXELS - columns) // pitch + 1, unit):
            for images in _even_parts(batch, MAX_PIXELS // ((rows - 1) * pitch + columns)):
                if images > 4 and columns < out_width:
                    break
                is_odd = work.out_itemsize == 1 and rows > 1 and pitch * images % 2 == 1
                yield rows, columns, images, pitch + is_odd  # see `Plan.fits`


def shortlist(ranked: Sequence[tuple[float, Tile]], most: int) -> list[Tile]:
    """The best of each kind, which an estimate compares least well, and then other sizes."""
    close = [tile for cycles, tile in ranked if cycles <= 1.35 * ranked[0][0]]
    chosen: list[Tile] = []
    for gap in (math.inf, 0.2):
        for tile in close:
            rivals = [other.pixels for other in chosen if other.kind == tile.kind]
            if all(abs(tile.pixels - rival) > gap * rival for rival in rivals):
                chosen.append(tile)
    return chosen[:most]


def _widths(work: Work, across: Axis, width: int, out_width: int) -> list[tuple[int, int]]:
    """Pairs of a tile's columns and its pitch."""
    if work.is_flat:
        most = min(round_up(out_width, 16), MAX_PIXELS)
        return [(columns, columns) for columns in range(16, most + 1, 16)]
    parts = _even_parts(out_width, MAX_PIXELS, 1 + work.pools)
    widths = [(columns, columns + across.halo) for columns in parts if 7 <= columns < out_width]
    if out_width <= MAX_PIXELS:
        pitches = itertools.count(max(out_width, (across.halo + 2) * work.pools))
        pitch = next(pitch for pitch in pitches if across.fits_one_patch(width, out_width, pitch))
        widths.append((out_width, pitch))
    return widths


def _even_parts(total: int, most: int, unit: int = 1) -> list[int]:
    """Multiples of `unit` up to `most`: the smallest to cover `total` in each number of parts."""
    total, parts = ceil_div(total, unit), range(1, most // unit + 1)
    return sorted({unit * ceil_div(total, ceil_div(total, part)) for part in parts})
