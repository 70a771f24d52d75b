"""How a tile of the output maps to patches of the input, and those to shared memory.

A patch is a box of pixels by a chunk of channels, stored as [row][column][image][channel]. The taps
that fall on the same phase of the stride share one patch: each is only an offset into it. A tile's
results have the patch's pitch, so the few columns past its width are computed and dropped.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.hardware import FEATURES
from sparsify.ir.layer import Layer
from sparsify.kernels.contract import Config, optional
from sparsify.kernels.cuda.cells import empty_share
from sparsify.kernels.cuda.work import BLOCK, CELL_BYTES, Axis, Work, round_up
from sparsify.kernels.layouts import NHWC, Layout
from sparsify.kernels.triton.launch import ceil_div

PIXEL_BYTES = 2 * BLOCK
HEADER_BYTES, POSITIONS_BYTES = 128, 512
SHORT_STAGE, LONG_STAGE = 6, 18  # steps
MAX_SLOTS = 8
MAX_PATCHES = 16  # along one axis
MAX_PIXELS = 256  # of one instruction
MAX_PIXELS_TWICE = 176  # where registers hold two sums for each
MAX_BOX = 256
MAX_STRIDE = 8
SHARED_BYTES = FEATURES[90].shared_memory
BARRIER_BYTES = 4 * 16 * MAX_SLOTS
_MOST_PROCESSORS = 132
_STEPS_FOR_A_ROW = 5  # of the next tile, which hide a paced store
_MOST_KEPT_FILTER_TILES = 4  # the grid is then a multiple of them, which may leave processors idle


@dataclass(frozen=True)
class Tile(Config):
    """For the sparse tensor cores. Saved files name these fields."""

    rows: int
    columns: int
    images: int
    pitch: int  # columns of a patch
    warpgroups: int
    stage_steps: int
    shares_rows: bool = True  # false where dilation spreads the taps too far for one patch
    shares_columns: bool = True
    overlap: bool = True  # starts while the previous kernel ends
    teams: int = optional(1)  # warpgroups that take tiles in turns; then there is one to a tile

    is_sparse = True
    splits = 0

    @property
    def layout(self) -> Layout:
        return NHWC

    def __str__(self) -> str:
        pixels = f"{self.images}x{self.rows}x{self.columns} pixels"
        notes = ("" if self.overlap else ", no overlap") + (", in turns" if self.teams > 1 else "")
        return f"{BLOCK * self.warpgroups} filters x {pixels}{notes}"

    @property
    def pixels(self) -> int:
        return round_up(((self.rows - 1) * self.pitch + self.columns) * self.images, 8)

    @property
    def kind(self) -> tuple[int, int, int]:
        """How it shares out its work."""
        return self.warpgroups, self.teams, self.splits

    @property
    def shares(self) -> int:
        return max(1, self.splits)

    @property
    def step_bytes(self) -> int:
        return BLOCK * CELL_BYTES // (2 if self.is_sparse else 1)

    @classmethod
    def validated(cls, work: Work, saved: Any, most_warpgroups: int = 2) -> Self:
        """Whether it fits the chip is for its `Plan` to say."""
        sides = dict.fromkeys(("rows", "columns", "images", "pitch"), range(1, MAX_BOX + 1))
        tile = cls.from_dict(
            saved,
            **sides,
            warpgroups=range(1, most_warpgroups + 1),
            stage_steps=range(1, LONG_STAGE + 1),
            teams=(1, 2),
            splits=(0, 1, 2, 4, 8),
        )
        ways_to_share = [tile.warpgroups > 1, tile.teams > 1, tile.splits > 0].count(True)
        is_a_row = (tile.rows, tile.images, tile.pitch, tile.columns % 16) == (
            1,
            1,
            tile.columns,
            0,
        )
        if ways_to_share > 1 or tile.columns > tile.pitch or (work.is_flat and not is_a_row):
            raise Refusal(f"the saved tile of {tile} does not suit this layer")
        return tile

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        """How many tiles are launched, and the share of the weight's cells that is skipped."""
        tiles = Plan.of(Work(layer.geometry), self).tiles(layer.input_size) * self.shares
        width = CELL_BYTES // layer.dtype.itemsize
        return tiles, empty_share(mask, width) if self.is_sparse else 0.0


@dataclass(frozen=True)
class DenseTile(Tile):
    """With two teams or any splits, there is one warpgroup to a tile."""

    teams: int = 1
    splits: int = 0  # if not 0, each tile gets this many blocks of its own, which share channels

    is_sparse = False

    def __str__(self) -> str:
        split = f", split {self.splits} ways" if self.splits > 1 else ", a block each"
        return super().__str__() + split * (self.splits > 0)


@dataclass(frozen=True)
class Slots:
    """The depth of each ring of buffers."""

    patches: int
    weights: int
    results: int


