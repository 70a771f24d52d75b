"""Packs 8-bit weights into *words* of four, which one instruction multiplies by four rows.

x86 without VNNI adds each pair of a word's products in 16 bits, and saturates. No pixels can cause
that if the pair's weights add up to at most 128 either way. So there, weights are paired with
others of the opposite sign, and a pair that is still too large is shared between two words.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sparsify.ir.layer import Geometry
from sparsify.kernels.cpu import abi, library
from sparsify.kernels.cpu.blocking import BlockedFilters, Blocking, DirectFilters
from sparsify.kernels.triton.launch import ceil_div

_LARGEST_PAIR = 128  # times 255, it fits in 16 bits


@dataclass(frozen=True)
class DenseWords(DirectFilters):
    values: np.ndarray  # by chunk, block, set of filters, row of words, and filter within the set
    spills: np.ndarray
    first_spills: np.ndarray  # of each set

    @staticmethod
    def of(weight: Tensor, geometry: Geometry, blocking: Blocking) -> "DenseWords":
        rows = _by_block(weight, blocking)
        groups = rows.reshape(geometry.groups, -1, *rows.shape[1:])
        groups = _padded(groups, 1, blocking.chunk_filters)
        sets = blocking.chunk_filters // abi.FILTERS_AT_ONCE
        words, spilled = (
            part.reshape(-1, sets, abi.FILTERS_AT_ONCE, *part.shape[2:]).transpose(0, 3, 1, 2, 4)
            for part in _as_safe_words(groups)
        )
        # A set has as many spills as the filter that needs most.
        spilled = spilled.reshape(-1, *spilled.shape[3:])
        counts = np.count_nonzero(spilled, axis=2)
        firsts = np.concatenate(([0], counts.max(axis=1).cumsum())).astype(np.int32)
        in_set, in_filter, row = found = spilled.nonzero()
        places = firsts[in_set] + _ranks(counts.flatten()), in_filter
        spills = np.zeros(firsts[-1], abi.SPILL)
        spills["offsets"][places] = _offsets(row, 4 * blocking.row_pixels)
        spills["values"][places] = spilled[found]
        return DenseWords(blocking, words.swapaxes(3, 4).flatten(), spills, firsts)


def in_runs(weight: Tensor, geometry: Geometry, blocking: Blocking) -> BlockedFilters:
    """Each word has four channels in a row, so its rows are interleaved once for all filters."""
    words = np.stack(_as_safe_words(_by_block(weight, blocking)), axis=3)
    found = np.flatnonzero(words)
    offsets = _offsets(found // 2 % words.shape[2], 4 * blocking.row_pixels)
    lengths = np.count_nonzero(words, axis=(2, 3))
    return BlockedFilters.ordered(lengths, offsets, words.reshape(-1)[found], geometry, blocking)


def scattered(weight: Tensor, geometry: Geometry, blocking: Blocking) -> BlockedFilters:
    """Each word has any four of a segment's non-zeros, and an offset for each."""
    blocks = _by_block(weight, blocking)
    found = np.flatnonzero(blocks)
    segments, rows = np.divmod(found, blocks.shape[2])
    counts = np.bincount(segments, minlength=blocks.shape[0] * blocks.shape[1])

    # Each segment's least weight goes with its greatest, and so on inwards. Zeros fill up.
    fillers = np.flatnonzero(counts % 2)
    values = np.concatenate((blocks.reshape(-1)[found], np.zeros(len(fillers), np.int8)))
    keys = np.concatenate((segments, fillers)) << 8 | values.astype(np.int64) + 128
    keys = np.sort(keys * blocks.shape[2] + np.pad(rows, (0, len(fillers))))
    halves = (counts + 1) // 2
    segments, ranks = np.repeat(np.arange(len(counts)), halves), _ranks(halves)
    ends = 2 * halves.cumsum()[segments]
    places = np.stack((ends - 2 * halves[segments] + ranks, ends - 1 - ranks), axis=1)
    keys, rows = np.divmod(keys[places], blocks.shape[2])
    values = ((keys & 255) - 128).astype(np.int8)

    pairs = np.stack(_safe_pairs(values), axis=1)
    is_kept = pairs.any(axis=2)
    kept = np.nonzero(is_kept)[0]
    counts = np.bincount(segments[kept], minlength=len(counts))
    lengths = (counts + 1) // 2
    at = np.repeat(2 * (lengths.cumsum() - lengths), counts) + _ranks(counts)
    words, offsets = (np.zeros((2 * lengths.sum(), 2), dtype) for dtype in (np.int8, np.uint16))
    words[at], offsets[at] = pairs[is_kept], _offsets(rows[kept], blocking.row_pixels)
    return BlockedFilters.ordered(
        lengths.reshape(blocks.shape[:2]),
        offsets.reshape(-1, 4),
        words.reshape(-1).view(np.uint32),
        geometry,
        blocking,
    )


def _by_block(weight: Tensor, blocking: Blocking) -> np.ndarray:
    """By filter, block and row of the panel. Blocks are alike, and fill whole words."""
    taps = _padded(weight.permute(0, 2, 3, 1).flatten(1, 2).numpy(), 2, blocking.block_channels)
    blocks = taps.reshape(*taps.shape[:2], -1, blocking.block_channels).swapaxes(1, 2)
    return _padded(blocks.reshape(*blocks.shape[:2], -1), 2, 4)


def _padded(x: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    spare = ceil_div(x.shape[axis], multiple) * multiple - x.shape[axis]
    return np.pad(x, [(0, spare if own == axis else 0) for own in range(x.ndim)])


def _safe_pairs(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays that add up to `weights`, whose last axis is of pairs. The second is rare."""
    rest = np.zeros(weights.shape, np.int8)
    if library.load().pairs_saturate():
        sums = weights[..., ::2].astype(np.int16) + weights[..., 1::2]
        rest[..., 1::2] = weights[..., 1::2] * (np.abs(sums) > _LARGEST_PAIR)
    return np.ascontiguousarray(weights - rest), rest


def _as_safe_words(weights: np.ndarray) -> list[np.ndarray]:
    return [part.view(np.uint32) for part in _safe_pairs(weights)]


def _ranks(counts: np.ndarray) -> np.ndarray:
    """Counts from 0 within each of several runs."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _offsets(rows: np.ndarray, row_bytes: int) -> np.ndarray:
    return (rows * (row_bytes // abi.OFFSET_UNIT)).astype(np.uint16)
