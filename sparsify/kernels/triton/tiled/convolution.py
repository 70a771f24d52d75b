"""Packs and launches the implicit GEMM, with whatever a region adds to it."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.ir.epilogues import Epilogue
from sparsify.ir.layer import Geometry, Layer
from sparsify.kernels.layouts import NHWC, allocate
from sparsify.kernels.triton.epilogue import finish, pitch_of, pitched, pitched_or_none, readable_by
from sparsify.kernels.triton.launch import ceil_div, launch
from sparsify.kernels.triton.product import Product, round_to_tf32
from sparsify.kernels.triton.scaling import as_constant, numbers_of, terms_of
from sparsify.kernels.triton.tiled.space import Tile, aligned_channels


@dataclass(frozen=True)
class Packed:
    layer: Layer
    tile: Tile
    product: Product
    weight: Tensor
    bias: Tensor | None  # or the terms of an 8-bit layer

    def readable(self, x: Tensor) -> Tensor:
        """`x` as the program reads it."""
        layer, geometry = self.layer, self.layer.geometry
        channels = self.product.channels * self.product.groups
        if self.tile.gathers:
            return x
        if self.product.columns != geometry.kernel_size[1]:
            return _as_patches(layer, x)
        if channels == geometry.in_channels:
            return readable_by(layer, x)
        form = layer.formats.input if layer.formats else layer.dtype
        return NHWC.pad(x, channels, geometry.padding, form)

    def strides(self, x: Tensor) -> tuple[int, ...]:
        return x.stride() if self.tile.gathers else (0, 0, 0, pitch_of(x))


def pack(
    layer: Layer, tile: Tile, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None
) -> Packed:
    bias = terms_of(layer, weight, bias, scales)
    product, weight = Product.of(layer), weight.permute(0, 2, 3, 1)
    spare = 0 if tile.gathers else aligned_channels(layer) - layer.geometry.in_channels
    if spare and _takes_patches(layer.geometry):
        product = replace(product, channels=weight[0, 0].numel(), columns=1, stride_w=1)
    elif spare:
        weight = F.pad(weight, (0, spare))
        # The copy that pads the channels adds the border too, which spares the kernel its checks.
        product = replace(product, channels=weight.shape[3], top=0, left=0, is_padded=False, fill=0)
    if (merged := tile.merged_groups) > 1:
        weight, product = _block_diagonal(weight, product, merged), product.merging(merged)
    if product.tf32:
        weight = round_to_tf32(weight)
    return Packed(layer, tile, product, weight.contiguous(), bias)


def run(
    packed: Packed,
    x: Tensor,
    residual: Tensor | None,
    out: Tensor | None = None,
    *,
    gates: Tensor | None = None,
    shortcut: tuple[Packed, Tensor] | None = None,
    epilogue: tuple[Epilogue, Tensor | None, Tensor | None] | None = None,
) -> Tensor:
    """`out` may be wider than the layer's dtype, and then gets the sums unrounded.

    `gates` scale each image's channels. The `shortcut` comes with its input, and any bias only in
    8 bits. The `epilogue` comes with its vectors and addend. Neither goes with split-K.
    """
    layer, tile, geometry = packed.layer, packed.tile, packed.layer.geometry
    if out is None:
        out = NHWC.empty(geometry.output_shape(len(x), *x.shape[2:]), x, layer.out_dtype)
    x, residual = packed.readable(x) if gates is None else pitched(x), pitched_or_none(residual)
    steps, vectors, addend = epilogue or (None, None, None)
    addend = pitched_or_none(addend)
    side = shortcut[0].readable(shortcut[1]) if shortcut else None
    pixels = out.numel() // geometry.out_channels
    is_whole = tile.splits == 1
    wide, numbers = torch.int32 if layer.formats else torch.float32, numbers_of(layer, steps)
    sums = out if is_whole else allocate((tile.splits * out.numel(),), x, dtype=wide)
    launch(
        "sparsify.kernels.triton.tiled.programs:convolve",
        ceil_div(pixels, tile.m) * tile.blocks_per_pixel_tile(geometry),
        (
            *(x, packed.weight, *((packed.bias, residual) if is_whole else (None, None)), gates),
            *(side, *((shortcut[0].weight, shortcut[0].bias) if shortcut else (None, None))),
            *(vectors, addend, sums, numbers),
            *(pixels, *x.shape[2:], *out.shape[2:], *map(pitch_of, (residual, addend, out))),
            *packed.strides(x),
            *((0, 0, 0) if side is None else (*side.shape[2:], pitch_of(side))),
        ),
        {
            "L": packed.product,
            "SHORTCUT": shortcut[0].product if shortcut else None,
            "EPILOGUE": as_constant(steps),
            "T": tile,
        },
        warps=tile.warps,
        stages=tile.stages,
        overlap=tile.overlap,
    )
    return out if is_whole else finish(sums, packed.bias, residual, layer.activation, out, numbers)


def _block_diagonal(weight: Tensor, product: Product, merged: int) -> Tensor:
    """Each filter, with zeros for the channels of the groups that are merged with its own."""
    member = torch.arange(len(weight), device=weight.device) // product.filters % merged
    owner = torch.arange(merged, device=weight.device).repeat_interleave(product.channels)
    return torch.where(member.view(-1, 1, 1, 1) == owner, weight.repeat(1, 1, 1, merged), 0)


def _takes_patches(geometry: Geometry) -> bool:
    """Whether the windows tile each row, so that a window's pixels are as good as channels."""
    columns = geometry.kernel_size[1]
    tiles = geometry.stride[1] == columns > 1 and geometry.dilation[1] == 1
    return tiles and not any(geometry.padding[2:]) and columns * geometry.in_channels % 4 == 0


def _as_patches(layer: Layer, x: Tensor) -> Tensor:
    (batch, _, height, width), columns = x.shape, layer.geometry.kernel_size[1]
    pixels = NHWC.convert(readable_by(layer, x[..., : width - width % columns])).permute(0, 2, 3, 1)
    return pixels.reshape(batch, height, width // columns, -1).permute(0, 3, 1, 2)
