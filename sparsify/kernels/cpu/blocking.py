"""Cuts a layer's weights to fit the caches, and orders them as the engine reads them.

A *tile* is the output pixels that one filter keeps in registers. A *block* is the input channels
whose panel, a tile-wide row for each channel and tap, fits in L1. A *chunk* is the filters whose
partial sums fit in L2. A *segment* is one filter's non-zeros in one block.

Threads divide a small image's channels between them. A layer with few filters then leaves each
thread a *part* of the blocks, so that sums go from core to core in place of all the input.

With 8 bits, tiles and blocks come in fours: a vector of bytes has the pixels of four of sums.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.ir.layer import Geometry, Layer
from sparsify.kernels.cpu import abi, host
from sparsify.kernels.cpu.bands import band_pixels
from sparsify.kernels.triton.launch import ceil_div

MOST_TAPS = 1024
_MOST_PANEL_BYTES = abi.OFFSET_UNIT << 16  # offsets have 16 bits
_L2_OVER_SUMS = 4
_FEWEST_CHUNK_FILTERS = 16
_TILE_OVERHEAD = 3  # what a weight costs apart from its products, in vectors
_TASKS_PER_THREAD = 8  # from here on, a task more or less hardly unbalances the threads


class PatchShape(NamedTuple):
    """Of a tile that is a few rows high; `source/patches.c` explains it."""

    across: int = 0  # 0 for a tile that is a run of pixels
    phases: int = 0
    lines: int = 0

    @staticmethod
    def of(geometry: Geometry, rows: int, across: int) -> "PatchShape":
        reach, stride = (geometry.kernel_size[0] - 1) * geometry.dilation[0], geometry.stride[0]
        return PatchShape(across, min(stride, reach + 1), rows + reach // stride)


@dataclass(frozen=True)
class Blocking:
    lanes: int
    row_vectors: int
    block_channels: int
    chunk_filters: int
    patches: PatchShape = PatchShape()  # noqa: RUF009
    parts: int = 1
    in_runs: bool = False  # the panel interleaves every four rows of bytes

    @property
    def row_pixels(self) -> int:
        return self.lanes * self.row_vectors

    def panel_rows(self, geometry: Geometry) -> tuple[np.ndarray, int]:
        """Where each tap's row starts in a channel's part of the panel, and that part's vectors."""
        (height, width), (across, phases, lines) = geometry.kernel_size, self.patches
        if not across:
            return np.arange(height * width) * self.row_vectors, height * width * self.row_vectors
        row, column = np.divmod(np.arange(height * width), width)
        line, phase = np.divmod(row * geometry.dilation[0], geometry.stride[0])
        return ((column * phases + phase) * lines + line) * across, width * phases * lines * across

    @staticmethod
    def of(
        layer: Layer, lanes: int, most_vectors: int, panel_bytes: int, most_across: int = 0
    ) -> "Blocking":
        """With `most_across`, tiles are patches of at most that many vectors in a row."""
        geometry = layer.geometry
        filters = geometry.out_channels // geometry.groups
        channels = geometry.in_channels // geometry.groups
        taps = geometry.kernel_size[0] * geometry.kernel_size[1]

        pixels, threads = layer.output_pixels, layer.target.processors
        band = min(pixels, band_pixels(pixels, threads))
        vectors = max(1, ceil_div(band, lanes))
        widest = min(most_vectors, abi.MOST_VECTORS, _MOST_PANEL_BYTES // (4 * lanes * taps))
        unit = 4 if layer.formats else 1
        row_vectors, patches = _even_share(vectors, widest // unit, unit), PatchShape()
        tiles = ceil_div(vectors, row_vectors)
        if most_across:
            rows, across, count = _best_patch(layer, lanes, widest, most_across)
            shape = PatchShape.of(geometry, rows, across)
            if 4 * lanes * geometry.kernel_size[1] * math.prod(shape) <= _MOST_PANEL_BYTES:
                row_vectors, patches, tiles = rows * across, shape, count
        _, channel_vectors = Blocking(lanes, row_vectors, 1, 1, patches).panel_rows(geometry)
        that_fit = min(panel_bytes, _MOST_PANEL_BYTES) // (4 * lanes * channel_vectors)
        is_small = band == pixels and geometry.groups == 1 and not patches.across
        parts = max(1, min(threads, 2 * channels // (3 * filters))) if is_small else 1
        block_channels = min(channels, _even_share(ceil_div(channels, parts), that_fit, unit))

        tasks, row_bytes = tiles * geometry.groups * parts, 4 * lanes * row_vectors
        chunks = ceil_div(filters * row_bytes * _L2_OVER_SUMS, host.l2_bytes())
        while (
            band == pixels
            and tasks * chunks % threads
            and tasks * chunks < _TASKS_PER_THREAD * threads
            and filters // (chunks + 1) >= _FEWEST_CHUNK_FILTERS
        ):
            chunks += 1
        chunk_filters = ceil_div(filters, chunks * abi.FILTERS_AT_ONCE) * abi.FILTERS_AT_ONCE
        return Blocking(lanes, row_vectors, block_channels, chunk_filters, patches, parts)


@dataclass(frozen=True)
class DirectFilters:
    """Every field of a subclass is an array that `abi.Weights` points to."""

    function: ClassVar[str] = "convolve"
    blocking: Blocking

    @property
    def lanes(self) -> int:
        return self.blocking.lanes

    def describe(self, geometry: Geometry, **shared: Any) -> abi.Weights:
        return abi.Weights(
            **{name: a.ctypes.data for name, a in vars(self).items() if name != "blocking"},
            groups=geometry.groups,
            group_filters=geometry.out_channels // geometry.groups,
            group_channels=geometry.in_channels // geometry.groups,
            chunk_filters=self.blocking.chunk_filters,
            block_channels=self.blocking.block_channels,
            row_vectors=self.blocking.row_vectors,
            patches=abi.PatchShape(*self.blocking.patches),
            parts=self.blocking.parts,
            in_runs=self.blocking.in_runs,
            **shared,
        )


@dataclass(frozen=True)
class BlockedFilters(DirectFilters):
    starts: np.ndarray  # each block's first segment and first weight, chunk by chunk
    segments: np.ndarray
    offsets: np.ndarray  # of each weight's row in the panel
    values: np.ndarray

    @staticmethod
    def of(weight: Tensor, geometry: Geometry, blocking: Blocking) -> "BlockedFilters":
        matrix = weight.detach().float().reshape(geometry.out_channels, -1).numpy()
        block_columns = blocking.block_channels * geometry.kernel_size[0] * geometry.kernel_size[1]
        mask = matrix != 0
        edges = np.arange(0, matrix.shape[1], block_columns)
        lengths = np.add.reduceat(mask, edges, axis=1, dtype=np.int64)
        positions = np.flatnonzero(mask)
        taps, channel_vectors = blocking.panel_rows(geometry)
        rows = (np.arange(blocking.block_channels)[:, None] * channel_vectors + taps).flatten()
        offsets = (rows * 4 * blocking.lanes // abi.OFFSET_UNIT).astype(np.uint16)
        offsets = offsets[positions % matrix.shape[1] % block_columns]
        values = matrix.reshape(-1)[positions]
        return BlockedFilters.ordered(lengths, offsets, values, geometry, blocking)

    @staticmethod
    def ordered(
        lengths: np.ndarray,
        offsets: np.ndarray,
        values: np.ndarray,
        geometry: Geometry,
        blocking: Blocking,
        doubles: np.ndarray | int = 0,
    ) -> "BlockedFilters":
        """The arrays come by filter and then by block."""
        block_count = lengths.shape[1]
        first_weights = lengths.cumsum().reshape(lengths.shape) - lengths

        visited = lengths > 0
        visited[~visited.any(axis=1), 0] = True  # an empty filter still has an output
        visits = visited.cumsum(axis=1)
        filters, blocks = visited.nonzero()
        flags = abi.OPENS * (visits == 1) + abi.CLOSES * (visits == visits[:, -1:])
        flags = (flags + (doubles << abi.FLAG_BITS))[visited]
        lengths, first_weights = lengths[visited], first_weights[visited]

        group_filters = geometry.out_channels // geometry.groups
        group_chunks = ceil_div(group_filters, blocking.chunk_filters)
        group, in_group = np.divmod(filters, group_filters)
        chunk, in_chunk = np.divmod(in_group, blocking.chunk_filters)
        blocks = (group * group_chunks + chunk) * block_count + blocks
        # Like segments run back to back, so the processor predicts where each loop ends.
        order = np.lexsort((lengths, flags, blocks))
        lengths = lengths[order]

        segments = np.zeros(len(order) + abi.SEGMENTS_AHEAD, abi.SEGMENT)
        real = segments[: len(order)]
        real["filter"], real["flags"], real["length"] = in_chunk[order], flags[order], lengths
        boundaries = np.concatenate(([0], lengths.cumsum()))
        every_block = np.arange(geometry.groups * group_chunks * block_count + 1)
        first_segments = np.searchsorted(blocks[order], every_block)

        moves = np.repeat(first_weights[order] - boundaries[:-1], lengths)
        order = np.arange(len(moves)) + moves
        return BlockedFilters(
            blocking,
            np.stack((first_segments, boundaries[first_segments]), axis=1).astype(np.int64),
            segments,
            offsets[order],
            values[order],
        )


@dataclass(frozen=True)
class DenseFilters(DirectFilters):
    values: np.ndarray  # by chunk, block, set of filters, column, and filter within the set

    @staticmethod
    def of(weight: Tensor, geometry: Geometry, blocking: Blocking) -> "DenseFilters":
        columns = geometry.filter_length
        groups = weight.detach().float().reshape(geometry.groups, -1, columns)
        groups = F.pad(groups, (0, 0, 0, -groups.shape[1] % blocking.chunk_filters))
        sets = blocking.chunk_filters // abi.FILTERS_AT_ONCE
        chunks = groups.reshape(-1, sets, abi.FILTERS_AT_ONCE, columns).transpose(2, 3)
        taps = geometry.kernel_size[0] * geometry.kernel_size[1]
        blocks = chunks.split(blocking.block_channels * taps, dim=2)
        values = torch.cat([block.flatten(1) for block in blocks], 1).flatten()
        return DenseFilters(blocking, values.numpy())


def _best_patch(layer: Layer, lanes: int, widest: int, most_across: int) -> tuple[int, int, int]:
    """The rows and the vectors across that leave the busiest thread least to do, and how many."""
    batch, _, height, width = layer.output_shape
    threads = layer.target.processors
    sharers = threads if band_pixels(layer.output_pixels, threads) < layer.output_pixels else 1
    choices = []
    for across in range(1, min(most_across, widest) + 1):
        for most_rows in range(1, widest // across + 1):
            down = ceil_div(height, most_rows)
            count = batch * down * ceil_div(width, across * lanes)
            cost = ceil_div(count, sharers) * (height / down * across + _TILE_OVERHEAD)
            choices.append((cost, -across, ceil_div(height, down), count))
    _, narrowness, rows, count = min(choices)
    return rows, -narrowness, count


def _even_share(total: int, most_units: int, unit: int) -> int:
    """The size of the fewest equal parts of whole units."""
    units = ceil_div(total, unit)
    return unit * ceil_div(units, ceil_div(units, max(1, most_units)))
