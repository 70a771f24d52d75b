"""What a tile of chain.cu needs of registers and shared memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.ir.regions import ConvChain
from sparsify.kernels.cuda.family import describe
from sparsify.kernels.cuda.finishing import Finish
from sparsify.kernels.cuda.sm90.tiling import (
    MAX_SLOTS,
    SHARED_BYTES,
    SHORT_STAGE,
    Plan,
    Slots,
    Tile,
)
from sparsify.kernels.cuda.work import BLOCK, Work, round_up
from sparsify.kernels.triton.launch import ceil_div

GROUP_PIXELS = 64  # of a warpgroup
REGISTERS = {1: 255, 2: 240, 3: 160}  # of a thread that computes, by the number of warpgroups
COPY_REGISTERS = 24
_RING_BARRIER_BYTES = 16 * MAX_SLOTS


@dataclass(frozen=True)
class ChainTile(Tile):
    """Dense: the warpgroups share out the pixels, and a step is a panel of weights."""

    is_sparse = False

    def __str__(self) -> str:
        turns = ", in turns" if self.is_sparse and self.warpgroups > 1 else ""
        return f"all filters x {self.images}x{self.rows}x{self.columns} pixels{turns}"

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        batch, _, height, width = layer.output_shape
        skipped = super().tiling(layer, mask)[1]
        if self.rows == self.images == 1 and layer.geometry.is_pointwise:
            return ceil_div(layer.output_pixels, self.columns), skipped
        bands = ceil_div(batch, self.images) * ceil_div(height, self.rows)
        return bands * ceil_div(width, self.columns), skipped


@dataclass(frozen=True)
class SparseChainTile(ChainTile):
    """`warpgroups` counts those that take the body's blocks of filters in turns."""

    is_sparse = True


def finishes_of(region: ConvChain) -> tuple[Finish, ...]:
    """Of head, body and tail. The body's stands in for one that is absent."""
    body = Finish.of(region.body, region.shortcut)
    head, tail = (Finish.of(end) if end else body for end in (region.head, region.tail))
    return head, body, tail


