"""Epilogues, pooling and means in Triton, all over NHWC."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import (
    OUTPUT,
    activate,
    await_inputs,
    block_index,
    encoded,
    load_or,
    locate,
    take_steps,
)


@triton.jit
def largest_bytes(lanes: tl.tuple, words: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Words compare by their top byte, so each lane shifts another byte there."""
    updated = ()  # type: tl.tuple
    for lane in tl.static_range(LANES):
        shifted = words << 8 * lane
        if len(lanes) > 0:
            shifted = tl.maximum(lanes[lane], shifted).to(words.dtype)
        updated += (shifted,)
    return updated


@triton.jit
def sweep(
    x: tl.tensor,
    gates: tl.tensor,
    vectors: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    x_pitch: tl.tensor,
    addend_pitch: tl.tensor,
    pitch: tl.tensor,
    CHANNELS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    POOL: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Scales each image's channels by its gates, takes the steps, and pools."""
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    W: tl.constexpr = POOL.window
    index = block_index(WIDE)
    c = index % CHANNEL_BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    pixel = index // CHANNEL_BLOCKS * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    row = pixel // out_width
    first_h = row % out_height * W.stride[0] - W.padding[0]
    first_w = pixel % out_width * W.stride[1] - W.padding[1]
    corner = (row // out_height * height + first_h) * width + first_w
    inside = (pixel < pixels)[:, None] & (c < CHANNELS)[None, :]
    # Bytes are only moved or compared, four to a word where the channels allow.
    STORED: tl.constexpr = x.dtype.element_ty
    MOVES: tl.constexpr = STORED.is_int()
    LANES: tl.constexpr = STORED.primitive_bitwidth // 8 if MOVES else 1
    if MOVES:
        LEAST: tl.constexpr = (-0x7F7F7F80 if LANES > 1 else -128) if STORED.is_int_signed() else 0
        lanes = ()  # type: tl.tuple
    else:
        START: tl.constexpr = 0.0 if POOL.is_average else float("-inf")
        pooled = tl.full((BLOCK_PIXELS, BLOCK_C), START, tl.float32)
    await_inputs(OVERLAP)
    for r in tl.static_range(W.kernel_size[0]):
        for s in tl.static_range(W.kernel_size[1]):
            h, w = first_h + r * W.dilation[0], first_w + s * W.dilation[1]
            real = inside & ((h >= 0) & (h < height) & (w >= 0) & (w < width))[:, None]
            tap = corner + r * W.dilation[0] * width + s * W.dilation[1]
            sources = locate(x, tap, x_pitch, c, CHANNELS)
            if MOVES:
                lanes = largest_bytes(lanes, load_or(sources, real, LEAST), LANES)
            else:
                value = tl.load(sources, real, float("-inf")).to(tl.float32)
                if gates is not None:
                    own = (row // out_height * CHANNELS)[:, None] + c[None, :]
                    value *= tl.load(gates + own, inside).to(tl.float32)
                if vectors is not None:
                    value = take_steps(
                        value, vectors, c, addend, tap, addend_pitch, real, numbers, EPILOGUE,
                        CHANNELS,
                    )  # fmt: skip
                    value = tl.where(real, value, float("-inf"))
                if POOL.is_average:
                    pooled += value * (1.0 / (W.kernel_size[0] * W.kernel_size[1]))
                else:
                    pooled = tl.maximum(pooled, value, tl.PropagateNan.ALL)
    if MOVES:
        pooled = lanes[LANES - 1]
        for lane in tl.static_range(LANES - 2, -1, -1):
            pooled = (lanes[lane] >> 24 << 24) | ((pooled >> 8) & 0xFFFFFF)
    else:
        pooled = encoded(pooled, out, numbers, OUTPUT)
    tl.store(locate(out, pixel, pitch, c, CHANNELS), pooled, inside)


@triton.jit
def sum_rows(
    x: tl.tensor,
    pitch: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    c: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tensor:
    """The columns `c` of a matrix, each summed over the rows from `first` up to `last`."""
    sums = tl.zeros((BLOCK_ROWS, c.shape[0]), tl.float32)
    for start in range(0, last - first, BLOCK_ROWS):
        row = first + start + tl.arange(0, BLOCK_ROWS)
        inside = (row < last)[:, None] & (c < CHANNELS)[None, :]
        sums += tl.load(locate(x, row, pitch, c, CHANNELS), inside, 0.0).to(tl.float32)
    return tl.sum(sums, 0)


@triton.jit
def average(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    divisor: tl.tensor,
    x_pitch: tl.tensor,
    pitch: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sums each of the `parts` of each image's `rows`, and divides."""
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    index = block_index(WIDE)
    c = index % CHANNEL_BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    image, part = index // CHANNEL_BLOCKS // parts, index // CHANNEL_BLOCKS % parts
    share = tl.cdiv(rows, parts)
    first, last = image * rows + part * share, image * rows + tl.minimum(rows, (part + 1) * share)
    await_inputs(OVERLAP)
    sums = sum_rows(x, x_pitch, first, last, c, CHANNELS, BLOCK_ROWS)
    tl.store(out + index // CHANNEL_BLOCKS * pitch + c, sums / divisor, c < CHANNELS)


@triton.jit
def classify(
    x: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    images: tl.tensor,
    rows: tl.tensor,
    x_pitch: tl.tensor,
    L: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Averages some channels of one image, and writes their part of some filters' sums."""
    FILTER_BLOCKS: tl.constexpr = (L.filters + BLOCK_N - 1) // BLOCK_N
    index = block_index(WIDE)
    n = index % FILTER_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    image = index // FILTER_BLOCKS % images
    c = index // FILTER_BLOCKS // images * BLOCK_C + tl.arange(0, BLOCK_C)
    real = (n < L.filters)[:, None] & (c < L.channels)[None, :]
    weights = tl.load(weight + (n * L.channels)[:, None] + c[None, :], real, 0.0)
    await_inputs(OVERLAP)
    means = sum_rows(x, x_pitch, image * rows, (image + 1) * rows, c, L.channels, BLOCK_ROWS) / rows
    total = tl.sum(weights.to(tl.float32) * means[None, :], 1)
    tl.store(sums + index // FILTER_BLOCKS * L.filters + n, total, n < L.filters)


@triton.jit
def excite(
    sums: tl.tensor,
    reduce_weight: tl.tensor,
    reduce_bias: tl.tensor,
    expand_weight: tl.tensor,
    expand_bias: tl.tensor,
    gates: tl.tensor,
    parts: tl.tensor,
    pixels: tl.tensor,
    REDUCE: tl.constexpr,
    EXPAND: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_GATES: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Some of one image's gates, from the `parts` of its channels' sums.

    Both weights are hidden units by channels. Each block computes all the hidden units again,
    which costs less than a launch.
    """
    CHANNELS: tl.constexpr = REDUCE.channels
    GATE_BLOCKS: tl.constexpr = (CHANNELS + BLOCK_GATES - 1) // BLOCK_GATES
    index = block_index(WIDE)
    image, own = index // GATE_BLOCKS, index % GATE_BLOCKS * BLOCK_GATES + tl.arange(0, BLOCK_GATES)
    unit = tl.arange(0, BLOCK_HIDDEN)
    rows, is_unit = (unit * CHANNELS)[:, None], (unit < REDUCE.filters)[:, None]
    expanding = tl.load(expand_weight + rows + own[None, :], is_unit & (own < CHANNELS), 0.0)
    products = tl.zeros((BLOCK_HIDDEN, BLOCK_C), tl.float32)
    await_inputs(OVERLAP)
    for start in range(0, CHANNELS, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)
        reducing = tl.load(reduce_weight + rows + c[None, :], is_unit & (c < CHANNELS), 0.0)
        means = sum_rows(
            sums, CHANNELS, image * parts, (image + 1) * parts, c, CHANNELS, BLOCK_PARTS
        )
        products += reducing.to(tl.float32) * (means / pixels)[None, :]
    hidden = tl.sum(products, 1)
    if reduce_bias is not None:
        hidden += tl.load(reduce_bias + unit, unit < REDUCE.filters, 0.0)
    hidden = tl.where(is_unit, activate(hidden, REDUCE.activation)[:, None], 0.0)
    total = tl.sum(expanding.to(tl.float32) * hidden, 0)
    if expand_bias is not None:
        total += tl.load(expand_bias + own, own < CHANNELS, 0.0)
    tl.store(gates + image * CHANNELS + own, activate(total, EXPAND.activation), own < CHANNELS)
