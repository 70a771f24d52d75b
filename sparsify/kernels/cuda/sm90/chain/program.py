"""One compiled variant of chain.cu. No size of the image or the batch is part of it."""

from dataclasses import dataclass

from sparsify.ir.regions import ConvChain
from sparsify.kernels.cuda.finishing import BYTES, Recipe
from sparsify.kernels.cuda.program import read_source
from sparsify.kernels.cuda.sm90.chain.tiling import (
    COPY_REGISTERS,
    REGISTERS,
    ChainPlan,
    DensePlan,
    SparsePlan,
    finishes_of,
)
from sparsify.kernels.cuda.sm90.program import HopperProgram, product_macros
from sparsify.kernels.cuda.work import BLOCK


@dataclass(frozen=True)
class Variant(HopperProgram):
    is_sparse: bool
    recipes: tuple[Recipe, ...]  # of head, body and tail
    inputs: tuple[str, ...]  # the types that head, body and shortcut read
    sizes: tuple[tuple[str, int], ...]  # by their names in the source

    @staticmethod
    def of(region: ConvChain, plan: ChainPlan) -> "Variant":
        sizes = {
            "SPLITS": 0,
            "INTEGERS": int(plan.work.has_bytes),
            "VECTOR_ROWS": plan.links.vector_rows,
            "CHUNK_BLOCKS": plan.links.chunk_blocks,
            "HEAD_BLOCKS": plan.links.head_blocks,
            "HELD_PATCHES": plan.links.held_patches,
            "TAIL_BLOCKS": plan.links.tail_blocks,
            "BLANK_PATCHES": plan.blank_patches,
            "WEIGHT_RINGS": plan.weight_rings,
            "WEIGHT_SLOT_BYTES": plan.weight_slot_bytes,
        }
        if isinstance(plan, SparsePlan):
            sizes |= _sparse_sizes(plan)
        elif isinstance(plan, DensePlan):
            sizes |= _dense_sizes(plan)
        finishes, readers = finishes_of(region), (region.head, region.body, region.shortcut)
        return Variant(
            "sparse_chain" if plan.tile.is_sparse else "chain",
            finishes[1].element,
            plan.tile.is_sparse,
            tuple(finish.recipe for finish in finishes),
            tuple(BYTES.get((layer or region.body).in_dtype, "half") for layer in readers),
            tuple(sizes.items()),
        )

    def __getitem__(self, name: str) -> int:
        return dict(self.sizes)[name]

    def macros(self) -> dict[str, object]:
        is_integer = bool(self["INTEGERS"])
        widths = {"": BLOCK, "WIDE_": 2 * BLOCK}
        if self.is_sparse:
            widths = {"": self["FIRST_PIXELS"], "REST_": self["PIXELS"] - self["FIRST_PIXELS"]}
        products: dict[str, object] = {}
        for prefix, width in widths.items():
            if width:
                depth = 16 << self.is_sparse + is_integer
                products |= product_macros(width, depth, prefix, is_integer)
        recipes = zip(("HEAD", "BODY", "TAIL"), self.recipes, strict=True)
        inputs = zip(("HEAD", "BODY", "SHORTCUT"), self.inputs, strict=True)
        return {
            **products,
            **{f"{layer}_RECIPE": recipe for layer, recipe in recipes},
            **{f"{layer}_INPUT": f"Type::{name}" for layer, name in inputs},
            **dict(self.sizes),
        }

    def template(self) -> str:
        shared = ["rings.cu", "steps.cu"] if self.is_sparse else ["rings.cu"]
        own = ["chain/chain.cu", "chain/sparse.cu" if self.is_sparse else "chain/dense.cu"]
        sources = [read_source("sparsify.kernels.cuda.sm90", name) for name in shared + own]
        return super().template() + "".join(sources)


def _dense_sizes(plan: DensePlan) -> dict[str, int]:
    groups = plan.tile.warpgroups
    return {
        "THREADS": 128 * (1 + groups),
        "WARPGROUPS": groups,
        "REGISTERS": REGISTERS[groups],
        "COPY_REGISTERS": 32 if groups == 3 else COPY_REGISTERS,
        "PATCH_READERS": 4 * groups,
        "RESULT_READERS": 1,
        "RESULT_WRITERS": 128 * groups,
        "STAGE_PANELS": plan.tile.stage_steps,
        "LAGS": int(plan.lags),
        "SHORTCUT_PATCHES": plan.work.shortcut_chunks,
        "LOADED_PATCHES": plan.loaded_patches,
    }


def _sparse_sizes(plan: SparsePlan) -> dict[str, int]:
    assert plan.registers
    bodies, groups = plan.tile.warpgroups, plan.weight_rings
    return {
        "THREADS": 128 * (2 + groups),
        "WARPGROUPS": groups,
        "BODY_GROUPS": bodies,
        "BODY_REGISTERS": plan.registers[0],
        "END_REGISTERS": plan.registers[1],
        "COPY_REGISTERS": COPY_REGISTERS,
        "PATCH_READERS": 4 * (groups if plan.links.head_blocks else bodies),
        "RESULT_READERS": 4 * (groups if plan.links.tail_blocks else bodies) + 1,
        "RESULT_WRITERS": 128,
        "SPARSE": 1,
        "PAIRED": int(plan.work.has_bytes),
        "PIXELS": plan.pixels,
        "FIRST_PIXELS": plan.first_pixels,
        "TAIL_SLOTS": plan.tail_slots,
        "STAGE_STEPS": plan.tile.stage_steps,
    }
