"""How a tile of the output maps to patches of the input, and those to shared memory.

A patch is a box of pixels by 64 channels, stored as [row][column][image][channel]. The taps that
fall on the same phase of the stride share one patch: each is only an offset into it. A tile's
results have the patch's pitch, so the few columns past its width are computed and dropped.
"""

from dataclasses import dataclass
from functools import cached_property

from sparsify.kernels.contract import Config
from sparsify.kernels.gpu.launch import ceil_div
from sparsify.kernels.layer import Geometry
from sparsify.kernels.layouts import NHWC, Layout

BLOCK = 64  # filters of a warpgroup, and channels of a patch
PIXEL_BYTES = 2 * BLOCK
HEADER_BYTES, POSITIONS_BYTES, VALUES_BYTES = 128, 512, 2048
SHORT_STAGE, LONG_STAGE = 6, 18  # steps
MAX_SLOTS = 8
MAX_PATCHES = 16  # along one axis
MAX_PIXELS = 256  # of one instruction
MAX_BOX = 256
MAX_STRIDE = 8
SHARED_BYTES = 232448  # on every sm_90 chip
_BARRIER_BYTES = 4 * 16 * MAX_SLOTS


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


@dataclass(frozen=True)
class Tile(Config):
    rows: int
    columns: int
    images: int
    pitch: int  # columns of a patch
    warpgroups: int
    stage_steps: int
    shares_rows: bool = True  # false where dilation spreads the taps too far for one patch
    shares_columns: bool = True
    overlap: bool = True  # starts while the previous kernel ends

    @property
    def layout(self) -> Layout:
        return NHWC

    def __str__(self) -> str:
        pixels = f"{self.images}x{self.rows}x{self.columns} pixels"
        return f"{BLOCK * self.warpgroups} filters x {pixels}" + (
            "" if self.overlap else ", no overlap"
        )

    @property
    def pixels(self) -> int:
        return round_up(((self.rows - 1) * self.pitch + self.columns) * self.images, 8)

    @property
    def values_start(self) -> int:
        return HEADER_BYTES + ceil_div(self.stage_steps, 2) * POSITIONS_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.values_start + self.stage_steps * VALUES_BYTES


@dataclass(frozen=True)
class Axis:
    """Output `i` reads, for a tap (patch, shift), input `starts[patch] + (i + shift) * stride`."""

    stride: int
    starts: tuple[int, ...]
    taps: tuple[tuple[int, int], ...]

    @staticmethod
    def of(geometry: Geometry, axis: int, shared: bool) -> "Axis":
        stride, padding = geometry.stride[axis], geometry.padding[2 * axis]
        reaches = [tap * geometry.dilation[axis] for tap in range(geometry.kernel_size[axis])]
        firsts = [
            min(other for other in reaches if (other - reach) % stride == 0) if shared else reach
            for reach in reaches
        ]
        starts = sorted(set(firsts))
        taps = tuple(
            (starts.index(first), (reach - first) // stride)
            for reach, first in zip(reaches, firsts, strict=True)
        )
        return Axis(stride, tuple(start - padding for start in starts), taps)

    @cached_property
    def halo(self) -> int:
        return max(shift for _, shift in self.taps)

    def fits_one_patch(self, inputs: int, outputs: int, pitch: int) -> bool:
        """Reads past the pitch land on the next row, which is right where both are padding."""
        return (
            self.halo < pitch
            and outputs <= pitch
            and all(
                self.starts[patch] + place * self.stride >= inputs
                and self.starts[patch] + (place - pitch) * self.stride < 0
                for patch, shift in self.taps
                for place in range(pitch, outputs + shift)
            )
        )


@dataclass(frozen=True)
class Slots:
    """The depth of each ring of buffers."""

    patches: int
    weights: int
    results: int


@dataclass(frozen=True, eq=False)
class Plan:
    """What a tile needs at any batch and image size."""

    geometry: Geometry
    tile: Tile
    has_residual: bool
    down: Axis
    across: Axis

    @staticmethod
    def of(geometry: Geometry, tile: Tile, has_residual: bool) -> "Plan":
        down = Axis.of(geometry, 0, tile.shares_rows)
        return Plan(geometry, tile, has_residual, down, Axis.of(geometry, 1, tile.shares_columns))

    @property
    def filter_tiles(self) -> int:
        return ceil_div(self.geometry.out_channels, BLOCK * self.tile.warpgroups)

    @property
    def patches(self) -> int:
        """For each 64 channels."""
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
    def row_bytes(self) -> int:
        return self.tile.pitch * self.tile.images * PIXEL_BYTES

    @property
    def patch_bytes(self) -> int:
        return self.patch_rows * self.row_bytes

    @cached_property
    def patch_slot_bytes(self) -> int:
        read = self.across.halo * self.tile.images + self.tile.pixels
        return round_up(
            max(self.patch_bytes, self.down.halo * self.row_bytes + read * PIXEL_BYTES), 1024
        )

    @cached_property
    def result_block_bytes(self) -> int:
        return round_up(max(self.tile.rows * self.row_bytes, self.tile.pixels * PIXEL_BYTES), 1024)

    def shared_bytes(self, slots: Slots) -> int:
        each = slots.weights * self.tile.stage_bytes + slots.results * self.result_block_bytes
        return slots.patches * self.patch_slot_bytes + self.tile.warpgroups * each + _BARRIER_BYTES

    @property
    def smallest_slots(self) -> Slots:
        """Brief uses need a third slot, for loads to run far enough ahead."""
        brief_patches = len(self.down.taps) * len(self.across.taps) < 4 * self.patches
        brief_stages = self.tile.stage_steps <= SHORT_STAGE
        return Slots(2 + brief_patches, 2 + brief_stages, 1 + self.has_residual)

    def fits(self) -> bool:
        tile = self.tile
        box = (tile.pitch * self.across.stride, self.patch_rows * self.down.stride, tile.images)
        return (
            tile.pixels <= MAX_PIXELS
            and tile.pitch > self.across.halo
            and max(box) <= MAX_BOX
            and max(len(self.down.starts), len(self.across.starts)) <= MAX_PATCHES
            and self.shared_bytes(self.smallest_slots) <= SHARED_BYTES
        )

    @cached_property
    def slots(self) -> Slots:
        """Spends the spare memory on whichever ring looks fewer steps ahead."""
        patch_steps = 2 * len(self.down.taps) * len(self.across.taps) / self.patches
        stage_steps = min(self.tile.stage_steps, patch_steps)
        slots = self.smallest_slots
        while True:
            options = [
                Slots(slots.patches + 1, slots.weights, slots.results),
                Slots(slots.patches, slots.weights + 1, slots.results),
            ]
            if (slots.patches - 1) * patch_steps > (slots.weights - 1) * stage_steps:
                options.reverse()
            options = [
                option
                for option in options
                if max(option.patches, option.weights) <= MAX_SLOTS
                and self.shared_bytes(option) <= SHARED_BYTES
            ]
            if not options:
                return slots
            slots = options[0]

    def columns_at(self, width: int, out_width: int) -> int:
        """The output columns of one tile, for images of this width."""
        tile = self.tile
        if out_width <= tile.columns and self.across.fits_one_patch(width, out_width, tile.pitch):
            return out_width
        return min(tile.columns, tile.pitch - self.across.halo)


def tiled_size(geometry: Geometry, batch: int, height: int, width: int) -> tuple[int, int, int]:
    """A pointwise layer sees its whole input as one row, which tiles with no waste."""
    return (1, 1, batch * height * width) if geometry.is_pointwise else (batch, height, width)
