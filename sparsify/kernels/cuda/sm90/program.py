"""CUDA source that is compiled at run time, and the variants of convolve.cu."""

import ctypes
import functools
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Layer
from sparsify.kernels.contract import require_dtype
from sparsify.kernels.cuda import launch, nvrtc
from sparsify.kernels.cuda.sm90.tiling import SHARED_BYTES
from sparsify.kernels.cuda.store import remembered

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}
OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17")


def require_hopper(kernel: str, layer: Layer) -> None:
    """What all these kernels ask of a layer."""
    if (capability := layer.target.capability) != 90:
        found = f"sm_{capability}" if capability else "another vendor's"
        raise Refusal(f"{kernel} needs a Hopper GPU (sm_90, such as the H100), got {found}")
    require_dtype(kernel, layer, *ELEMENTS)
    if layer.geometry.groups > 1:
        raise Refusal(f"{kernel} needs groups=1, got {layer.geometry.groups}")
    if (nvrtc.version() or (0, 0)) < (12, 0):
        raise Refusal(
            f"{kernel} needs NVRTC 12 or later, which torch's CUDA wheels for Linux bring"
        )


@dataclass(frozen=True)
class CudaProgram:
    """One compiled variant of a kernel."""

    entry_point: str
    element: str  # from ELEMENTS

    def macros(self) -> dict[str, object]:
        raise NotImplementedError

    def template(self) -> str:
        raise NotImplementedError

    def source(self) -> str:
        macros = {"ENTRY_POINT": self.entry_point, "ELEMENT": f'"{self.element}"', **self.macros()}
        defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        return defines + read_source(__package__, "common.cu") + self.template()

    def build(self) -> bytes:
        source = self.source()
        key = f"{nvrtc.version()} {OPTIONS} {source}".encode()
        return remembered("cubins", key, lambda: nvrtc.compile_cubin(source, OPTIONS)[0])

    def ptx(self) -> str:
        return nvrtc.compile_ptx(self.source(), OPTIONS)


@dataclass(frozen=True)
class Variant(CudaProgram):
    """Of convolve.cu. No size of the layer or the image is part of it."""

    pixels: int
    is_sparse: bool
    warpgroups: int
    stage_steps: int
    activation: str
    has_residual: bool
    teams: int = 1
    splits: int = 0
    pools: bool = False
    adds_last: bool = False

    def macros(self) -> dict[str, object]:
        return {
            **product_macros(self.pixels, 32 if self.is_sparse else 16),
            "PIXELS": self.pixels,
            "THREADS": 128 * (1 + self.warpgroups * self.teams),
            "SPARSE": int(self.is_sparse),
            "WARPGROUPS": self.warpgroups,
            "TEAMS": self.teams,
            "SPLITS": self.splits,
            "STAGE_STEPS": self.stage_steps,
            "HAS_RESIDUAL": int(self.has_residual),
            "ADDS_LAST": int(self.adds_last),
            "POOLS": int(self.pools),
            "ACTIVATION": f"Activation::{self.activation}",
        }

    def template(self) -> str:
        return read_source(__package__, "rings.cu") + read_source(__package__, "convolve.cu")


def product_macros(width: int, depth: int = 16, prefix: str = "") -> dict[str, object]:
    """Inline assembly cannot loop over operands, so the lists of registers are spelt out here."""
    sums = range(width // 2)
    macros = {
        "SHAPE": f'"m64n{width}k{depth}"',
        "SUM_REGISTERS": '"' + ", ".join(f"%{i}" for i in sums) + '"',
        "SUM_OPERANDS(sums)": ", ".join(f'"+f"(sums[{i}])' for i in sums),
        **{f"OPERAND_{i}": f'"%{len(sums) + i}"' for i in range(6)},
    }
    return {prefix + name: value for name, value in macros.items()}


def _literal(value: float) -> str:
    """Exact, and right for infinities too."""
    return f"__int_as_float({ctypes.c_int32.from_buffer(ctypes.c_float(value)).value})"


def activation_arguments(activation: Activation) -> str:
    """For `round_pair` and `activate` in common.cu."""
    bounds = ", ".join(map(_literal, (activation.alpha, activation.beta)))
    return f"Activation::{activation.name}, {bounds}"


@functools.cache
def load(program: CudaProgram, device: int) -> Any:
    """`device` must be the current one."""
    return launch.load_function(program.build(), program.entry_point, SHARED_BYTES)


@functools.cache
def read_source(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text()
