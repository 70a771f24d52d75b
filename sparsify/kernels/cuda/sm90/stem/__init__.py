"""A network's first convolution with its epilogue and max-pool, from the user's own tensor.

It is a part of `patch`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.regions import Constants, ConvEpilogue
from sparsify.kernels.building import deferred
from sparsify.kernels.contract import Kernel
from sparsify.kernels.cuda import launch
from sparsify.kernels.cuda.operands import await_packing, delivered, padded_channels, writable
from sparsify.kernels.cuda.program import load
from sparsify.kernels.cuda.sm90.stem.arguments import describe_launch
from sparsify.kernels.cuda.sm90.stem.program import Variant
from sparsify.kernels.cuda.sm90.stem.space import Strip, configs, fits, validate
from sparsify.kernels.cuda.sm90.stem.steps import vectors_of
from sparsify.kernels.cuda.sm90.stem.units import MAX_CHANNELS
from sparsify.kernels.cuda.work import BLOCK
from sparsify.kernels.triton.epilogue import pitch_of
from sparsify.support import private
from sparsify.support.cuda_driver import Context

__all__ = ["CONV_EPILOGUE", "MAX_CHANNELS"]


@dataclass(frozen=True)
class Packed:
    region: ConvEpilogue
    program: Variant
    weights: Tensor
    vectors: Tensor  # [filter block][step][filter]


def pack(region: ConvEpilogue, strip: Strip, constants: Constants) -> Packed:
    program = Variant.of(region, strip.pixels)
    if not fits(program):
        raise Refusal(f"patch cannot fit {strip} in registers for this layer")
    weight = constants.weights[0][0].detach()
    if program.quantises:
        weight = weight.to(torch.bfloat16 if program.element == "bf16" else torch.float16)
    weights = program.units.pack(weight, program.folds)
    vectors = vectors_of(region, constants, len(weights) * BLOCK)
    by_block = vectors.unflatten(1, (-1, BLOCK)).transpose(0, 1).contiguous()
    await_packing(by_block)
    return Packed(region, program, weights, by_block)


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    region = packed.region
    x = inputs[0].to(region.inputs[0].dtype)
    (shape,) = region.output_shapes(tuple(x.shape))
    result = writable(shape, x, region.out_dtype, out)
    if not deferred(packed.program):
        _launch(packed, x, result)
    return [delivered(result, shape[1], out)]


def _launch(packed: Packed, x: Tensor, result: Tensor) -> None:
    device = x.device.index
    with Context(device):
        _encode(
            packed.region,
            packed.program,
            x.shape,
            tuple([stride * x.element_size() for stride in x.stride()]),
            pitch_of(result) * result.element_size(),
            tuple([tensor.data_ptr() for tensor in (x, result, packed.weights, packed.vectors)]),
            device,
            private.current_raw_stream(device),
        )()


@functools.lru_cache(maxsize=256)
def _encode(
    region: ConvEpilogue,
    program: Variant,
    shape: tuple[int, ...],
    byte_strides: tuple[int, ...],
    out_pixel_bytes: int,
    addresses: tuple[int, ...],
    device: int,
    stream: int,
) -> launch.Launch:
    a, grid = describe_launch(region, program, shape)
    a.input, a.output, a.weights, a.vectors = addresses
    a.image_bytes, a.channel_bytes, a.row_bytes, a.column_bytes = byte_strides
    a.out_pixel_bytes = out_pixel_bytes
    size = min(2, program.out_itemsize)  # fp32 does not leave through the map
    sizes = (padded_channels(a.filters, size), shape[0], a.out_columns, a.out_rows)
    box = (BLOCK, 1, program.pixels, 1)
    boxes = launch.Boxes(sizes, out_pixel_bytes // size, box, itemsize=size)
    parameters = (launch.tensor_map(a.output, boxes), a)
    function = load(program, device)
    return launch.Launch(function, grid, 128, program.shared_bytes, stream, True, parameters)


CONV_EPILOGUE = Kernel(
    "patch",
    "cuda",
    ConvEpilogue,
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_int8=True,
)
