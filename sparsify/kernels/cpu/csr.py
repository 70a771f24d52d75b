"""`csr` on a CPU: the native engine, or torch's sparse product where that cannot run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.kernels.contract import Config, layer_kernel, require_dtype
from sparsify.kernels.cpu import abi, byte_filters, fallback, host, tiling
from sparsify.kernels.cpu.blocking import BlockedFilters
from sparsify.kernels.cpu.convolution import Convolution, require_engine, why_not_native
from sparsify.kernels.cpu.tiling import ByteTiling, Patches, Tiling
from sparsify.kernels.csr_matrix import require_zeros

Packed = Callable[[Tensor, Tensor | None], Tensor]


_NARROW = Tiling(64, 100)  # fits more channels in a block
_WIDE = Tiling(112, 150)  # reads and writes longer runs, for layers that wait on memory
_PATCHES = Patches(224, 100, 16)  # as high as the registers allow
_SPARSEST = 0.07  # at this density, reloading sums costs more than a panel that outgrows L1
_FEWEST_IN_A_RUN = 1.5  # non-zeros, on average


def _byte_configs(layer: Layer, mask: Tensor) -> list[Config]:
    require_engine("csr", layer)
    require_zeros(mask)
    vectors = abi.MOST_SUMS if host.instruction_set() is host.AVX512 else 8  # it has 32 registers
    anywhere: list[Config] = [ByteTiling(vectors, percent, False) for percent in (75, 200)]
    if mask.shape[1] % 4:
        return anywhere
    runs = int(torch.count_nonzero(mask.unflatten(1, (-1, 4)).any(2)))
    has_runs = int(torch.count_nonzero(mask)) >= _FEWEST_IN_A_RUN * runs
    return [tiling.in_runs(), *anywhere] if has_runs else anywhere


def configs(layer: Layer, mask: Tensor) -> list[Config]:
    if layer.formats:
        return _byte_configs(layer, mask)
    require_dtype("csr", layer, torch.float32, torch.bfloat16, torch.float16)
    require_zeros(mask)
    if reason := why_not_native(layer):
        return [fallback.SparseProduct(reason)]
    is_mostly_zero = 2 * int(torch.count_nonzero(mask)) < mask.numel()
    if not is_mostly_zero:
        return [_NARROW]
    geometry, (height, width) = layer.geometry, layer.output_shape[2:]
    shares_lines = geometry.kernel_size[0] > 1 and geometry.stride[0] == geometry.dilation[0] == 1
    fills_vectors = height > 1 and 4 * width > 3 * host.instruction_set().lanes
    return [_NARROW, _WIDE, _PATCHES] if shares_lines and fills_vectors else [_NARROW, _WIDE]


def validate(layer: Layer, saved: Any) -> Config:
    if saved or layer.formats:
        return tiling.validate("csr", layer, saved)
    # It was chosen where the engine could not be built.
    require_dtype("csr", layer, torch.float32, torch.bfloat16, torch.float16)
    return fallback.SparseProduct(reason) if (reason := why_not_native(layer)) else _NARROW


def pack(
    layer: Layer, config: Config, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None
) -> Packed:
    if isinstance(config, ByteTiling):
        order = byte_filters.in_runs if config.in_runs else byte_filters.scattered
        return config.pack(order, layer, weight, bias, scales)
    if not isinstance(config, Tiling):
        return partial(fallback.run, fallback.pack(layer, weight, bias))
    is_sparsest = int(torch.count_nonzero(weight)) <= _SPARSEST * weight.numel()
    if is_sparsest and not isinstance(config, Patches):
        config = replace(config, panel_percent=2 * config.panel_percent)
    blocking = config.blocking(layer)
    return Convolution(layer, BlockedFilters.of(weight, layer.geometry, blocking), bias)


def run(packed: Packed, x: Tensor, residual: Tensor | None) -> Tensor:
    return packed(x, residual)


KERNEL = layer_kernel(
    "csr",
    "cpu",
    skips_zeros=True,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_int8=True,
)
