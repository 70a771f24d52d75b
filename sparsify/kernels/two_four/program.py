"""One compiled variant of convolve.cu. No size of the layer or the image is part of it."""

import functools
from importlib import resources
from typing import NamedTuple

from sparsify.kernels.two_four import nvrtc
from sparsify.kernels.two_four.store import remembered

ENTRY_POINT = "two_four"
OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17")


class Program(NamedTuple):
    pixels: int
    warpgroups: int
    stage_steps: int
    element: str  # "f16" or "bf16"
    activation: str
    has_residual: bool

    def build(self) -> bytes:
        source = self.source()
        key = f"{nvrtc.version()} {OPTIONS} {source}".encode()
        return remembered("cubins", key, lambda: nvrtc.compile_cubin(source, OPTIONS)[0])

    def source(self) -> str:
        # Inline assembly cannot loop over operands, so the lists of registers are spelt out here.
        sums = range(self.pixels // 2)
        macros = {
            "PIXELS": self.pixels,
            "WARPGROUPS": self.warpgroups,
            "STAGE_STEPS": self.stage_steps,
            "HAS_RESIDUAL": int(self.has_residual),
            "ACTIVATION": f"Activation::{self.activation}",
            "ELEMENT": f'"{self.element}"',
            "SHAPE": f'"m64n{self.pixels}k32"',
            "SUM_REGISTERS": '"' + ", ".join(f"%{i}" for i in sums) + '"',
            "SUM_OPERANDS(sums)": ", ".join(f'"+f"(sums[{i}])' for i in sums),
            **{f"OPERAND_{i}": f'"%{len(sums) + i}"' for i in range(5)},
        }
        return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + _template()


@functools.cache
def _template() -> str:
    return resources.files(__package__).joinpath("convolve.cu").read_text()
