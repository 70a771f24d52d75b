"""A `Kernel` and its fusions, from a way to choose tiles and a way to pack weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Pool, Step, Window
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, ConvChain, ConvEpilogue, Region
from sparsify.kernels.contract import Kernel, layer_kernel
from sparsify.kernels.cuda.sm90 import pipeline
from sparsify.kernels.cuda.sm90.pipeline import Packed
from sparsify.kernels.cuda.sm90.program import require_hopper
from sparsify.kernels.cuda.sm90.stream import Stream
from sparsify.kernels.cuda.sm90.tiling import MAX_STRIDE, Plan, Tile, Work

F = TypeVar("F", bound=Region)
MIN_CHANNELS = 16
_HALVING = Pool(Window((2, 2), (2, 2), (0, 0), (1, 1), ceil_mode=False))


def require_wide_layer(kernel: str, layer: Layer) -> None:
    require_hopper(kernel, layer)
    channels, stride = layer.geometry.in_channels, layer.geometry.stride
    if channels < MIN_CHANNELS:
        raise Refusal(f"{kernel} needs at least {MIN_CHANNELS} input channels, got {channels}")
    if max(stride) > MAX_STRIDE:
        raise Refusal(f"{kernel} needs a stride of at most {MAX_STRIDE}, got {stride}")


@dataclass(frozen=True)
class Family:
    name: str
    tile_type: type[Tile]
    choose_tiles: Callable[[Layer, Work, Sequence[Tensor]], Sequence[Tile]]  # given the masks
    pack_stream: Callable[[Plan, Sequence[Tensor]], Stream]

    def kernel(self) -> Kernel:
        def configs(layer: Layer, mask: Tensor) -> Sequence[Tile]:
            return self._configs([layer], Work(layer.geometry, layer.has_residual), [mask])

        def validate(layer: Layer, saved: Any) -> Tile:
            return self._validate([layer], Work(layer.geometry, layer.has_residual), saved)

        def pack(layer: Layer, tile: Tile, weight: Tensor, bias: Tensor | None) -> Packed:
            work = Work(layer.geometry, layer.has_residual)
            return self._pack(layer, work, tile, Constants([(weight, bias)]))

        def run(
            packed: Packed, x: Tensor, residual: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            return pipeline.run(packed, x, residual, out)[0]

        return layer_kernel(
            self.name,
            "cuda",
            self.tile_type.is_sparse,
            configs,
            validate,
            pack,
            run,
            takes_out=True,
        )

    def stacked(self) -> Kernel:
        """A layer and its shortcut."""
        return self._fused(ConvChain, self._with_shortcut)

    def finished(self) -> Kernel:
        """A layer and a 2x2 max-pool, or a sum after its activation."""
        return self._fused(ConvEpilogue, self._with_epilogue)

    def _fused(self, kind: type[F], describe: Callable[[F], Work]) -> Kernel:
        def configs(region: F, masks: Sequence[Tensor]) -> Sequence[Tile]:
            return self._configs(region.layers, describe(region), masks)

        def validate(region: F, saved: Any) -> Tile:
            return self._validate(region.layers, describe(region), saved)

        def pack(region: F, tile: Tile, constants: Constants) -> Packed:
            work = describe(region)
            return self._pack(region.layers[0], work, tile, constants)

        def run(
            packed: Packed, inputs: Sequence[Tensor], out: Tensor | None = None
        ) -> list[Tensor]:
            return pipeline.run(packed, inputs[0], inputs[1] if len(inputs) > 1 else None, out)

        return Kernel(
            self.name, "cuda", kind, self.tile_type.is_sparse, configs, validate, pack, run
        )

    def _with_shortcut(self, region: ConvChain) -> Work:
        if region.head or region.tail or not region.shortcut:
            raise Refusal(f"{self.name} stacks a layer with its shortcut, and with no other layer")
        return Work(region.body.geometry, shortcut=region.shortcut.geometry)

    def _with_epilogue(self, region: ConvEpilogue) -> Work:
        layer, epilogue = region.layer, region.epilogue
        pools = not epilogue.steps and epilogue.pool == _HALVING
        adds = epilogue.steps == (Step("add"),) and not epilogue.pool
        if not layer or not (pools or (adds and not layer.has_residual)):
            raise Refusal(f"{self.name} finishes a wide layer with a sum or a 2x2 max-pool alone")
        if other := {epilogue.dtype, *(x.dtype for x in region.inputs[1:])} - {layer.dtype}:
            raise Refusal(f"{self.name} adds and writes {layer.dtype} here, not {other.pop()}")
        if adds:
            return Work(layer.geometry, has_residual=True, adds_last=True)
        return Work(layer.geometry, layer.has_residual, None, True, epilogue.keeps_unpooled)

    def _configs(
        self, layers: Sequence[Layer], work: Work, masks: Sequence[Tensor]
    ) -> Sequence[Tile]:
        for layer in layers:
            require_wide_layer(self.name, layer)
        if tiles := self.choose_tiles(layers[0], work, masks):
            return tiles
        size = "x".join(map(str, work.geometry.kernel_size))
        raise Refusal(f"{self.name} has no tile that fits a {size} filter in shared memory")

    def _validate(self, layers: Sequence[Layer], work: Work, saved: Any) -> Tile:
        for layer in layers:
            require_wide_layer(self.name, layer)
        return self._plan(work, self.tile_type.validated(work, saved)).tile

    def _plan(self, work: Work, tile: Tile) -> Plan:
        plan = Plan.of(work, tile)
        if not plan.fits():
            raise Refusal(
                f"{self.name} cannot fit a tile of {tile} in shared memory for this layer"
            )
        return plan

    def _pack(self, layer: Layer, work: Work, tile: Tile, constants: Constants) -> Packed:
        plan = self._plan(work, tile)
        stream = self.pack_stream(plan, [weight for weight, _ in constants.weights])
        return pipeline.assemble(self.name, layer, plan, stream, constants)
