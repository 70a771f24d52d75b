"""Cuts a channel's pixels into a band for each thread.

A thread keeps its band from layer to layer, so it mostly reads what it wrote itself. On a tape, its
bands also lie in memory of its own. Otherwise the hardware's prefetching, and the reuse of buffers,
would pass lines between the cores, which is slow where they share no cache.
"""

from sparsify.kernels.cpu import host
from sparsify.kernels.cpu.abi import LINE
from sparsify.kernels.triton.launch import ceil_div

_FEWEST_BAND_PIXELS = 96  # threads divide the filters of smaller images instead
_SHORT_BAND = 192  # whole cache lines could leave one thread a tenth more than its share


def band_pixels(pixels: int, threads: int) -> int:
    """Whole cache lines, or vectors if it is short; at least `pixels` where there is one band."""
    bands = threads if pixels >= threads * _FEWEST_BAND_PIXELS else 1
    unit = host.instruction_set().lanes if bands > 1 and pixels < bands * _SHORT_BAND else LINE
    return max(1, ceil_div(pixels, bands * unit)) * unit
