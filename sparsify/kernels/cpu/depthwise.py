"""`depthwise` on a CPU: each filter slides over one channel, in the engine's layout."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Geometry, Layer
from sparsify.kernels.contract import Config, layer_kernel
from sparsify.kernels.cpu import abi, host
from sparsify.kernels.cpu.convolution import Convolution, Sums, require_engine
from sparsify.kernels.cpu.layout import CNHW
from sparsify.kernels.layouts import Layout

_MOST_EXACT_TAPS = 2**24 // (256 * 128)  # it may sum in fp32


@dataclass(frozen=True)
class Rows(Config):
    """The engine sizes its blocks by itself, for each input."""

    @property
    def layout(self) -> Layout:
        return CNHW

    def __str__(self) -> str:
        return f"{host.instruction_set().name}, blocks of rows"


@dataclass(frozen=True)
class ColumnFilters:
    function: ClassVar[str] = "depthwise"
    lanes: int
    values: np.ndarray  # by filter, column and row
    fours: np.ndarray  # of 8-bit weights: words, by filter and row

    def describe(self, geometry: Geometry, **shared: Any) -> abi.DepthwiseWeights:
        multiplier = geometry.out_channels // geometry.in_channels
        values, fours = self.values.ctypes.data, self.fours.ctypes.data
        return abi.DepthwiseWeights(values=values, fours=fours, multiplier=multiplier, **shared)


def _require_support(layer: Layer) -> None:
    geometry = layer.geometry
    if not geometry.groups == geometry.in_channels > 1:
        # Without the number of channels, so that the report says it once.
        raise Refusal(f"depthwise needs a group for each channel, got {geometry.groups}")
    if layer.formats and (taps := geometry.filter_length) > _MOST_EXACT_TAPS:
        raise Refusal(f"depthwise sums at most {_MOST_EXACT_TAPS} 8-bit taps exactly, got {taps}")
    require_engine("depthwise", layer)


def configs(layer: Layer, mask: Tensor) -> list[Rows]:
    _require_support(layer)
    return [Rows()]


def validate(layer: Layer, saved: Any) -> Rows:
    _require_support(layer)
    return Rows.from_dict(saved)


def pack(
    layer: Layer, config: Rows, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None
) -> Convolution:
    values = weight.detach().float().transpose(2, 3).numpy().flatten()
    lanes = host.instruction_set().lanes
    if scales is None:
        return Convolution(layer, ColumnFilters(lanes, values, np.empty(0, np.uint32)), bias)
    filters = ColumnFilters(lanes, values, _words(weight, layer.geometry.dilation[1]))
    return Convolution(layer, filters, bias, Sums(scales, weight.sum((1, 2, 3))))


def _words(weight: Tensor, dilation: int) -> np.ndarray:
    """Each holds the taps of a row that lie within four columns."""
    taps = len(range(0, 4, dilation))
    rows = F.pad(weight, (0, -weight.shape[3] % taps)).reshape(-1, taps).numpy()
    words = np.zeros((len(rows), 4), np.int8)
    words[:, ::dilation] = rows
    return words.view(np.uint32).flatten()


KERNEL = layer_kernel(
    "depthwise",
    "cpu",
    False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=Convolution.__call__,
    takes_int8=True,
)
