"""The global average pool, alone or inside the classifier that reads it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, GlobalPool, Weights
from sparsify.kernels.contract import Kernel
from sparsify.kernels.layouts import NHWC, allocate
from sparsify.kernels.triton.epilogue import finish, pitch_of, pitched
from sparsify.kernels.triton.launch import ceil_div, launch
from sparsify.kernels.triton.pointwise.support import OnePass, channel_block, require_support
from sparsify.kernels.triton.product import Product

_TILE = 4096
_ROWS_OF_A_PART = 512
_ENOUGH_SUMS = 2**18
_MOST_PARTS = 32
_MOST_CLASSIFIED = 8  # images; each reads all of the weights
_CLASSIFIED_CHANNELS, _CLASSIFIED_FILTERS = 128, 128

Packed = tuple[Layer, Weights] | None


def partial_sums(x: Tensor) -> Tensor:
    """Images by parts by channels, in fp32."""
    batch, channels, height, width = x.shape
    parts = min(_MOST_PARTS, ceil_div(height * width, _ROWS_OF_A_PART))
    sums = allocate((batch, parts, channels), x, dtype=torch.float32)
    _average(pitched(x), sums, height * width, parts, 1, channels)
    return sums


def _average(x: Tensor, out: Tensor, rows: int, parts: int, divisor: int, pitch: int) -> None:
    channels = x.numel() // (len(x) * rows)
    # With many images, long rows spare the lanes from summing among themselves.
    is_wide = len(x) * parts * channels >= _ENOUGH_SUMS
    block_c = channel_block(channels, 1024 if is_wide else 64)
    launch(
        "sparsify.kernels.triton.pointwise.programs:average",
        len(x) * parts * ceil_div(channels, block_c),
        (x, out, rows, parts, divisor, pitch_of(x) if x.dim() == 4 else channels, pitch),
        {"CHANNELS": channels, "BLOCK_ROWS": _TILE // block_c, "BLOCK_C": block_c},
        overlap=True,
    )


def configs(region: GlobalPool, masks: Sequence[Tensor]) -> list[OnePass]:
    require_support(region)
    batch, channels, height, width = region.inputs[0].shape
    if region.classifier and (
        batch > _MOST_CLASSIFIED
        or height * width > _ROWS_OF_A_PART
        or channels > _MOST_PARTS * _CLASSIFIED_CHANNELS
    ):
        raise Refusal(
            f"the classifier pools at most {_MOST_CLASSIFIED} small images itself, "
            f"got {batch} of {channels}x{height}x{width}"
        )
    return [OnePass()]


def validate(region: GlobalPool, saved: Any) -> OnePass:
    require_support(region)
    return OnePass.from_dict(saved)


def pack(region: GlobalPool, config: OnePass, constants: Constants) -> Packed:
    if region.classifier is None:
        return None
    weight, bias = constants.weights[0]
    return region.classifier, (weight.flatten(1).contiguous(), bias)


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    x = pitched(inputs[0])
    batch, channels, height, width = x.shape
    pixels = height * width
    if out is None:
        out = NHWC.empty((batch, len(packed[1][0]) if packed else channels, 1, 1), x)
    if packed is None:
        x = partial_sums(x) if pixels > _ROWS_OF_A_PART else x
        _average(x, out, x.numel() // (batch * channels), 1, pixels, pitch_of(out))
        return [out]
    layer, (weight, bias) = packed
    parts = ceil_div(channels, _CLASSIFIED_CHANNELS)
    sums = allocate((parts * out.numel(),), x, dtype=torch.float32)
    launch(
        "sparsify.kernels.triton.pointwise.programs:classify",
        parts * batch * ceil_div(len(weight), _CLASSIFIED_FILTERS),
        (x, weight, sums, batch, pixels, pitch_of(x)),
        {
            "L": Product.of(layer),
            "BLOCK_ROWS": 64,
            "BLOCK_C": _CLASSIFIED_CHANNELS,
            "BLOCK_N": _CLASSIFIED_FILTERS,
        },
        warps=8,
        overlap=True,
    )
    return [finish(sums, bias, None, layer.activation, out)]


KERNEL = Kernel(
    "tiled",
    "cuda",
    GlobalPool,
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
)
