"""Cuts any weight into 2:4 steps, losing nothing.

A cell is 64 filters by 32 channels of one tap, or by 64 channels in 8 bits. An empty cell takes no
step, and one that keeps 2:4 takes one. A cell with a conflict takes a second step over the same
input, which holds the other two weights of every four. So a dense weight costs what it would on
dense tensor cores.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.kernels.cuda.work import BLOCK, CELL_CHANNELS, round_up

_MOST_CONFLICTS = 0.1  # of the non-zeros; a random mask reaches it at about 65% zeros


def _split(pattern: int) -> tuple[list[int], list[int]]:
    """The places that each step takes. None is taken twice, or Inf would meet a made-up zero."""
    places = sorted(range(4), key=lambda place: not pattern >> place & 1)
    return sorted(places[:2]), sorted(places[2:])


# Indexed by the bits that say which of four weights are non-zero.
PLACES = np.array([_split(pattern) for pattern in range(16)], np.uint8)
NIBBLES = PLACES[..., 0] | PLACES[..., 1] << 2
_STEPS = np.array([(pattern.bit_count() + 1) // 2 for pattern in range(16)], np.uint8)


def steps_per_cell(mask: Tensor, cell_channels: int = CELL_CHANNELS) -> np.ndarray:
    """0, 1 or 2 for each [filter block][64 channels][tap][cell of those channels]."""
    return steps_of(patterns_of(as_cells(mask.cpu(), BLOCK, cell_channels)))


def empty_share(mask: Tensor, cell_channels: int) -> float:
    filters, channels, *taps = mask.shape
    cells = -(-filters // BLOCK) * -(-channels // cell_channels) * math.prod(taps)
    return 1 - int((steps_per_cell(mask, cell_channels) > 0).sum()) / cells


def as_cells(
    weight: Tensor, filter_multiple: int, cell_channels: int = CELL_CHANNELS, chunk: int = BLOCK
) -> np.ndarray:
    """As [filter block][chunk of channels][tap][cell][filter][quad][4], padded with zeros."""
    filters, channels, height, width = weight.shape
    padded = weight.new_zeros(
        round_up(filters, filter_multiple), height, width, round_up(channels, chunk)
    )
    padded[:filters, :, :, :channels] = weight.permute(0, 2, 3, 1)
    shape = (BLOCK, height * width, -1, chunk // cell_channels, cell_channels // 4, 4)
    return padded.numpy().reshape(len(padded) // BLOCK, *shape).transpose(0, 3, 2, 4, 1, 5, 6)


def patterns_of(cells: np.ndarray) -> np.ndarray:
    bits = cells.view(np.uint8)
    return bits[..., 0] | bits[..., 1] << 1 | bits[..., 2] << 2 | bits[..., 3] << 3


def steps_of(patterns: np.ndarray) -> np.ndarray:
    return _STEPS.take(patterns).max((-2, -1))


def accepted_steps(masks: Sequence[Tensor], cell_channels: int = CELL_CHANNELS) -> np.ndarray:
    """The steps of every cell, or raises `Refusal` if the masks are too far from 2:4 to gain."""
    steps = np.concatenate([steps_per_cell(mask, cell_channels).ravel() for mask in masks])
    # A mask with few conflicting cells, or with many empty ones, gains however dense the rest is.
    if steps.sum() > 1.5 * (steps > 0).sum() and steps.mean() > 0.75:
        _require_few_conflicts(masks)
    return steps


def _require_few_conflicts(masks: Sequence[Tensor]) -> None:
    padded = [torch.nn.functional.pad(m.permute(0, 2, 3, 1), (0, -m.shape[1] % 4)) for m in masks]
    counts = torch.cat([quads.reshape(-1, 4).sum(1) for quads in padded])
    share = float((counts - 2).clamp(min=0).sum() / counts.sum())
    if share > _MOST_CONFLICTS:
        raise Refusal(
            f"two_four needs a mask close to 2:4, but {share:.0%} of the non-zeros break that "
            'pattern; prune further, or with pattern="2:4"'
        )
