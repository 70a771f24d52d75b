"""`tiled`: im2col as an implicit GEMM on tensor cores. The unfolded input is never stored.

M runs over output pixels, N over filters, and K over a filter's taps and channels.
"""

from typing import Any

from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.kernels.contract import layer_kernel
from sparsify.kernels.triton.tiled import bands, convolution, space
from sparsify.kernels.triton.tiled.convolution import Packed, pack
from sparsify.kernels.triton.tiled.space import Tile


def configs(layer: Layer, mask: Tensor) -> list[Tile]:
    tiles = space.configs(layer, mask)
    return [*bands.configs(layer), *tiles]


def validate(layer: Layer, saved: Any) -> Tile:
    return (bands if bands.is_saved(saved) else space).validate(layer, saved)


def run(packed: Packed, x: Tensor, residual: Tensor | None, out: Tensor | None = None) -> Tensor:
    own = bands.run if isinstance(packed.tile, bands.Band) else convolution.run
    return own(packed, x, residual, out)


KERNEL = layer_kernel(
    "tiled",
    "cuda",
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_out=True,
    takes_int8=True,
)
