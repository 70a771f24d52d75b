"""A narrow convolution that walks down a band of rows. `L` is a `Product`, and `T` a `Band`."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import (
    await_inputs,
    block_index,
    load_or,
    load_terms,
    locate,
    multiply,
    no_sums,
)
from sparsify.kernels.triton.tiled.programs import FEW, conclude, filter_rows, redo_apart


@triton.jit
def convolve_band(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    vectors: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    x_pitch: tl.tensor,
    residual_pitch: tl.tensor,
    addend_pitch: tl.tensor,
    pitch: tl.tensor,
    L: tl.constexpr,
    EPILOGUE: tl.constexpr,
    T: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each row of the input is loaded once, and adds to the `L.rows` rows of sums that are open.

    One tile holds all of a group's channels and filters, so its weights stay on the chip.
    """
    MAY_MIX_NAN: tl.constexpr = T.merged_groups > 1 and not L.is_int8
    index, bands = block_index(WIDE), tl.cdiv(out_height, T.band)
    group, first_row = index % L.groups, index // L.groups % bands * T.band
    first, rows = index // L.groups // bands * T.m, tl.minimum(T.band, out_height - first_row)
    m, k, n = first + tl.arange(0, T.m), tl.arange(0, T.k), tl.arange(0, T.n)
    image, column, exists = m // out_width, m % out_width, m < batch * out_width
    channels, filters = group * L.channels + k, group * L.filters + n
    weights, pitches = filter_rows(weight, group, n, L), (residual_pitch, addend_pitch, pitch)
    taps, opened = (), ()  # type: tl.tuple, tl.tuple
    for tap in tl.static_range(L.taps):
        taps += (tl.load(weights + tap * L.channels + k[:, None], (k < L.channels)[:, None], 0.0),)
    terms = load_terms(bias, filters, n < L.filters, L.groups * L.filters, L.is_int8)
    zeros, has_nan = no_sums(T.m, T.n, L), tl.zeros((T.m,), tl.int32)
    for _ in tl.static_range(L.rows - 1):
        opened += (zeros,)
    await_inputs(OVERLAP)

    for step in range(rows + L.rows - 1):
        h, patches, totals = first_row - L.top + step, (), ()  # type: tl.tensor, tl.tuple, tl.tuple
        for s in tl.static_range(L.columns):
            w = column * L.stride_w - L.left + s * L.dilation_w
            real = (exists & (w >= 0) & (w < width) & (h >= 0) & (h < height))[:, None]
            source = (image * height + h) * width + w
            patch = locate(x, source, x_pitch, channels, L.groups * L.channels)
            patches += (load_or(patch, real & (k < L.channels)[None, :], L.fill),)
        for r in tl.static_range(L.rows):
            total = zeros if r == 0 else opened[r - 1]
            for s in tl.static_range(L.columns):
                total = multiply(patches[s], taps[r * L.columns + s], total, L.tf32)
            if r < L.rows - 1:
                totals += (total,)
        opened = totals
        if MAY_MIX_NAN:
            has_nan |= tl.max((total != total).to(tl.int32), 1)
        # The first steps close no row. Triton cannot pipeline a loop that branches on that.
        row = step - (L.rows - 1)
        pixel = (image * out_height + first_row + row) * out_width + column
        inside = (exists & (row >= 0))[:, None] & (n < L.filters)[None, :]
        conclude(
            total, terms, None, residual, vectors, addend, out, numbers, pitches, pixel, filters,
            inside, L, EPILOGUE,
        )  # fmt: skip

    if MAY_MIX_NAN and tl.max(has_nan) != 0:
        tl.debug_barrier()
        strides = 0, 0, 0, x_pitch
        for part in range(rows * (T.m // FEW)):
            few = first + part // rows * FEW + tl.arange(0, FEW)
            line = few // out_width * out_height + first_row + part % rows
            redo_apart(
                x, weights, None, terms, residual, vectors, addend, out, numbers, pitches, strides,
                (height, width), (out_height, out_width), line * out_width + few % out_width,
                few < batch * out_width, group, n, L, EPILOGUE, T,
            )  # fmt: skip
