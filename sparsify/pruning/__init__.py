"""`prune`: by magnitude, or from data so that the outputs stay near the dense model's."""

import math
import numbers
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from sparsify.calibration.data import Batches
from sparsify.capture.copying import unwrapped
from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.options import check_example, check_options, check_weights
from sparsify.pruning.budgeting import budget, levels_for
from sparsify.pruning.patterns import PATTERNS, Sparsity
from sparsify.pruning.reconstructing import reconstruct
from sparsify.pruning.speeds import Speeds
from sparsify.pruning.weights import Weight, apply, prunable
from sparsify.support.modes import without_autocast, working_on
from sparsify.support.shelf import Shelf


def prune(
    model: nn.Module,
    amount: float | None = None,
    *,
    pattern: str = "unstructured",
    block: int | tuple[int, int] | None = None,
    skip: Iterable[str] | str | None = None,
    data: Iterable[Any] | None = None,
    speedup: float | None = None,
    example_input: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dtype: torch.dtype | None = None,
    cache: bool | str | os.PathLike[str] = True,
    progress: bool | None = None,
) -> nn.Module:
    """Zeroes weights of each convolution and Linear, in place, and returns `model`.

    The masks are `torch.nn.utils.prune`'s, so they hold during fine-tuning. Left dense are layers
    that cannot take the pattern, those frozen while others train, and tiny fixed filters. After an
    error or an interrupt, the model is as it was.

    Args:
        model: The model, in either mode.
        amount: The share of each layer's weights that ends up zero, counting those already pruned.
        pattern: "unstructured"; "2:4", two of every four input channels; "block", filters by input
            channels at one tap; "vector", one weight in each of a group of filters; or "channel",
            whole filters of every layer but the last.
        block: (filters, channels) for "block", by default (64, 64); filters for "vector".
        skip: Modules to leave dense, by name or by a pattern such as "head.*".
        data: Batches of inputs, such as a DataLoader; labels are ignored. With it, the weights that
            remain make up for the others. Without it, the smallest go and nothing else changes.
        speedup: In place of `amount`, and with `data`: picks each layer's pattern and amount, so
            that the compiled model gets this much faster on its device with the least error.
        example_input: The call that `speedup` is timed on, and whose arguments each batch of `data`
            has. By default, the first batch.
        example_kwargs: That call's keyword arguments.
        dtype: What you will pass to `compile`, for `speedup`.
        cache: The same.
        progress: Show a bar. By default, when stderr is a terminal or a notebook.
    """
    check_weights(model)
    if speedup is not None:
        _check_speedup(speedup, data, has_own=(amount, pattern, block) != (None, PATTERNS[0], None))
    elif dtype is not None:
        raise SparsifyError("dtype= only tells speedup= what to time; pass it to compile instead")
    elif amount is None:
        raise SparsifyError("say how much to prune: an amount such as 0.5, or speedup= with data=")
    sparsity = Sparsity.of(amount, pattern, block) if speedup is None else None
    inner = unwrapped(model)
    weights = prunable(inner, skip, spares_last=pattern == "channel")
    plan = {weight: sparsity for weight in weights if sparsity and weight.takes(sparsity)}
    if sparsity and not plan:
        warnings.warn(_why_nothing(weights, pattern), SparsifyWarning, stacklevel=2)
    if data is None:
        apply(inner, {weight: weight.largest(own) for weight, own in plan.items()}, {})
        return model

    device = next((weight.stored.device for weight in weights), torch.device("cpu"))
    example = None
    if example_input is not None or example_kwargs:
        example = check_example(example_input, example_kwargs, device)
    with Shelf() as shelf, working_on(device):
        batches = Batches(data, inner, shelf, example, progress)
        if speedup is not None:
            example = example or batches[0]
            options = check_options(example, dtype=dtype, cache=cache, progress=progress)
            levels, speeds = levels_for(device, dtype), Speeds(inner, example, options, batches[0])
            plan = budget(inner, weights, levels, speedup, speeds, batches, progress)
        with without_autocast():
            masks, values = reconstruct(inner, plan, batches, progress)
    apply(inner, masks, values)
    return model


def _why_nothing(weights: list[Weight], pattern: str) -> str:
    if weights:
        return (
            f"nothing was pruned: no layer's shape fits {pattern!r}; try another pattern or block"
        )
    return (
        "nothing was pruned: the model has no convolution or Linear module that is not skipped or "
        "left dense; prune a weight that forward uses directly with torch.nn.utils.prune"
    )


def _check_speedup(speedup: object, data: object, has_own: bool) -> None:
    if not (isinstance(speedup, numbers.Real) and 1 < float(speedup) < math.inf):
        raise SparsifyError(f"speedup must be a ratio over 1, such as 1.5, got {speedup!r}")
    if has_own:
        raise SparsifyError("speedup= picks the amounts and patterns; pass either it or those")
    if data is None:
        raise SparsifyError("speedup= needs data=, to measure which layers can spare weights")
