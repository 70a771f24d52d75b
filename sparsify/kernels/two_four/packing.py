"""Lays any weight out as a stream of 2:4 steps, losing nothing.

A cell is 64 filters by 32 channels of one tap. An empty cell takes no step, and one that keeps
2:4 takes one. A cell with a conflict takes a second step over the same input, which holds the
other two weights of every four. So a dense weight costs what it would on dense tensor cores.

Steps travel in stages: a header, the positions of each pair of steps, then each step's values.
The header is 16-bit words: the number of steps, flags, and each step's offset into the patch.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sparsify.kernels.two_four.tiling import (
    BLOCK,
    HEADER_BYTES,
    PIXEL_BYTES,
    Plan,
    round_up,
)

CELL_CHANNELS = 32
ENDS_PATCH, ENDS_TILE = 1, 2


def _split(pattern: int) -> tuple[list[int], list[int]]:
    """The places that each step takes. None is taken twice, or Inf would meet a made-up zero."""
    places = sorted(range(4), key=lambda place: not pattern >> place & 1)
    return sorted(places[:2]), sorted(places[2:])


# Indexed by the bits that say which of four weights are non-zero.
_PLACES = np.array([_split(pattern) for pattern in range(16)], np.uint8)
_NIBBLES = _PLACES[..., 0] | _PLACES[..., 1] << 2
_STEPS = np.array([(pattern.bit_count() + 1) // 2 for pattern in range(16)], np.uint8)


@dataclass(frozen=True)
class Stream:
    stages: Tensor  # bytes, [filter block][stage][tile.stage_bytes]
    step_counts: Tensor  # [filter block][stage], and at least one 0 after the last


def steps_per_cell(mask: Tensor) -> np.ndarray:
    """0, 1 or 2 for each [filter block][64 channels][tap][half of the channels]."""
    return _steps(_patterns(_cells(mask.cpu(), BLOCK)))


def pack_stream(plan: Plan, weight: Tensor) -> Stream:
    """`weight` is (K, C, R, S) in a 16-bit type. The stream is on the CPU."""
    tile, weight = plan.tile, weight.detach().cpu()
    filters = BLOCK * tile.warpgroups
    patterns = _patterns(_cells(weight != 0, filters))
    block, chunk, tap, half, turn = _list_steps(plan, _steps(patterns))
    tap_patches, tap_offsets = np.array(plan.taps()).T
    patch = (block * patterns.shape[1] + chunk) * plan.patches + tap_patches[tap]

    # A patch's steps are spread evenly over as few stages as hold them.
    patch_steps = np.bincount(patch)
    patch_stages = -(-patch_steps // tile.stage_steps)
    serial = (
        _starts(patch_stages)[patch] + _ranks(patch) * patch_stages[patch] // patch_steps[patch]
    )
    stage, slot = serial - serial[np.searchsorted(block, block)], _ranks(serial)
    shape = (len(patterns), int(stage.max()) + 1)

    header = np.zeros((*shape, HEADER_BYTES // 2), np.uint16)
    offsets = tap_offsets[tap] * PIXEL_BYTES + half * 2 * CELL_CHANNELS
    header[block, stage, 2 + slot] = offsets // 16
    counts, flags = header[..., 0], header[..., 1]
    np.add.at(counts, (block, stage), 1)
    for flag, owner in ((ENDS_PATCH, patch), (ENDS_TILE, block)):
        last = np.diff(owner, append=-1) != 0
        flags[block[last], stage[last]] |= flag

    chosen = 2 * patterns[block, chunk, tap, half] + turn.astype(np.uint8)[:, None, None]
    quads = _cells(weight.view(torch.int16), filters)[block, chunk, tap, half]
    values = np.zeros((*shape, tile.stage_steps, BLOCK * CELL_CHANNELS // 2), np.int16)
    values[block, stage, slot] = _values(quads, _PLACES.reshape(-1, 2).take(chosen, 0))
    # Four threads serve a row: two hold the even step's positions, and two the odd step's.
    positions = np.zeros((*shape, round_up(tile.stage_steps, 2) // 2, 32, 2, 8), np.uint8)
    positions[block, stage, slot // 2, :, slot % 2] = _positions(_NIBBLES.take(chosen))

    parts = [part.reshape(*shape, -1).view(np.uint8) for part in (header, positions, values)]
    step_counts = np.pad(counts.astype(np.uint8), ((0, 0), (0, 1)))
    return Stream(torch.from_numpy(np.concatenate(parts, -1)), torch.from_numpy(step_counts))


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


def _list_steps(plan: Plan, steps: np.ndarray) -> tuple[np.ndarray, ...]:
    """The (block, chunk, tap, half, turn) of every step, in the order that patches arrive."""
    patches = np.array([patch for patch, _ in plan.taps()])
    for patch in range(plan.patches):
        # Only a stage can release a patch, so an unused one gets a step of zeros.
        taps = np.flatnonzero(patches == patch)
        steps[:, :, taps[0], 0] += ~steps[:, :, taps].any((2, 3))
    order = np.argsort(patches, kind="stable")
    block, chunk, place, half, turn = np.nonzero(steps[:, :, order, :, None] > np.arange(2))
    return block, chunk, order[place], half, turn


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def _ranks(owners: np.ndarray) -> np.ndarray:
    """Each item's place among those of its owner. `owners` ascends."""
    return np.arange(len(owners)) - np.searchsorted(owners, owners)


def _values(quads: np.ndarray, places: np.ndarray) -> np.ndarray:
    """As 8x8 matrices: [8 filters][8 kept weights][filter][weight]."""
    words = np.ascontiguousarray(quads).view(np.uint64)
    kept = (words >> (16 * places)).astype(np.int16)
    return kept.reshape(-1, 8, 8, 2, 8).transpose(0, 1, 3, 2, 4).reshape(len(kept), -1)


def _positions(nibbles: np.ndarray) -> np.ndarray:
    """A thread's word covers 16 channels of one filter, then of the filter 8 further on."""
    packed = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return packed.reshape(-1, 4, 2, 8, 2, 2).transpose(0, 1, 3, 4, 2, 5).reshape(-1, 32, 8)
