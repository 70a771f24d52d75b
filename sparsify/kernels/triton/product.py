"""A layer as a Triton program sees it: one constant, whose fields are read while compiling."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsify.ir.activations import Activation
from sparsify.ir.layer import Layer
from sparsify.kernels.contract import powers_of_two, require_dtype
from sparsify.kernels.triton.launch import require_triton

# What a saved config may ask for.
WARPS, STAGES, SIDES = powers_of_two(1, 16), range(1, 9), powers_of_two(16, 512)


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
            layer.activation,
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


def require_triton_layer(kernel: str, layer: Layer) -> None:
    require_triton(kernel, layer.target.capability)
    require_dtype(kernel, layer, torch.float16, torch.bfloat16, torch.float32)


def round_to_tf32(weight: Tensor) -> Tensor:
    rounded = ((weight.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(weight.isfinite() & rounded.isfinite(), rounded, weight)
