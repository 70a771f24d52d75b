"""`two_four`: convolution and Linear on Hopper's sparse tensor cores, exact for any mask.

Weights that break 2:4 cost extra steps (cells.py), which ordering.py keeps few.
"""

import functools

from sparsify.kernels.cuda.family import either
from sparsify.kernels.cuda.sm90 import chain
from sparsify.kernels.cuda.sm90.chain.packing import pack_steps
from sparsify.kernels.cuda.sm90.family import HopperFamily
from sparsify.kernels.cuda.sm90.tiling import Tile
from sparsify.kernels.cuda.sm90.two_four.packing import pack_stream
from sparsify.kernels.cuda.sm90.two_four.space import choose_tiles

__all__ = ["CONV_CHAIN", "CONV_EPILOGUE", "KERNEL"]

_FAMILY = HopperFamily("two_four", Tile, choose_tiles, functools.partial(pack_stream, may_mix=True))
_CHAIN = chain.kernel("two_four", True, functools.partial(pack_steps, pack_stream))
KERNEL, CONV_EPILOGUE = _FAMILY.kernel(), _FAMILY.finished()
CONV_CHAIN = either(_FAMILY.stacked(), _CHAIN, chain.takes)
