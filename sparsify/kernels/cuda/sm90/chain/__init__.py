"""Layers back to back with their intermediates in registers, such as a whole bottleneck block.

It is a part of `patch`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.regions import Constants, ConvChain
from sparsify.kernels.building import deferred
from sparsify.kernels.contract import Kernel
from sparsify.kernels.cuda import launch
from sparsify.kernels.cuda.operands import (
    await_packing,
    delivered,
    readable,
    writable,
)
from sparsify.kernels.cuda.program import load
from sparsify.kernels.cuda.sm90.arguments import describe_launch
from sparsify.kernels.cuda.sm90.chain.arguments import describe_chain
from sparsify.kernels.cuda.sm90.chain.packing import pack_constants
from sparsify.kernels.cuda.sm90.chain.program import Variant
from sparsify.kernels.cuda.sm90.chain.space import configs, validate
from sparsify.kernels.cuda.sm90.chain.tiling import ChainPlan, Links
from sparsify.kernels.cuda.sm90.tiling import Tile
from sparsify.kernels.triton.epilogue import pitch_of
from sparsify.support import private
from sparsify.support.cuda_driver import Context


@dataclass(frozen=True)
class Packed:
    region: ConvChain
    plan: ChainPlan
    program: Variant
    panels: Tensor
    biases: Tensor


def pack(region: ConvChain, tile: Tile, constants: Constants) -> Packed:
    plan = ChainPlan.of_links(Links.of(region), tile)
    if not plan.fits():
        raise Refusal(f"patch cannot keep a tile of {tile} on chip for these layers")
    panels, biases = pack_constants(plan, constants)
    await_packing(panels)
    return Packed(region, plan, Variant.of(region, plan), panels, biases)


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    dtype = packed.panels.dtype
    shapes = packed.region.output_shapes(*[tuple(x.shape) for x in inputs])
    outs = list(zip(shapes, (out, None), strict=False))
    results = [writable(shape, inputs[0], dtype, out) for shape, out in outs]
    inputs = [readable(x, dtype) for x in inputs]
    if not deferred(packed.program):
        _launch(packed, inputs, results)
    return [delivered(r, shape[1], out) for r, (shape, out) in zip(results, outs, strict=True)]


def _launch(packed: Packed, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    device = inputs[0].device.index
    # Where there is no addend or no tail, its map goes unused.
    tensors = (inputs[0], results[0], inputs[-1], results[-1], packed.panels, packed.biases)
    with Context(device):
        _encode(
            packed.plan,
            packed.program,
            (len(inputs[0]), *inputs[0].shape[2:]),
            (len(inputs[-1]), *inputs[-1].shape[2:]),
            tuple([pitch_of(tensor) for tensor in tensors[:3]]),
            results[-1].shape[1],
            tuple([tensor.data_ptr() for tensor in tensors]),
            device,
            private.current_raw_stream(device),
        )()


@functools.lru_cache(maxsize=1024)
def _encode(
    plan: ChainPlan,
    program: Variant,
    size: tuple[int, int, int],
    addend_size: tuple[int, int, int],
    strides: tuple[int, ...],
    tail_filters: int,
    addresses: tuple[int, ...],
    device: int,
    stream: int,
) -> launch.Launch:
    a, boxes = describe_launch(plan, size, addend_size, strides)
    a.stages, a.bias = addresses[4:]
    tail = replace(boxes[1], sizes=(tail_filters, *boxes[1].sizes[1:]), pixel_stride=tail_filters)
    return launch.Launch(
        load(program, device),
        (min(a.tiles, torch.cuda.get_device_properties(device).multi_processor_count), 1),
        program.threads,
        plan.shared_bytes(plan.slots),
        stream,
        plan.tile.overlap,
        (*map(launch.tensor_map, addresses, (*boxes, tail)), a, describe_chain(plan)),
    )


CONV_CHAIN = Kernel(
    "patch",
    "cuda",
    ConvChain,
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
)
