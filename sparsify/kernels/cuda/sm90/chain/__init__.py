"""Layers back to back with their intermediates on chip, such as a whole bottleneck block.

The dense form is a part of `patch`, and the sparse form of `two_four`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsify.ir.regions import Constants, ConvChain
from sparsify.kernels.building import deferred
from sparsify.kernels.contract import Kernel
from sparsify.kernels.cuda import launch
from sparsify.kernels.cuda.finishing import Finish
from sparsify.kernels.cuda.operands import (
    await_packing,
    delivered,
    readable,
    writable,
)
from sparsify.kernels.cuda.program import load
from sparsify.kernels.cuda.sm90.arguments import describe_launch
from sparsify.kernels.cuda.sm90.chain.arguments import describe_chain
from sparsify.kernels.cuda.sm90.chain.packing import Weights
from sparsify.kernels.cuda.sm90.chain.program import Variant
from sparsify.kernels.cuda.sm90.chain.space import configs, plan_of, validate
from sparsify.kernels.cuda.sm90.chain.tiling import ChainPlan, finishes_of
from sparsify.kernels.cuda.sm90.tiling import Tile
from sparsify.kernels.triton.epilogue import pitch_of
from sparsify.support import private
from sparsify.support.cuda_driver import Context


@dataclass(frozen=True)
class Packed:
    region: ConvChain
    plan: ChainPlan
    program: Variant
    finishes: tuple[Finish, ...]
    weights: Weights


def takes(region: ConvChain) -> bool:
    return bool(region.head or region.tail)


def kernel(
    name: str, is_sparse: bool, lay_out: Callable[[ConvChain, Any, Constants], Weights]
) -> Kernel:
    def pack(region: ConvChain, tile: Tile, constants: Constants) -> Packed:
        plan = plan_of(region, tile)
        weights = lay_out(region, plan, constants)
        await_packing(weights.stages)
        return Packed(region, plan, Variant.of(region, plan), finishes_of(region), weights)

    offers, accepts = functools.partial(configs, is_sparse), functools.partial(validate, is_sparse)
    return Kernel(name, "cuda", ConvChain, is_sparse, offers, accepts, pack, run, takes_int8=True)


def run(packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
    shapes = packed.region.output_shapes(*[tuple(x.shape) for x in inputs])
    outs = list(zip(shapes, (out, None), strict=False))
    results = [
        writable(shape, inputs[0], finish.dtypes[1], out)
        for (shape, out), finish in zip(outs, packed.finishes[1:], strict=False)
    ]
    dtypes = packed.finishes[0].dtypes[0], packed.finishes[1].dtypes[2]
    inputs = [readable(x, dtype) for x, dtype in zip(inputs, dtypes, strict=False)]
    if not deferred(packed.program):
        _launch(packed, inputs, results)
    return [delivered(r, shape[1], out) for r, (shape, out) in zip(results, outs, strict=True)]


def _launch(packed: Packed, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    device = inputs[0].device.index
    # Where there is no addend or no tail, its map goes unused.
    tensors = (inputs[0], results[0], inputs[-1], results[-1], *packed.weights)
    with Context(device):
        _encode(
            packed.plan,
            packed.program,
            packed.finishes,
            (len(inputs[0]), *inputs[0].shape[2:]),
            (len(inputs[-1]), *inputs[-1].shape[2:]),
            tuple([pitch_of(tensor) for tensor in tensors[:3]]),
            results[-1].shape[1],
            packed.weights.step_counts.shape[-1] - 1,
            tuple([tensor.data_ptr() for tensor in tensors]),
            device,
            private.current_raw_stream(device),
        )()


@functools.lru_cache(maxsize=1024)
def _encode(
    plan: ChainPlan,
    program: Variant,
    finishes: tuple[Finish, ...],
    size: tuple[int, int, int],
    addend_size: tuple[int, int, int],
    strides: tuple[int, ...],
    tail_filters: int,
    stages_per_ring: int,
    addresses: tuple[int, ...],
    device: int,
    stream: int,
) -> launch.Launch:
    a, boxes = describe_launch(plan, size, addend_size, strides)
    a.stages, a.step_counts, a.bias = addresses[4:]
    a.stages_per_block = stages_per_ring
    tail = replace(boxes[1], sizes=(tail_filters, *boxes[1].sizes[1:]), pixel_stride=tail_filters)
    return launch.Launch(
        load(program, device),
        (min(a.tiles, torch.cuda.get_device_properties(device).multi_processor_count), 1),
        program["THREADS"],
        plan.shared_bytes(plan.slots),
        stream,
        plan.tile.overlap,
        (*map(launch.tensor_map, addresses, (*boxes, tail)), a, describe_chain(plan, finishes)),
    )
