"""One compiled variant of chain.cu. No size of the image or the batch is part of it."""

from dataclasses import dataclass

from sparsify.ir.activations import Activation
from sparsify.ir.regions import ConvChain
from sparsify.kernels.cuda.program import ELEMENTS, activation_arguments, read_source
from sparsify.kernels.cuda.sm90.chain.tiling import (
    BLOCK_REGISTERS,
    REGISTERS,
    ChainPlan,
    chain_registers,
)
from sparsify.kernels.cuda.sm90.program import HopperProgram, product_macros
from sparsify.kernels.cuda.work import BLOCK


@dataclass(frozen=True)
class Variant(HopperProgram):
    warpgroups: int
    stage_panels: int
    head_blocks: int
    held_patches: int
    tail_blocks: int
    has_residual: bool
    activations: tuple[Activation, ...]  # of head, body and tail

    @staticmethod
    def of(region: ConvChain, plan: ChainPlan) -> "Variant":
        layers = (region.head, region.body, region.tail)
        return Variant(
            "chain",
            ELEMENTS[region.body.dtype],
            plan.tile.warpgroups,
            plan.tile.stage_steps,
            plan.links.head_blocks,
            plan.links.held_patches,
            plan.links.tail_blocks,
            plan.work.has_residual,
            tuple(layer.activation if layer else Activation() for layer in layers),
        )

    @property
    def threads(self) -> int:
        return 128 * (1 + self.warpgroups)

    def macros(self) -> dict[str, object]:
        spare = REGISTERS[self.warpgroups] - chain_registers(self.head_blocks, self.tail_blocks)
        names = ("HEAD_ACTIVATION", "BODY_ACTIVATION", "TAIL_ACTIVATION")
        return {
            **product_macros(BLOCK),
            **product_macros(2 * BLOCK, prefix="WIDE_"),
            **dict(zip(names, map(activation_arguments, self.activations), strict=True)),
            "THREADS": self.threads,
            "WARPGROUPS": self.warpgroups,
            "REGISTERS": REGISTERS[self.warpgroups],
            "COPY_REGISTERS": 32 if self.warpgroups == 3 else 24,
            "SPLITS": 0,
            "STAGE_PANELS": self.stage_panels,
            "HEAD_BLOCKS": self.head_blocks,
            "HELD_PATCHES": self.held_patches,
            "LOADED_PATCHES": min(self.held_patches, spare // BLOCK_REGISTERS),
            "TAIL_BLOCKS": self.tail_blocks,
            "HAS_RESIDUAL": int(self.has_residual),
        }

    def template(self) -> str:
        return (
            super().template()
            + read_source("sparsify.kernels.cuda.sm90", "rings.cu")
            + read_source(__package__, "chain.cu")
        )
