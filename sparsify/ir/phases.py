"""A transposed convolution as ordinary ones, and the interleaving of their results.

With stride `s`, the outputs `s * q + i` of one *phase* `i` all use the same taps. So each phase is
a convolution of stride 1, and phases that read the same window are more filters of one layer.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsify.ir.layer import Geometry

_MOST_LAYERS = 16


@dataclass(frozen=True)
class Phases:
    """Which of a transposed convolution's phases a layer computes, row by row."""

    stride: tuple[int, int]
    crop: tuple[int, int]  # the interleaved rows and columns that precede the result's first
    first: int
    count: int

    @property
    def is_last(self) -> bool:
        return self.first + self.count == math.prod(self.stride)

    def places(self, images: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same values: in the layer's `images`, and in the `whole` result."""
        for phase, own in enumerate(images.chunk(self.count, 1), self.first):
            theirs = whole
            for axis, index in enumerate(divmod(phase, self.stride[1])):
                skipped, start = divmod(index - self.crop[axis], self.stride[axis])
                every = slice(start, None, self.stride[axis])
                theirs = theirs[:, :, :, every] if axis else theirs[:, :, every]
                own = own.narrow(2 + axis, -skipped, theirs.shape[2 + axis])
            yield own, theirs


class _Window(NamedTuple):
    """What a phase reads along one axis."""

    size: int
    dilation: int
    before: int
    after: int


class _Axis(NamedTuple):
    crop: tuple[int, int]
    windows: list[_Window]  # of each phase
    taps: list[list[int]]  # of each phase: the source's, in the order of its window


class Piece(NamedTuple):
    """One of the ordinary convolutions."""

    phases: Phases
    window: Geometry  # of one channel and filter
    taps: list[tuple[list[int], list[int]]]  # the source's rows and columns, for each phase

    def filters(self, weight: Tensor) -> Tensor:
        """From (filters, channels, rows, columns), with the source's taps."""
        return torch.cat([weight[:, :, rows][:, :, :, columns] for rows, columns in self.taps])


class Transposition(NamedTuple):
    stride: tuple[int, int]
    crop: tuple[int, int, int, int]  # top, bottom, left, right
    pieces: list[Piece]

    @staticmethod
    def of(source: Geometry, output_padding: tuple[int, ...]) -> "Transposition | None":
        """`source` holds the call's settings. None if a phase has no tap, or too many differ.

        No window is widened to share a layer: its zeros would carry a NaN to other pixels.
        """
        settings = source.kernel_size, source.stride, source.padding[::2], source.dilation
        down, across = (_axis(*own) for own in zip(*settings, output_padding, strict=True))
        if down is None or across is None:
            return None
        pieces: list[Piece] = []
        stride, crop = source.stride, (*down.crop, *across.crop)

        def layer_of(phase: tuple[int, ...]) -> tuple[_Window, _Window, object]:
            # The filters of a group lie together, so a grouped layer holds one phase.
            return down.windows[phase[0]], across.windows[phase[1]], source.groups > 1 and phase

        for (h, w, _), run in itertools.groupby(itertools.product(*map(range, stride)), layer_of):
            taps = [(down.taps[i], across.taps[j]) for i, j in run]
            phases = Phases(stride, crop[::2], sum(p.phases.count for p in pieces), len(taps))
            padding = h.before, h.after, w.before, w.after
            window = Geometry(1, 1, (h.size, w.size), (1, 1), padding, (h.dilation, w.dilation))
            pieces.append(Piece(phases, window, taps))
        return Transposition(stride, crop, pieces) if len(pieces) <= _MOST_LAYERS else None


def _axis(size: int, stride: int, padding: int, dilation: int, extra: int) -> _Axis | None:
    if size < stride or math.gcd(stride, dilation) > 1:
        return None
    # Of the ways to number the phases, the one with the fewest windows, and then the least crop.
    ways = [
        _cropped(size, stride, padding, dilation, extra, c) for c in (0, padding % stride, padding)
    ]
    sound = [way for way in ways if all(min(w.before, w.after) >= 0 for w in way.windows)]
    return min(sound, key=lambda way: len(set(way.windows)), default=None)


def _cropped(size: int, stride: int, padding: int, dilation: int, extra: int, crop: int) -> _Axis:
    """Tap `k` carries input `q - shift` to place `q` of its phase."""
    shifts: list[dict[int, int]] = [{} for _ in range(stride)]
    for tap in reversed(range(size)):
        shift, phase = divmod(tap * dilation - padding + crop, stride)
        shifts[phase][shift] = tap
    # How much longer than `stride` times the input the result is, with what is cropped before it.
    surplus = dilation * (size - 1) + extra + 1 - stride - 2 * padding + crop
    more = max(-(-surplus // stride), *map(min, shifts))
    windows = [
        _Window(len(own), dilation if len(own) > 1 else 1, max(own), more - min(own))
        for own in shifts
    ]
    return _Axis((crop, more * stride - surplus), windows, [list(own.values()) for own in shifts])
