"""`csr` on a GPU. With the batch innermost, each non-zero scales one contiguous run of pixels."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsify.ir.layer import Geometry, Layer
from sparsify.kernels.contract import Config, layer_kernel, powers_of_two
from sparsify.kernels.csr_matrix import SparseFilters, require_zeros, stretch
from sparsify.kernels.layouts import CHWN, Layout
from sparsify.kernels.triton.launch import NARROW_LIMIT, ceil_div, launch, next_power_of_two
from sparsify.kernels.triton.product import WARPS, require_triton_layer


@dataclass(frozen=True)
class Block(Config):
    filters: int
    pixels: int
    unroll: int  # non-zeros whose loads are in flight together
    warps: int

    @property
    def layout(self) -> Layout:
        return CHWN

    def __str__(self) -> str:
        return f"{self.filters} filters x {self.pixels} pixels"


@dataclass(frozen=True)
class Packed:
    layer: Layer
    block: Block
    longest_first: Tensor
    row_starts: Tensor
    columns: Tensor
    offsets: Tensor  # the columns, stretched for the image size that the layer was tuned at
    values: Tensor
    bias: Tensor | None


def validate(layer: Layer, saved: Any) -> Block:
    require_triton_layer("csr", layer)
    sizes = {"filters": powers_of_two(1, 64), "pixels": powers_of_two(16, 2048)}
    return Block.from_dict(saved, **sizes, unroll=powers_of_two(1, 16), warps=WARPS)


def configs(layer: Layer, mask: Tensor) -> list[Block]:
    require_triton_layer("csr", layer)
    require_zeros(mask)
    if layer.output_pixels < 512:
        return [Block(8, max(16, min(64, next_power_of_two(layer.output_pixels))), 8, 4)]
    # Long rows gain from sharing input through L1; short ones from more, and wider, blocks.
    if torch.count_nonzero(mask) > 32 * len(mask) and layer.dtype == torch.float32:
        return [Block(16, 128, 4, 16), Block(16, 256, 4, 16)]
    return [Block(1, 1024, 4, 4), Block(8, 256, 4, 8)]


def pack(layer: Layer, block: Block, weight: Tensor, bias: Tensor | None) -> Packed:
    filters = SparseFilters.of(weight, layer.geometry)
    # A block runs as long as its longest row, so it takes rows of like length; and the longest
    # blocks start first, so that none is left running alone at the end.
    longest_first = filters.row_starts.diff().argsort(descending=True, stable=True)
    columns = filters.columns.int()
    return Packed(
        layer,
        block,
        longest_first.int(),
        filters.row_starts.int(),
        columns,
        _offsets(columns, layer.geometry, *layer.input_size[1:]),
        filters.values.float(),
        bias,
    )


def run(packed: Packed, x: Tensor, residual: Tensor | None) -> Tensor:
    layer, block, geometry = packed.layer, packed.block, packed.layer.geometry
    batch, channels, height, width = x.shape
    out = CHWN.empty(geometry.output_shape(batch, height, width), x)
    x = CHWN.pad(x, channels, geometry.padding) if any(geometry.padding) else CHWN.convert(x)
    offsets = packed.offsets
    if (height, width) != layer.input_size[1:]:
        offsets = _offsets(packed.columns, geometry, height, width)
    if residual is not None:
        residual = CHWN.convert(residual)
    weights = (packed.longest_first, packed.row_starts, offsets, packed.values, packed.bias)
    vector = math.gcd(batch, 8)
    positions = out.shape[2] * out.shape[3]
    sizes = (geometry.out_channels, batch // vector, positions, out.shape[3])
    steps = (geometry.stride[0] * x.shape[3], geometry.stride[1])
    launch(
        "sparsify.kernels.triton.csr.programs:convolve",
        ceil_div(geometry.out_channels, block.filters) * ceil_div(batch * positions, block.pixels),
        (x, *weights, residual, out, *sizes, *steps),
        {
            "VECTOR": vector,
            "ACTIVATION": layer.activation,
            "BLOCK_FILTERS": block.filters,
            "BLOCK_PIXELS": block.pixels,
            "UNROLL": block.unroll,
        },
        warps=block.warps,
        overlap=True,
    )
    return out


def _offsets(columns: Tensor, geometry: Geometry, height: int, width: int) -> Tensor:
    """In pixels of one image; the kernel multiplies by the batch."""
    height, width = geometry.padded_size(height, width)
    if geometry.in_channels * height * width > NARROW_LIMIT:
        columns = columns.long()
    return stretch(columns, geometry, height * width, width)


KERNEL = layer_kernel(
    "csr", "cuda", skips_zeros=True, configs=configs, validate=validate, pack=pack, run=run
)
