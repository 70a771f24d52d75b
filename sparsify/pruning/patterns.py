"""The patterns of zeros that sparsify's kernels are made for, and which weights each keeps."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.errors import SparsifyError

PATTERNS = ("unstructured", "2:4", "block", "vector", "channel")
# "channel" as the layer that reads the channels sees it, which alone knows what they are worth.
INPUTS = "input channel"
_DEFAULT_BLOCKS = {"block": (64, 64), "vector": (64, 1)}


@dataclass(frozen=True)
class Sparsity:
    pattern: str
    amount: float
    block: tuple[int, int] = (1, 1)  # the filters and channels that are pruned together

    @staticmethod
    def of(amount: object, pattern: str, block: object = None) -> "Sparsity":
        """Checks what the user passed."""
        if pattern not in PATTERNS:
            raise SparsifyError(
                f"there is no pattern {pattern!r}; choose from {', '.join(PATTERNS)}"
            )
        is_number = isinstance(amount, numbers.Real) and not isinstance(amount, bool)
        if not (is_number and 0 <= (share := float(amount)) <= 1):  # type: ignore[arg-type]
            raise SparsifyError(f"amount must be a share from 0 to 1, got {amount!r}; 90% is 0.9")
        if pattern == "2:4" and share < 0.5:
            raise SparsifyError(f'pattern="2:4" zeroes at least half, got {amount=}; pass 0.5')
        return Sparsity(pattern, share, _block_shape(pattern, block))

    @property
    def kind(self) -> tuple[str, tuple[int, int]]:
        return self.pattern, self.block

    def fits(self, shape: Sequence[int], groups: int) -> bool:
        """`shape` is (filters, channels, taps)."""
        filters, channels, taps = shape
        if self.pattern == "unstructured":
            return True
        if groups > 1 or filters % self.block[0] or channels % self.block[1]:
            return False
        if self.block == (1, 1):
            return self.pattern != "2:4" or channels % 4 == 0
        blocks = filters // self.block[0] * (channels // self.block[1]) * taps
        return round(self.amount * blocks) < blocks or self.amount == 1  # one must remain

    def kept(self, scores: Tensor, progress: float = 1.0) -> Tensor:
        """Where the best `scores` are, once that share of the pruning is done."""
        amount = self.amount * progress
        if self.pattern == "channel":
            sums = scores.sum((1, 2), keepdim=True)
            return _largest(sums, min(amount, 1 - 1 / len(scores))).expand_as(scores)
        if self.pattern == INPUTS:
            return _largest(scores.sum((0, 2), keepdim=True), amount).expand_as(scores)
        if self.pattern == "2:4":
            best = _best_two_of_four(scores)
            if amount < 0.5:
                return _largest(scores.where(~best, torch.inf), amount)
            return _largest(scores.where(best, -1), amount) & best
        if self.block == (1, 1):
            return _largest(scores, amount)
        kept = _largest(F.avg_pool2d(scores.permute(2, 0, 1), self.block).permute(1, 2, 0), amount)
        return kept.repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)


def _block_shape(pattern: str, block: object) -> tuple[int, int]:
    if block is None:
        return _DEFAULT_BLOCKS.get(pattern, (1, 1))
    if pattern not in _DEFAULT_BLOCKS:
        raise SparsifyError(f'block= goes with pattern="block" or "vector", got {pattern!r}')
    shape = (
        tuple(block) if isinstance(block, Sequence) else (block, block if pattern == "block" else 1)
    )
    is_sound = len(shape) == 2 and all(type(size) is int and size > 0 for size in shape)
    if not is_sound or (pattern == "vector" and shape[1] != 1):
        example = "block=(64, 64)" if pattern == "block" else "block=64"
        raise SparsifyError(f"{block!r} is no shape for a {pattern}; pass, for example, {example}")
    return shape  # type: ignore[return-value]


def _best_two_of_four(scores: Tensor) -> Tensor:
    """Of equal scores, the later wins."""
    four = scores.nan_to_num(torch.inf, torch.inf).unflatten(1, (-1, 4)).unbind(2)
    wins = [
        sum((own >= other if j < i else own > other).byte() for j, other in enumerate(four))
        for i, own in enumerate(four)
    ]
    return (torch.stack(wins, 2) >= 2).flatten(1, 2)  # type: ignore[arg-type]


def _largest(scores: Tensor, amount: float) -> Tensor:
    """False at the smallest `amount` of the scores."""
    flat = scores.flatten().nan_to_num(torch.inf, torch.inf)
    if not (count := round(amount * len(flat))):
        return torch.ones_like(scores, dtype=torch.bool)
    # A GPU sorts faster than it selects.
    limit = flat.kthvalue(count).values if flat.is_cpu else flat.sort().values[count - 1]
    kept = flat > limit
    ties = (flat == limit).nonzero()[:, 0]
    spared = len(flat) - count - int(kept.count_nonzero())
    kept[ties[len(ties) - spared :]] = True
    return kept.view(scores.shape)
