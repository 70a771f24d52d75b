"""Lays out the results that stay inside a tape: an arena for each thread, and a shared one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparsify.kernels.cpu.abi import LINE, Bands
from sparsify.kernels.cpu.bands import band_pixels
from sparsify.kernels.cpu.layout import channel_pitch
from sparsify.kernels.triton.launch import ceil_div

_PAGE = 1024  # floats; prefetchers stop at the end of one


@dataclass(eq=False)
class Memory:
    floats: int = 0  # 0 for the caller's
    channels: int = 0  # these two are 0 unless each step that uses it can follow bands
    pixels: int = 0
    first_step: int = -1
    last_step: int = -1


class Spread(NamedTuple):
    """Where a banded result lies, from the start of its first band."""

    pitch: int
    bands: Bands
    extent: int


class Scratch:
    def __init__(self, results: Sequence[Memory], threads: int) -> None:
        widths = {m: n for m in results if (n := band_pixels(m.pixels, threads)) < m.pixels}
        sizes = {m: m.channels * channel_pitch(width) for m, width in widths.items()}
        private, arena = _pack(sizes)
        shared, shared_floats = _pack({m: m.floats for m in results if m not in widths})
        self.floats = threads * arena + shared_floats
        self.offsets = private | {m: threads * arena + at for m, at in shared.items()}
        self.spreads = {
            m: Spread(
                channel_pitch(width),
                Bands(width, arena - width),
                (m.pixels - 1) // width * arena + sizes[m],
            )
            for m, width in widths.items()
        }


def _pack(sizes: dict[Memory, int]) -> tuple[dict[Memory, int], int]:
    """From the largest down, each result takes the lowest gap that is free for as long as it."""
    offsets: dict[Memory, int] = {}
    for memory in sorted(sizes, key=lambda memory: -sizes[memory]):
        first, last = memory.first_step, memory.last_step
        rivals = [m for m in offsets if m.first_step <= last and first <= m.last_step]
        offset = 0
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[memory] <= offsets[rival]:
                break
            offset = max(offset, offsets[rival] + ceil_div(sizes[rival], LINE) * LINE)
        offsets[memory] = offset
    end = max((at + sizes[memory] for memory, at in offsets.items()), default=0)
    return offsets, ceil_div(end, _PAGE) * _PAGE
