"""`two_four` and `patch` from sm_80's instructions, for every card that lacks Hopper's `wgmma`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.hardware import architecture_name
from sparsify.ir.layer import Layer, Target
from sparsify.ir.quantisation import Quantisation
from sparsify.ir.regions import Constants
from sparsify.kernels.cuda import launch, nvrtc
from sparsify.kernels.cuda.family import Family, require_channels
from sparsify.kernels.cuda.finishing import Finish
from sparsify.kernels.cuda.operands import run_with
from sparsify.kernels.cuda.program import load, require_nvrtc_layer
from sparsify.kernels.cuda.sm80.arguments import Operand, describe_launch
from sparsify.kernels.cuda.sm80.packing import pack_stages
from sparsify.kernels.cuda.sm80.program import Variant
from sparsify.kernels.cuda.sm80.space import choose_tiles
from sparsify.kernels.cuda.sm80.tiling import DenseWarpTile, Plan, WarpTile
from sparsify.kernels.cuda.work import Work
from sparsify.support import private
from sparsify.support.cuda_driver import Context


@dataclass(frozen=True)
class Packed:
    plan: Plan
    program: Variant
    finish: Finish
    constants: tuple[Tensor, ...]  # as `describe_launch` takes them


@dataclass(frozen=True)
class AmpereFamily(Family):
    tile_type: type[WarpTile]

    takes_int8 = True

    @property
    def is_sparse(self) -> bool:
        return self.tile_type.is_sparse

    def require(self, layer: Layer) -> None:
        target, found = layer.target, architecture_name(layer.target.capability)
        if not target.features.has_sparse_cores:
            raise Refusal(f"{self.name} needs an NVIDIA GPU of sm_80 or later, got {found}")
        require_nvrtc_layer(self.name, layer)
        if target.capability not in nvrtc.capabilities():
            raise Refusal(f"{self.name} needs an NVRTC that knows {found}; install a newer torch")
        require_channels(self.name, layer)

    def tiles(self, layer: Layer, work: Work, masks: Sequence[Tensor]) -> Sequence[WarpTile]:
        return choose_tiles(self.is_sparse, layer, work, masks)

    def validated(self, layer: Layer, work: Work, saved: Any) -> WarpTile:
        return self._plan(layer.target, work, self.tile_type.validated(saved)).tile

    def _plan(self, target: Target, work: Work, tile: WarpTile) -> Plan:
        if not (plan := Plan(work, tile, target)).fits():
            raise Refusal(f"{self.name} cannot fit a tile of {tile} on this GPU for this layer")
        return plan

    def pack(
        self, target: Target, finish: Finish, work: Work, tile: WarpTile, constants: Constants
    ) -> Packed:
        weights = [weight for weight, _ in constants.weights]
        plan, stages = pack_stages(self._plan(target, work, tile), weights)
        vectors = finish.vectors(constants, plan.filter_tiles * tile.filters)
        zero = finish.input.zero_point if isinstance(finish.input, Quantisation) else 0
        padding = vectors.new_full((16,), zero % 256, dtype=torch.uint8)
        return Packed(
            plan, Variant.of(self.name, plan, finish), finish, (vectors, padding, *stages)
        )

    def run(
        self, packed: Packed, x: Tensor, addend: Tensor | None, out: Tensor | None
    ) -> list[Tensor]:
        return run_with(_launch, packed, x, addend, out)


def _launch(packed: Packed, x: Tensor, addend: Tensor | None, results: list[Tensor]) -> None:
    operands = tuple(map(Operand.of, (x, x if addend is None else addend, results[0], results[-1])))
    constants = tuple([tensor.data_ptr() for tensor in packed.constants])
    with Context(device := x.device.index):
        stream = private.current_raw_stream(device)
        _encode(packed.plan, packed.program, packed.finish, operands, constants, device, stream)()


# torch's allocator hands out the same addresses call after call. No tensor is kept alive here.
@functools.lru_cache(maxsize=2048)
def _encode(
    plan: Plan,
    program: Variant,
    finish: Finish,
    operands: tuple[Operand, ...],
    constants: tuple[int, ...],
    device: int,
    stream: int,
) -> launch.Launch:
    arguments, grid = describe_launch(plan, finish.numbers, operands, constants)
    block = 32 * plan.tile.warps, plan.shared_bytes(plan.stages)
    return launch.Launch(load(program, device), (grid.tiles, 1), *block, stream, False, [arguments])


TWO_FOUR, PATCH = AmpereFamily("two_four", WarpTile), AmpereFamily("patch", DenseWarpTile)
