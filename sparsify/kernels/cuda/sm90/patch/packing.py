"""Lays dense weights out as a stream of steps, on their own device."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.kernels.cuda.sm90.stream import Stream, in_row_order, schedule
from sparsify.kernels.cuda.sm90.tiling import HEADER_BYTES, Plan
from sparsify.kernels.cuda.work import BLOCK, CELL_BYTES, Work, round_up


def pack_stream(plan: Plan, weights: Sequence[Tensor]) -> Stream:
    tile, device = plan.tile, weights[0].device
    cells = torch.cat([_cells(in_row_order(weight, plan), plan.work) for weight in weights], 1)
    # Every block of filters follows the same schedule.
    steps = np.concatenate([_steps(weight, plan.work) for weight in weights])
    header, share, cell, _, stage, slot = schedule(plan, steps[None])
    share, cell, stage, slot = torch.from_numpy(np.stack([share, cell, stage, slot])).to(device)

    stages = cells.new_zeros(len(cells), *header.shape[:2], plan.stage_bytes // 2)
    stages[..., : HEADER_BYTES // 2] = torch.from_numpy(header.view(np.int16)).to(device)
    values = stages[..., HEADER_BYTES // 2 :].unflatten(-1, (tile.stage_steps, -1))
    values[:, share, stage, slot] = cells[:, cell]
    return Stream.of(np.tile(header, (len(cells), 1, 1)), stages.flatten(0, 1).view(torch.uint8))


def _steps(weight: Tensor, work: Work) -> np.ndarray:
    """1 for each cell that has channels."""
    _, channels, height, width = weight.shape
    starts = np.arange(0, round_up(channels, work.chunk_channels), work.cell_channels)
    exist = starts.reshape(-1, 1, work.chunk_cells) < channels
    return exist.repeat(height * width, 1).ravel().astype(np.uint8)


def _cells(weight: Tensor, work: Work) -> Tensor:
    """As [filter block][cell], each in 16-bit words: [8 filters][16 bytes][filter][word]."""
    filters, channels, height, width = weight.shape
    padded = F.pad(weight.permute(0, 2, 3, 1), (0, -channels % work.chunk_channels))
    words = padded.contiguous().flatten().view(torch.int16)
    cells = words.view(filters // BLOCK, 8, 8, height * width, -1, work.chunk_cells, 4, 8)
    return cells.permute(0, 4, 3, 5, 1, 6, 2, 7).reshape(len(cells), -1, BLOCK * CELL_BYTES // 2)
