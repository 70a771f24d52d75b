"""What a launch tells chain.cu, beyond the arguments that it shares with convolve.cu."""

import ctypes

from sparsify.kernels.cuda.launch import fields
from sparsify.kernels.cuda.sm90.chain.tiling import ChainPlan
from sparsify.kernels.cuda.sm90.tiling import PIXEL_BYTES, Plan

MAX_TAPS = 49
ENDS_PATCH = 1 << 31


class Chain(ctypes.Structure):
    """Mirrors `Chain` in chain.cu."""

    _fields_ = [
        *fields(ctypes.c_uint32, "body_blocks taps"),
        *fields(ctypes.c_uint32 * MAX_TAPS, "tap_offsets"),
    ]


def tap_order(plan: Plan) -> list[int]:
    """The head's taps, in the order that their patches arrive."""
    taps = plan.taps()
    return sorted(range(len(taps)), key=taps.__getitem__)


def describe_chain(plan: ChainPlan) -> Chain:
    taps = sorted(plan.taps())
    lasts = dict(taps)
    offsets = [
        pixel * PIXEL_BYTES // 16 | ENDS_PATCH * (pixel == lasts[patch]) for patch, pixel in taps
    ]
    return Chain(plan.links.body_blocks, len(taps), tuple(offsets))
