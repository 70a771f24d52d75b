"""`block_sparse`: an implicit GEMM that skips the empty tiles, or columns, of each filter group."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.kernels.contract import layer_kernel
from sparsify.kernels.layouts import CHWN, NHWC
from sparsify.kernels.triton.block_sparse.packing import Steps, pack_tiles, pack_vectors
from sparsify.kernels.triton.block_sparse.space import Blocks, configs, validate
from sparsify.kernels.triton.epilogue import pitch_of, pitched
from sparsify.kernels.triton.launch import ceil_div, launch
from sparsify.kernels.triton.product import Product, round_to_tf32
from sparsify.kernels.triton.scaling import numbers_of, terms_of
from sparsify.kernels.triton.tiled.space import aligned_channels


@dataclass(frozen=True)
class Packed:
    layer: Layer
    blocks: Blocks
    steps: Steps
    bias: Tensor | None
    channels: int  # of the input, once padded
    constants: dict[str, Any]


def pack(
    layer: Layer, blocks: Blocks, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None
) -> Packed:
    geometry = layer.geometry
    channels = geometry.in_channels if blocks.gathers else aligned_channels(layer)
    steps = (pack_vectors if blocks.gathers else pack_tiles)(weight, blocks.filters, blocks.depth)
    product = replace(Product.of(layer), channels=channels)
    if product.tf32:
        steps = replace(steps, weight=round_to_tf32(steps.weight))
    constants = {
        "L": product,
        "BLOCK_M": blocks.pixels,
        "BLOCK_N": blocks.filters,
        "BLOCK_K": blocks.depth,
        "GATHERS": blocks.gathers,
        "WRITES_NHWC": blocks.channels_last,
    }
    terms = terms_of(layer, weight, None if bias is None else bias.float(), scales)
    return Packed(layer, blocks, steps, terms, channels, constants)


def run(packed: Packed, x: Tensor, residual: Tensor | None, out: Tensor | None = None) -> Tensor:
    geometry, blocks, steps = packed.layer.geometry, packed.blocks, packed.steps
    batch, channels, height, width = x.shape
    if out is None:
        out = blocks.layout.empty(
            geometry.output_shape(batch, height, width), x, packed.layer.out_dtype
        )
    if channels == packed.channels:
        x = CHWN.convert(x) if blocks.gathers else pitched(x)
    else:
        x = NHWC.pad(x, packed.channels, (0, 0, 0, 0))
    if residual is not None:
        residual = pitched(residual) if blocks.channels_last else blocks.layout.convert(residual)
    pixel_tiles = ceil_div(out.numel() // geometry.out_channels, blocks.pixels)
    tensors = (x, steps.weight, steps.first_steps, steps.columns, packed.bias, residual, out)
    pitches = map(pitch_of, (x, residual, out))
    launch(
        "sparsify.kernels.triton.block_sparse.programs:convolve",
        pixel_tiles * ceil_div(geometry.out_channels, blocks.filters),
        (*tensors, numbers_of(packed.layer), batch, height, width, *out.shape[2:], *pitches),
        {**packed.constants, "BATCH_VECTOR": math.gcd(8, batch) if blocks.gathers else 1},
        warps=blocks.warps,
        stages=blocks.stages,
        overlap=True,
    )
    return out


KERNEL = layer_kernel(
    "block_sparse",
    "cuda",
    skips_zeros=True,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_out=True,
    takes_int8=True,
)
