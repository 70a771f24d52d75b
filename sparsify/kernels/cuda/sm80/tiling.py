"""How a tile of the output maps to warps, to patches of the input, and to shared memory.

The output is cut into bands of a few rows, and each column of a band is a strip. A block takes a
run of strips, which goes on from one band and one image into the next, so any size tiles with
little waste. A patch holds the columns of the input that those strips read, as
[column][row][channel]. The taps on one phase of the stride share it.

A stage is one column of the filter by `depth` cells of channels.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.hardware import RESERVED_SHARED_BYTES
from sparsify.ir.layer import Geometry, Layer, Target
from sparsify.kernels.contract import Config
from sparsify.kernels.cuda.cells import empty_share
from sparsify.kernels.cuda.work import CELL_BYTES, Axis, Work, round_up
from sparsify.kernels.layouts import NHWC, Layout
from sparsify.kernels.triton.launch import ceil_div

BANK = 16  # filters of one product
VALUES_BYTES = 512  # of its weights
LINE_BYTES = 128
_MOST_STAGES, _MOST_SWEEPS, _MOST_PATCH_ROWS, _MOST_TAPS = 4, 4, 32, 64
_MOST_SUMS = 128  # of one thread
MOST_WARPS = 16  # on a multiprocessor, which leaves 128 registers to each thread


@dataclass(frozen=True)
class WarpTile(Config):
    """For the sparse tensor cores. Saved files name these fields."""

    banks: int  # of one warp
    rows: int  # of a strip
    filter_warps: int
    pixel_warps: int  # of 8 strips each
    splits: int  # warps that share the channels
    depth: int
    blocks: int  # that should fit on a multiprocessor together
    columns: int  # narrower images are widened to this, which bounds the patch
    sideways: bool = False  # the strips lie along the rows, for images of little height

    is_sparse = True

    @property
    def layout(self) -> Layout:
        return NHWC

    def __str__(self) -> str:
        warps = f"{self.warps} warps" + (f", split {self.splits} ways" if self.splits > 1 else "")
        size = f"{self.filters} filters x {self.strips}x{self.rows} pixels x {self.depth} cells"
        return f"{size}, {warps}, {self.blocks} resident"

    @property
    def filters(self) -> int:
        return BANK * self.banks * self.filter_warps

    @property
    def strips(self) -> int:
        return 8 * self.pixel_warps

    @property
    def warps(self) -> int:
        return self.filter_warps * self.pixel_warps * self.splits

    @classmethod
    def validated(cls, saved: Any) -> Self:
        """Whether it fits the chip is for its `Plan` to say."""
        counts = dict.fromkeys(("filter_warps", "pixel_warps", "splits"), (1, 2, 4, 8))
        ranges = {"rows": range(1, 17), "blocks": range(1, 9), "columns": range(1, 65)}
        tile = cls.from_dict(saved, banks=(2, 4), depth=(1, 2, 4), **counts, **ranges)
        if tile.splits > tile.depth:
            raise Refusal(f"the saved tile of {tile} has more splits than cells")
        return tile

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        """How many tiles are launched, and the share of the weight's cells that is skipped."""
        work = Work(layer.geometry, in_itemsize=layer.dtype.itemsize)
        tiles = Plan(work, self, layer.target).grid(layer.input_size).tiles
        return tiles, empty_share(mask, work.cell_channels) if self.is_sparse else 0.0


@dataclass(frozen=True)
class DenseWarpTile(WarpTile):
    is_sparse = False


class Grid(NamedTuple):
    """The output, the way up that the kernel sees it."""

    batch: int
    out_height: int
    out_width: int
    bands: int  # of one image
    width: int  # the strips of one band, idle ones included
    tiles: int


class Irregularity(NamedTuple):
    """What a mask adds to the plain stream of a 2:4 weight."""

    has_conflicts: bool = False
    has_gaps: bool = False  # so many units are empty that it pays to test each


