"""Lays out the buffers that stay inside a tape: an arena for each thread, and a shared one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from sparsify.kernels.cpu.abi import Bands
from sparsify.kernels.cpu.bands import band_pixels
from sparsify.kernels.cpu.tape.values import ROW, Buffer, Value
from sparsify.kernels.triton.launch import ceil_div

_PAGE = 4096  # prefetchers stop at the end of one
_AMPLE_BYTES = 2**26
_UNCACHED_BYTES = 2**22  # in one band, which then gains little from memory of its own
Lifetimes = Mapping[Buffer, tuple[int, int]]  # the first and the last step that use each


class Site(NamedTuple):
    """Where a buffer lies, in one of the tensors that a tape is played with; in elements."""

    tensor: int
    start: int
    pitch: int
    bands: Bands
    extent: int  # up to the end of its last band

    @staticmethod
    def whole(buffer: Buffer, tensor: int, start: int = 0) -> "Site":
        return Site(tensor, start, buffer.pitch, Bands(), buffer.elements)

    def of_band(self, band: int) -> "Site":
        """For pixels that all lie in it."""
        shift = band * self.bands.gap
        return Site(self.tensor, self.start + shift, self.pitch, Bands(), self.extent - shift)

    def real(self, distance: int) -> int:
        rows, pixels = divmod(distance, ROW)
        return rows * self.pitch + pixels

    def strides(self, value: Value) -> list[int]:
        """As torch would give them, even to an axis of one element."""
        strides, inner = list(map(self.real, value.strides)), 1
        for axis in reversed(range(len(strides))):
            strides[axis] = strides[axis] if value.shape[axis] > 1 else inner
            inner = max(inner, strides[axis] * value.shape[axis])
        return strides


def lay_out(
    lifetimes: Lifetimes, unbanded: Collection[Buffer], threads: int, tensor: int
) -> tuple[dict[Buffer, Site], int]:
    """Each buffer's site, and the bytes that all need.

    Arenas and shared memory have their peaks at different times, which adds up for large inputs.
    """
    found = _with_arenas(lifetimes, unbanded, threads, tensor)
    if found[1] <= _AMPLE_BYTES:
        return found
    large = {buffer for buffer in lifetimes if _bytes(buffer) > threads * _UNCACHED_BYTES}
    other = _with_arenas(lifetimes, {*unbanded, *large}, threads, tensor)
    return other if other[1] < found[1] else found


def _with_arenas(
    lifetimes: Lifetimes, unbanded: Collection[Buffer], threads: int, tensor: int
) -> tuple[dict[Buffer, Site], int]:
    widths = {
        buffer: width
        for buffer in lifetimes
        if buffer not in unbanded and (width := band_pixels(buffer.pixels, threads)) < buffer.pixels
    }
    narrow = {buffer: replace(buffer, pixels=width) for buffer, width in widths.items()}
    private, arena = _pack({buffer: _bytes(band) for buffer, band in narrow.items()}, lifetimes)
    shared, size = _pack({b: _bytes(b) for b in lifetimes if b not in widths}, lifetimes)
    sites = {
        buffer: Site.whole(buffer, tensor, (threads * arena + start) // buffer.dtype.itemsize)
        for buffer, start in shared.items()
    }
    for buffer, band in narrow.items():
        start, step = (n // buffer.dtype.itemsize for n in (private[buffer], arena))
        extent = (buffer.pixels - 1) // band.pixels * step + band.elements
        bands = Bands(band.pixels, step - band.pixels)
        sites[buffer] = Site(tensor, start, band.pitch, bands, extent)
    return sites, threads * arena + size


def _bytes(buffer: Buffer) -> int:
    return buffer.elements * buffer.dtype.itemsize


def _pack(sizes: dict[Buffer, int], lifetimes: Lifetimes) -> tuple[dict[Buffer, int], int]:
    """From the largest down, each takes the lowest gap that is free for as long as it."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        first, last = lifetimes[buffer]
        rivals = [b for b in offsets if lifetimes[b][0] <= last and first <= lifetimes[b][1]]
        offset = 0
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[buffer] <= offsets[rival]:
                break
            offset = max(offset, offsets[rival] + sizes[rival])
        offsets[buffer] = offset
    end = max((at + sizes[buffer] for buffer, at in offsets.items()), default=0)
    return offsets, ceil_div(end, _PAGE) * _PAGE
