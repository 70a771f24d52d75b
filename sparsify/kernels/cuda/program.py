"""CUDA source that is compiled at run time."""

import ctypes
import functools
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.hardware import features_of
from sparsify.ir.layer import Layer
from sparsify.kernels.contract import require_dtype
from sparsify.kernels.cuda import launch, nvrtc
from sparsify.kernels.cuda.store import remembered

ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}


def require_nvrtc_layer(kernel: str, layer: Layer) -> None:
    """What all these kernels ask of a layer, on any card."""
    if not layer.formats:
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

    def gpu(self) -> tuple[int, int]:
        """The capability that it is written for, and that of a newer GPU that runs it, or 0."""
        raise NotImplementedError

    def macros(self) -> dict[str, object]:
        raise NotImplementedError

    def template(self) -> str:
        raise NotImplementedError

    @property
    def options(self) -> tuple[str, ...]:
        return _options(max(self.gpu()), self.gpu()[0])

    def source(self) -> str:
        macros = {"ENTRY_POINT": self.entry_point, "ELEMENT": f'"{self.element}"', **self.macros()}
        defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        return defines + read_source(__package__, "elementwise.cu") + self.template()

    def build(self) -> bytes:
        source = self.source()
        key = f"{nvrtc.version()} {self.options} {source}".encode()
        return remembered("cubins", key, lambda: nvrtc.compile_cubin(source, self.options)[0])

    def ptx(self) -> str:
        return nvrtc.compile_ptx(self.source(), _options(self.gpu()[0], self.gpu()[0]))


def _options(chip: int, capability: int) -> tuple[str, ...]:
    suffix = "a" if features_of(capability).has_wgmma else ""
    return f"--gpu-architecture=sm_{chip}{suffix}", "--std=c++17"


def _literal(value: float) -> str:
    """Exact, and right for infinities too."""
    return f"__int_as_float({ctypes.c_int32.from_buffer(ctypes.c_float(value)).value})"


def activation_arguments(activation: Activation) -> str:
    """For `round_pair` and `activate` in elementwise.cu."""
    bounds = ", ".join(map(_literal, (activation.alpha, activation.beta)))
    return f"Activation::{activation.name}, {bounds}"


@functools.cache
def load(program: CudaProgram, device: int) -> Any:
    """`device` must be the current one."""
    gpu: Any = torch.cuda.get_device_properties(device)  # its stub lacks this field
    room = gpu.shared_memory_per_block_optin
    return launch.load_function(program.build(), program.entry_point, room, *program.gpu())


@functools.cache
def read_source(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text()
