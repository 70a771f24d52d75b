"""Packs 8-bit weights into *words* of four, which one instruction multiplies by four rows.

x86 without VNNI adds each pair of a word's products in 16 bits, and saturates. No pixels can cause
that if the pair's positive weights add up to at most 128, and so do its negative ones. So there,
sparse weights are paired with others of the opposite sign, and a pair that is still too large is
shared between two words. Two words that keep to the limit together are a quicker *double*.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sparsify.ir.layer import Geometry
from sparsify.kernels.cpu import abi, library
from sparsify.kernels.cpu.blocking import BlockedFilters, Blocking, DirectFilters

_LIMIT = 128  # times 255, it fits in 16 bits


@dataclass(frozen=True)
class DenseWords(DirectFilters):
    values: np.ndarray  # by chunk, block, set of filters, row of words, and filter within the set


def dense(weight: Tensor, geometry: Geometry, blocking: Blocking) -> DenseWords | BlockedFilters:
    """Where pairs saturate, each filter needs its own order of words."""
    if library.load().pairs_saturate():
        return in_runs(weight, geometry, blocking)
    words = _by_block(weight, blocking).view(np.uint32)
    groups = _padded(
        words.reshape(geometry.groups, -1, *words.shape[1:]), 1, blocking.chunk_filters
    )
    sets = blocking.chunk_filters // abi.FILTERS_AT_ONCE
    chunks = groups.reshape(-1, sets, abi.FILTERS_AT_ONCE, *words.shape[1:])
    return DenseWords(blocking, chunks.transpose(0, 3, 1, 4, 2).flatten())


def in_runs(weight: Tensor, geometry: Geometry, blocking: Blocking) -> BlockedFilters:
    """Each word has four channels in a row, so its rows are interleaved once for all filters."""
    words = np.stack([part.view(np.uint32) for part in _safe(_by_block(weight, blocking))], axis=3)
    found, lengths = np.flatnonzero(words), np.count_nonzero(words, axis=(2, 3))
    doubles = np.zeros_like(lengths)
    if library.load().pairs_saturate():
        order, doubles = _doubles_first(words.reshape(-1)[found], lengths.flatten())
        found, doubles = found[order], doubles.reshape(lengths.shape)
    offsets = _offsets(found // 2 % words.shape[2], 4 * blocking.row_pixels)
    values = words.reshape(-1)[found]
    return BlockedFilters.ordered(lengths, offsets, values, geometry, blocking, doubles)


def scattered(weight: Tensor, geometry: Geometry, blocking: Blocking) -> BlockedFilters:
    """Each word has any four of a segment's non-zeros, and an offset for each."""
    blocks = _by_block(weight, blocking)
    found, shape = np.flatnonzero(blocks), blocks.shape[:2]
    values, (segments, rows) = blocks.reshape(-1)[found], np.divmod(found, blocks.shape[2])
    places = _folded(segments, values)
    is_lone = places[:, :1] == places[:, 1:]
    pairs = np.stack(_safe(np.where(is_lone & [False, True], 0, values[places])), axis=1)
    is_kept = pairs.any(axis=2)
    places = places[np.nonzero(is_kept)[0]]

    counts = np.bincount(segments[places[:, 0]], minlength=shape[0] * shape[1])
    lengths = (counts + 1) // 2
    at = np.repeat(2 * (lengths.cumsum() - lengths), counts) + _ranks(counts)
    words, offsets = (np.zeros((2 * lengths.sum(), 2), dtype) for dtype in (np.int8, np.uint16))
    words[at], offsets[at] = pairs[is_kept], _offsets(rows[places], blocking.row_pixels)
    values = words.reshape(-1).view(np.uint32)
    offsets = offsets.reshape(-1, 4)
    return BlockedFilters.ordered(lengths.reshape(shape), offsets, values, geometry, blocking)


def _doubles_first(words: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order for each segment's words, and how many doubles it starts with."""
    weights = words.view(np.int8).reshape(-1, 4).T.astype(np.int16, order="C")
    parts = np.maximum(weights, 0), np.maximum(-weights, 0)
    sizes = np.concatenate([part[::2] + part[1::2] for part in parts])
    segments, left = np.repeat(np.arange(len(lengths)), lengths), np.arange(len(words))
    doubles = []
    for key in (sizes.max(axis=0), sizes[0] - sizes[2], sizes[1] - sizes[3]):
        first, second = left[_folded(segments[left], key[left])].T
        fits = np.logical_and.reduce([size[first] + size[second] <= _LIMIT for size in sizes])
        doubles.append(np.stack((first, second), axis=1)[fits & (first != second)].flatten())
        left = np.setdiff1d(left, doubles[-1], assume_unique=True)
    order = np.concatenate((*doubles, left))
    singles = np.bincount(segments[left], minlength=len(lengths))
    return order[np.argsort(segments[order], kind="stable")], (lengths - singles) // 2


def _folded(segments: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Pairs each segment's least key with its greatest, and so on. An odd one goes with itself."""
    count, counts = max(1, len(keys)), np.bincount(segments)
    order = np.sort(((segments << 9) + keys + 256) * count + np.arange(len(keys))) % count
    halves, ends = (counts + 1) // 2, counts.cumsum()
    ranks = _ranks(halves)
    places = np.repeat(ends - counts, halves) + ranks, np.repeat(ends - 1, halves) - ranks
    return order[np.stack(places, axis=1)]


def _by_block(weight: Tensor, blocking: Blocking) -> np.ndarray:
    """By filter, block and row of the panel. Blocks are alike, and fill whole words."""
    taps = _padded(weight.permute(0, 2, 3, 1).flatten(1, 2).numpy(), 2, blocking.block_channels)
    blocks = taps.reshape(*taps.shape[:2], -1, blocking.block_channels).swapaxes(1, 2)
    return np.ascontiguousarray(_padded(blocks.reshape(*blocks.shape[:2], -1), 2, 4))


def _padded(x: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    return np.pad(x, [(0, -n % multiple if own == axis else 0) for own, n in enumerate(x.shape)])


def _safe(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays that add up to `weights`, whose last axis is of pairs. The second is rare."""
    rest = np.zeros(weights.shape, np.int8)
    if library.load().pairs_saturate():
        sums = weights[..., ::2].astype(np.int16) + weights[..., 1::2]
        rest[..., 1::2] = weights[..., 1::2] * (np.abs(sums) > _LIMIT)
    return weights - rest, rest


def _ranks(counts: np.ndarray) -> np.ndarray:
    """Counts from 0 within each of several runs."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _offsets(rows: np.ndarray, row_bytes: int) -> np.ndarray:
    return (rows * (row_bytes // abi.OFFSET_UNIT)).astype(np.uint16)
