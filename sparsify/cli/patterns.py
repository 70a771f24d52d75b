"""Names the pattern of a weight's zeros, in the words of `prune`."""

import torch.nn.functional as F
from torch import Tensor

_FILTERS = (128, 64, 32, 16, 8, 4)
_CHANNELS = (*_FILTERS, 1)
_EXPLAINED = 0.9  # the share of the zeros that a pattern must account for
_FULL = 0.75  # a block that remains is at least this full, on average
_FEWEST_ZEROS = 0.01


def pattern_of(weight: Tensor) -> str:
    """`weight` is (filters, channels, ...)."""
    mask = (weight != 0).reshape(*weight.shape[:2], -1)
    zeros = 1 - float(mask.float().mean())
    if zeros < _FEWEST_ZEROS or zeros == 1:
        return "dense" if zeros < 1 else "all zeros"
    live = mask[mask.any(2).any(1)][:, mask.any(2).any(0)]
    if 1 - live.numel() / mask.numel() >= _EXPLAINED * zeros and live.float().mean() > _EXPLAINED:
        return "channel"
    taps = mask.permute(2, 0, 1).float()
    shapes = [(f, c) for f in _FILTERS for c in _CHANNELS if f <= len(mask) and c <= mask.shape[1]]
    for filters, channels in sorted(shapes, key=lambda shape: -shape[0] * shape[1]):
        full = F.avg_pool2d(taps, (filters, channels), ceil_mode=True)
        is_explained = float((full == 0).float().mean()) >= _EXPLAINED * zeros
        if is_explained and full[full > 0].mean() > _FULL:
            return f"block {filters}x{channels}" if channels > 1 else f"vector {filters}"
    if mask.shape[1] % 4 == 0 and mask.unflatten(1, (-1, 4)).sum(2).max() <= 2:
        broken_by_chance = mask.numel() * (1 - zeros) ** 3  # of the fours, in a random mask
        return "2:4" if broken_by_chance > 3 else "unstructured, fits 2:4"
    return "unstructured"
