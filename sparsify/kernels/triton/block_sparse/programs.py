"""The implicit GEMM over each group of filters' own list of steps, in Triton."""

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
    load_or,
    load_terms,
    multiply,
    no_sums,
    with_terms,
)


@triton.jit
def real_taps(
    first: tl.tensor, size: tl.tensor, TAPS: tl.constexpr, DILATION: tl.constexpr
) -> tl.tensor:
    """A bit for each tap along one axis, set unless it reads padding."""
    bits = tl.zeros(first.shape, tl.int32)
    for tap in tl.static_range(TAPS):
        place = first + tap * DILATION
        bits |= tl.where((place >= 0) & (place < size), 1 << tap, 0)
    return bits


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    first_steps: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    x_pitch: tl.tensor,
    residual_pitch: tl.tensor,
    pitch: tl.tensor,
    L: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GATHERS: tl.constexpr,
    WRITES_NHWC: tl.constexpr,
    BATCH_VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A step is `BLOCK_K` neighbouring channels of an NHWC `x`, or, if the program gathers, any
    `BLOCK_K` columns of a CHWN one. `columns` holds `channel << 8 | s << 4 | r` for them."""
    GROUPS: tl.constexpr = (L.filters + BLOCK_N - 1) // BLOCK_N
    # Blocks that read the same pixels are neighbours, so that they meet in the L2 cache.
    index = block_index(WIDE)
    group = index % GROUPS
    m = index // GROUPS * BLOCK_M + tl.arange(0, BLOCK_M)
    n = group * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)

    # Rounding tells the compiler that runs of images are aligned, and share their padding.
    batch = batch // BATCH_VECTOR * BATCH_VECTOR
    out_image = out_height * out_width
    pixels = out_image * batch
    if GATHERS:
        image, place = m % batch, m // batch
    else:
        image, place = m // out_image, m % out_image
    first_h = place // out_width * L.stride_h - L.top
    first_w = place % out_width * L.stride_w - L.left
    real = (
        real_taps(first_h, height, L.rows, L.dilation_h)
        | real_taps(first_w, width, L.columns, L.dilation_w) << 16
    )
    real = tl.where(m < pixels, real, 0)
    if GATHERS:
        corners = x + ((first_h * width + first_w) * batch + image)
    else:
        x_pitch = aligned(x_pitch, x, L.channels)
        corners = x + ((image * height + first_h) * width + first_w) * x_pitch

    first, last = tl.load(first_steps + group), tl.load(first_steps + group + 1)
    weights = weight + first.to(index.dtype) * (BLOCK_N * BLOCK_K)
    weights += tl.arange(0, BLOCK_N)[None, :] * BLOCK_K + k[:, None]
    upcoming = columns + first * BLOCK_K + k if GATHERS else columns + first + tl.arange(0, 1)
    column = tl.load(upcoming)
    total = no_sums(BLOCK_M, BLOCK_N, L)
    await_inputs(OVERLAP)

    for _ in range(first, last):
        r, s, channel = column & 15, column >> 4 & 15, (column >> 8).to(index.dtype)
        # Fetched a step early, since the pipeliner halves its depth for an indirect load.
        upcoming += BLOCK_K if GATHERS else 1
        column = tl.load(upcoming)
        tap = (1 << r | 65536 << s)[None, :]
        inside = (real[:, None] & tap) == tap
        shift = r * L.dilation_h * width + s * L.dilation_w
        if GATHERS:
            offsets = (channel * height * width + shift) * batch
        else:
            channels = channel // BLOCK_K * BLOCK_K + k
            offsets = shift * x_pitch + channels
            if L.channels % BLOCK_K != 0:
                inside &= (channels < L.channels)[None, :]
        a = load_or(corners[:, None] + offsets[None, :], inside, L.fill)
        total = multiply(a, tl.load(weights), total, L.tf32)
        weights += BLOCK_N * BLOCK_K

    if WRITES_NHWC:
        pixel = (image * out_image + place if GATHERS else m)[:, None]
        if residual is not None:
            sources = pixel * aligned(residual_pitch, residual, L.filters) + n[None, :]
        targets = pixel * aligned(pitch, out, L.filters) + n[None, :]
    else:
        sources = m[:, None] + (n * pixels)[None, :]
        targets = sources
    exists = (m < pixels)[:, None] & (n < L.filters)[None, :]
    total = with_terms(total, load_terms(bias, n, n < L.filters, L.filters, L.is_int8))
    if residual is not None:
        total += decoded(tl.load(residual + sources, exists), numbers, RESIDUAL)
    tl.store(out + targets, encoded(activate(total, L.activation), out, numbers, OUTPUT), exists)
