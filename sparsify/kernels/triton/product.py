"""A layer as a Triton program sees it: one constant, whose fields are read while compiling."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Layer
from sparsify.ir.quantisation import Quantisation
from sparsify.kernels.contract import powers_of_two, require_dtype
from sparsify.kernels.triton.launch import DTYPES, require_triton

# What a saved config may ask for.
WARPS, STAGES, SIDES = powers_of_two(1, 16), range(1, 9), powers_of_two(16, 512)
_LONGEST_SUM = 2**31 // (255 * 128)


@dataclass(frozen=True)
class Product:
    groups: int
    channels: int  # of one group
    filters: int  # of one group
    rows: int
    columns: int
    stride_h: int
    stride_w: int
    dilation_h: int
    dilation_w: int
    top: int
    left: int
    is_padded: bool
    tf32: bool
    activation: Activation
    is_int8: bool
    is_unsigned: bool  # its input
    fill: int  # what its padding reads as

    @staticmethod
    def of(layer: Layer) -> "Product":
        g = layer.geometry
        return Product(
            g.groups,
            g.in_channels // g.groups,
            g.out_channels // g.groups,
            *g.kernel_size,
            *g.stride,
            *g.dilation,
            g.padding[0],
            g.padding[2],
            any(g.padding),
            layer.allow_tf32 and layer.dtype == torch.float32,
            Activation() if _saturates_alike(layer) else layer.activation,
            layer.formats is not None,
            layer.in_dtype == torch.uint8,
            layer.formats.input.zero_point if layer.formats and any(g.padding) else 0,
        )

    def merging(self, count: int) -> "Product":
        """With every `count` neighbouring groups taken as one."""
        channels, filters = self.channels * count, self.filters * count
        return replace(self, groups=self.groups // count, channels=channels, filters=filters)

    @property
    def taps(self) -> int:
        return self.rows * self.columns

    @property
    def depth(self) -> int:
        return self.taps * self.channels

    @property
    def is_pointwise(self) -> bool:
        return self.taps * self.stride_h * self.stride_w == 1 and not self.is_padded


def _saturates_alike(layer: Layer) -> bool:
    """Whether its activation only clamps, and no closer than rounding to 8 bits will."""
    output, activation = layer.formats and layer.formats.output, layer.activation
    if not isinstance(output, Quantisation) or activation.name not in ("relu", "hardtanh"):
        return False
    least, most = ((limit - output.zero_point) * output.scale for limit in output.limits)
    if activation.name == "relu":
        return least >= 0
    return activation.alpha <= least and most <= activation.beta + output.scale / 4


def require_triton_layer(kernel: str, layer: Layer) -> None:
    require_triton(kernel, layer.target.capability)
    require_dtype(kernel, layer, torch.float16, torch.bfloat16, torch.float32, torch.int8)
    if layer.formats is None:
        return
    if wide := {layer.out_dtype, layer.residual_dtype} - set(DTYPES):
        raise Refusal(f"{kernel} cannot read or write {wide.pop()}")
    if (length := layer.geometry.filter_length) > _LONGEST_SUM:
        raise Refusal(f"{kernel} sums at most {_LONGEST_SUM} products in 32 bits, got {length}")


def depths(layer: Layer) -> tuple[int, ...]:
    """Of one step on the tensor cores."""
    return SIDES[1:] if layer.formats else SIDES


def round_to_tf32(weight: Tensor) -> Tensor:
    rounded = ((weight.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(weight.isfinite() & rounded.isfinite(), rounded, weight)
