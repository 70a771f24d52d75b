"""`prune`: by magnitude, or from data so that the outputs stay near the dense model's."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from sparsify.calibration.data import Batches
from sparsify.capture.copying import unwrapped
from sparsify.options import check_weights
from sparsify.pruning.patterns import Sparsity
from sparsify.pruning.reconstructing import reconstruct
from sparsify.pruning.weights import apply, prunable
from sparsify.support.modes import without_autocast, working_on
from sparsify.support.shelf import Shelf


def prune(
    model: nn.Module,
    amount: float,
    *,
    pattern: str = "unstructured",
    block: int | tuple[int, int] | None = None,
    skip: Iterable[str] | str | None = None,
    data: Iterable[Any] | None = None,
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
        progress: Show a bar. By default, when stderr is a terminal or a notebook.
    """
    check_weights(model)
    sparsity = Sparsity.of(amount, pattern, block)
    inner = unwrapped(model)
    weights = prunable(inner, skip, spares_last=pattern == "channel")
    plan = {weight: sparsity for weight in weights if weight.takes(sparsity)}
    if data is None or not weights:
        apply(inner, {weight: weight.largest(sparsity) for weight in plan}, {})
        return model
    with Shelf() as shelf, working_on(weights[0].stored.device), without_autocast():
        batches = Batches(data, inner, shelf, progress=progress)
        masks, values = reconstruct(inner, plan, batches, progress)
    apply(inner, masks, values)
    return model
