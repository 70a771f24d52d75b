"""Finds an order of input channels under which few cells break 2:4.

The kernel pays one step for each cell with a conflict, however many it has (cells.py). So the
search both removes conflicts and herds those that remain into the same cells. It lifts one
channel out of each quad and puts them back by a linear assignment, over and over; between
rounds, whole quads change places in the same way. Noise in the costs cools as the search goes on.

Its length is counted in work and its costs are integers, so every machine gets the same order.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparsify.errors import SparsifyError
from sparsify.kernels.cuda.cells import steps_per_cell
from sparsify.kernels.cuda.work import BLOCK, CELL_CHANNELS

_QUADS_AT_ONCE = 64
_ROUNDS = 1000
_POINTWISE_ROUNDS = 300  # such layers wait on memory, so a step matters less
_QUIET_ROUNDS = 40  # at the start, which is all that an easy mask needs
_WORK = 250_000_000  # words compared, at most
# What a quad in conflict adds to a cell that has 0, 1, 2... others. It falls slowly at first, so
# that a cell with two is still worth emptying.
_PRICES = np.array([64, 28, 12, 5, 2, *[1] * 12], np.int32)


def relative_work(mask: Tensor) -> float:
    """The kernel's steps for a mask, from 1.0 at 2:4 to 2.0 when dense; empty cells take none."""
    mask = _as_convolution(mask)
    filters, channels, height, width = mask.shape
    cells = -(-filters // BLOCK) * -(-channels // CELL_CHANNELS) * height * width
    return float(steps_per_cell(mask).sum() / cells)


def channel_order(masks: Tensor | Sequence[Tensor], cell_channels: int = CELL_CHANNELS) -> Tensor:
    """An order for the channels that the layers with these masks all read.

    Each mask is (K, C, R, S) or (K, C). `weight[:, order]` never takes more steps in sum than the
    weights as they are, and the order is the identity unless it takes fewer.
    """
    masks = [_as_convolution(mask) for mask in ([masks] if isinstance(masks, Tensor) else masks)]
    widths = sorted({mask.shape[1] for mask in masks})
    if len(widths) != 1:
        raise SparsifyError(f"masks that share an order need one number of channels, got {widths}")
    bits = np.concatenate([_filter_bits(mask) for mask in masks], 1)
    is_pointwise = all(mask.shape[2:] == (1, 1) for mask in masks)
    order = _search(bits, cell_channels, _POINTWISE_ROUNDS if is_pointwise else _ROUNDS)
    return torch.from_numpy(order.astype(np.int64))


def _as_convolution(mask: Tensor) -> Tensor:
    if mask.ndim not in (2, 4) or mask.numel() == 0:
        raise SparsifyError(f"a mask must be (K, C) or (K, C, R, S), got {tuple(mask.shape)}")
    return (mask if mask.ndim == 4 else mask[:, :, None, None]).bool().cpu()


def _filter_bits(mask: Tensor) -> np.ndarray:
    """[channel][line]. A line is one tap of a block of filters, and its word has a bit for each."""
    columns = mask.permute(1, 2, 3, 0).numpy()
    columns = np.pad(columns, [(0, 0)] * 3 + [(0, -len(mask) % BLOCK)])
    return np.packbits(columns.reshape(len(columns), -1), 1).copy().view(np.uint64)


def _search(bits: np.ndarray, cell_channels: int, most_rounds: int) -> np.ndarray:
    channels, lines = bits.shape
    # Empty channels fill the last cell, and must stay at the end.
    bits = np.pad(bits, ((0, -channels % cell_channels), (0, 0)))
    state = _Arrangement(bits, channels // 4, cell_channels // 4)
    best, fewest = state.quads.copy(), state.steps()
    at_once = min(channels // 4, _QUADS_AT_ONCE)
    # The legacy generator is the one whose stream NumPy promises to keep.
    random = np.random.RandomState(0)
    rounds = min(most_rounds, _WORK * most_rounds // _ROUNDS // max(1, lines * at_once**2))
    for round_ in range(rounds):
        if at_once < 2 or not state.crowds.any():
            break
        noise = 12 + (0 if round_ < _QUIET_ROUNDS else 180 * (rounds - round_) ** 2 // rounds**2)
        state.exchange_channels(random, at_once, noise)
        if round_ % 4 == 3:
            state.exchange_quads(random, noise)
        if (steps := state.steps()) < fewest:
            best, fewest = state.quads.copy(), steps
    return best.ravel()[:channels]


class _Arrangement:
    """Channels in quads, of which the first `movable` may change."""

    def __init__(self, bits: np.ndarray, movable: int, cell_quads: int) -> None:
        self.bits, self.movable, self.cell_quads = bits, movable, cell_quads
        self.quads = np.arange(len(bits)).reshape(-1, 4)
        self.conflicts = _in_conflict(bits[self.quads])  # [quad][line]
        self._count()

    def steps(self) -> int:
        words = self.bits[self.quads.reshape(-1, 4 * self.cell_quads)]
        return int(np.count_nonzero(words.any(1)) + np.count_nonzero(self.crowds))

    def exchange_channels(self, random: np.random.RandomState, count: int, noise: int) -> None:
        # Quads that alone spoil a cell go first, with enough others to trade with.
        blame = (self.conflicts * _PRICES[self._others(slice(None))]).sum(1)[: self.movable]
        lots = random.randint(1, 1024, self.movable) * (blame + _PRICES[0])
        chosen = np.argsort(-lots, kind="stable")[:count]
        turns = (random.randint(0, 4, (count, 1)) + np.arange(4)) % 4
        quads = np.take_along_axis(self.quads[chosen], turns, 1)
        lifted, a, b, c = self.bits[quads.T]
        full, crowded = a & b | a & c | b & c, (a & b & c) != 0
        prices = _PRICES[self._others(chosen)] * ~crowded
        clashes = (full[:, None] & lifted[None]) != 0
        # Exact in fp32: the sums are small integers.
        costs = (clashes.astype(np.float32) @ prices[:, :, None].astype(np.float32))[..., 0]
        quads[:, 0] = quads[_assign(costs, random, noise), 0]
        self.quads[chosen] = quads
        self.conflicts[chosen] = _in_conflict(self.bits[quads])
        self._count()

    def exchange_quads(self, random: np.random.RandomState, noise: int) -> None:
        firsts = np.arange(0, self.movable, self.cell_quads)
        firsts = firsts[np.sort(random.permutation(len(firsts))[:_QUADS_AT_ONCE])]
        chosen = firsts + random.randint(0, np.minimum(self.cell_quads, self.movable - firsts))
        costs = _PRICES[self._others(chosen)] @ self.conflicts[chosen].T.astype(np.int32)
        source = chosen[_assign(costs, random, noise)]
        self.quads[chosen], self.conflicts[chosen] = self.quads[source], self.conflicts[source]
        self._count()

    def _count(self) -> None:
        by_cell = self.conflicts.reshape(-1, self.cell_quads, self.conflicts.shape[1])
        self.crowds = by_cell.sum(1, dtype=np.int8)  # quads in conflict, [cell][line]

    def _others(self, quads: np.ndarray | slice) -> np.ndarray:
        """How many other quads are in conflict in each of these quads' cells."""
        return (
            self.crowds[np.arange(len(self.quads))[quads] // self.cell_quads]
            - self.conflicts[quads]
        )


def _in_conflict(quads: np.ndarray) -> np.ndarray:
    a, b, c, d = quads.transpose(1, 0, 2)
    return (a & b & (c | d) | c & d & (a | b)) != 0


def _assign(costs: np.ndarray, random: np.random.RandomState, noise: int) -> np.ndarray:
    """The column for each row. Noise lets the search cross plateaus, and leave hollows."""
    # Slow to import, and seldom needed.
    from scipy.optimize import linear_sum_assignment

    jitter = random.randint(0, noise << 10, costs.shape)
    return linear_sum_assignment(costs.astype(np.int64) * (1 << 10) + jitter)[1]
