"""Generates Triton kernels for what lies between the layers, alone or around one layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Pool
from sparsify.ir.primitives import AveragePool, Concat, Dataflow, Opaque, Step
from sparsify.ir.regions import Constants, Flow, LayerFlow
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.layouts import NHWC, Layout, allocate, allocate_strided
from sparsify.kernels.triton.generated.products import Tile
from sparsify.kernels.triton.generated.schedule import Schedule
from sparsify.kernels.triton.generated.values import TYPES
from sparsify.kernels.triton.launch import ceil_div, launch, next_power_of_two, require_triton
from sparsify.kernels.triton.pointwise.one_pass import MOST_TAPS
from sparsify.kernels.triton.product import SIDES, STAGES, WARPS, depths

_MOST_STEPS = 160  # they are written by recursion
_MOST_SCHEDULES = 8


@dataclass(frozen=True)
class Loops(Config):
    splits_concats: bool = False

    @property
    def layout(self) -> Layout:
        return NHWC


@dataclass(frozen=True)
class Packed:
    flow: Dataflow
    config: Loops | Tile
    constants: Sequence[Tensor]
    schedules: dict[Any, Schedule] = field(default_factory=dict)  # by strides

    def schedule(self, strides: tuple[tuple[int, ...], ...]) -> Schedule:
        if (found := self.schedules.get(strides)) is None:
            if len(self.schedules) >= _MOST_SCHEDULES:
                self.schedules.clear()
            if isinstance(self.config, Tile):
                found = Schedule(self.flow, strides, False, self.config)
            else:
                found = Schedule(self.flow, strides, self.config.splits_concats)
            self.schedules[strides] = found
        return found


def can_write(step: Step) -> bool:
    taps = step.op.window.kernel_size if isinstance(step.op, Pool | AveragePool) else ()
    return step.dtype in TYPES and not isinstance(step.op, Opaque) and math.prod(taps) <= MOST_TAPS


def _require_support(region: Flow) -> None:
    require_triton("generated", region.target.capability)
    flow = region.flow
    if step := next((step for step in flow.steps if not can_write(step)), None):
        raise Refusal(f"no kernel is generated for {step.op} in {step.dtype}")
    if not flow.results or len(flow.steps) > _MOST_STEPS:
        raise Refusal(f"a generated kernel has a result, and at most {_MOST_STEPS} steps")


def validate(region: Flow, saved: Any) -> Loops:
    _require_support(region)
    if isinstance(region, LayerFlow):
        raise Refusal("a pass takes no layer")
    return Loops.from_dict(saved)


def read_tile(saved: Any) -> Tile:
    return Tile.from_dict(saved, m=SIDES, n=SIDES, k=SIDES, warps=WARPS, stages=STAGES)


def validate_tile(region: Flow, saved: Any) -> Tile:
    _require_support(region)
    if not isinstance(region, LayerFlow) or len(region.flow.results) > 1:
        raise Refusal("tiled takes the operations around one layer, with one result")
    if region.layer.geometry.groups > 1:
        raise Refusal("tiled takes operations around a layer only if it has no groups")
    if (tile := read_tile(saved)).k not in depths(region.layer):
        raise Refusal(f"tiled cannot multiply {tile.k} bytes at a time")
    return tile


def tiles(region: LayerFlow, masks: Sequence[Tensor]) -> list[Tile]:
    geometry, pixels = region.layer.geometry, region.layer.output_pixels
    n = max(16, min(128, next_power_of_two(geometry.out_channels)))
    # A mask over the channels keeps Triton from computing the operand in the product's registers.
    k = next(
        (k for k in (64, 32) if geometry.in_channels % k == 0),
        depths(region.layer)[0] if geometry.in_channels <= 16 else 32,
    )
    found = [Tile(128, n, k, 8 if n == 128 else 4, 3), Tile(64, n, k, 4, 3)]
    if pixels * ceil_div(geometry.out_channels, n) < 128 * region.target.processors:
        found = [Tile(64, n, k, 4, 4), Tile(64, min(n, 64 if k == 64 else 32), k, 4, 5)]
    return [validate_tile(region, tile.to_dict()) for tile in found]


def configs(region: Flow, masks: Sequence[Tensor]) -> list[Loops]:
    flow = region.flow
    has_concat = any(isinstance(flow.steps[result.step].op, Concat) for result in flow.results)
    return [validate(region, {}), *([Loops(splits_concats=True)] if has_concat else [])]


def pack(region: Flow, config: Loops | Tile, constants: Constants) -> Packed:
    return Packed(region.flow, config, constants.tensors)


def run(
    packed: Packed, inputs: Sequence[Tensor], out: Sequence[Tensor | None] | None = None
) -> list[Tensor]:
    """`out` may have a place for each result, with any strides."""
    flow, like = packed.flow, inputs[0]
    results = []
    for result, place in zip(flow.results, out or [None] * len(flow.results), strict=True):
        step = flow.steps[result.step]
        made = (
            allocate_strided(step.shape, result.strides, like, step.dtype)
            if place is None
            else place
        )
        results.append(made)
    tensors = [*inputs, *packed.constants, *results]
    schedule = packed.schedule(tuple([tensor.stride() for tensor in tensors]))
    tensors += [allocate((size,), like, dtype=dtype) for size, dtype in schedule.scratch]
    for kernel in schedule.launches:
        arguments: Any = (*[tensors[index] for index in kernel.tensors], *kernel.integers)
        launch(
            kernel.source,
            kernel.blocks,
            arguments,
            kernel.constants,
            warps=kernel.warps,
            stages=kernel.stages,
            overlap=True,
        )
    return results


KERNEL = Kernel("generated", "cuda", Flow, False, configs, validate, pack, run, takes_int8=True)
AROUND_A_LAYER = Kernel(
    "tiled", "cuda", LayerFlow, False, tiles, validate_tile, pack, run, takes_int8=True
)
