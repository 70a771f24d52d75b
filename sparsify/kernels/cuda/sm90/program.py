"""What Hopper's programs share, and the variants of convolve.cu."""

from dataclasses import dataclass

from sparsify.errors import Refusal
from sparsify.ir.hardware import architecture_name
from sparsify.ir.layer import Layer
from sparsify.kernels.cuda.finishing import Recipe
from sparsify.kernels.cuda.program import CudaProgram, read_source, require_nvrtc_layer


def require_hopper(kernel: str, layer: Layer) -> None:
    """What all these kernels ask of a layer."""
    if not layer.target.features.has_wgmma:
        found = architecture_name(layer.target.capability)
        raise Refusal(f"{kernel} needs a Hopper GPU (sm_90, such as the H100), got {found}")
    require_nvrtc_layer(kernel, layer)


@dataclass(frozen=True)
class HopperProgram(CudaProgram):
    def gpu(self) -> tuple[int, int]:
        return 90, 0

    def template(self) -> str:
        return read_source(__package__, "common.cu")


@dataclass(frozen=True)
class Variant(HopperProgram):
    """Of convolve.cu. No size of the layer or the image is part of it."""

    pixels: int
    is_sparse: bool
    warpgroups: int
    stage_steps: int
    recipe: Recipe
    teams: int = 1
    splits: int = 0
    pools: bool = False
    byte_inputs: tuple[str, ...] = ()  # the types that 8-bit products read: then the shortcut's
    chunk_cells: int = 2
    step_parts: int = 2  # of a dense step's 64 bytes, the halves that can hold channels
    has_dense_steps: bool = False  # among the sparse ones

    def macros(self) -> dict[str, object]:
        is_integer = bool(self.byte_inputs)
        types = self.byte_inputs or ("half",)
        has_bytes = {self.recipe.residual, self.recipe.output, *types} & {"u8", "s8"}
        products = product_macros(self.pixels, 32 << is_integer, "", is_integer)
        if self.has_dense_steps or not self.is_sparse:
            products["DENSE_SHAPE"] = product_macros(self.pixels, 16 << is_integer)["SHAPE"]
        return {
            **products,
            "INPUT": f"Type::{types[0]}",
            "SHORTCUT_INPUT": f"Type::{types[-1]}",
            "PAIRED": int(bool(self.splits or has_bytes)),
            "INTEGERS": int(is_integer),
            "SUMS_TWICE": int(len(types) > 1),
            "CHUNK_CELLS": self.chunk_cells,
            "PIXELS": self.pixels,
            "THREADS": 128 * (1 + self.warpgroups * self.teams),
            "SPARSE": int(self.is_sparse),
            "WARPGROUPS": self.warpgroups,
            "TEAMS": self.teams,
            "SPLITS": self.splits,
            "STAGE_STEPS": self.stage_steps,
            "POOLS": int(self.pools),
            "RECIPE": self.recipe,
            "STEP_PARTS": self.step_parts,
        }

    def template(self) -> str:
        own = [read_source(__package__, name) for name in ("rings.cu", "steps.cu", "convolve.cu")]
        return super().template() + "".join(own)


def product_macros(
    width: int, depth: int = 16, prefix: str = "", is_integer: bool = False
) -> dict[str, object]:
    """Inline assembly cannot loop over operands, so the lists of registers are spelt out here."""
    sums, kind = range(width // 2), "r" if is_integer else "f"
    macros = {
        "SHAPE": f'"m64n{width}k{depth}"',
        "SUM_REGISTERS": '"' + ", ".join(f"%{i}" for i in sums) + '"',
        "SUM_OPERANDS(sums)": ", ".join(f'"+{kind}"(sums[{i}])' for i in sums),
        **{f"OPERAND_{i}": f'"%{len(sums) + i}"' for i in range(6)},
    }
    return {prefix + name: value for name, value in macros.items()}
