"""Lays any weight out as a stream of 2:4 steps, losing nothing.

A cell is 64 filters by 32 channels of one tap. An empty cell takes no step, and one that keeps
2:4 takes one. A cell with a conflict takes a second step over the same input, which holds the
other two weights of every four. So a dense weight costs what it would on dense tensor cores.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparsify.kernels.cuda.sm90.stream import Stream, schedule
from sparsify.kernels.cuda.sm90.tiling import BLOCK, CELL_CHANNELS, Plan, round_up


def _split(pattern: int) -> tuple[list[int], list[int]]:
    """The places that each step takes. None is taken twice, or Inf would meet a made-up zero."""
    places = sorted(range(4), key=lambda place: not pattern >> place & 1)
    return sorted(places[:2]), sorted(places[2:])


# Indexed by the bits that say which of four weights are non-zero.
_PLACES = np.array([_split(pattern) for pattern in range(16)], np.uint8)
_NIBBLES = _PLACES[..., 0] | _PLACES[..., 1] << 2
_STEPS = np.array([(pattern.bit_count() + 1) // 2 for pattern in range(16)], np.uint8)


def steps_per_cell(mask: Tensor) -> np.ndarray:
    """0, 1 or 2 for each [filter block][64 channels][tap][half of the channels]."""
    return _steps(_patterns(_cells(mask.cpu(), BLOCK)))


def pack_stream(plan: Plan, weights: Sequence[Tensor]) -> Stream:
    """Packs on the CPU, and leaves the stream on the weights' device."""
    tile, device = plan.tile, weights[0].device
    filters = BLOCK * tile.warpgroups
    weights = [weight.detach().cpu() for weight in weights]
    patterns = _joined([_patterns(_cells(weight != 0, filters)) for weight in weights])
    header, block, cell, turn, stage, slot = schedule(plan, _steps(patterns))
    shape = header.shape[:2]

    chosen = 2 * patterns[block, cell] + turn.astype(np.uint8)[:, None, None]
    quads = _joined([_cells(weight.view(torch.int16), filters) for weight in weights])[block, cell]
    values = np.zeros((*shape, tile.stage_steps, BLOCK * CELL_CHANNELS // 2), np.int16)
    values[block, stage, slot] = _values(quads, _PLACES.reshape(-1, 2).take(chosen, 0))
    # Four threads serve a row: two hold the even step's positions, and two the odd step's.
    positions = np.zeros((*shape, round_up(tile.stage_steps, 2) // 2, 32, 2, 8), np.uint8)
    positions[block, stage, slot // 2, :, slot % 2] = _positions(_NIBBLES.take(chosen))

    parts = [part.reshape(*shape, -1).view(np.uint8) for part in (header, positions, values)]
    return Stream.of(header, torch.from_numpy(np.concatenate(parts, -1)).to(device))


def _joined(layers: list[np.ndarray]) -> np.ndarray:
    """As [filter block][cell], with the shortcut's cells after the layer's."""
    return np.concatenate([part.reshape(len(part), -1, *part.shape[4:]) for part in layers], 1)


def _cells(weight: Tensor, filter_multiple: int) -> np.ndarray:
    """As [filter block][64 channels][tap][half][filter][quad][4], padded with zeros."""
    filters, channels, height, width = weight.shape
    padded = weight.new_zeros(
        round_up(filters, filter_multiple), height, width, round_up(channels, BLOCK)
    )
    padded[:filters, :, :, :channels] = weight.permute(0, 2, 3, 1)
    cells = padded.numpy().reshape(len(padded) // BLOCK, BLOCK, height * width, -1, 2, 8, 4)
    return cells.transpose(0, 3, 2, 4, 1, 5, 6)


def _patterns(cells: np.ndarray) -> np.ndarray:
    bits = cells.view(np.uint8)
    return bits[..., 0] | bits[..., 1] << 1 | bits[..., 2] << 2 | bits[..., 3] << 3


def _steps(patterns: np.ndarray) -> np.ndarray:
    return _STEPS.take(patterns).max((-2, -1))


def _values(quads: np.ndarray, places: np.ndarray) -> np.ndarray:
    """As 8x8 matrices: [8 filters][8 kept weights][filter][weight]."""
    words = np.ascontiguousarray(quads).view(np.uint64)
    kept = (words >> (16 * places)).astype(np.int16)
    return kept.reshape(-1, 8, 8, 2, 8).transpose(0, 1, 3, 2, 4).reshape(len(kept), -1)


def _positions(nibbles: np.ndarray) -> np.ndarray:
    """A thread's word covers 16 channels of one filter, then of the filter 8 further on."""
    packed = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return packed.reshape(-1, 4, 2, 8, 2, 2).transpose(0, 1, 3, 4, 2, 5).reshape(-1, 32, 8)
