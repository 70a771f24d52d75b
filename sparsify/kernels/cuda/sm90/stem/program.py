"""One compiled variant of stem.cu. No size of the image or the batch is part of it."""

from dataclasses import dataclass

import torch

from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Step
from sparsify.ir.regions import ConvEpilogue
from sparsify.kernels.cuda.finishing import BYTES, Recipe
from sparsify.kernels.cuda.program import ELEMENTS, activation_arguments, read_source
from sparsify.kernels.cuda.sm90.program import HopperProgram, product_macros
from sparsify.kernels.cuda.sm90.stem.steps import last_rounding, steps_of
from sparsify.kernels.cuda.sm90.stem.units import PLANE_UNITS, Units
from sparsify.kernels.cuda.sm90.tiling import SHARED_BYTES
from sparsify.kernels.cuda.work import BLOCK
from sparsify.kernels.triton.launch import ceil_div

INPUTS = {**ELEMENTS, **BYTES, torch.float32: "float"}
EXPRESSIONS = {
    "scale": "x * {0}",
    "shift": "x + {0}",
    "maximum": "maximum(x, {0})",
    "minimum": "minimum(x, {0})",
    "slope": "x > 0 ? x : x * {0}",
}
_RELU = Step("activation", Activation("relu"))
_THREAD_REGISTERS = 512  # shared between the blocks of a multiprocessor
_MOST_RESIDENT_BLOCKS = 5


@dataclass(frozen=True)
class Variant(HopperProgram):
    pixels: int
    units: Units
    filter_rows: int
    stride_h: int
    input: str  # from INPUTS
    quantises: bool
    out_itemsize: int
    steps: tuple[Step, ...]  # from the sums on
    recipe: Recipe  # what follows them, for 8-bit results
    pool: int  # the window's side, or 0
    folds: int

    @staticmethod
    def of(region: ConvEpilogue, pixels: int) -> "Variant":
        (layer,), epilogue = region.layers, region.epilogue
        geometry = layer.geometry
        folds = not epilogue.pool and geometry.out_channels <= BLOCK // 2 and pixels % 16 == 0
        return Variant(
            "stem",
            ELEMENTS.get(epilogue.dtype if layer.formats else layer.dtype, "f16"),
            pixels,
            Units(geometry.in_channels, geometry.kernel_size[1], geometry.stride[1]),
            geometry.kernel_size[0],
            geometry.stride[0],
            INPUTS[region.inputs[0].dtype],
            layer.formats is not None,
            epilogue.dtype.itemsize,
            steps_of(region),
            last_rounding(region).recipe if epilogue.dtype in BYTES else Recipe(),
            epilogue.pool.window.kernel_size[0] if epilogue.pool else 0,
            1 + folds,
        )

    @property
    def is_wide(self) -> bool:
        """Writes fp32."""
        return self.out_itemsize == 4

    @property
    def is_staged(self) -> bool:
        """Results leave through shared memory and the copy engine."""
        return not self.pool and not self.is_wide

    @property
    def columns(self) -> int:
        """Of the output, in one strip."""
        return self.pixels // 2 - (self.pool == 3) if self.pool else self.pixels

    @property
    def products(self) -> int:
        return self.filter_rows * self.units.steps

    @property
    def shared_bytes(self) -> int:
        ring = (self.filter_rows + self.stride_h) * self.units.planes * PLANE_UNITS * 16
        return ring + self.is_staged * 2 * self.pixels * BLOCK * self.out_itemsize

    @property
    def resident_blocks(self) -> int:
        """On one multiprocessor. 0 if not even one fits."""
        ahead = self.stride_h * self.units.stride * self.units.channels
        window = bool(self.pool) * self.pixels // 8 * (1 + self.is_wide)
        registers = self.pixels // 2 + 4 * self.products + ahead + window + 2 * len(self.steps) + 20
        if registers > 255:
            return 0
        by_memory = (SHARED_BYTES + 1024) // (self.shared_bytes + 1024)
        by_registers = _THREAD_REGISTERS // 8 // ceil_div(registers, 8)
        return min(by_memory, by_registers, _MOST_RESIDENT_BLOCKS)

    def macros(self) -> dict[str, object]:
        units, places = self.units, self.units.places
        pairs = zip(places[::2], places[1::2], strict=True)
        chain = list(enumerate(self.steps))
        ends_in_relu = chain[-1][1] == _RELU and self.out_itemsize > 1
        return {
            **product_macros(self.pixels),
            "PIXELS": self.pixels,
            "CHANNELS": units.channels,
            "FILTER_ROWS": self.filter_rows,
            "STRIDE_H": self.stride_h,
            "STRIDE_W": units.stride,
            "PAIRED": int(units.is_paired),
            "PLANES": units.planes,
            "HALO": units.halo,
            "ROW_STEPS": units.steps,
            "STEP_DESCRIPTORS": "{" + ", ".join(str(a | (b - a) << 16) for a, b in pairs) + "}",
            "INPUT": self.input,
            "CONVERTS": int(self.input != self.element),
            "QUANTISES": int(self.quantises),
            "RECIPE": self.recipe,
            "BYTE_OUTPUT": int(self.out_itemsize == 1),
            "VECTORS": len(self.steps),
            "STEPS": "; ".join(_statement(*link) for link in chain[: len(chain) - ends_in_relu]),
            "LAST_ACTIVATION": f"Activation::{'relu' if ends_in_relu else 'identity'}",
            "POOL": self.pool,
            "FOLDS": self.folds,
            "STAGED": int(self.is_staged),
            "WIDE_OUTPUT": int(self.is_wide),
            "RESIDENT_BLOCKS": self.resident_blocks,
        }

    def template(self) -> str:
        return super().template() + read_source(__package__, "stem.cu")


def _statement(row: int, step: Step) -> str:
    if step.operation in EXPRESSIONS:
        return "x = " + EXPRESSIONS[step.operation].format(f"vector[{row}]")
    return f"x = activate(x, {activation_arguments(step.activation)})"
