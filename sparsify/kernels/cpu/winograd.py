"""`winograd` on a CPU: F(4x4, 3x3) in the engine, with a quarter of the multiplications."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Geometry, Layer
from sparsify.kernels.contract import Config, layer_kernel
from sparsify.kernels.cpu import abi, host
from sparsify.kernels.cpu.convolution import Convolution, require_engine
from sparsify.kernels.cpu.layout import CNHW
from sparsify.kernels.layouts import Layout

_FEWEST_CHANNELS = 8  # with fewer, the transforms cost more than they save
_MOST_SQUARES = 54  # from here on, transforming the filters for each tile hardly counts
_FEWEST_SQUARES = 12
_MOST_SCRATCH_BYTES = 2**21  # of transformed input, for each thread
_SQUARE_BYTES = 4 * 6 * 6  # of transformed input, for each channel


@dataclass(frozen=True)
class Squares(Config):
    squares: int  # the most, of 4x4 outputs each, that a tile holds

    @property
    def layout(self) -> Layout:
        return CNHW

    @property
    def product_share(self) -> float:
        return 6 * 6 / (4 * 4 * 3 * 3)

    def __str__(self) -> str:
        return f"{host.instruction_set().name}, F(4x4, 3x3), tiles of {self.squares} squares"


@dataclass(frozen=True)
class BundledFilters:
    """The nine taps as they are: the engine transforms them as it goes."""

    function: ClassVar[str] = "winograd"
    lanes: int
    most_squares: int
    values: np.ndarray  # by bundle of filters, block of channels, tap, channel and filter

    @staticmethod
    def of(weight: Tensor, lanes: int, most_squares: int) -> "BundledFilters":
        filters, channels = weight.shape[:2]
        bundle, depth = abi.BUNDLE_VECTORS * lanes, abi.WINOGRAD_DEPTH
        taps = weight.detach().float().flatten(2)
        taps = F.pad(taps, (0, 0, 0, -channels % depth, 0, -filters % bundle))
        blocks = taps.unflatten(1, (-1, depth)).unflatten(0, (-1, bundle)).permute(0, 2, 4, 3, 1)
        return BundledFilters(lanes, most_squares, blocks.contiguous().flatten().numpy())

    def describe(self, geometry: Geometry, **shared: Any) -> abi.WinogradWeights:
        return abi.WinogradWeights(
            values=self.values.ctypes.data,
            filters=geometry.out_channels,
            most_squares=self.most_squares,
            **shared,
        )


def _require_support(layer: Layer) -> None:
    geometry = layer.geometry
    for what, wanted, found in (
        ("a window", (3, 3), geometry.kernel_size),
        ("a stride", (1, 1), geometry.stride),
        ("a dilation", (1, 1), geometry.dilation),
    ):
        if found != wanted:
            raise Refusal("winograd needs {} of {}x{}, got {}x{}".format(what, *wanted, *found))
    if geometry.groups > 1:
        raise Refusal(f"winograd needs one group, got {geometry.groups}")
    require_engine("winograd", layer)


def validate(layer: Layer, saved: Any) -> Squares:
    _require_support(layer)
    return Squares.from_dict(saved, squares=range(1, 257))


def configs(layer: Layer, mask: Tensor) -> list[Squares]:
    _require_support(layer)
    if (channels := layer.geometry.in_channels) < _FEWEST_CHANNELS:
        raise Refusal(f"winograd needs {_FEWEST_CHANNELS} or more input channels, got {channels}")
    that_fit = _MOST_SCRATCH_BYTES // (_SQUARE_BYTES * channels)
    return [Squares(min(max(that_fit, _FEWEST_SQUARES), _MOST_SQUARES))]


def pack(layer: Layer, config: Squares, weight: Tensor, bias: Tensor | None) -> Convolution:
    filters = BundledFilters.of(weight, host.instruction_set().lanes, config.squares)
    return Convolution(layer, filters, bias)


KERNEL = layer_kernel(
    "winograd",
    "cpu",
    False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=Convolution.__call__,
)
