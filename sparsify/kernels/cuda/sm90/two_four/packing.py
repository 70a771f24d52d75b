"""Lays any weight out as a stream of 2:4 steps, losing nothing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparsify.kernels.cuda.cells import NIBBLES, PLACES, as_cells, patterns_of, steps_of
from sparsify.kernels.cuda.sm90.stream import Stream, schedule
from sparsify.kernels.cuda.sm90.tiling import Plan
from sparsify.kernels.cuda.work import BLOCK, CELL_CHANNELS, round_up


def pack_stream(plan: Plan, weights: Sequence[Tensor]) -> Stream:
    """Packs on the CPU, and leaves the stream on the weights' device."""
    tile, device = plan.tile, weights[0].device
    filters = BLOCK * tile.warpgroups
    weights = [weight.detach().cpu() for weight in weights]
    patterns = _joined([patterns_of(as_cells(weight != 0, filters)) for weight in weights])
    header, block, cell, turn, stage, slot = schedule(plan, steps_of(patterns))
    shape = header.shape[:2]

    chosen = 2 * patterns[block, cell] + turn.astype(np.uint8)[:, None, None]
    quads = _joined([as_cells(weight.view(torch.int16), filters) for weight in weights])[
        block, cell
    ]
    values = np.zeros((*shape, tile.stage_steps, BLOCK * CELL_CHANNELS // 2), np.int16)
    values[block, stage, slot] = _values(quads, PLACES.reshape(-1, 2).take(chosen, 0))
    # Four threads serve a row: two hold the even step's positions, and two the odd step's.
    positions = np.zeros((*shape, round_up(tile.stage_steps, 2) // 2, 32, 2, 8), np.uint8)
    positions[block, stage, slot // 2, :, slot % 2] = _positions(NIBBLES.take(chosen))

    parts = [part.reshape(*shape, -1).view(np.uint8) for part in (header, positions, values)]
    return Stream.of(header, torch.from_numpy(np.concatenate(parts, -1)).to(device))


def _joined(layers: list[np.ndarray]) -> np.ndarray:
    """As [filter block][cell], with the shortcut's cells after the layer's."""
    return np.concatenate([part.reshape(len(part), -1, *part.shape[4:]) for part in layers], 1)


def _values(quads: np.ndarray, places: np.ndarray) -> np.ndarray:
    """As 8x8 matrices: [8 filters][8 kept weights][filter][weight]."""
    words = np.ascontiguousarray(quads).view(np.uint64)
    kept = (words >> (16 * places)).astype(np.int16)
    return kept.reshape(-1, 8, 8, 2, 8).transpose(0, 1, 3, 2, 4).reshape(len(kept), -1)


def _positions(nibbles: np.ndarray) -> np.ndarray:
    """A thread's word covers 16 channels of one filter, then of the filter 8 further on."""
    packed = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return packed.reshape(-1, 4, 2, 8, 2, 2).transpose(0, 1, 3, 4, 2, 5).reshape(-1, 32, 8)
