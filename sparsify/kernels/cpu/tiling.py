"""The config of a kernel that runs in the engine."""

from dataclasses import dataclass
from typing import Any

from sparsify.ir.layer import Layer
from sparsify.kernels.contract import Config
from sparsify.kernels.cpu import host
from sparsify.kernels.cpu.blocking import Blocking
from sparsify.kernels.cpu.convolution import require_engine
from sparsify.kernels.cpu.layout import CNHW
from sparsify.kernels.layouts import Layout
from sparsify.kernels.triton.launch import ceil_div


@dataclass(frozen=True)
class Tiling(Config):
    """Names nothing about the host, so that a saved choice holds on another processor."""

    pixels: int  # the most that a tile holds, registers allowing
    panel_percent: int  # of L1

    @property
    def layout(self) -> Layout:
        return CNHW

    def __str__(self) -> str:
        name = host.instruction_set().name
        return f"{name}, tiles of {self.pixels} pixels"

    def blocking(self, layer: Layer, most_across: int = 0) -> Blocking:
        panel_bytes = host.l1_bytes() * self.panel_percent // 100
        lanes = host.instruction_set().lanes
        return Blocking.of(layer, lanes, max(1, self.pixels // lanes), panel_bytes, most_across)


@dataclass(frozen=True)
class Patches(Tiling):
    """Tiles that are several rows high, for sparse weights."""

    columns: int  # the most

    def __str__(self) -> str:
        return f"{host.instruction_set().name}, patches of {self.pixels} pixels"

    def blocking(self, layer: Layer, most_across: int = 0) -> Blocking:
        return super().blocking(layer, ceil_div(self.columns, host.instruction_set().lanes))


def validate(kernel: str, layer: Layer, saved: Any) -> Tiling:
    require_engine(kernel, layer)
    sizes = range(1, 1025)
    if kernel == "csr" and "columns" in saved:
        return Patches.from_dict(saved, pixels=sizes, panel_percent=sizes, columns=sizes)
    return Tiling.from_dict(saved, pixels=sizes, panel_percent=sizes)
