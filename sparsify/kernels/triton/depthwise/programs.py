"""The depthwise convolution in Triton. `L` is a `Product`, and `T` a `Strip`."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import (
    OUTPUT,
    aligned,
    await_inputs,
    block_index,
    encoded,
    finished,
    from_bytes,
    load_or,
    load_terms,
    locate,
)


@triton.jit
def add_rows(
    totals: tl.tuple,
    corners: tl.tensor,
    weights: tl.tensor,
    first_h: tl.tensor,
    height: tl.tensor,
    steps: tl.tuple,
    in_width: tl.tuple,
    is_channel: tl.tensor,
    L: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tuple:
    """Adds `DOWN.taps` rows of the filter to each pixel's sums. The axes are `Reach`es."""
    values = ()  # type: tl.tuple
    for i in tl.static_range(DOWN.count):
        h = first_h + DOWN.offsets[i]
        in_height, line = ((h >= 0) & (h < height))[:, None], corners + steps[0] * DOWN.offsets[i]
        for j in tl.static_range(ACROSS.count):
            value = load_or(line + steps[1] * ACROSS.offsets[j], in_height & in_width[j], L.fill)
            # Sums of so few bytes are exact in fp32.
            values += (from_bytes(value, 0.0) if L.is_int8 else value.to(tl.float32),)
    for r in tl.static_range(DOWN.taps):
        for s in tl.static_range(ACROSS.taps):
            factor = tl.load(weights + (r * L.columns + s) * L.groups, is_channel).to(tl.float32)
            updated = ()  # type: tl.tuple
            for row in tl.static_range(DOWN.outputs):
                for column in tl.static_range(ACROSS.outputs):
                    value = values[
                        DOWN.sources[row * DOWN.taps + r] * ACROSS.count
                        + ACROSS.sources[column * ACROSS.taps + s]
                    ]
                    updated += (tl.fma(value, factor, totals[row * ACROSS.outputs + column]),)
            totals = updated
    return totals


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    vectors: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    numbers: tl.tuple,
    batch: tl.tensor,
    strips: tl.tensor,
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
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each lane computes one of an image's `strips`. `sums` takes each tile's channel sums."""
    CHANNELS: tl.constexpr = L.groups
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + T.channels - 1) // T.channels
    index = block_index(WIDE)
    c = index % CHANNEL_BLOCKS * T.channels + tl.arange(0, T.channels)
    tile = index // CHANNEL_BLOCKS
    strip = tile * T.strips + tl.arange(0, T.strips)
    image = tl.minimum(strip // strips, batch - 1)
    strip -= image * strips
    if T.columns == 1:
        first_row, first_column = strip // out_width * T.rows, strip % out_width
    else:
        # Wide strips share the most with those above and below, so these are their neighbours.
        bands = tl.cdiv(out_height, T.rows)
        first_row, first_column = strip % bands * T.rows, strip // bands * T.columns
    first_h, first_w = first_row * L.stride_h - L.top, first_column * L.stride_w - L.left
    step = CHANNELS if x_pitch is None else aligned(x_pitch, x, CHANNELS)
    corners = x + ((((image * height + first_h) * width + first_w) * step)[:, None] + c[None, :])
    is_channel = (c < CHANNELS)[None, :]
    if CHANNELS % T.channels == 0:
        is_channel = tl.full((1, T.channels), True, tl.int1)
    # In the shape of the sums, so that each lane loads its own and none is exchanged.
    own = tl.broadcast_to(c[None, :], (T.strips, T.channels))

    start = tl.zeros((T.strips, T.channels), tl.float32)
    terms = load_terms(bias if L.is_int8 else None, own, is_channel, CHANNELS, True)
    if bias is not None and not L.is_int8:
        start = tl.load(bias + own, is_channel, 0.0)
    totals, in_width = (), ()  # type: tl.tuple, tl.tuple
    for _ in tl.static_range(T.rows * T.columns):
        totals += (start,)
    for j in tl.static_range(ACROSS.count):
        w = first_w + ACROSS.offsets[j]
        in_width += (((w >= 0) & (w < width))[:, None] & is_channel,)
    await_inputs(OVERLAP)
    for r in range(0, L.rows, DOWN.taps):
        down, weights = r * L.dilation_h, weight + r * L.columns * CHANNELS + own
        totals = add_rows(
            totals,
            corners + width * step * down,
            weights,
            first_h + down,
            height,
            (width * step, step),
            in_width,
            is_channel,
            L,
            DOWN,
            ACROSS,
        )

    summed = tl.zeros((T.strips, T.channels), tl.float32)
    for row in tl.static_range(T.rows):
        first = (image * out_height + first_row + row) * out_width + first_column
        for column in tl.static_range(T.columns):
            exists = (first_row + row < out_height) & (first_column + column < out_width)
            pixel, inside = first + column, exists[:, None] & is_channel
            total = finished(
                totals[row * T.columns + column], terms, None, residual, vectors, addend, numbers,
                (residual_pitch, addend_pitch), pixel, c, inside, L, EPILOGUE,
            )  # fmt: skip
            result = encoded(total, out, numbers, OUTPUT)
            tl.store(locate(out, pixel, pitch, c, CHANNELS), result, inside)
            if sums is not None:
                summed += tl.where(inside, total, 0.0)
    if sums is not None:
        tl.store(sums + tile * CHANNELS + c, tl.sum(summed, 0), c < CHANNELS)
