"""`patch`: dense convolution on Hopper that loads each patch of the input once for all taps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from sparsify.ir.regions import Constants, ConvChain, ConvEpilogue, Region
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.cuda.sm90 import chain, stem
from sparsify.kernels.cuda.sm90.family import Family
from sparsify.kernels.cuda.sm90.patch.packing import pack_stream
from sparsify.kernels.cuda.sm90.patch.space import choose_tiles
from sparsify.kernels.cuda.sm90.tiling import DenseTile

__all__ = ["CONV_CHAIN", "CONV_EPILOGUE", "KERNEL"]


def _either(usual: Kernel, special: Kernel, suits: Callable[[Any], bool]) -> Kernel:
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


def _is_stem(region: ConvEpilogue) -> bool:
    return region.layer is not None and region.layer.geometry.in_channels <= stem.MAX_CHANNELS


def _is_chain(region: ConvChain) -> bool:
    return bool(region.head or region.tail)


_FAMILY = Family("patch", DenseTile, choose_tiles=choose_tiles, pack_stream=pack_stream)
KERNEL = _FAMILY.kernel()
CONV_EPILOGUE = _either(_FAMILY.finished(), stem.CONV_EPILOGUE, _is_stem)
CONV_CHAIN = _either(_FAMILY.stacked(), chain.CONV_CHAIN, _is_chain)
