"""Bias, residual and activation in one pass, for results that arrive without them."""

from typing import Any

from torch import Tensor

from sparsify.kernels.activations import Activation
from sparsify.kernels.gpu.launch import ceil_div, launch


def activation_constants(activation: Activation) -> dict[str, Any]:
    return {"ACTIVATION": activation.name, "ALPHA": activation.alpha, "BETA": activation.beta}


def finish(
    sums: Tensor, bias: Tensor | None, residual: Tensor | None, activation: Activation, out: Tensor
) -> Tensor:
    """`sums` is one or more partial results, end to end, and may be `out`. All are NHWC."""
    size, channels = out.numel(), out.shape[1]
    parts = sums.numel() // size
    block = 512 if parts > 1 else 2048
    launch(
        "sparsify.kernels.gpu.programs:finish",
        ceil_div(size, block),
        (sums, bias, residual, out, size // channels),
        {"CHANNELS": channels, "PARTS": parts, **activation_constants(activation), "BLOCK": block},
        overlap=True,
    )
    return out
