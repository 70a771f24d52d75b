"""Packs for convolve.cu, and launches it."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsify.ir.regions import Constants
from sparsify.kernels.cuda import launch
from sparsify.kernels.cuda.finishing import BYTES, Finish
from sparsify.kernels.cuda.operands import (
    await_packing,
    run_with,
)
from sparsify.kernels.cuda.program import load
from sparsify.kernels.cuda.sm90.arguments import describe_launch
from sparsify.kernels.cuda.sm90.program import Variant
from sparsify.kernels.cuda.sm90.stream import Stream
from sparsify.kernels.cuda.sm90.tiling import Plan
from sparsify.kernels.cuda.work import BLOCK
from sparsify.kernels.triton.epilogue import pitch_of
from sparsify.support import private
from sparsify.support.cuda_driver import Context


@dataclass(frozen=True)
class Packed:
    plan: Plan
    program: Variant
    finish: Finish
    stages: Tensor
    step_counts: Tensor
    vectors: Tensor


def assemble(name: str, finish: Finish, plan: Plan, stream: Stream, constants: Constants) -> Packed:
    tile, work = plan.tile, plan.work
    inputs = finish.dtypes[:: 2 if work.shortcut else 3]
    program = Variant(
        name,
        finish.element,
        plan.pixels,
        tile.is_sparse,
        tile.warpgroups,
        tile.stage_steps,
        finish.recipe,
        tile.teams,
        tile.splits,
        work.pools,
        tuple(BYTES[dtype] for dtype in inputs if dtype in BYTES),
        work.chunk_cells,
        plan.step_parts,
        stream.has_dense_steps,
    )
    if stream.is_even:
        plan = replace(plan, stages=stream.stages.shape[1])
    vectors = finish.vectors(constants, plan.filter_tiles * tile.warpgroups * BLOCK)
    await_packing(vectors)
    return Packed(plan, program, finish, stream.stages, stream.step_counts, vectors)


def run(packed: Packed, x: Tensor, addend: Tensor | None, out: Tensor | None) -> list[Tensor]:
    return run_with(_launch, packed, x, addend, out)


def _launch(packed: Packed, x: Tensor, addend: Tensor | None, results: list[Tensor]) -> None:
    device = x.device.index
    addend = results[0] if addend is None else addend  # then its map goes unused
    constants = packed.stages, packed.step_counts, packed.vectors
    tensors = (x, results[0], addend, results[-1], *constants)
    with Context(device):
        _encode(
            packed.plan,
            packed.program,
            packed.finish,
            packed.stages.shape[1],
            (len(x), *x.shape[2:]),
            (len(addend), *addend.shape[2:]),
            tuple([pitch_of(tensor) for tensor in tensors[:4]]),
            tuple([tensor.data_ptr() for tensor in tensors]),
            device,
            private.current_raw_stream(device),
        )()


# torch's allocator hands out the same addresses call after call. No tensor is kept alive here.
@functools.lru_cache(maxsize=2048)
def _encode(
    plan: Plan,
    program: Variant,
    finish: Finish,
    stages_per_block: int,
    size: tuple[int, int, int],
    addend_size: tuple[int, int, int],
    strides: tuple[int, ...],
    addresses: tuple[int, ...],
    device: int,
    stream: int,
) -> launch.Launch:
    a, boxes = describe_launch(plan, size, addend_size, strides, may_pace=True)
    a.residual, a.direct, a.stages, a.step_counts, a.bias = addresses[2:]
    a.stages_per_block, a.direct_stride = stages_per_block, strides[3]
    a.numbers = finish.numbers
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    if plan.keeps_weights:
        processors = max(1, processors // a.filter_tiles) * a.filter_tiles
    return launch.Launch(
        load(program, device),
        (a.tiles, program.splits) if program.splits else (min(a.tiles, processors), 1),
        128 * (1 + program.warpgroups * program.teams),
        plan.shared_bytes(plan.slots),
        stream,
        plan.tile.overlap,
        (*map(launch.tensor_map, addresses[:3], boxes), a),
    )
