"""Bias, residual and activation in one pass, for results that arrive without them."""

import math

import torch
from torch import Tensor

from sparsify.ir.activations import Activation
from sparsify.ir.layer import Layer
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.launch import ceil_div, launch
from sparsify.kernels.triton.scaling import Numbers


def finish(
    sums: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
    out: Tensor,
    numbers: Numbers = None,
) -> Tensor:
    """`sums` is one or more partial results, end to end, in NHWC. It may be `out`."""
    size, channels, residual = out.numel(), out.shape[1], pitched_or_none(residual)
    parts = sums.numel() // size
    block = 512 if parts > 1 else 2048
    launch(
        "sparsify.kernels.triton.programs:finish",
        ceil_div(size, block),
        (sums, bias, residual, out, numbers, size // channels, pitch_of(residual), pitch_of(out)),
        {"CHANNELS": channels, "PARTS": parts, "ACTIVATION": activation, "BLOCK": block},
        overlap=True,
    )
    return out


def pitch_of(x: Tensor | None) -> int:
    """From one pixel to the next, in an NHWC tensor or a range of its channels."""
    if x is None:
        return 0
    return next((x.stride(axis) for axis in (3, 2, 0) if x.shape[axis] > 1), x.shape[1])


def has_pitch(x: Tensor) -> bool:
    """Whether `x` is such a tensor, with a pitch that allows its channels' widest accesses."""
    _, channels, height, width = x.shape
    pitch = pitch_of(x)
    wanted = (height * width * pitch, 1, width * pitch, pitch)
    is_even = all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), wanted, strict=True))
    return is_even and pitch % math.gcd(16 // x.itemsize, channels) == 0


def pitched(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`x` itself if programs can read it at full width by its pitch, or else a copy in NHWC."""
    is_range = not NHWC.holds(x) and x.data_ptr() % 16 == 0 and has_pitch(x)
    return x if is_range and dtype in (None, x.dtype) else NHWC.convert(x, dtype)


def pitched_or_none(x: Tensor | None) -> Tensor | None:
    return None if x is None else pitched(x)


def readable_by(layer: Layer, x: Tensor) -> Tensor:
    """`pitched`, and rounded to what the layer takes."""
    if layer.formats and x.is_floating_point():
        return NHWC.pad(x, x.shape[1], (0, 0, 0, 0), layer.formats.input)
    return pitched(x, layer.in_dtype)