@dataclass(frozen=True)
class Links:
    """The layers of a chain, in blocks of 64 filters."""

    work: Work  # from the first layer's input to the body's output
    head_blocks: int
    tail_blocks: int
    vector_rows: int  # how many of finishing.ROWS are read

    @staticmethod
    def of(region: ConvChain) -> "Links":
        finishes, body = finishes_of(region), region.body
        geometry = replace(region.layers[0].geometry, out_channels=body.geometry.out_channels)
        work = replace(describe(finishes[1], body, region.shortcut), geometry=geometry)
        head, tail = (
            ceil_div(end.geometry.out_channels, BLOCK) if end else 0
            for end in (region.head, region.tail)
        )
        has_offsets = any(finish.recipe.has_offsets for finish in finishes)
        rows = 3 + 2 * work.sums_twice + has_offsets if body.formats else 1
        return Links(work, head, tail, rows)

    @property
    def body_blocks(self) -> int:
        return ceil_div(self.work.geometry.out_channels, BLOCK)

    @property
    def held_patches(self) -> int:
        """Those that every block of the body reads."""
        return self.work.shortcut_chunks + (0 if self.head_blocks else self.work.chunks)

    @property
    def chunk_blocks(self) -> int:
        return self.work.chunk_channels // BLOCK

    @property
    def body_panels(self) -> int:
        """Of 64 channels, for each block of the body."""
        return self.head_blocks + self.held_patches * self.chunk_blocks

    @property
    def stage_panels(self) -> int:
        most = max(self.head_blocks * self.chunk_blocks, self.body_panels, self.tail_blocks)
        return min(4 // self.work.in_itemsize, most)


@dataclass(frozen=True, eq=False)
class ChainPlan(Plan):
    """What the dense and the sparse form share."""

    links: Links

    @classmethod
    def of_links(cls, links: Links, tile: Tile) -> Self:
        plan = Plan.of(links.work, tile)
        return cls(links.work, tile, plan.down, plan.across, links)

    @property
    def filter_tiles(self) -> int:
        return 1

    @property
    def weight_rings(self) -> int:
        raise NotImplementedError

    @property
    def weight_slot_bytes(self) -> int:
        raise NotImplementedError

    @property
    def blank_patches(self) -> int:
        """Slots of the ring of patches that each tile takes for the head's results."""
        return 0

    def shared_bytes(self, slots: Slots) -> int:
        """Products read past a patch's slot, for pixels that are dropped: the results follow it."""
        return (
            slots.patches * self.patch_slot_bytes
            + slots.results * self.result_block_bytes
            + slots.weights * self.weight_rings * self.weight_slot_bytes
            + (3 + self.weight_rings) * _RING_BARRIER_BYTES
        )

    @property
    def _holds_its_sums(self) -> bool:
        return True

    def fits(self) -> bool:
        return super().fits() and self.smallest_slots.patches <= MAX_SLOTS

    @cached_property
    def slots(self) -> Slots:
        """Spends the spare memory on whichever ring is furthest from what it could use."""
        held = self.links.held_patches + self.blank_patches
        tile_patches = self.block_patches + self.blank_patches
        patches = min(MAX_SLOTS, 2 * tile_patches, 2 * held + 2 * self.patches)
        wanted = {"patches": patches, "weights": MAX_SLOTS, "results": MAX_SLOTS}
        # Late weights cost a wide dense stack 4 to 15%, so their ring grows twice as fast there.
        is_heavy = not self.tile.is_sparse and self.links.body_blocks >= 8
        paces = wanted | {"weights": 2 * MAX_SLOTS if is_heavy else MAX_SLOTS}
        slots = self.smallest_slots
        while wanted:
            ring = min(wanted, key=lambda ring: getattr(slots, ring) / paces[ring])
            deeper = replace(slots, **{ring: getattr(slots, ring) + 1})
            if getattr(deeper, ring) > wanted[ring] or self.shared_bytes(deeper) > SHARED_BYTES:
                del wanted[ring]
            else:
                slots = deeper
        return slots


class DensePlan(ChainPlan):
    @property
    def weight_rings(self) -> int:
        return 1

    @property
    def weight_slot_bytes(self) -> int:
        return self.tile.stage_steps * BLOCK * BLOCK * self.work.in_itemsize

    @cached_property
    def result_block_bytes(self) -> int:
        pixels = max(self.tile.rows * self.row_pixels, self.tile.warpgroups * GROUP_PIXELS)
        return round_up(pixels * BLOCK * self.work.out_itemsize, 1024)

    def shared_bytes(self, slots: Slots) -> int:
        links = self.links
        filters = BLOCK * (links.head_blocks + links.body_blocks + links.tail_blocks)
        vectors = 4 * links.vector_rows * filters if self.work.has_bytes else 0
        return super().shared_bytes(slots) + vectors

    @property
    def smallest_slots(self) -> Slots:
        return Slots(self.links.held_patches + 1 + (self.links.held_patches == 0), 3, 2)

    @property
    def _spare_blocks(self) -> int:
        """How many more blocks of 64 rounded channels a thread's registers could hold."""
        sums = 32 * (self.links.tail_blocks + self.work.sums_twice)
        spare = REGISTERS[self.tile.warpgroups] - sums - 80
        return spare // (8 * self.work.in_itemsize) - self.links.head_blocks

    @property
    def lags(self) -> bool:
        """It hides epilogues where other warpgroups do not, but holds stages for longer."""
        has_room = self._spare_blocks > 0 and self.slots.weights > 4
        return has_room and self.links.tail_blocks > 0 and self.tile.warpgroups < 3

    @property
    def loaded_patches(self) -> int:
        """Those of the held ones that move into registers."""
        room = (self._spare_blocks - self.lags) // self.links.chunk_blocks
        return min(self.links.held_patches, room)

    def fits(self) -> bool:
        return (
            super().fits()
            and self.tile.pixels <= GROUP_PIXELS * self.tile.warpgroups
            and self.tile.stage_steps == self.links.stage_panels
            and self._spare_blocks >= 0
            and 32 * self.links.head_blocks + 80 <= REGISTERS[self.tile.warpgroups]
        )


class SparsePlan(ChainPlan):
    @property
    def end_groups(self) -> int:
        """The warpgroups that share out the head's filters, and the tail's."""
        return min(2, max(self.links.head_blocks, self.links.tail_blocks))

    @property
    def weight_rings(self) -> int:
        return self.tile.warpgroups + self.end_groups

    @property
    def weight_slot_bytes(self) -> int:
        return self.stage_bytes

    @property
    def blank_patches(self) -> int:
        return self.links.head_blocks

    @property
    def smallest_slots(self) -> Slots:
        held = self.blank_patches + self.links.held_patches
        return Slots(max(2, held), 2, 2)

    @property
    def tail_slots(self) -> int:
        """The blocks of the body that the tail reads at once, to fill its stages."""
        fills = self.tile.stage_steps >= 2 * self.work.in_itemsize
        return 2 if fills and self.slots.results >= 4 and self.links.body_blocks % 2 == 0 else 1

    @property
    def _launch_registers(self) -> int:
        """Of every thread, those of two warpgroups that copy included."""
        return 512 // (2 + self.weight_rings) // 8 * 8

    @property
    def first_pixels(self) -> int:
        """A second product takes the rest, since each must fit the registers of the launch."""
        is_whole = self.pixels // 2 + 27 <= self._launch_registers
        return self.pixels if is_whole else round_up(self.pixels // 2, 16)

    @property
    def registers(self) -> tuple[int, int] | None:
        """Of a thread of the body and of one of the ends, if there are enough for their sums."""
        bodies, ends, sums = self.tile.warpgroups, self.end_groups, round_up(self.pixels // 2, 8)
        total = self._launch_registers * (2 + bodies + ends) - 2 * COPY_REGISTERS
        blocks = ceil_div(max(self.links.head_blocks, self.links.tail_blocks), ends)
        others = 26 + 3 * max(2, self.position_words)
        body, end = round_up(sums + max(40, others), 8), round_up(blocks * sums + others, 8)
        spare = (total - bodies * body - ends * end) // (bodies + ends) // 8 * 8
        return (body + spare, end + spare) if spare >= 0 and end + spare < 256 else None

    def fits(self) -> bool:
        # The zeros that follow a patch must outlast the head's results.
        written = self.pixels * BLOCK * self.work.in_itemsize
        return (
            super().fits()
            and (written <= self.patch_bytes or not self.across.halo)
            and self.tile.warpgroups <= min(2, self.links.body_blocks)
            and self.tile.stage_steps <= SHORT_STAGE
            and self.registers is not None
        )
