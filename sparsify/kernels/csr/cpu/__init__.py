"""`csr` on a CPU: the native engine, or torch's sparse product where that cannot run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sparsify.kernels.contract import Config, Kernel, require_dtype
from sparsify.kernels.csr.cpu import abi, fallback, host, library
from sparsify.kernels.csr.cpu.blocking import MOST_TAPS, BlockedFilters, Blocking
from sparsify.kernels.csr.cpu.convolution import Convolution
from sparsify.kernels.csr.cpu.layout import CNHW
from sparsify.kernels.csr.matrix import require_zeros
from sparsify.kernels.layer import Layer
from sparsify.kernels.layouts import Layout

Packed = Callable[[Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Tiling(Config):
    """Names nothing about the host, so that a saved choice holds on another processor."""

    vectors: int  # the most that a tile holds
    panel_percent: int  # of L1

    @property
    def layout(self) -> Layout:
        return CNHW

    def __str__(self) -> str:
        name = host.instruction_set().name
        return f"{name}, {self.vectors} vectors, panel {self.panel_percent}% of L1"

    def blocking(self, layer: Layer) -> Blocking:
        panel_bytes = host.l1_bytes() * self.panel_percent // 100
        return Blocking.of(layer, host.instruction_set().lanes, self.vectors, panel_bytes)


_TILINGS = (Tiling(8, 100),)


def configs(layer: Layer, mask: Tensor) -> list[Config]:
    require_dtype("csr", layer, torch.float32, torch.bfloat16, torch.float16)
    require_zeros(mask)
    if reason := _why_not_native(layer):
        return [fallback.SparseProduct(reason)]
    return list(_TILINGS)


def pack(layer: Layer, config: Config, weight: Tensor, bias: Tensor | None) -> Packed:
    if not isinstance(config, Tiling) or _why_not_native(layer):
        return partial(fallback.run, fallback.pack(layer, weight, bias))
    blocking = config.blocking(layer)
    biases = np.zeros(layer.geometry.out_channels, np.float32)
    if bias is not None:
        biases[:] = bias.detach().float().numpy()
    return Convolution(layer, blocking, BlockedFilters.of(weight, layer.geometry, blocking), biases)


def run(packed: Packed, x: Tensor, residual: Tensor | None) -> Tensor:
    return packed(x, residual)


def _why_not_native(layer: Layer) -> str | None:
    rows, columns = layer.geometry.kernel_size
    if rows * columns > MOST_TAPS:
        return f"the engine takes at most {MOST_TAPS} taps, got {rows}x{columns}"
    if layer.activation.name not in abi.ACTIVATION_CODES:
        return f"the engine has no {layer.activation.name}"
    return library.why_unavailable()


KERNEL = Kernel("csr", "cpu", skips_zeros=True, configs=configs, pack=pack, run=run)
