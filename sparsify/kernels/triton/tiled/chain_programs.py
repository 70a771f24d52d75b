"""Up to three layers on one tile of pixels, whose intermediate values stay on the chip."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import (
    activate,
    aligned,
    await_inputs,
    block_index,
    locate,
    multiply,
)
from sparsify.kernels.triton.tiled.programs import (
    accumulate_input,
    corner_of,
    filter_rows,
    position,
)


@triton.jit
def load_pixels(
    x: tl.tensor, pixel: tl.tensor, pitch: tl.tensor, CHANNELS: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    channel = tl.arange(0, PADDED)
    return tl.load(locate(x, pixel, pitch, channel, CHANNELS), (channel < CHANNELS)[None, :], 0.0)


@triton.jit
def as_operand(total: tl.tensor, n: tl.tensor, like: tl.tensor, FILTERS: tl.constexpr) -> tl.tensor:
    """Spare columns become zero: an infinity there would turn the next layer's sums into NaN."""
    if tl.constexpr(FILTERS) % n.shape[0] != 0:
        total = tl.where((n < FILTERS)[None, :], total, 0.0)
    return total.to(like.dtype.element_ty)


@triton.jit
def stack(
    x: tl.tensor,
    head_weight: tl.tensor,
    head_bias: tl.tensor,
    head_residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    side_weight: tl.tensor,
    tail_weight: tl.tensor,
    tail_bias: tl.tensor,
    out: tl.tensor,
    tail_out: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    side_height: tl.tensor,
    side_width: tl.tensor,
    x_pitch: tl.tensor,
    head_pitch: tl.tensor,
    residual_pitch: tl.tensor,
    pitch: tl.tensor,
    HEAD: tl.constexpr,
    BODY: tl.constexpr,
    SHORTCUT: tl.constexpr,
    TAIL: tl.constexpr,
    WIDTHS: tl.constexpr,
    T: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The body's filters go by `T.n` at a time, and each such chunk feeds the tail at once.

    All but the head's weights, and all biases, are padded with zeros to whole tiles. With a
    shortcut, `residual` is its input.
    """
    CHUNKS: tl.constexpr = (BODY.filters + T.n - 1) // T.n
    m = block_index(WIDE) * T.m + tl.arange(0, T.m)
    pixel, exists = tl.minimum(m, pixels - 1), (m < pixels)[:, None]
    place = position(pixel, out_height, out_width)
    k = tl.arange(0, WIDTHS.body)
    pitch = aligned(pitch, out, BODY.filters)
    await_inputs(OVERLAP)

    if head_weight is not None:
        inner = tl.zeros((T.m, WIDTHS.body), tl.float32)
        weights, size = filter_rows(head_weight, 0, k, HEAD), (height, width)
        steps = 0, 0, 0, x_pitch
        inner = accumulate_input(inner, x, weights, None, pixel, place, size, steps, 0, 0, HEAD, T)
        inner += tl.load(head_bias + k)[None, :]
        if head_residual is not None:
            earlier = load_pixels(head_residual, pixel, head_pitch, HEAD.filters, WIDTHS.body)
            inner += earlier.to(tl.float32)
        a = as_operand(activate(inner, HEAD.activation), k, weight, HEAD.filters)
    else:
        a = load_pixels(x, pixel, x_pitch, BODY.channels, WIDTHS.body)
    if side_weight is not None:
        corner = corner_of(pixel, place, side_height, side_width, SHORTCUT)
        side = load_pixels(residual, corner, residual_pitch, SHORTCUT.channels, WIDTHS.shortcut)
    if tail_weight is not None:
        j = tl.arange(0, WIDTHS.tail)
        tail = tl.zeros((T.m, WIDTHS.tail), tl.float32)

    for chunk in tl.range(CHUNKS, num_stages=T.chunk_stages):
        n = chunk * T.n + tl.arange(0, T.n)
        real = (n < BODY.filters)[None, :]
        total = tl.zeros((T.m, T.n), tl.float32)
        b = tl.load(weight + (n * WIDTHS.body)[None, :] + k[:, None])
        total = multiply(a, b, total, BODY.tf32)
        if side_weight is not None:
            rows = (n * WIDTHS.shortcut)[None, :] + tl.arange(0, WIDTHS.shortcut)[:, None]
            total = multiply(side, tl.load(side_weight + rows), total, SHORTCUT.tf32)
        elif residual is not None:
            sources = locate(residual, pixel, residual_pitch, n, BODY.filters)
            total += tl.load(sources, real, 0.0).to(tl.float32)
        total = activate(total + tl.load(bias + n)[None, :], BODY.activation)
        result = as_operand(total, n, weight, BODY.filters)
        tl.store(out + (m * pitch)[:, None] + n[None, :], result, exists & real)
        if tail_weight is not None:
            c = tl.load(tail_weight + (j * (CHUNKS * T.n))[None, :] + n[:, None])
            tail = multiply(result, c, tail, TAIL.tf32)

    if tail_weight is not None:
        tail = activate(tail + tl.load(tail_bias + j)[None, :], TAIL.activation)
        targets = (m * TAIL.filters)[:, None] + j[None, :]
        tl.store(tail_out + targets, tail, exists & (j < TAIL.filters)[None, :])
