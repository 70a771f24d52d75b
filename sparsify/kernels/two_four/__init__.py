"""`two_four`: convolution and Linear on Hopper's sparse tensor cores, exact for any mask.

Weights that break 2:4 cost extra steps (packing.py), which `channel_order` keeps few.
"""

import ctypes
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.kernels.activations import Activation
from sparsify.kernels.building import deferred
from sparsify.kernels.contract import Kernel
from sparsify.kernels.layer import Layer
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.two_four import driver
from sparsify.kernels.two_four.arguments import CHANNEL_MULTIPLE, describe_launch
from sparsify.kernels.two_four.ordering import channel_order, relative_work
from sparsify.kernels.two_four.packing import pack_stream
from sparsify.kernels.two_four.program import ENTRY_POINT, Program
from sparsify.kernels.two_four.space import configs
from sparsify.kernels.two_four.tiling import BLOCK, SHARED_BYTES, Plan, Tile, round_up

__all__ = ["KERNEL", "channel_order", "relative_work"]

_ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Packed:
    plan: Plan
    program: Program
    activation: Activation
    stages: Tensor
    step_counts: Tensor
    bias: Tensor


def pack(layer: Layer, tile: Tile, weight: Tensor, bias: Tensor | None) -> Packed:
    plan = Plan.of(layer.geometry, tile, layer.has_residual)
    if not plan.fits():
        raise Refusal(f"two_four cannot fit a tile of {tile} in shared memory for this layer")
    program = Program(
        tile.pixels,
        tile.warpgroups,
        tile.stage_steps,
        _ELEMENTS[layer.dtype],
        layer.activation.name,
        layer.has_residual,
    )
    stream = pack_stream(plan, weight)
    padded_bias = torch.zeros(len(stream.stages) * BLOCK, dtype=torch.float32, device="cpu")
    if bias is not None:
        padded_bias[: len(bias)] = bias.detach()
    tensors = [t.to(weight.device) for t in (stream.stages, stream.step_counts, padded_bias)]
    return Packed(plan, program, layer.activation, *tensors)


def run(packed: Packed, x: Tensor, residual: Tensor | None) -> Tensor:
    batch, _, height, width = x.shape
    _, filters, *image = packed.plan.geometry.output_shape(batch, height, width)
    out = NHWC.empty((batch, round_up(filters, CHANNEL_MULTIPLE), *image), x)
    x = _copyable(x)
    residual = None if residual is None else _copyable(residual)
    if not deferred(packed.program):
        _launch(packed, x, out, residual)
    return out if out.shape[1] == filters else NHWC.pad(out[:, :filters], filters, (0, 0, 0, 0))


def _copyable(x: Tensor) -> Tensor:
    """NHWC with every pixel at a multiple of 16 bytes, as the copy engine needs."""
    channels = round_up(x.shape[1], CHANNEL_MULTIPLE)
    if channels == x.shape[1] and x.data_ptr() % 16 == 0 and NHWC.holds(x):
        return x
    return NHWC.pad(x, channels, (0, 0, 0, 0))


def _launch(packed: Packed, x: Tensor, out: Tensor, residual: Tensor | None) -> None:
    batch, _, height, width = x.shape
    device = x.device.index
    addend = out if residual is None else residual
    tensors = (x, out, addend, packed.stages, packed.step_counts, packed.bias)
    with torch.cuda.device(device):
        driver.ensure_context(device)
        _encode(
            packed.plan,
            packed.program,
            packed.activation,
            packed.stages.shape[1],
            (batch, height, width),
            tuple([tensor.data_ptr() for tensor in tensors]),
            device,
            torch.cuda.current_stream(device).cuda_stream,
        )()


# torch's allocator hands out the same addresses call after call. No tensor is kept alive here.
@functools.lru_cache(maxsize=2048)
def _encode(
    plan: Plan,
    program: Program,
    activation: Activation,
    stages_per_block: int,
    size: tuple[int, int, int],
    addresses: tuple[int, ...],
    device: int,
    stream: int,
) -> driver.Launch:
    arguments, boxes = describe_launch(plan, size)
    arguments.stages, arguments.step_counts, arguments.bias = addresses[3:]
    arguments.stages_per_block = stages_per_block
    arguments.alpha, arguments.beta = activation.alpha, activation.beta
    return driver.Launch(
        _load(program, device),
        min(arguments.tiles, torch.cuda.get_device_properties(device).multi_processor_count),
        128 * (1 + program.warpgroups),
        plan.shared_bytes(plan.slots),
        stream,
        plan.tile.overlap,
        (*map(driver.tensor_map, addresses[:3], boxes), arguments),
    )


@functools.cache
def _load(program: Program, device: int) -> ctypes.c_void_p:
    return driver.load_function(program.build(), ENTRY_POINT, SHARED_BYTES)


KERNEL = Kernel("two_four", "cuda", skips_zeros=True, configs=configs, pack=pack, run=run)
