"""What a launch tells chain.cu, beyond the arguments that it shares with convolve.cu."""

import ctypes
from collections.abc import Sequence

from sparsify.kernels.cuda.finishing import Finish, Numbers
from sparsify.kernels.cuda.launch import fields
from sparsify.kernels.cuda.sm90.chain.tiling import ChainPlan
from sparsify.kernels.cuda.sm90.tiling import Plan

MAX_TAPS = 49
ENDS_TAPS = 1 << 31


class Chain(ctypes.Structure):
    """Mirrors `Chain` in chain.cu."""

    _fields_ = [
        *fields(Numbers * 3, "numbers"),
        *fields(ctypes.c_uint32, "zero body_blocks taps"),
        *fields(ctypes.c_uint32 * MAX_TAPS, "tap_offsets"),
    ]


def tap_order(plan: Plan) -> list[int]:
    """The head's taps, in the order that their patches arrive."""
    taps = plan.taps()
    return sorted(range(len(taps)), key=taps.__getitem__)


def describe_chain(plan: ChainPlan, finishes: Sequence[Finish]) -> Chain:
    taps = sorted(plan.taps())
    lasts = dict(taps)
    offsets = [
        pixel * plan.pixel_bytes // 16 | ENDS_TAPS * (pixel == lasts[patch])
        for patch, pixel in taps
    ]
    numbers = tuple(finish.numbers for finish in finishes)
    return Chain(numbers, 0, plan.links.body_blocks, len(taps), tuple(offsets))
