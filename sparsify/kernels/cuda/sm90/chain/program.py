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
        if self.is_sparse:
            products = product_macros(self["PIXELS"] // self["PARTS"], 32)
        else:
            depth, is_integer = (32, True) if self["INTEGERS"] else (16, False)
            products = product_macros(BLOCK, depth, "", is_integer)
            products |= product_macros(2 * BLOCK, depth, "WIDE_", is_integer)
        recipes = zip(("HEAD", "BODY", "TAIL"), self.recipes, strict=True)
        inputs = zip(("HEAD", "BODY", "SHORTCUT"), self.inputs, strict=True)
        return {
            **products,
            **{f"{layer}_RECIPE": recipe for layer, recipe in recipes},
            **{f"{layer}_INPUT": f"Type::{name}" for layer, name in inputs},
            **dict(self.sizes),
        }

    def template(self) -> str:
        return (
            super().template()
            + read_source("sparsify.kernels.cuda.sm90", "rings.cu")
            + read_source(__package__, "chain.cu")
            + read_source(__package__, "sparse.cu" if self.is_sparse else "dense.cu")
        )


def _dense_sizes(plan: DensePlan) -> dict[str, int]:
    groups, links = plan.tile.warpgroups, plan.links
    return {
        "THREADS": 128 * (1 + groups),
        "WARPGROUPS": groups,
        "REGISTERS": REGISTERS[groups],
        "COPY_REGISTERS": 32 if groups == 3 else COPY_REGISTERS,
        "PATCH_READERS": 4 * groups,
        "RESULT_READERS": 1,
        "RESULT_WRITERS": 128 * groups,
        "STAGE_PANELS": plan.tile.stage_steps,
        "LAGS": int(plan.tile.lags),
        "INTEGERS": int(plan.work.has_bytes),
        "VECTOR_ROWS": links.vector_rows,
        "CHUNK_BLOCKS": links.chunk_blocks,
        "SHORTCUT_PATCHES": plan.work.shortcut_chunks,
        "LOADED_PATCHES": min(links.held_patches, plan.spare_blocks // links.chunk_blocks),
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
        "PIXELS": plan.tile.pixels,
        "PARTS": plan.parts,
        "STAGE_STEPS": plan.tile.stage_steps,
    }
