"""What a tile of chain.cu needs of registers and shared memory."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.ir.regions import ConvChain
from sparsify.kernels.cuda.sm90.tiling import (
    BARRIER_BYTES,
    MAX_SLOTS,
    PIXEL_BYTES,
    SHARED_BYTES,
    Plan,
    Slots,
    Tile,
)
from sparsify.kernels.cuda.work import BLOCK, Work, round_up
from sparsify.kernels.triton.launch import ceil_div

PANEL_BYTES = BLOCK * PIXEL_BYTES
GROUP_PIXELS = 64  # of a warpgroup
REGISTERS = {1: 255, 2: 240, 3: 160}  # of a thread that computes, by the number of warpgroups
BLOCK_REGISTERS = 16  # that hold 64 rounded channels; sums take twice as many


def chain_registers(head_blocks: int, tail_blocks: int) -> int:
    """The fewest that a thread needs."""
    return BLOCK_REGISTERS * (head_blocks + 2 * tail_blocks) + 80


@dataclass(frozen=True)
class ChainTile(Tile):
    """Here the warpgroups share out the pixels, and a step is a panel of weights."""

    is_sparse = False

    def __str__(self) -> str:
        return f"all filters x {self.images}x{self.rows}x{self.columns} pixels"

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        batch, _, height, width = layer.output_shape
        if self.rows == self.images == 1 and layer.geometry.is_pointwise:
            return ceil_div(layer.output_pixels, self.columns), 0.0
        bands = ceil_div(batch, self.images) * ceil_div(height, self.rows)
        return bands * ceil_div(width, self.columns), 0.0


@dataclass(frozen=True)
class Links:
    """The layers of a chain, in blocks of 64 filters."""

    work: Work  # from the first layer's input to the body's output
    head_blocks: int
    tail_blocks: int

    @staticmethod
    def of(region: ConvChain) -> "Links":
        body, shortcut = region.body, region.shortcut
        geometry = replace(region.layers[0].geometry, out_channels=body.geometry.out_channels)
        has_residual = body.has_residual and not shortcut
        work = Work(geometry, has_residual, shortcut.geometry if shortcut else None)
        ends = (region.head, region.tail)
        return Links(
            work, *[ceil_div(end.geometry.out_channels, BLOCK) if end else 0 for end in ends]
        )

    @property
    def body_blocks(self) -> int:
        return ceil_div(self.work.geometry.out_channels, BLOCK)

    @property
    def held_patches(self) -> int:
        """Those that every block of the body reads."""
        return self.work.shortcut_chunks + (0 if self.head_blocks else self.work.chunks)

    @property
    def stage_panels(self) -> int:
        return min(2, max(self.head_blocks + self.held_patches, self.tail_blocks))


@dataclass(frozen=True, eq=False)
class ChainPlan(Plan):
    links: Links

    @staticmethod
    def of_links(links: Links, tile: Tile) -> "ChainPlan":
        plan = Plan.of(links.work, tile)
        return ChainPlan(links.work, tile, plan.down, plan.across, links)

    @property
    def filter_tiles(self) -> int:
        return 1

    @cached_property
    def result_block_bytes(self) -> int:
        written = self.tile.warpgroups * GROUP_PIXELS * PIXEL_BYTES
        return round_up(max(self.tile.rows * self.row_bytes, written), 1024)

    def shared_bytes(self, slots: Slots) -> int:
        """Products read past a patch's slot, for pixels that are dropped: the results follow it."""
        patches, results = (
            slots.patches * self.patch_slot_bytes,
            slots.results * self.result_block_bytes,
        )
        return (
            patches + results + slots.weights * self.tile.stage_steps * PANEL_BYTES + BARRIER_BYTES
        )

    @property
    def smallest_slots(self) -> Slots:
        return Slots(self.links.held_patches + 1 + (self.links.held_patches == 0), 3, 2)

    def fits(self) -> bool:
        return (
            super().fits()
            and self.tile.pixels <= GROUP_PIXELS * self.tile.warpgroups
            and chain_registers(self.links.head_blocks, self.links.tail_blocks)
            <= REGISTERS[self.tile.warpgroups]
            and self.smallest_slots.patches <= MAX_SLOTS
        )

    @cached_property
    def slots(self) -> Slots:
        """Spends the spare memory on whichever ring is furthest from what it could use."""
        patches = min(
            MAX_SLOTS, 2 * self.block_patches, self.links.held_patches * 2 + 2 * self.patches
        )
        wanted = {"patches": patches, "weights": MAX_SLOTS, "results": MAX_SLOTS}
        slots = self.smallest_slots
        while wanted:
            ring = min(wanted, key=lambda ring: getattr(slots, ring) / wanted[ring])
            deeper = replace(slots, **{ring: getattr(slots, ring) + 1})
            if getattr(deeper, ring) > wanted[ring] or self.shared_bytes(deeper) > SHARED_BYTES:
                del wanted[ring]
            else:
                slots = deeper
        return slots
