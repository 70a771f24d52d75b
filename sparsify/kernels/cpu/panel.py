"""`panel`: the CPU engine with dense weights, so that unpruned layers share its layout."""

import functools

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Layer
from sparsify.kernels.contract import Config, layer_kernel
from sparsify.kernels.cpu import byte_filters
from sparsify.kernels.cpu.abi import FILTERS_AT_ONCE
from sparsify.kernels.cpu.blocking import DenseFilters
from sparsify.kernels.cpu.convolution import Convolution, require_engine
from sparsify.kernels.cpu.tiling import ByteTiling, Tiling, in_runs, validate

_FEW_PIXELS = 256
_SHORT_FILTER = 64  # its products are too few to hide the start of a narrow tile


def configs(layer: Layer, mask: Tensor) -> list[Config]:
    require_engine("panel", layer)
    filters = layer.geometry.out_channels // layer.geometry.groups
    if layer.formats:
        return [in_runs()]
    if layer.geometry.groups > 1 and filters < FILTERS_AT_ONCE:
        raise Refusal(f"panel needs {FILTERS_AT_ONCE} or more filters in a group, got {filters}")
    if layer.geometry.filter_length <= _SHORT_FILTER:
        return [Tiling(96, 75)]
    # Few pixels share each weight, so wider tiles, which read the weights fewer times, win.
    return [Tiling(72 if layer.output_pixels <= _FEW_PIXELS else 48, 75)]


def pack(
    layer: Layer,
    tiling: Tiling | ByteTiling,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None = None,
) -> Convolution:
    if isinstance(tiling, ByteTiling):
        return tiling.pack(byte_filters.dense, layer, weight, bias, scales)
    blocking = tiling.blocking(layer)
    return Convolution(layer, DenseFilters.of(weight, layer.geometry, blocking), bias)


KERNEL = layer_kernel(
    "panel",
    "cpu",
    False,
    configs=configs,
    validate=functools.partial(validate, "panel"),
    pack=pack,
    run=Convolution.__call__,
    takes_int8=True,
)
