"""Lays any weight out as a stream of 2:4 steps, losing nothing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparsify.kernels.cuda.cells import NIBBLES, PLACES, as_cells, patterns_of, steps_of
from sparsify.kernels.cuda.sm90.stream import IS_DENSE, Stream, in_row_order, schedule
from sparsify.kernels.cuda.sm90.tiling import Plan
from sparsify.kernels.cuda.work import BLOCK, CELL_BYTES, Work

_LEAST_MIXED = 0.05  # cells in conflict: mixing costs every step a branch


def pack_stream(plan: Plan, weights: Sequence[Tensor], may_mix: bool = False) -> Stream:
    """Packs on the CPU, and leaves the stream on the weights' device.

    With `may_mix`, the two steps of a cell in conflict are its dense halves. Sparse steps wait on
    shared memory, and would each read all of the cell's input. Only a second warpgroup hides the
    switch between the two kinds.
    """
    tile, work, device = plan.tile, plan.work, weights[0].device
    weights = [in_row_order(weight.cpu(), plan) for weight in weights]
    patterns = patterns_of(_cells([weight != 0 for weight in weights], work))
    steps = steps_of(patterns)
    header, block, cell, turn, stage, slot = schedule(plan, steps)
    shape = header.shape[:2]

    chosen = 2 * patterns[block, cell] + turn.astype(np.uint8)[:, None, None]
    bits = torch.int8 if work.in_itemsize == 1 else torch.int16
    quads = _cells([weight.view(bits) for weight in weights], work)[block, cell]
    values = np.zeros((*shape, tile.stage_steps, tile.step_bytes), np.uint8)
    kept = _kept(quads, PLACES.reshape(-1, 2).take(chosen, 0))
    has_many = (steps == 2).sum() >= _LEAST_MIXED * np.count_nonzero(steps)
    mixes = may_mix and has_many and tile.warpgroups > 1
    dense = np.flatnonzero(mixes & (steps[block, cell] == 2))
    halves = quads.reshape(len(quads), BLOCK, 2, -1)[dense, :, turn[dense]]
    kept[dense] = np.ascontiguousarray(halves).view(np.uint8)
    moves = IS_DENSE + turn[dense] * (CELL_BYTES // 2 // 16)
    header[block[dense], stage[dense], 2 + slot[dense]] += moves.astype(np.uint16)
    # As [8 filters][16 bytes][filter][byte].
    matrices = kept.reshape(-1, 8, 8, 2, 16).transpose(0, 1, 3, 2, 4)
    values[block, stage, slot] = matrices.reshape(len(kept), -1)
    # Four threads serve a row. In 16 bits, two hold the even step's positions, and two the odd's.
    sharing = work.in_itemsize
    positions = np.zeros((*shape, plan.position_words, 32, sharing, 16 // sharing), np.uint8)
    positions[block, stage, slot // sharing, :, slot % sharing] = _positions(NIBBLES.take(chosen))

    parts = [part.reshape(*shape, -1).view(np.uint8) for part in (header, positions, values)]
    return Stream.of(header, torch.from_numpy(np.concatenate(parts, -1)).to(device))


def _cells(weights: list[Tensor], work: Work) -> np.ndarray:
    """As [filter block][cell], with the shortcut's cells after the layer's."""
    layers = [as_cells(w, BLOCK, work.cell_channels, work.chunk_channels) for w in weights]
    return np.concatenate([part.reshape(len(part), -1, *part.shape[4:]) for part in layers], 1)


def _kept(quads: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The bytes of the weights at `places`, as [step][filter][byte]."""
    words = np.ascontiguousarray(quads).view(f"u{4 * quads.itemsize}")
    kept = (words >> (8 * quads.itemsize * places)).astype(quads.dtype)
    return kept.view(np.uint8).reshape(len(kept), BLOCK, -1)


def _positions(nibbles: np.ndarray) -> np.ndarray:
    """Each half of a cell's channels, for one filter and then for the filter 8 further on."""
    packed = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    halves = packed.reshape(len(packed), 4, 2, 8, 2, -1)
    return halves.transpose(0, 1, 3, 4, 2, 5).reshape(len(packed), 32, -1)
