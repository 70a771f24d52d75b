"""`patch`: dense convolution on Hopper that loads each patch of the input once for all taps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from sparsify.kernels import chain, stem
from sparsify.kernels.contract import Config, FusedKernel
from sparsify.kernels.fusions import Constants, Finished, Fusion, Stacked
from sparsify.kernels.hopper.family import Family
from sparsify.kernels.hopper.tiling import DenseTile
from sparsify.kernels.patch.packing import pack_stream
from sparsify.kernels.patch.space import choose_tiles

__all__ = ["FINISHED", "KERNEL", "STACKED"]


def _either(usual: FusedKernel, special: FusedKernel, suits: Callable[[Any], bool]) -> FusedKernel:
    def configs(fusion: Fusion, masks: Sequence[Tensor]) -> Sequence[Config]:
        return (special if suits(fusion) else usual).configs(fusion, masks)

    def validate(fusion: Fusion, saved: Any) -> Config:
        return (special if suits(fusion) else usual).validate(fusion, saved)

    def pack(fusion: Fusion, config: Config, constants: Constants) -> tuple[bool, Any]:
        return suits(fusion), (special if suits(fusion) else usual).pack(fusion, config, constants)

    def run(
        packed: tuple[bool, Any], inputs: Sequence[Tensor], out: Tensor | None = None
    ) -> list[Tensor]:
        return (special if packed[0] else usual).run(packed[1], inputs, out)

    return replace(usual, configs=configs, validate=validate, pack=pack, run=run)


def _is_stem(fusion: Finished) -> bool:
    return fusion.layer is not None and fusion.layer.geometry.in_channels <= stem.MAX_CHANNELS


def _is_chain(fusion: Stacked) -> bool:
    return bool(fusion.head or fusion.tail)


_FAMILY = Family("patch", DenseTile, choose_tiles=choose_tiles, pack_stream=pack_stream)
KERNEL = _FAMILY.kernel()
FINISHED = _either(_FAMILY.finished(), stem.FINISHED, _is_stem)
STACKED = _either(_FAMILY.stacked(), chain.STACKED, _is_chain)
