"""Names the pattern of a weight's zeros, in the words of `prune`."""

import itertools

import torch.nn.functional as F
from torch import Tensor

_SIDES = (4, 8, 16, 32, 64, 128)  # of a block
_EXPLAINED = 0.9  # the share of the zeros that a pattern must account for
_FULL = 0.75  # a block that remains is at least this full, on average
_FEWEST_ZEROS = 0.01


def pattern_of(weight: Tensor) -> str:
    """`weight` is (filters, channels, ...)."""
    mask = (weight != 0).reshape(*weight.shape[:2], -1)
    zeros = 1 - int(mask.count_nonzero()) / mask.numel()
    if zeros < _FEWEST_ZEROS or zeros == 1:
        return "dense" if zeros < 1 else "all zeros"
    pairs = mask.any(2)
    live = int(pairs.any(1).sum()) * int(pairs.any(0).sum()) / pairs.numel()
    if 1 - live >= _EXPLAINED * zeros and 1 - zeros > _EXPLAINED * live:
        return "channel"
    taps = mask.permute(2, 0, 1).float()

    def explains(filters: int, channels: int) -> bool:
        if filters > len(mask) or channels > mask.shape[1]:
            return False
        empty = float((F.avg_pool2d(taps, (filters, channels), ceil_mode=True) == 0).float().mean())
        return empty >= _EXPLAINED * zeros and 1 - zeros > _FULL * (1 - empty)

    filters = max(itertools.takewhile(lambda side: explains(side, 1), _SIDES), default=1)
    channels = max(itertools.takewhile(lambda side: explains(filters, side), _SIDES), default=1)
    if filters * channels > 1:
        return f"block {filters}x{channels}" if channels > 1 else f"vector {filters}"
    if mask.shape[1] % 4 == 0 and mask.unflatten(1, (-1, 4)).sum(2).max() <= 2:
        broken_by_chance = mask.numel() * (1 - zeros) ** 3  # of the fours, in a random mask
        return "2:4" if broken_by_chance > 3 else "unstructured, fits 2:4"
    return "unstructured"
