"""Lays weights out in the order in which a block's warps load them, on their own device.

A fragment is the weights of one product, as each thread's registers hold them. A unit has one for
each bank, then their positions. If the mask is irregular, a stage ends with a note on each unit.

Only a bank that has a conflict takes a second step, and its pixels are in registers already. Each
warp has a run of those steps, which a directory finds.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.kernels.cuda.cells import NIBBLES, PLACES
from sparsify.kernels.cuda.sm80.tiling import LINE_BYTES, VALUES_BYTES, Irregularity, Pass, Plan
from sparsify.kernels.cuda.work import CELL_BYTES
from sparsify.kernels.triton.launch import ceil_div

_NEXT_UNIT, _IS_EMPTY = 4, 1 << 8
_FEWEST_GAPS = 0.1  # of the units


def pack_stages(plan: Plan, weights: Sequence[Tensor]) -> tuple[Plan, list[Tensor]]:
    """The plan for these masks, and for each layer the bytes of its stages and second steps.

    Where the kernel reads no second steps, the stages stand in for them.
    """
    cells = [_cells(own, weight.detach()) for own, weight in zip(plan.passes, weights, strict=True)]
    if not plan.tile.is_sparse:
        halves = (own.view(torch.uint8).unflatten(-1, (2, -1)).movedim(-2, 3) for own in cells)
        return plan, [own for own in map(_in_registers, halves) for _ in range(2)]
    # The most weights in any four, for each bank.
    counts = [(own != 0).unflatten(-1, (-1, 4)).sum(-1).flatten(4).amax(-1) for own in cells]
    gaps = torch.cat([(own.amax(-1) == 0).flatten() for own in counts]).float().mean()
    has_conflicts = any(bool((own > 2).any()) for own in counts)
    plan = replace(plan, mask=Irregularity(has_conflicts, bool(gaps >= _FEWEST_GAPS)))
    layers = zip(plan.passes, cells, counts, strict=True)
    return plan, [part for layer in layers for part in _sparse(plan.mask, *layer)]


def _cells(own: Pass, weight: Tensor) -> Tensor:
    """As [filter tile][stage][unit][bank][half of the bank][filter][channel], padded with zeros."""
    tile = own.tile
    weight = weight.transpose(2, 3) if tile.sideways else weight
    for dim, axis in ((2, own.down), (3, own.across)):
        order = sorted(range(len(axis.taps)), key=axis.taps.__getitem__)
        weight = weight.index_select(dim, torch.tensor(order, device=weight.device))
    filters, channels, height, width = weight.shape
    more = -channels % (own.pixel_bytes // own.itemsize), -filters % tile.filters
    padded = F.pad(weight, (0, 0, 0, 0, 0, more[0], 0, more[1]))
    by_filter = (-1, tile.filter_warps, 8, tile.banks, 2)  # a thread's filters are neighbours
    by_channel = (own.chunks, tile.splits, own.depth // tile.splits, CELL_BYTES // own.itemsize)
    cells = padded.reshape(*by_filter, *by_channel, height, width)
    return cells.permute(0, 5, 10, 6, 1, 7, 9, 3, 4, 2, 8).flatten(3, 6).flatten(1, 2).contiguous()


def _in_registers(rows: Tensor) -> Tensor:
    """From [half of the bank][filter][32 bytes], to each thread's four words."""
    words = rows.reshape(-1, 2, 8, 2, 4, 4).permute(0, 2, 4, 3, 1, 5)
    return words.reshape(*rows.shape[:-3], -1)


def _fragments(cells: Tensor, turn: int) -> tuple[Tensor, Tensor]:
    """Each cell's first or second step: its values, and its positions as [filter][thread][byte]."""
    quads = cells.unflatten(-1, (-1, 4))
    patterns = (quads != 0).int().mul_(2 ** torch.arange(4, device=cells.device)).sum(-1)
    places = torch.from_numpy(PLACES[:, turn]).to(cells.device, torch.int64)[patterns]
    values = quads.gather(-1, places).flatten(-2).view(torch.uint8)
    nibbles = torch.from_numpy(NIBBLES[:, turn]).to(cells.device)[patterns]
    # Half the channels of a filter, then of the filter in the bank's other half.
    positions = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).unflatten(-1, (2, -1))
    return _in_registers(values), positions.movedim(-4, -2).flatten(-3).unflatten(-1, (-1, 4))


def _sparse(mask: Irregularity, own: Pass, cells: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    values, positions = _fragments(cells, 0)
    # In 16 bits, two banks share a word: each takes two threads in four.
    words = positions.unflatten(3, (-1, own.itemsize)).permute(0, 1, 2, 5, 4, 6, 3, 7)
    stages = torch.cat([values.flatten(3), words.flatten(3)], -1).flatten(2)
    if not any(mask):
        return stages, stages

    def by_warp(x: Tensor) -> Tensor:
        """As [warp][each of its units in turn]."""
        return x.unflatten(2, (-1, len(own.offsets))).transpose(1, 2).flatten(2, 3).flatten(0, 1)

    counts = by_warp(counts)
    conflicts = counts > 2
    banks = (conflicts << torch.arange(own.tile.banks, device=counts.device)).sum(-1)
    notes = banks + (F.pad(banks[:, 1:], (0, 1)) << _NEXT_UNIT) + _IS_EMPTY * (counts.amax(-1) == 0)
    notes = notes.view(len(stages), -1, own.stage_count, len(own.offsets)).transpose(1, 2)
    stages = torch.cat([stages, _in_lines(notes.flatten(2))], -1)
    if not conflicts.any():
        seconds = stages.new_empty(0)
    else:
        values, positions = _fragments(by_warp(cells)[conflicts], 1)
        seconds = torch.cat([values, positions.repeat(1, 1, own.itemsize, 1).flatten(1)], -1)
    lengths = conflicts.sum((1, 2)) * (VALUES_BYTES + LINE_BYTES)
    starts = (lengths.cumsum(0) - lengths) // LINE_BYTES + ceil_div(16 * len(lengths), LINE_BYTES)
    directory = torch.stack([starts, lengths, banks[:, 0], 0 * starts], 1)
    return stages, torch.cat([_in_lines(directory.flatten()), seconds.flatten()])


def _in_lines(words: Tensor) -> Tensor:
    return F.pad(words.int(), (0, -words.shape[-1] % (LINE_BYTES // 4))).view(torch.uint8)
