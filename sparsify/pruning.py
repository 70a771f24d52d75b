"""`prune`: magnitude pruning in the patterns that sparsify's kernels are made for."""

import numbers
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils import prune as torch_prune

from sparsify.errors import SparsifyError
from sparsify.options import check_weights

PATTERNS = ("unstructured", "2:4", "block", "vector", "channel")
_DEFAULT_BLOCKS = {"block": (64, 64), "vector": (64, 1)}
_Layer = nn.Conv1d | nn.Conv2d | nn.Linear


def prune(
    model: nn.Module,
    amount: float,
    *,
    pattern: str = "unstructured",
    block: int | tuple[int, int] | None = None,
) -> nn.Module:
    """Zeroes the smallest weights of each convolution and Linear, in place, and returns `model`.

    The masks are `torch.nn.utils.prune`'s, so they hold during fine-tuning. Layers that cannot
    take the pattern are left dense.

    Args:
        model: The model, in either mode.
        amount: The share of each layer's weights that ends up zero, counting those already pruned.
        pattern: "unstructured"; "2:4", two of every four input channels; "block", filters by input
            channels at one tap; "vector", one weight in each of a group of filters; or "channel",
            whole filters of every layer but the last.
        block: (filters, channels) for "block", by default (64, 64); filters for "vector".
    """
    check_weights(model)
    shape = _check(amount, pattern, block)
    layers = [module for module in model.modules() if isinstance(module, _Layer)]
    if pattern == "channel":
        layers = layers[:-1]  # its filters are the model's outputs
    for name, module in model.named_modules():
        if module in layers and not _has_plain_weight(module):
            raise SparsifyError(
                f"{name!r} computes its weight, so torch.nn.utils.prune cannot mask it; remove "
                "its parametrization or weight norm first"
            )
    with torch.no_grad():
        masks = [(layer, _mask(layer, amount, pattern, shape)) for layer in layers]
    for layer, mask in masks:
        if mask is not None:
            torch_prune.custom_from_mask(layer, "weight", mask.to(layer.weight.dtype))
    return model


def _check(amount: float, pattern: str, block: object) -> tuple[int, int]:
    """The filters and channels that are pruned together."""
    if pattern not in PATTERNS:
        raise SparsifyError(f"there is no pattern {pattern!r}; choose from {', '.join(PATTERNS)}")
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real) or not 0 <= amount <= 1:
        raise SparsifyError(f"amount must be a share from 0 to 1, got {amount!r}; 90% is 0.9")
    if pattern == "2:4" and amount < 0.5:
        raise SparsifyError(f'pattern="2:4" zeroes at least half, got amount={amount}; pass 0.5')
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


def _has_plain_weight(layer: nn.Module) -> bool:
    is_plain = "weight" in layer._parameters or hasattr(layer, "weight_mask")
    return is_plain and not parametrize.is_parametrized(layer, "weight")


def _mask(layer: _Layer, amount: float, pattern: str, shape: tuple[int, int]) -> Tensor | None:
    # A pruned layer's `weight` is stale until its next forward.
    stored = layer._parameters.get("weight_orig")
    weight = layer.weight if stored is None else stored * layer.get_buffer("weight_mask")
    sizes = weight.abs().float().reshape(*weight.shape[:2], -1)  # filters, channels, taps
    filters, channels, _ = sizes.shape
    if pattern != "unstructured" and getattr(layer, "groups", 1) > 1:
        return None
    if pattern == "channel":
        kept = _largest(sizes.sum((1, 2), keepdim=True), min(amount, 1 - 1 / filters))
        return kept.expand_as(sizes).reshape(weight.shape)
    if pattern == "2:4":
        if channels % 4:
            return None
        quads = sizes.unflatten(1, (-1, 4))
        allowed = (quads.argsort(dim=2, stable=True).argsort(2) >= 2).flatten(1, 2)
        return (_largest(sizes.where(allowed, -1), amount) & allowed).reshape(weight.shape)
    if filters % shape[0] or channels % shape[1]:
        return None
    scores = F.avg_pool2d(sizes.permute(2, 0, 1), shape).permute(1, 2, 0)
    if shape != (1, 1) and round(amount * scores.numel()) == scores.numel() and amount < 1:
        return None  # so few blocks that none would remain
    kept = _largest(scores, amount).repeat_interleave(shape[0], 0).repeat_interleave(shape[1], 1)
    return kept.reshape(weight.shape)


def _largest(scores: Tensor, amount: float) -> Tensor:
    """False at the smallest `amount` of the scores."""
    smallest = scores.flatten().argsort(stable=True)[: round(amount * scores.numel())]
    kept = torch.ones(scores.numel(), dtype=torch.bool, device=scores.device)
    return kept.index_fill_(0, smallest, False).view(scores.shape)
