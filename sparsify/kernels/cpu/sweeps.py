"""Describes to the engine how a window slides over a strided input."""

from collections.abc import Sequence

import torch

from sparsify.kernels.cpu.abi import Axis, Bands, Sweep
from sparsify.kernels.cpu.bands import band_pixels

LONGEST_ROW = 2**30  # the engine counts columns in 32 bits
_Sizes = Sequence[int]


def sliding(
    shape: _Sizes, steps: _Sizes, out_shape: _Sizes, out_steps: _Sizes, *window: _Sizes
) -> bytes:
    """`window` is the taps, stride, dilation and leading padding, each for height and width."""
    y, x = (
        Axis(shape[2 + i], steps[2 + i], out_shape[2 + i], *(pair[i] for pair in window))
        for i in (0, 1)
    )
    return _sweep(shape[0], y, x, shape, steps, out_steps)


def single_row(shape: _Sizes, steps: _Sizes, out_steps: _Sizes) -> bytes | None:
    """All pixels as one row, which keeps vectors whole; None unless they are evenly spaced."""
    axes = [(shape[i], steps[i]) for i in (3, 2, 0) if shape[i] > 1]
    step, pixels = axes[0][1] if axes else 1, 1
    for size, stride in axes:
        if stride != step * pixels:
            return None
        pixels *= size
    if pixels > LONGEST_ROW:
        return None
    y, x = Axis(1, 0, 1, 1, 1, 1), Axis(pixels, step, pixels, 1, 1, 1)
    return _sweep(1, y, x, shape, steps, out_steps)


def _sweep(batch: int, y: Axis, x: Axis, shape: _Sizes, steps: _Sizes, out_steps: _Sizes) -> bytes:
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    sweep = Sweep(batch, steps[0], shape[1], steps[1], y, x, extent, out_steps[1], out_steps[0])
    sweep.out_bands = Bands(band_pixels(batch * y.out_size * x.out_size, torch.get_num_threads()))
    return bytes(sweep)
