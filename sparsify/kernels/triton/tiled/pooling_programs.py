"""The implicit GEMM on a rectangle of pixels, which is pooled before it leaves the chip."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import (
    OUTPUT,
    aligned,
    await_inputs,
    block_index,
    encoded,
    finished,
    load_terms,
    no_sums,
    to_bytes,
    to_steps,
)
from sparsify.kernels.triton.tiled.programs import accumulate_input, filter_rows


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def pool_along(values: tl.tensor, AXIS: tl.constexpr, IS_AVERAGE: tl.constexpr) -> tl.tensor:
    """Pools the middle axis of three, as the `Span` `AXIS` says."""
    OUTER: tl.constexpr = values.shape[0]
    INNER: tl.constexpr = values.shape[2]
    if not AXIS.is_in_order:
        slot = tl.arange(0, AXIS.slots * AXIS.padded_taps)
        window = tl.minimum(slot // AXIS.padded_taps, AXIS.windows - 1)
        tap = slot % AXIS.padded_taps
        source = window * AXIS.stride + tl.minimum(tap, AXIS.taps - 1) * AXIS.dilation
        sources = tl.broadcast_to(source[None, :, None], (OUTER, slot.shape[0], INNER))
        values = tl.gather(values, sources, 1)
        if IS_AVERAGE:
            values = tl.where((tap < AXIS.taps)[None, :, None], values, 0.0)
    windows = tl.reshape(values, (OUTER, AXIS.slots, AXIS.padded_taps, INNER))
    if IS_AVERAGE:
        pooled = tl.sum(windows, 2) * (1.0 / AXIS.taps)
    else:
        pooled = tl.reduce(windows, 2, larger).to(values.dtype)
    return pooled


@triton.jit
def convolve_and_pool(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    vectors: tl.tensor,
    addend: tl.tensor,
    unpooled: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    pooled_height: tl.tensor,
    pooled_width: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    residual_pitch: tl.tensor,
    addend_pitch: tl.tensor,
    pitch: tl.tensor,
    stride_n: tl.tensor,
    stride_c: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    L: tl.constexpr,
    EPILOGUE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    T: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Neighbouring tiles both compute the pixels that their windows share. `pitch` is that of
    the first result."""
    FILTER_TILES: tl.constexpr = (L.filters + T.n - 1) // T.n
    index = block_index(WIDE)
    n = index % FILTER_TILES * T.n + tl.arange(0, T.n)
    image, tile_row = index // FILTER_TILES // column_tiles // row_tiles, index // FILTER_TILES
    first_column = tile_row % column_tiles * ACROSS.windows
    first_row = tile_row // column_tiles % row_tiles * DOWN.windows

    m = tl.arange(0, T.m)
    row = first_row * DOWN.stride - DOWN.padding + m // ACROSS.length
    column = first_column * ACROSS.stride - ACROSS.padding + m % ACROSS.length
    exists = (row >= 0) & (row < out_height) & (column >= 0) & (column < out_width)
    row = tl.minimum(tl.maximum(row, 0), out_height - 1)
    column = tl.minimum(tl.maximum(column, 0), out_width - 1)
    pixel = (image * out_height + row) * out_width + column
    inside = exists[:, None] & (n < L.filters)[None, :]

    total = no_sums(T.m, T.n, L)
    weights, strides = filter_rows(weight, 0, n, L), (stride_n, stride_c, stride_h, stride_w)
    place = image + tl.zeros_like(row), row, column
    await_inputs(OVERLAP)
    total = accumulate_input(
        total, x, weights, None, pixel, place, (height, width), strides, 0, 0, L, T, None, numbers
    )
    terms = load_terms(bias, n, n < L.filters, L.filters, L.is_int8)
    pitches = residual_pitch, addend_pitch
    total = finished(
        total, terms, None, residual, vectors, addend, numbers, pitches, pixel, n, inside, L,
        EPILOGUE,
    )  # fmt: skip
    pitch = aligned(pitch, out, L.filters)
    if unpooled is not None:
        targets = unpooled + (pixel * pitch)[:, None] + n[None, :]
        tl.store(targets, encoded(total, out, numbers, OUTPUT), inside)
        pitch = L.filters

    TYPE: tl.constexpr = out.dtype.element_ty
    if TYPE.is_int():  # fp16 holds every step that does not saturate
        total = to_steps(total, numbers[OUTPUT], numbers[OUTPUT + 1])
        total = tl.where(exists[:, None], total, float("-inf")).to(tl.float16)
    elif not EPILOGUE.pool.is_average:
        total = tl.where(exists[:, None], total, float("-inf")).to(TYPE)
    values = tl.reshape(total, (DOWN.length, ACROSS.length, T.n))
    values = pool_along(values, ACROSS, EPILOGUE.pool.is_average)
    values = tl.reshape(values, (1, DOWN.length, ACROSS.slots * T.n))
    values = pool_along(values, DOWN, EPILOGUE.pool.is_average)
    if TYPE.is_int():
        values = to_bytes(values.to(tl.float32), tl.uint8 == TYPE)

    slot = tl.arange(0, DOWN.slots * ACROSS.slots)
    down, across = slot // ACROSS.slots, slot % ACROSS.slots
    is_window = (down < DOWN.windows) & (across < ACROSS.windows)
    is_window &= (first_row + down < pooled_height) & (first_column + across < pooled_width)
    target = (image * pooled_height + first_row + down) * pooled_width + first_column + across
    tl.store(
        out + (target * pitch)[:, None] + n[None, :],
        tl.reshape(values, (DOWN.slots * ACROSS.slots, T.n)),
        is_window[:, None] & (n < L.filters)[None, :],
    )
