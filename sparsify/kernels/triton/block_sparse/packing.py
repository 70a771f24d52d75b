"""Keeps, for each group of filters, only the columns or tiles of the weight that hold something."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_TAPS = 15  # along one axis; tap 15 marks a column that only fills a step


@dataclass(frozen=True)
class Steps:
    weight: Tensor  # [step][filter][column]
    first_steps: Tensor  # of each group, and the total
    columns: Tensor  # channel << 8 | s << 4 | r, for each column or each tile's first


def occupied(mask: Tensor, filters: int, channels: int) -> Tensor:
    """Which tiles of this size hold a non-zero, as [group][run of channels][r][s]."""
    return _tiles(mask, filters, channels).any(-2).any(-1)


def pack_tiles(weight: Tensor, filters: int, depth: int) -> Steps:
    """Each step is a tile of `depth` neighbouring channels at one tap."""
    kept = occupied(weight != 0, filters, depth)
    _, run, r, s = kept.nonzero().T
    tiles = _tiles(weight, filters, depth)[kept].contiguous()
    columns = F.pad(_encode(run * depth, r, s), (0, 1))  # the program reads one step ahead
    return Steps(tiles, _starts(kept.flatten(1).sum(1)), columns)


def pack_vectors(weight: Tensor, filters: int, depth: int) -> Steps:
    """Each step gathers `depth` of the group's non-empty columns."""
    kept = occupied(weight != 0, filters, 1)
    group, channel, r, s = kept.nonzero().T
    counts = kept.flatten(1).sum(1)
    first_steps = _starts(-(-counts // depth))
    ranks = torch.arange(len(group), device=weight.device) - _starts(counts)[group]
    places, steps = first_steps[group] * depth + ranks, int(first_steps[-1])

    columns = first_steps.new_full(((steps + 1) * depth,), MAX_TAPS)
    columns[places] = _encode(channel, r, s)
    vectors = weight.new_zeros(steps * depth, filters)
    vectors[places] = _tiles(weight, filters, 1)[kept][..., 0]
    return Steps(vectors.view(steps, depth, filters).mT.contiguous(), first_steps, columns)


def _tiles(weight: Tensor, filters: int, channels: int) -> Tensor:
    """As [group][run of channels][r][s][filter][channel], padded with zeros."""
    padded = F.pad(weight, (0, 0, 0, 0, 0, -weight.shape[1] % channels, 0, -len(weight) % filters))
    tiles = padded.unflatten(1, (-1, channels)).unflatten(0, (-1, filters))
    return tiles.permute(0, 2, 4, 5, 1, 3)


def _encode(channel: Tensor, r: Tensor, s: Tensor) -> Tensor:
    return (channel << 8 | s << 4 | r).int()


def _starts(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0)).int()
