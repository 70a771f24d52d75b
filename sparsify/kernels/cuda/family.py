"""A `Kernel` and its fusions, from a way to choose tiles and a way to pack weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Pool, Step, Window
from sparsify.ir.layer import Layer, Target
from sparsify.ir.quantisation import EIGHT_BITS, Quantisation, dtype_of
from sparsify.ir.regions import Constants, ConvChain, ConvEpilogue, LoneLayer, Region
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.cuda.finishing import Finish
from sparsify.kernels.cuda.work import Work

F = TypeVar("F", bound=Region)
MIN_CHANNELS = 16
_HALVING = Pool(Window((2, 2), (2, 2), (0, 0), (1, 1), ceil_mode=False))


def require_channels(kernel: str, layer: Layer) -> None:
    if (channels := layer.geometry.in_channels) < MIN_CHANNELS:
        raise Refusal(f"{kernel} needs at least {MIN_CHANNELS} input channels, got {channels}")


def require_zero_fill(kernel: str, layer: Layer) -> None:
    """For kernels that pad with bytes of 0."""
    if layer.formats and (zero := layer.formats.input.zero_point) and any(layer.geometry.padding):
        raise Refusal(f"{kernel} pads only inputs whose zero point is 0, got {zero}")


def describe(finish: Finish, layer: Layer, shortcut: Layer | None = None, **pooling: bool) -> Work:
    sizes = [dtype.itemsize for dtype in finish.dtypes]
    return Work(
        layer.geometry,
        finish.residual is not None,
        shortcut.geometry if shortcut else None,
        adds_last=finish.adds_last,
        in_itemsize=sizes[0],
        out_itemsize=sizes[1],
        addend_itemsize=sizes[2],
        **pooling,
    )


@dataclass(frozen=True)
class Family:
    name: str

    takes_int8 = False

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

    def pack(
        self, target: Target, finish: Finish, work: Work, tile: Any, constants: Constants
    ) -> Any:
        raise NotImplementedError

    def run(
        self, packed: Any, x: Tensor, addend: Tensor | None, out: Tensor | None
    ) -> list[Tensor]:
        """`addend` is the residual or the shortcut's input. `out` is for the first result."""
        raise NotImplementedError

    def kernel(self) -> Kernel:
        return self._taking(LoneLayer, self._alone)

    def stacked(self) -> Kernel:
        """A layer and its shortcut."""
        return self._taking(ConvChain, self._with_shortcut)

    def finished(self) -> Kernel:
        """A layer and a 2x2 max-pool, a sum after its activation, or rounding to 8 bits."""
        return self._taking(ConvEpilogue, self._with_epilogue)

    def _taking(self, kind: type[F], read: Callable[[F], tuple[Finish, Work]]) -> Kernel:
        def checked(region: F) -> Work:
            finish, work = read(region)
            for layer in region.layers:
                self.require(layer)
            finish.require_supported(self.name)
            return work

        def configs(region: F, masks: Sequence[Tensor]) -> Sequence[Config]:
            work = checked(region)
            if tiles := self.tiles(region.layers[0], work, masks):
                return tiles
            size = "x".join(map(str, work.geometry.kernel_size))
            raise Refusal(f"{self.name} has no tile that fits a {size} filter in shared memory")

        def validate(region: F, saved: Any) -> Config:
            work = checked(region)
            return self.validated(region.layers[0], work, saved)

        def pack(region: F, tile: Config, constants: Constants) -> Any:
            return self.pack(region.target, *read(region), tile, constants)

        def run(packed: Any, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
            return self.run(packed, inputs[0], inputs[1] if len(inputs) > 1 else None, out)

        functions = configs, validate, pack, run
        return Kernel(
            self.name, "cuda", kind, self.is_sparse, *functions, takes_int8=self.takes_int8
        )

    def _alone(self, region: LoneLayer) -> tuple[Finish, Work]:
        finish = Finish.of(region.layer)
        return finish, describe(finish, region.layer)

    def _with_shortcut(self, region: ConvChain) -> tuple[Finish, Work]:
        if region.head or region.tail or not region.shortcut:
            raise Refusal(f"{self.name} stacks a layer with its shortcut, and with no other layer")
        if (formats := region.shortcut.formats) and isinstance(formats.output, Quantisation):
            raise Refusal(f"{self.name} does not round a shortcut's result to 8 bits")
        finish = Finish.of(region.body, region.shortcut)
        return finish, describe(finish, region.body, region.shortcut)

    def _with_epilogue(self, region: ConvEpilogue) -> tuple[Finish, Work]:
        layer, epilogue = region.layer, region.epilogue
        pools = not epilogue.steps and epilogue.pool == _HALVING
        adds = epilogue.steps == (Step("add"),) and not epilogue.pool
        rounds = epilogue.output and not (epilogue.steps or epilogue.pool)
        if not layer or not (pools or rounds or (adds and not layer.has_residual)):
            raise Refusal(f"{self.name} finishes a wide layer with a sum or a 2x2 max-pool alone")
        if layer.out_dtype in EIGHT_BITS and (adds or epilogue.output):
            raise Refusal(f"{self.name} only pools a result that is already in 8 bits")
        finish = Finish.of(layer, epilogue=epilogue, addend=region.inputs[-1].dtype)
        first, *others = (x.dtype for x in region.inputs)
        if layer.formats and first != dtype_of(finish.input):
            raise Refusal(f"{self.name} reads a wide 8-bit layer's input in 8 bits, not {first}")
        if others not in ([], [finish.dtypes[2]]):
            raise Refusal(f"{self.name} adds {finish.dtypes[2]} here, not {others[0]}")
        keeps_unpooled = epilogue.keeps_unpooled or not pools
        return finish, describe(finish, layer, pools=pools, keeps_unpooled=keeps_unpooled)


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

    functions: Any = {"configs": configs, "validate": validate, "pack": pack, "run": run}
    return replace(usual, **functions, takes_int8=usual.takes_int8 or special.takes_int8)
