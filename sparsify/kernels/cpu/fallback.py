"""Where the engine cannot run: torch's sparse product with the unfolded input."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.ir.reference import finish
from sparsify.kernels.contract import Config
from sparsify.kernels.csr_matrix import SparseFilters
from sparsify.kernels.layouts import CHWN, Layout


@dataclass(frozen=True)
class SparseProduct(Config):
    reason: str

    @property
    def layout(self) -> Layout:
        return CHWN

    def __str__(self) -> str:
        return f"torch.sparse, because {self.reason}"

    def to_dict(self) -> dict[str, Any]:
        return {}  # the reason describes a machine, not a choice


@dataclass(frozen=True)
class Packed:
    layer: Layer
    matrix: Tensor
    bias: Tensor | None


def pack(layer: Layer, weight: Tensor, bias: Tensor | None) -> Packed:
    geometry = layer.geometry
    filters = SparseFilters.of(weight.float(), geometry)
    shape = (geometry.out_channels, geometry.groups * geometry.filter_length)
    # For this module alone. `catch_warnings` would reach every thread.
    warnings.filterwarnings("ignore", "Sparse (CSR tensor|invariant)", module=__name__)
    matrix = torch.sparse_csr_tensor(filters.row_starts, filters.columns, filters.values, shape)
    return Packed(layer, matrix, bias)


def run(packed: Packed, x: Tensor, residual: Tensor | None) -> Tensor:
    geometry = packed.layer.geometry
    batch, channels, height, width = x.shape
    out_size = geometry.output_size(height, width)
    if any(geometry.padding):
        padded = CHWN.pad(x, channels, geometry.padding, torch.float32)
    else:
        padded = CHWN.convert(x, torch.float32)
    step_n, step_c, step_h, step_w = padded.stride()
    taps = (step_h * geometry.dilation[0], step_w * geometry.dilation[1])
    pixels = (step_h * geometry.stride[0], step_w * geometry.stride[1], step_n)
    windows = padded.as_strided(
        (channels, *geometry.kernel_size, *out_size, batch), (step_c, *taps, *pixels)
    )
    out = packed.matrix @ windows.reshape(packed.matrix.shape[1], -1).contiguous()
    if packed.bias is not None:
        out += packed.bias[:, None]
    out = out.view(-1, *out_size, batch).permute(3, 0, 1, 2)
    return finish(packed.layer, out, residual).to(x.dtype)
