"""`prune`: magnitude pruning in the patterns that sparsify's kernels are made for."""

import numbers
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils import prune as torch_prune

from sparsify.capture.copying import hooks_of, refresh_out_proj
from sparsify.errors import SparsifyError
from sparsify.options import check_weights

PATTERNS = ("unstructured", "2:4", "block", "vector", "channel")
_DEFAULT_BLOCKS = {"block": (64, 64), "vector": (64, 1)}
_Transposed = nn.ConvTranspose1d | nn.ConvTranspose2d
_Layer = nn.Conv1d | nn.Conv2d | nn.Linear | _Transposed
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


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
    layers = [(path, m, name) for path, m in model.named_modules() for name in _weight_names(m)]
    if pattern == "channel":
        layers = layers[:-1]  # its filters are the model's outputs
    for path, module, name in layers:
        if not _is_plain(module, name):
            raise SparsifyError(
                f"{path!r} computes its weight, so torch.nn.utils.prune cannot mask it; remove "
                "its parametrization or weight norm first"
            )
    with torch.no_grad():
        masks = [(m, name, _mask(m, name, amount, pattern, shape)) for _, m, name in layers]
    for module, name, mask in masks:
        if mask is not None:
            torch_prune.custom_from_mask(module, name, mask.to(getattr(module, name).dtype))
    for module in model.modules():
        is_masked = isinstance(module, nn.MultiheadAttention) and hooks_of(module.out_proj)
        if is_masked and refresh_out_proj not in hooks_of(module):
            module.register_forward_pre_hook(refresh_out_proj)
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


def _weight_names(module: nn.Module) -> list[str]:
    if isinstance(module, nn.MultiheadAttention):
        return [name for name in _PROJECTIONS if getattr(module, name) is not None]
    return ["weight"] if isinstance(module, _Layer) else []


def _is_plain(layer: nn.Module, name: str) -> bool:
    is_plain = name in layer._parameters or hasattr(layer, f"{name}_mask")
    return is_plain and not parametrize.is_parametrized(layer, name)


def _mask(
    layer: nn.Module, name: str, amount: float, pattern: str, shape: tuple[int, int]
) -> Tensor | None:
    if pattern != "unstructured" and getattr(layer, "groups", 1) > 1:
        return None
    # A pruned layer's weight is stale until its next forward.
    stored = layer._parameters.get(f"{name}_orig")
    weight = getattr(layer, name) if stored is None else stored * layer.get_buffer(f"{name}_mask")
    if not isinstance(layer, _Transposed):
        return _kept(weight, amount, pattern, shape)
    kept = _kept(weight.transpose(0, 1), amount, pattern, shape)  # it has its channels first
    return None if kept is None else kept.transpose(0, 1).contiguous()


def _kept(weight: Tensor, amount: float, pattern: str, shape: tuple[int, int]) -> Tensor | None:
    sizes = weight.abs().float().reshape(*weight.shape[:2], -1)  # filters, channels, taps
    filters, channels, _ = sizes.shape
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
