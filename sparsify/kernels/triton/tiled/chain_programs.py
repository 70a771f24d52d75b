"""Up to three layers on one tile of pixels, whose intermediate values stay on the chip."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import (
    OUTPUT,
    RESIDUAL,
    activate,
    aligned,
    await_inputs,
    block_index,
    decoded,
    encoded,
    load_terms,
    locate,
    multiply,
    no_sums,
    to_bytes,
    to_steps,
    with_terms,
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
    side_bias: tl.tensor,
    tail_weight: tl.tensor,
    tail_bias: tl.tensor,
    out: tl.tensor,
    tail_out: tl.tensor,
    head_numbers: tl.tuple,
    numbers: tl.tuple,
    tail_numbers: tl.tuple,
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
    shortcut, `residual` is its input. Only an 8-bit shortcut has a bias of its own.
    """
    CHUNKS: tl.constexpr = (BODY.filters + T.n - 1) // T.n
    m = block_index(WIDE) * T.m + tl.arange(0, T.m)
    pixel, exists = tl.minimum(m, pixels - 1), (m < pixels)[:, None]
    place = position(pixel, out_height, out_width)
    k = tl.arange(0, WIDTHS.body)
    pitch = aligned(pitch, out, BODY.filters)
    await_inputs(OVERLAP)

    if head_weight is not None:
        inner = no_sums(T.m, WIDTHS.body, HEAD)
        weights, size = filter_rows(head_weight, 0, k, HEAD), (height, width)
        steps = 0, 0, 0, x_pitch
        inner = accumulate_input(inner, x, weights, None, pixel, place, size, steps, 0, 0, HEAD, T)
        inner = with_terms(inner, load_terms(head_bias, k, None, WIDTHS.body, HEAD.is_int8))
        if head_residual is not None:
            earlier = load_pixels(head_residual, pixel, head_pitch, HEAD.filters, WIDTHS.body)
            inner += decoded(earlier, head_numbers, RESIDUAL)
        inner = activate(inner, HEAD.activation)
        if HEAD.is_int8:
            inner = to_steps(inner, head_numbers[OUTPUT], head_numbers[OUTPUT + 1])
            a = to_bytes(inner, BODY.is_unsigned)
        else:
            a = as_operand(inner, k, weight, HEAD.filters)
    else:
        a = load_pixels(x, pixel, x_pitch, BODY.channels, WIDTHS.body)
    if side_weight is not None:
        corner = corner_of(pixel, place, side_height, side_width, SHORTCUT)
        side = load_pixels(residual, corner, residual_pitch, SHORTCUT.channels, WIDTHS.shortcut)
    if tail_weight is not None:
        j = tl.arange(0, WIDTHS.tail)
        tail = no_sums(T.m, WIDTHS.tail, TAIL)

    for chunk in tl.range(CHUNKS, num_stages=T.chunk_stages):
        n = chunk * T.n + tl.arange(0, T.n)
        real = (n < BODY.filters)[None, :]
        total = no_sums(T.m, T.n, BODY)
        b = tl.load(weight + (n * WIDTHS.body)[None, :] + k[:, None])
        total = multiply(a, b, total, BODY.tf32)
        if BODY.is_int8:
            total = with_terms(total, load_terms(bias, n, None, CHUNKS * T.n, True))
        if side_weight is not None:
            rows = (n * WIDTHS.shortcut)[None, :] + tl.arange(0, WIDTHS.shortcut)[:, None]
            if BODY.is_int8:
                sums = multiply(side, tl.load(side_weight + rows), no_sums(T.m, T.n, BODY), False)
                total += with_terms(sums, load_terms(side_bias, n, None, CHUNKS * T.n, True))
            else:
                total = multiply(side, tl.load(side_weight + rows), total, SHORTCUT.tf32)
        elif residual is not None:
            sources = locate(residual, pixel, residual_pitch, n, BODY.filters)
            total += decoded(tl.load(sources, real, 0.0), numbers, RESIDUAL)
        if BODY.is_int8:
            result = encoded(activate(total, BODY.activation), out, numbers, OUTPUT)
        else:
            total = activate(total + tl.load(bias + n)[None, :], BODY.activation)
            result = as_operand(total, n, weight, BODY.filters)
        tl.store(out + (m * pitch)[:, None] + n[None, :], result, exists & real)
        if tail_weight is not None:
            c = tl.load(tail_weight + (j * (CHUNKS * T.n))[None, :] + n[:, None])
            tail = multiply(result, c, tail, TAIL.tf32)

    if tail_weight is not None:
        tail = with_terms(tail, load_terms(tail_bias, j, None, WIDTHS.tail, TAIL.is_int8))
        tail = encoded(activate(tail, TAIL.activation), tail_out, tail_numbers, OUTPUT)
        targets = (m * TAIL.filters)[:, None] + j[None, :]
        tl.store(tail_out + targets, tail, exists & (j < TAIL.filters)[None, :])
