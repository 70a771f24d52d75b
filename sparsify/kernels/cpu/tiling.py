"""The config of a kernel that runs in the engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.kernels.contract import Config
from sparsify.kernels.cpu import abi, host, library
from sparsify.kernels.cpu.blocking import Blocking
from sparsify.kernels.cpu.convolution import Convolution, Filters, Sums, require_engine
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


@dataclass(frozen=True)
class ByteTiling(Config):
    """Of an 8-bit layer."""

    vectors: int  # the most that a tile's sums fill
    panel_percent: int
    in_runs: bool  # a word's weights are of four channels in a row, and not any four

    @property
    def layout(self) -> Layout:
        return CNHW

    def __str__(self) -> str:
        instructions = host.instruction_sets()[0]
        words = ", four channels at a time" if self.in_runs else ""
        return f"{instructions.name}, tiles of {self.vectors * instructions.lanes} pixels{words}"

    def pack(
        self, order: Callable[..., Filters], layer: Layer, weight: Tensor, *rest: Any
    ) -> Convolution:
        """`order` is one of `byte_filters`, and the rest are the bias and the scales."""
        panel_bytes = host.l1_bytes() * self.panel_percent // 100
        blocking = Blocking.of(layer, host.instruction_set().lanes, self.vectors, panel_bytes)
        filters = order(weight, layer.geometry, replace(blocking, in_runs=self.in_runs))
        return Convolution(layer, filters, rest[0], Sums(rest[1], weight.sum((1, 2, 3))))


def in_runs() -> ByteTiling:
    """Products that are added in 16 bits take four more registers."""
    return ByteTiling(8 if library.load().pairs_saturate() else abi.MOST_SUMS, 75, True)


def validate(kernel: str, layer: Layer, saved: Any) -> Tiling | ByteTiling:
    require_engine(kernel, layer)
    sizes = range(1, 1025)
    if layer.formats:
        vectors, runs = range(4, abi.MOST_SUMS + 1), (True, kernel != "csr")
        return ByteTiling.from_dict(saved, vectors=vectors, panel_percent=sizes, in_runs=runs)
    if kernel == "csr" and "columns" in saved:
        return Patches.from_dict(saved, pixels=sizes, panel_percent=sizes, columns=sizes)
    return Tiling.from_dict(saved, pixels=sizes, panel_percent=sizes)
