"""Which tiles are worth timing for a layer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsify.kernels.contract import Config, require_dtype
from sparsify.kernels.gpu.launch import ceil_div, next_power_of_two, require_triton
from sparsify.kernels.layer import Geometry, Layer
from sparsify.kernels.layouts import NHWC, Layout


@dataclass(frozen=True)
class Tile(Config):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1
    overlap: bool = True
    early: bool = False
    prefetch: bool = False

    @property
    def layout(self) -> Layout:
        return NHWC

    def __str__(self) -> str:
        split = f" split-K {self.splits}" if self.splits > 1 else ""
        return f"{self.m}x{self.n}x{self.k}{split}"

    def blocks_per_pixel_tile(self, geometry: Geometry) -> int:
        filters = geometry.out_channels // geometry.groups
        return ceil_div(filters, self.n) * geometry.groups * self.splits


def aligned_channels(layer: Layer) -> int:
    """Input channels, rounded up so that loads are vectors. Groups cannot be padded by one copy."""
    channels = layer.geometry.in_channels
    if layer.geometry.groups > 1:
        return channels
    vector = 4 if channels <= 4 else 16 // layer.dtype.itemsize
    return ceil_div(channels, vector) * vector


def configs(layer: Layer, mask: Tensor) -> list[Tile]:
    require_triton("tiled", layer.target.capability)
    require_dtype("tiled", layer, torch.float16, torch.bfloat16, torch.float32)
    return [Tile(64, 32, 32, 4, 3, early=True), Tile(32, 16, 16, 4, 2, 2)]
