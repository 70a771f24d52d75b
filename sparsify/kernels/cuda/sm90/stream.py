"""The order in which convolve.cu meets a weight's cells, each 64 filters by 64 bytes of a tap.

Steps travel in stages: a header, the positions of sparse steps, then each step's values. The header
is 16-bit words: the number of steps, flags, and each step's offset into the patch. Its last 32 bits
count the stream's stages. A block of filters has its own stream, or one for each share of its
channels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsify.kernels.cuda.sm90.tiling import HEADER_BYTES, LONG_STAGE, Plan
from sparsify.kernels.cuda.work import BLOCK, CELL_BYTES

ENDS_PATCH, ENDS_TILE, ENDS_SUMS = 1, 2, 4
IS_DENSE = 0x8000  # in a sparse stream's offset: the step is a dense product over half a cell


@dataclass(frozen=True)
class Stream:
    stages: Tensor  # bytes, [stream][stage][plan.stage_bytes]
    step_counts: Tensor  # [stream][stage], and at least one 0 after the last
    is_even: bool  # all streams have as many stages
    has_dense_steps: bool

    @staticmethod
    def of(header: np.ndarray, stages: Tensor) -> "Stream":
        counts = np.pad(header[..., 0].astype(np.uint8), ((0, 0), (0, 1)))
        is_even = bool(counts[:, -2].all())
        is_mixed = bool((header[..., 2 : 2 + LONG_STAGE] & IS_DENSE).any())
        return Stream(stages, torch.from_numpy(counts).to(stages.device), is_even, is_mixed)


class Schedule(NamedTuple):
    header: np.ndarray  # [stream][stage][word]
    # For each step:
    stream: np.ndarray
    cell: np.ndarray
    turn: np.ndarray  # 1 for a cell's second step
    stage: np.ndarray
    slot: np.ndarray


def schedule(plan: Plan, steps: np.ndarray) -> Schedule:
    """`steps` has 0, 1 or 2 for each [filter block][cell].

    Cells run [chunk of channels][tap][cell of the chunk], and the shortcut's follow.
    """
    tile = plan.tile
    shares, patches, offsets = _locate_cells(plan)
    order = np.lexsort((patches, shares))
    steps = steps[:, order]
    # Only a stage can release a patch, so an unused one gets a step of zeros.
    firsts = np.flatnonzero(np.diff(patches[order], prepend=-1))
    steps[:, firsts] += np.maximum.reduceat(steps, firsts, axis=1) == 0
    block, place, turn = np.nonzero(steps[:, :, None] > np.arange(2))
    cell = order[place]
    stream = block * tile.shares + shares[cell]
    patch = block * len(firsts) + np.searchsorted(firsts, place, side="right") - 1

    # A patch's steps are spread evenly over as few stages as hold them.
    patch_steps = np.bincount(patch)
    patch_stages = -(-patch_steps // tile.stage_steps)
    earlier_stages = np.cumsum(patch_stages) - patch_stages
    serial = earlier_stages[patch] + _ranks(patch) * patch_stages[patch] // patch_steps[patch]
    stage, slot = serial - serial[np.searchsorted(stream, stream)], _ranks(serial)

    shape = (len(steps) * tile.shares, int(stage.max()) + 1, HEADER_BYTES // 2)
    header = np.zeros(shape, np.uint16)
    header[stream, stage, 2 + slot] = offsets[cell] // 16
    counts, flags = header[..., 0], header[..., 1]
    np.add.at(counts, (stream, stage), 1)
    header.view(np.uint32)[..., -1] = np.count_nonzero(counts, 1)[:, None]
    is_second = plan.work.sums_twice & (patches[cell] >= plan.work.chunks * plan.patches)
    owners = {ENDS_PATCH: patch, ENDS_TILE: stream, ENDS_SUMS: 2 * stream + is_second}
    for flag, owner in owners.items():
        last = np.diff(owner, append=-1) != 0
        flags[stream[last], stage[last]] |= flag
    return Schedule(header, stream, cell, turn, stage, slot)


def in_row_order(weight: Tensor, plan: Plan) -> Tensor:
    """Padded to whole tiles of filters, which follow the rows of the products.

    A thread's two rows are 8 apart. To store bytes, or from registers, they must be neighbours.
    """
    spare = -len(weight) % (BLOCK * plan.tile.warpgroups)
    padded = torch.cat([weight.detach(), weight.new_zeros(spare, *weight.shape[1:])])
    if plan.tile.splits or plan.work.has_bytes:
        return padded.unflatten(0, (-1, 8, 2)).transpose(1, 2).flatten(0, 2)
    return padded


def _locate_cells(plan: Plan) -> np.ndarray:
    """Three rows: each cell's share, its patch, and its offset there in bytes."""
    work, shares = plan.work, plan.tile.shares
    layers = [(work.chunks, plan.taps(), 0)]
    layers.append((work.shortcut_chunks, [(0, 0)], work.chunks * plan.patches))
    return np.array(
        [
            (share, first + chunk * plan.patches + patch, pixel * plan.pixel_bytes + start)
            for chunks, taps, first in layers
            for share in range(shares)
            for chunk in range(chunks * share // shares, chunks * (share + 1) // shares)
            for patch, pixel in taps
            for start in range(0, plan.pixel_bytes, CELL_BYTES)
        ]
    ).T


def _ranks(owners: np.ndarray) -> np.ndarray:
    """Each item's place among those of its owner. `owners` ascends."""
    return np.arange(len(owners)) - np.searchsorted(owners, owners)
