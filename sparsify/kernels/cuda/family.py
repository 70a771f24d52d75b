"""A `Kernel` and its fusions, from a way to choose tiles and a way to pack weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Pool, Step, Window
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, ConvChain, ConvEpilogue, Region
from sparsify.kernels.contract import Config, Kernel, layer_kernel
from sparsify.kernels.cuda.work import Work

F = TypeVar("F", bound=Region)
MIN_CHANNELS = 16
_HALVING = Pool(Window((2, 2), (2, 2), (0, 0), (1, 1), ceil_mode=False))


def require_channels(kernel: str, layer: Layer) -> None:
    if (channels := layer.geometry.in_channels) < MIN_CHANNELS:
        raise Refusal(f"{kernel} needs at least {MIN_CHANNELS} input channels, got {channels}")


@dataclass(frozen=True)
class Family:
    name: str

    @property
    def is_sparse(self) -> bool:
        raise NotImplementedError

    def require(self, layer: Layer) -> None:
        """Raises `Refusal` for a layer that no tile can run."""
        raise NotImplementedError

    def tiles(self, layer: Layer, work: Work, masks: Sequence[Tensor]) -> Sequence[Config]:
        raise NotImplementedError

    def validated(self, layer: Layer, work: Work, saved: Any) -> Config:
        raise NotImplementedError

    def pack(self, layer: Layer, work: Work, tile: Any, constants: Constants) -> Any:
        raise NotImplementedError

    def run(
        self, packed: Any, x: Tensor, addend: Tensor | None, out: Tensor | None
    ) -> list[Tensor]:
        """`addend` is the residual or the shortcut's input. `out` is for the first result."""
        raise NotImplementedError

    def kernel(self) -> Kernel:
        def configs(layer: Layer, mask: Tensor) -> Sequence[Config]:
            return self._configs([layer], Work(layer.geometry, layer.has_residual), [mask])

        def validate(layer: Layer, saved: Any) -> Config:
            return self._validate([layer], Work(layer.geometry, layer.has_residual), saved)

        def pack(layer: Layer, tile: Config, weight: Tensor, bias: Tensor | None) -> Any:
            work = Work(layer.geometry, layer.has_residual)
            return self.pack(layer, work, tile, Constants([(weight, bias)]))

        def run(
            packed: Any, x: Tensor, residual: Tensor | None, out: Tensor | None = None
        ) -> Tensor:
            return self.run(packed, x, residual, out)[0]

        return layer_kernel(
            self.name,
            "cuda",
            self.is_sparse,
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
        def configs(region: F, masks: Sequence[Tensor]) -> Sequence[Config]:
            return self._configs(region.layers, describe(region), masks)

        def validate(region: F, saved: Any) -> Config:
            return self._validate(region.layers, describe(region), saved)

        def pack(region: F, tile: Config, constants: Constants) -> Any:
            work = describe(region)
            return self.pack(region.layers[0], work, tile, constants)

        def run(packed: Any, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
            return self.run(packed, inputs[0], inputs[1] if len(inputs) > 1 else None, out)

        return Kernel(self.name, "cuda", kind, self.is_sparse, configs, validate, pack, run)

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
    ) -> Sequence[Config]:
        for layer in layers:
            self.require(layer)
        if tiles := self.tiles(layers[0], work, masks):
            return tiles
        size = "x".join(map(str, work.geometry.kernel_size))
        raise Refusal(f"{self.name} has no tile that fits a {size} filter in shared memory")

    def _validate(self, layers: Sequence[Layer], work: Work, saved: Any) -> Config:
        for layer in layers:
            self.require(layer)
        return self.validated(layers[0], work, saved)


def either(usual: Kernel, special: Kernel, suits: Callable[[Any], bool]) -> Kernel:
    def configs(region: Region, masks: Sequence[Tensor]) -> Sequence[Config]:
        return (special if suits(region) else usual).configs(region, masks)

    def validate(region: Region, saved: Any) -> Config:
        return (special if suits(region) else usual).validate(region, saved)

    def pack(region: Region, config: Config, constants: Constants) -> tuple[bool, Any]:
        return suits(region), (special if suits(region) else usual).pack(region, config, constants)

    def run(
        packed: tuple[bool, Any], inputs: Sequence[Tensor], out: Tensor | None = None
    ) -> Sequence[Tensor]:
        return (special if packed[0] else usual).run(packed[1], inputs, out)

    return replace(usual, configs=configs, validate=validate, pack=pack, run=run)
