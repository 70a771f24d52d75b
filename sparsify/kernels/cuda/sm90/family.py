"""The family of kernels that run convolve.cu."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Layer, Target
from sparsify.ir.regions import Constants
from sparsify.kernels.cuda.family import Family, require_channels, require_zero_fill
from sparsify.kernels.cuda.finishing import Finish
from sparsify.kernels.cuda.sm90 import pipeline
from sparsify.kernels.cuda.sm90.pipeline import Packed
from sparsify.kernels.cuda.sm90.program import require_hopper
from sparsify.kernels.cuda.sm90.stream import Stream
from sparsify.kernels.cuda.sm90.tiling import MAX_STRIDE, Plan, Tile
from sparsify.kernels.cuda.work import Work


def require_wide_layer(kernel: str, layer: Layer) -> None:
    require_hopper(kernel, layer)
    require_channels(kernel, layer)
    require_zero_fill(kernel, layer)
    if max(stride := layer.geometry.stride) > MAX_STRIDE:
        raise Refusal(f"{kernel} needs a stride of at most {MAX_STRIDE}, got {stride}")


@dataclass(frozen=True)
class HopperFamily(Family):
    tile_type: type[Tile]
    choose_tiles: Callable[[Layer, Work, Sequence[Tensor]], Sequence[Tile]]  # given the masks
    pack_stream: Callable[[Plan, Sequence[Tensor]], Stream]

    takes_int8 = True

    @property
    def is_sparse(self) -> bool:
        return self.tile_type.is_sparse

    def require(self, layer: Layer) -> None:
        require_wide_layer(self.name, layer)

    def tiles(self, layer: Layer, work: Work, masks: Sequence[Tensor]) -> Sequence[Tile]:
        return self.choose_tiles(layer, work, masks)

    def validated(self, layer: Layer, work: Work, saved: Any) -> Tile:
        return self._plan(work, self.tile_type.validated(work, saved)).tile

    def run(
        self, packed: Packed, x: Tensor, addend: Tensor | None, out: Tensor | None
    ) -> list[Tensor]:
        return pipeline.run(packed, x, addend, out)

    def _plan(self, work: Work, tile: Tile) -> Plan:
        plan = Plan.of(work, tile)
        if not plan.fits():
            raise Refusal(
                f"{self.name} cannot fit a tile of {tile} in shared memory for this layer"
            )
        return plan

    def pack(
        self, target: Target, finish: Finish, work: Work, tile: Tile, constants: Constants
    ) -> Packed:
        plan = self._plan(work, tile)
        stream = self.pack_stream(plan, [weight for weight, _ in constants.weights])
        return pipeline.assemble(self.name, finish, plan, stream, constants)
