"""`patch`: dense convolution on Hopper that loads each patch of the input once for all taps."""

from sparsify.ir.regions import ConvEpilogue
from sparsify.kernels.cuda.family import either
from sparsify.kernels.cuda.sm90 import chain, stem
from sparsify.kernels.cuda.sm90.chain.packing import pack_panels
from sparsify.kernels.cuda.sm90.family import HopperFamily
from sparsify.kernels.cuda.sm90.patch.packing import pack_stream
from sparsify.kernels.cuda.sm90.patch.space import choose_tiles
from sparsify.kernels.cuda.sm90.tiling import DenseTile

__all__ = ["CONV_CHAIN", "CONV_EPILOGUE", "KERNEL"]


def _is_stem(region: ConvEpilogue) -> bool:
    return region.layer is not None and region.layer.geometry.in_channels <= stem.MAX_CHANNELS


_FAMILY = HopperFamily("patch", DenseTile, choose_tiles=choose_tiles, pack_stream=pack_stream)
KERNEL = _FAMILY.kernel()
CONV_EPILOGUE = either(_FAMILY.finished(), stem.CONV_EPILOGUE, _is_stem)
CONV_CHAIN = either(_FAMILY.stacked(), chain.kernel("patch", False, pack_panels), chain.takes)
