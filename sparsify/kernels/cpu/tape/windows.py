"""Adds layers, pools and resamplings to a draft."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Window
from sparsify.ir.primitives import AveragePool, Pad, Resize
from sparsify.kernels.cpu import abi, host
from sparsify.kernels.cpu.convolution import Convolution, Ending
from sparsify.kernels.cpu.layout import FEWEST_SHARED_FLOATS
from sparsify.kernels.cpu.tape.draft import Draft
from sparsify.kernels.cpu.tape.expressions import Expression, Lazy, Prologue, as_prologue, nodes_in
from sparsify.kernels.cpu.tape.steps import Doubled, Pair, Slide, Windowed
from sparsify.kernels.cpu.tape.values import IMAGES, Order, Value

# In nanoseconds: a product, and a float that is read or written; a curve is worth that many more.
_PRODUCT, _MOVE, _CURVE = 0.025, 0.06, 5


def number(value: float, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Value:
    return Value.of(torch.tensor(value, dtype=dtype, device="cpu")).expanded(shape)


def convolve(
    draft: Draft,
    layer: Convolution,
    x: Lazy,
    residual: Lazy | None,
    ending: Ending,
    out: Value,
    border: Pair,
    doubled: Doubled | None,
) -> Value:
    """`border` is more zeros above and to the left."""
    geometry, function = layer.layer.geometry, layer.filters.function
    padding = (geometry.padding[0] + border[0], geometry.padding[2] + border[1])
    slide = Slide(geometry.kernel_size, geometry.stride, geometry.dilation, padding)
    reach = [(n - 1) * stride for n, stride in zip(out.shape[2:], slide.stride, strict=True)]
    is_inside = not any(padding) and reach[0] < x.shape[2] and reach[1] < x.shape[3]
    prologue = None
    if function == "convolve" and slide.taps == (1, 1) and is_inside and not layer.sums:
        x, prologue = _with_prologue(draft, x)
    else:
        x = draft.in_rows(x)
    if layer.sums and slide.taps == (1, 1) and not x.is_channel_major:
        x = draft.copy(x, IMAGES)  # once, where each chunk would pick the bytes one by one
    if isinstance(residual, Expression) or (residual and not residual.is_channel_major):
        residual = draft.copy(residual, IMAGES)
    step = Windowed(
        function=function,
        plan=layer.weights_with(ending),
        owner=layer,
        slide=slide,
        out=out,
        x=x,
        residual=residual,
        prologue=prologue,
        doubled=doubled,
        is_small=layer.is_small(out.pixels),
        nanoseconds=_nanoseconds(layer, ending.activation),
    )
    return draft.add(step)


def reads_doubled(layer: Convolution) -> bool:
    return layer.filters.function == "convolve" and layer.layer.geometry.stride[1] == 1


def _nanoseconds(layer: Convolution, activation: Activation) -> float:
    geometry = layer.layer.geometry
    is_clamp = activation.name in ("identity", "relu", "hardtanh")
    floats = geometry.in_channels + geometry.out_channels * (1 if is_clamp else _CURVE)
    each = _PRODUCT if layer.filters.values.dtype == np.float32 else _PRODUCT / 2
    return each * layer.products + _MOVE * floats


def _with_prologue(draft: Draft, images: Lazy) -> tuple[Value, Prologue | None]:
    if isinstance(images, Value) and images.is_simple:
        return images, None
    if (found := as_prologue(images)) is None or not found[0].is_simple:
        is_vector = math.prod(images.shape) == images.shape[1]
        return draft.copy(images, Order.dense(4) if is_vector else IMAGES), None
    draft.credit(*nodes_in(images))
    x, prologue = found
    scale, shift = prologue.scale or number(1, x.shape), prologue.shift or number(-0.0, x.shape)
    return x, prologue._replace(scale=scale, shift=shift)


def _slide(draft: Draft, function: str, x: Lazy, slide: Slide, out: Value, **more: Any) -> Value:
    x = draft.in_rows(x)
    is_small = max(math.prod(x.shape), math.prod(out.shape)) < FEWEST_SHARED_FLOATS
    more["nanoseconds"] = _MOVE * out.shape[1] * (1 + math.prod(slide.taps))
    return draft.add(
        Windowed(function=function, slide=slide, out=out, x=x, is_small=is_small, **more)
    )


def _over(window: Window) -> Slide:
    return Slide(window.kernel_size, window.stride, window.dilation, window.padding)


def max_pool(draft: Draft, x: Lazy, window: Window, out: Value) -> Value:
    """A depthwise layer without weights."""
    plan = abi.DepthwiseWeights(multiplier=1)
    plan.epilogue.input = plan.epilogue.output = abi.Format.of(x.dtype)
    return _slide(draft, "depthwise", x, _over(window), out, plan=plan)


def average_pool(draft: Draft, x: Lazy, pool: AveragePool, out: Value) -> Lazy:
    """A depthwise layer, and a correction wherever the window's divisor is not its area."""
    window, channels = pool.window, out.shape[1]
    area = math.prod(window.kernel_size)
    ones = torch.ones(1, 1, *x.shape[2:], dtype=torch.float64, device="cpu")
    arguments = window.kernel_size, window.stride, window.padding, window.ceil_mode
    correction = (pool(ones) / F.avg_pool2d(ones, *arguments, divisor_override=area)).float()
    is_even = bool((correction == 1).all())
    values = np.full(channels * area, 1 / area, np.float32)
    bias = np.zeros(channels, np.float32)
    plan = abi.DepthwiseWeights(values.ctypes.data, bias.ctypes.data, multiplier=1)
    sums = out if is_even else Value.new(out.shape, IMAGES)
    _slide(draft, "depthwise", x, _over(window), sums, plan=plan, owner=(values, bias))
    return sums if is_even else Expression("mul", (sums, Value.of(correction).expanded(out.shape)))