@dataclass(frozen=True, eq=False)
class Pass:
    """One layer's way through its channels and taps."""

    geometry: Geometry  # turned, if the tile is sideways
    tile: WarpTile
    depth: int
    itemsize: int

    @cached_property
    def down(self) -> Axis:
        axes = (Axis.of(self.geometry, 0, shared) for shared in (True, False))
        return min(axes, key=lambda axis: len(self._rows_along(axis)))

    @cached_property
    def across(self) -> Axis:
        axes = (Axis.of(self.geometry, 1, shared) for shared in (True, False))
        return min(axes, key=lambda axis: len(axis.starts) * self._columns_along(axis))

    def _rows_along(self, axis: Axis) -> list[tuple[int, int]]:
        """Pairs of a phase and a place in it."""
        rows = range(self.tile.rows)
        return sorted({(phase, shift + row) for phase, shift in axis.taps for row in rows})

    def _columns_along(self, axis: Axis) -> int:
        return self.tile.strips + axis.halo * (
            1 + ceil_div(self.tile.strips - 1, self.tile.columns)
        )

    @cached_property
    def rows(self) -> list[int]:
        """A patch's, from the input's row under a strip's top."""
        down = self.down
        return [down.starts[phase] + i * down.stride for phase, i in self._rows_along(down)]

    @cached_property
    def columns(self) -> int:
        return self._columns_along(self.across)

    @property
    def pixel_bytes(self) -> int:
        return self.depth * CELL_BYTES

    @property
    def column_bytes(self) -> int:
        return round_up(len(self.rows) * self.pixel_bytes, LINE_BYTES)

    @property
    def patch_bytes(self) -> int:
        return self.columns * self.column_bytes

    @property
    def sweeps(self) -> int:
        """Of the block's threads over a patch's columns."""
        return ceil_div(self.columns * self.pixel_bytes // 16, 32 * self.tile.warps)

    @cached_property
    def offsets(self) -> list[int]:
        """Where in a column each of a warp's units starts. A dense cell takes two units."""
        rows = self._rows_along(self.down)
        return [
            rows.index(tap) * self.pixel_bytes + cell * CELL_BYTES
            for cell in range(self.depth // self.tile.splits)
            for tap in sorted(self.down.taps)
            for _ in range(1 if self.tile.is_sparse else 2)
        ]

    @cached_property
    def slides(self) -> list[int]:
        """How many rows of pixels are loaded after each unit."""
        moves = [divmod(b - a, self.pixel_bytes) for a, b in itertools.pairwise(self.offsets)]
        rows = self.tile.rows
        return [move if 0 <= move < rows and not rest else rows for move, rest in moves] + [rows]

    @property
    def chunks(self) -> int:
        return ceil_div(self.geometry.in_channels * self.itemsize, self.pixel_bytes)

    @property
    def stage_count(self) -> int:
        return self.chunks * len(self.across.taps)

    @property
    def stage_units(self) -> int:
        return self.tile.filter_warps * self.tile.splits * len(self.offsets)

    def stage_bytes(self, mask: Irregularity) -> int:
        positions = LINE_BYTES // self.itemsize if self.tile.is_sparse else 0
        notes = round_up(4 * self.stage_units, LINE_BYTES) if any(mask) else 0
        return self.stage_units * self.tile.banks * (VALUES_BYTES + positions) + notes

    def patch_slots(self, stages: int) -> int:
        """As many as any run of `stages` stages reads."""
        phases, count = sorted(phase for phase, _ in self.across.taps), len(self.across.starts)
        patches = [chunk * count + p for chunk in range(min(self.chunks, stages)) for p in phases]
        return max(len(set(patches[first : first + stages])) for first in range(len(phases)))

    def shared_bytes(self, stages: int, mask: Irregularity) -> int:
        weights = min(stages, self.stage_count) * self.stage_bytes(mask)
        return self.patch_slots(stages) * self.patch_bytes + weights


@dataclass(frozen=True, eq=False)
class Plan:
    """What a tile needs at any batch and image size."""

    work: Work
    tile: WarpTile
    target: Target
    mask: Irregularity = Irregularity()  # noqa: RUF009

    @cached_property
    def passes(self) -> list[Pass]:
        tile, work = self.tile, self.work
        return [
            Pass(_turned(geometry) if tile.sideways else geometry, tile, depth, work.in_itemsize)
            for geometry, depth in (
                (work.geometry, tile.depth),
                (work.shortcut, max(2, tile.depth)),
            )
            if geometry
        ]

    @property
    def filter_tiles(self) -> int:
        return ceil_div(self.work.geometry.out_channels, self.tile.filters)

    def seen(self, batch: int, height: int, width: int) -> tuple[int, int, int]:
        """A size as the kernel sees it. Pointwise work is one column, which tiles with no waste."""
        if self.work.is_flat:
            return 1, batch * height * width, 1
        return (batch, width, height) if self.tile.sideways else (batch, height, width)

    def grid(self, size: tuple[int, int, int]) -> Grid:
        batch, *image = self.seen(*size)
        height, width = self.passes[0].geometry.output_size(*image)
        bands = ceil_div(height, self.tile.rows)
        strips = round_up(max(width, self.tile.columns), 2 if self.work.pools else 1)
        tiles = self.filter_tiles * ceil_div(batch * bands * strips, self.tile.strips)
        return Grid(batch, height, width, bands, strips, tiles)

    def shared_bytes(self, stages: int) -> int:
        tile = self.tile
        gathered = (tile.splits - 1) * tile.filters * tile.strips * tile.rows * 4
        return max(gathered, *(own.shared_bytes(stages, self.mask) for own in self.passes))

    @cached_property
    def stages(self) -> int:
        """As many as leave room for the other blocks."""
        useful = min(_MOST_STAGES, 1 + max(own.stage_count for own in self.passes))
        return next((n for n in range(useful, 2, -1) if self._room(n) >= self.tile.blocks), 2)

    @property
    def resident_blocks(self) -> int:
        return min(self.tile.blocks, self._room(self.stages))

    def _room(self, stages: int) -> int:
        """The blocks that a multiprocessor has shared memory for."""
        whole = self.target.shared_memory + RESERVED_SHARED_BYTES
        return whole // (self.shared_bytes(stages) + RESERVED_SHARED_BYTES)

    def fits(self) -> bool:
        """With any mask."""
        tile = self.tile
        worst = Irregularity(tile.is_sparse, tile.is_sparse)
        return (
            tile.blocks * tile.warps <= MOST_WARPS
            and 4 * tile.banks * tile.rows <= _MOST_SUMS
            and not (self.work.pools and tile.rows % 2)
            and all(
                len(own.rows) <= _MOST_PATCH_ROWS
                and len(own.across.taps) <= _MOST_TAPS
                and own.sweeps <= _MOST_SWEEPS
                for own in self.passes
            )
            and replace(self, mask=worst).shared_bytes(2) <= self.target.shared_memory
        )


def _turned(geometry: Geometry) -> Geometry:
    top, bottom, left, right = geometry.padding
    return replace(
        geometry,
        kernel_size=geometry.kernel_size[::-1],
        stride=geometry.stride[::-1],
        padding=(left, right, top, bottom),
        dilation=geometry.dilation[::-1],
    )