@dataclass(frozen=True, eq=False)
class Plan:
    """What a tile needs at any batch and image size."""

    work: Work
    tile: Tile
    down: Axis
    across: Axis
    stages: int = field(default=0, kw_only=True)  # of a tile, once known, if all take as many

    @staticmethod
    def of(work: Work, tile: Tile) -> "Plan":
        down = Axis.of(work.geometry, 0, tile.shares_rows)
        return Plan(work, tile, down, Axis.of(work.geometry, 1, tile.shares_columns))

    @property
    def filter_tiles(self) -> int:
        return ceil_div(self.work.geometry.out_channels, BLOCK * self.tile.warpgroups)

    def tiles(self, size: tuple[int, int, int]) -> int:
        batch, height, width = self.work.tiled_size(*size)
        out_height, out_width = self.work.geometry.output_size(height, width)
        places = ceil_div(batch, self.tile.images) * ceil_div(out_height, self.tile.rows)
        return self.filter_tiles * places * ceil_div(out_width, self.columns_at(width, out_width))

    @property
    def block_patches(self) -> int:
        """The most that a block loads for one tile."""
        work, shares = self.work, self.tile.shares
        return ceil_div(work.chunks, shares) * self.patches + ceil_div(work.shortcut_chunks, shares)

    @property
    def patches(self) -> int:
        """For each chunk of channels."""
        return len(self.down.starts) * len(self.across.starts)

    def taps(self) -> list[tuple[int, int]]:
        """Each tap's patch, and its offset there in pixels, in the weight's order."""
        tile, patches_across = self.tile, len(self.across.starts)
        return [
            (patch_row * patches_across + patch_column, (down * tile.pitch + across) * tile.images)
            for patch_row, down in self.down.taps
            for patch_column, across in self.across.taps
        ]

    @property
    def patch_rows(self) -> int:
        return self.tile.rows + self.down.halo

    @property
    def pixels(self) -> int:
        """Products of integers have fewer widths."""
        return round_up(self.tile.pixels, 16 if self.work.has_bytes else 8)

    @property
    def pixel_bytes(self) -> int:
        """In a patch."""
        return self.work.chunk_cells * CELL_BYTES

    @property
    def step_parts(self) -> int:
        """The products in a dense step. Narrow inputs fill only the first."""
        is_narrow = self.work.widest_input <= self.work.cell_channels // 2
        return 1 if is_narrow and not self.tile.is_sparse else 2

    @property
    def row_pixels(self) -> int:
        return self.tile.pitch * self.tile.images

    @property
    def row_bytes(self) -> int:
        return self.row_pixels * self.pixel_bytes

    @property
    def position_words(self) -> int:
        """Of a thread, in a stage: two 16-bit steps share a word."""
        return ceil_div(self.tile.stage_steps, self.work.in_itemsize) if self.tile.is_sparse else 0

    @property
    def values_start(self) -> int:
        return HEADER_BYTES + self.position_words * POSITIONS_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.values_start + self.tile.stage_steps * self.tile.step_bytes

    @property
    def patch_bytes(self) -> int:
        return self.patch_rows * self.row_bytes

    @cached_property
    def patch_slot_bytes(self) -> int:
        read = self.down.halo * self.row_pixels + self.across.halo * self.tile.images + self.pixels
        return round_up(max(self.patch_bytes, read * self.pixel_bytes), 1024)

    def _block_bytes(self, itemsize: int) -> int:
        return round_up(max(self.tile.rows * self.row_pixels, self.pixels) * BLOCK * itemsize, 1024)

    @property
    def residual_start(self) -> int:
        """In a block of results. These replace the residual, if they are as wide."""
        work = self.work
        is_apart = work.has_residual and work.addend_itemsize != work.out_itemsize
        return self._block_bytes(work.out_itemsize) if is_apart else 0

    @cached_property
    def result_block_bytes(self) -> int:
        if splits := self.tile.splits:  # partial sums, in 32 bits
            return (splits > 1) * round_up(self.pixels, 8 * splits) * 4 * BLOCK
        last = self.work.addend_itemsize if self.residual_start else self.work.out_itemsize
        return self.residual_start + self._block_bytes(last)

    def shared_bytes(self, slots: Slots) -> int:
        each = slots.weights * self.stage_bytes + slots.results * self.result_block_bytes
        return slots.patches * self.patch_slot_bytes + self.tile.warpgroups * each + BARRIER_BYTES

    @property
    def smallest_slots(self) -> Slots:
        """Brief uses need a third slot, for loads to run far enough ahead."""
        if self.tile.splits:
            return Slots(min(2, self._useful_slots.patches), min(2, self._useful_slots.weights), 1)
        brief_patches = len(self.down.taps) * len(self.across.taps) < 4 * self.patches
        brief_stages = self.tile.stage_steps <= SHORT_STAGE
        return Slots(2 + brief_patches, 2 + brief_stages, 1 + self.work.has_residual)

    @cached_property
    def _useful_slots(self) -> Slots:
        """A block with one tile takes only what it fills, to leave room for the next kernel."""
        if not self.tile.splits:
            return Slots(MAX_SLOTS, MAX_SLOTS, 3 + self.work.has_residual)
        patch_steps = self.work.chunk_cells * (self.down.halo + 1) * (self.across.halo + 1)
        stages = self.block_patches * ceil_div(patch_steps, self.tile.stage_steps)
        return Slots(min(self.block_patches, MAX_SLOTS), min(stages, MAX_SLOTS), 1)

    @property
    def _holds_its_sums(self) -> bool:
        most = {0: MAX_PIXELS_TWICE, 1: 64}.get(self.tile.splits, 0)
        return not self.work.sums_twice or self.pixels <= most

    def fits(self) -> bool:
        tile, work = self.tile, self.work
        box = [tile.pitch * self.across.stride, self.patch_rows * self.down.stride, tile.images]
        if work.shortcut:
            box += [tile.rows * work.shortcut.stride[0], tile.pitch * work.shortcut.stride[1]]
        if work.pools and (tile.splits or tile.rows % 2 or self._abreast_columns < 2):
            return False
        # Results may leave a row at a time, and a copy must start at a multiple of 128 bytes.
        if work.out_itemsize == 1 and self.row_pixels % 2 and tile.rows > 1 and not tile.splits:
            return False
        return (
            tile.pixels <= MAX_PIXELS
            and self._holds_its_sums
            and tile.pitch > self.across.halo
            and tile.splits <= work.chunks
            and max(box) <= MAX_BOX
            and max(len(self.down.starts), len(self.across.starts)) <= MAX_PATCHES
            and self.shared_bytes(self.smallest_slots) <= SHARED_BYTES
        )

    @cached_property
    def keeps_weights(self) -> bool:
        """Each block stays with its filters, and each slot with its stage, which loads once."""
        if not self.stages or self.tile.splits or self.filter_tiles > _MOST_KEPT_FILTER_TILES:
            return False
        if self.work.geometry.is_pointwise and self.stages > 2:  # brief patches need the room
            return False
        slots = self._kept_slots
        return slots.weights <= MAX_SLOTS and self.shared_bytes(slots) <= SHARED_BYTES

    @property
    def _kept_slots(self) -> Slots:
        return replace(self.smallest_slots, weights=round_up(2, self.stages))

    @cached_property
    def slots(self) -> Slots:
        """Spends the spare memory on whichever ring looks the fewest steps ahead."""
        work, slots, most = self.work, self.smallest_slots, self._useful_slots
        if self.keeps_weights:
            slots, most = self._kept_slots, replace(most, weights=0)
        patch_steps = work.chunk_cells * len(self.down.taps) * len(self.across.taps) / self.patches
        # For each ring: the steps of a slot, and how many slots are always in use.
        rings = {
            "patches": (patch_steps, 1.0),
            "weights": (min(self.tile.stage_steps, patch_steps), 1.0),
            "results": (work.cells, 0.4 + work.has_residual),
        }
        while rings:
            ring = min(rings, key=lambda r: (getattr(slots, r) - rings[r][1]) * rings[r][0])
            deeper = replace(slots, **{ring: getattr(slots, ring) + 1})
            is_useful = getattr(deeper, ring) <= getattr(most, ring)
            if is_useful and self.shared_bytes(deeper) <= SHARED_BYTES:
                slots = deeper
            else:
                del rings[ring]
        return slots

    def paces_stores(self, size: tuple[int, int, int]) -> bool:
        """A whole tile's store would hold up the next one's loads, so long tiles go row by row."""
        work, tile = self.work, self.tile
        is_long = work.cells >= _STEPS_FOR_A_ROW * tile.rows and not work.has_residual
        return is_long and tile.rows > 1 and not tile.splits and self.tiles(size) > _MOST_PROCESSORS

    @property
    def has_spare_results(self) -> bool:
        """Otherwise an epilogue waits until the one before has been stored."""
        least = self.smallest_slots
        return self.shared_bytes(replace(least, results=least.results + 1)) <= SHARED_BYTES

    def storing_cycles(self, size: tuple[int, int, int]) -> float:
        """A rough time for one thread to store a tile, and to fetch the next one's residual."""
        work, tile = self.work, self.tile
        _, height, width = work.tiled_size(*size)
        out_width = work.geometry.output_size(height, width)[1]
        boxes = 1 if self.columns_at(width, out_width) >= out_width else tile.rows
        moving = self.pixels * work.out_itemsize * (1 + 0.75 * work.has_residual)
        return 700 + tile.warpgroups * (
            100 * (boxes * work.keeps_unpooled + work.has_residual) + moving
        )

    def columns_at(self, width: int, out_width: int) -> int:
        """The output columns of one tile, for images of this width."""
        tile = self.tile
        if out_width <= tile.columns and self.across.fits_one_patch(width, out_width, tile.pitch):
            return out_width
        return self._abreast_columns

    @property
    def _abreast_columns(self) -> int:
        columns = min(self.tile.columns, self.tile.pitch - self.across.halo)
        return columns - columns % 2 * self.work.pools
