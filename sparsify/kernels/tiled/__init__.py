"""`tiled`: im2col as an implicit GEMM on tensor cores. The unfolded input is never stored.

M runs over output pixels, N over filters, and K over a filter's taps and channels.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.kernels.contract import Kernel
from sparsify.kernels.gpu.epilogue import activation_constants, finish
from sparsify.kernels.gpu.launch import ceil_div, launch
from sparsify.kernels.gpu.tf32 import round_to_tf32
from sparsify.kernels.layer import Layer
from sparsify.kernels.layouts import NHWC, allocate
from sparsify.kernels.tiled.space import Tile, aligned_channels, configs


@dataclass(frozen=True)
class Packed:
    layer: Layer
    tile: Tile
    weight: Tensor
    bias: Tensor | None
    channels: int  # of the input, once padded
    constants: dict[str, Any]


def pack(layer: Layer, tile: Tile, weight: Tensor, bias: Tensor | None) -> Packed:
    geometry = layer.geometry
    channels = aligned_channels(layer)
    copies_input = channels != geometry.in_channels
    weight = weight.permute(0, 2, 3, 1)
    if copies_input:
        weight = F.pad(weight, (0, channels - geometry.in_channels))
    if layer.allow_tf32:
        weight = round_to_tf32(weight)
    # The copy that pads the channels adds the border too, which spares the kernel its checks.
    padding = (0, 0, 0, 0) if copies_input else geometry.padding
    constants = {
        "GROUPS": geometry.groups,
        "CHANNELS": channels // geometry.groups,
        "FILTERS": geometry.out_channels // geometry.groups,
        "R": geometry.kernel_size[0],
        "S": geometry.kernel_size[1],
        "STRIDE_H": geometry.stride[0],
        "STRIDE_W": geometry.stride[1],
        "DILATION_H": geometry.dilation[0],
        "DILATION_W": geometry.dilation[1],
        "TOP": padding[0],
        "LEFT": padding[2],
        "PADDED": any(padding),
        "TF32": layer.allow_tf32,
        **activation_constants(layer.activation),
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "SPLITS": tile.splits,
        # A short loop cannot hide the residual's latency; a long one needs its registers.
        "RESIDUAL_FIRST": geometry.filter_length <= 64 or tile.overlap,
    }
    return Packed(layer, tile, weight.contiguous(), bias, channels, constants)


def run(packed: Packed, x: Tensor, residual: Tensor | None) -> Tensor:
    layer, tile = packed.layer, packed.tile
    geometry = layer.geometry
    batch, channels, height, width = x.shape
    out = NHWC.empty(geometry.output_shape(batch, height, width), x)
    if channels == packed.channels:
        x = NHWC.convert(x)
    else:
        x = NHWC.pad(x, packed.channels, geometry.padding)
    if residual is not None:
        residual = NHWC.convert(residual)
    pixels = out.numel() // geometry.out_channels
    if tile.splits == 1:
        results = (packed.bias, residual, out)
    else:
        results = (None, None, allocate((tile.splits * out.numel(),), x, dtype=torch.float32))
    launch(
        "sparsify.kernels.tiled.programs:convolve",
        ceil_div(pixels, tile.m) * tile.blocks_per_pixel_tile(geometry),
        (x, packed.weight, *results, pixels, *x.shape[2:], *out.shape[2:]),
        packed.constants,
        warps=tile.warps,
        stages=tile.stages,
        overlap=tile.overlap,
    )
    if tile.splits == 1:
        return out
    return finish(results[2], packed.bias, residual, layer.activation, out)


KERNEL = Kernel("tiled", "cuda", skips_zeros=False, configs=configs, pack=pack, run=run)
