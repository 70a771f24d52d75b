"""A general epilogue as one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Epilogue, Pool, Window
from sparsify.ir.regions import Constants, ConvEpilogue
from sparsify.kernels.contract import Kernel
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.epilogue import has_pitch, pitch_of, pitched_or_none
from sparsify.kernels.triton.launch import ceil_div, launch
from sparsify.kernels.triton.pointwise.support import OnePass, channel_block, require_support
from sparsify.kernels.triton.scaling import as_constant, numbers_of

MOST_TAPS = 49  # they are unrolled
_UNPOOLED = Pool(Window((1, 1), (1, 1), (0, 0), (1, 1), False))

Packed = tuple[Epilogue, Tensor | None]


def sweep(
    x: Tensor,
    epilogue: Epilogue,
    vectors: Tensor | None = None,
    addend: Tensor | None = None,
    out: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    x, pool = x if has_pitch(x) else NHWC.convert(x), epilogue.pool or _UNPOOLED
    addend = pitched_or_none(addend)
    batch, channels, height, width = x.shape
    if out is None:
        out = NHWC.empty((batch, channels, *pool.output_size(height, width)), x, epilogue.dtype)
    result = out
    if all(map(_fills_words, (x, out))):
        word = torch.int32 if x.dtype.is_signed else torch.uint32
        x, out = (t.movedim(1, 3).view(word).movedim(3, 1) for t in (x, out))
        channels //= 4
    pixels, block_c = out.numel() // channels, channel_block(channels)
    block_pixels = (1024 if x.is_floating_point() else 512) // block_c
    pitches, numbers = map(pitch_of, (x, addend, out)), numbers_of(None, epilogue)
    launch(
        "sparsify.kernels.triton.pointwise.programs:sweep",
        ceil_div(pixels, block_pixels) * ceil_div(channels, block_c),
        (x, gates, vectors, addend, out, numbers, pixels, height, width, *out.shape[2:], *pitches),
        {
            "CHANNELS": channels,
            "EPILOGUE": as_constant(epilogue),
            "POOL": pool,
            "BLOCK_PIXELS": block_pixels,
            "BLOCK_C": block_c,
        },
        overlap=True,
    )
    return result


def _fills_words(x: Tensor) -> bool:
    numbers = x.shape[1], x.storage_offset(), x.stride(0), *x.stride()[2:]
    return x.itemsize == 1 and x.stride(1) == 1 and all(number % 4 == 0 for number in numbers)


def validate(region: ConvEpilogue, saved: Any) -> OnePass:
    require_support(region)
    pool = region.epilogue.pool
    if region.layer or (pool and region.epilogue.keeps_unpooled):
        raise Refusal("a pass takes no layer, and has one result")
    if pool and pool.window.kernel_size[0] * pool.window.kernel_size[1] > MOST_TAPS:
        raise Refusal(f"a pass pools at most {MOST_TAPS} pixels, got {pool.window.kernel_size}")
    return OnePass.from_dict(saved)


def configs(region: ConvEpilogue, masks: Sequence[Tensor]) -> list[OnePass]:
    return [validate(region, {})]


def pack(region: ConvEpilogue, config: OnePass, constants: Constants) -> Packed:
    return region.epilogue, constants.vectors


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    epilogue, vectors = packed
    return [sweep(inputs[0], epilogue, vectors, inputs[-1] if epilogue.has_addend else None, out)]


KERNEL = Kernel(
    "tiled",
    "cuda",
    ConvEpilogue,
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_int8=True,
)