def resample(draft: Draft, x: Lazy, op: Resize | Pad, out: Value) -> Value:
    (rows, row_weights), (columns, column_weights) = (
        _sources(op, axis, x.shape[axis], out.shape[axis]) for axis in (2, 3)
    )
    has_bytes = x.dtype is not torch.float32
    lanes = abi.RESAMPLED_BYTES if has_bytes else host.instruction_set().lanes
    spare = ((0, 0), (0, -out.shape[3] % lanes))
    columns, column_weights = np.pad(columns, spare, "edge"), np.pad(column_weights, spare)
    vectors = columns.reshape(-1, lanes)
    windows = np.where(np.ptp(vectors, axis=1) < lanes, vectors.min(axis=1), -1)
    indices = [np.ascontiguousarray(table, np.int32) for table in (rows, columns, windows)]
    arrays = [*indices[:2], row_weights, column_weights, indices[2]]
    arrays += [(vectors - windows[:, None]).astype(np.uint8)] if has_bytes else []
    plan = abi.Tables(len(rows), *(array.ctypes.data for array in arrays))
    return _slide(draft, "resample", x, Slide(), out, plan=plan, owner=arrays)


def _sources(op: Resize | Pad, axis: int, old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """For each tap and each output along the axis, its source and its weight."""
    if isinstance(op, Resize) and op.mode == "bilinear":
        positions = np.arange(new, dtype=np.float32)
        if op.align_corners:
            positions *= np.float32(old - 1) / np.float32(max(1, new - 1))
        else:
            half = np.float32(0.5)
            positions = np.maximum(np.float32(old) / np.float32(new) * (positions + half) - half, 0)
        first = np.minimum(positions.astype(np.int64), old - 1)
        share = np.clip(positions - first.astype(np.float32), 0, 1)
        second = first if old == new else np.minimum(first + 1, old - 1)
        return np.stack([first, second]), np.stack([1 - share, share])
    line = torch.arange(old, dtype=torch.float32, device="cpu")[None, None]
    if isinstance(op, Resize):
        line = F.interpolate(line, new, mode=op.mode)
    else:
        line = F.pad(line, op.amounts[axis], op.mode)
    return line[0].long().numpy(), np.ones((1, new), np.float32)
