"""The depthwise convolution in Triton. `L` is a `Product`, and `T` a `Strip`."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import (
    activate,
    aligned,
    await_inputs,
    block_index,
    take_steps,
)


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
    tiles: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    pitch: tl.tensor,
    L: tl.constexpr,
    EPILOGUE: tl.constexpr,
    T: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each lane computes `T.rows` pixels of one column. `sums` takes each tile's channel sums."""
    CHANNELS: tl.constexpr = L.groups
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + T.channels - 1) // T.channels
    index = block_index(WIDE)
    c = index % CHANNEL_BLOCKS * T.channels + tl.arange(0, T.channels)
    tile = index // CHANNEL_BLOCKS
    image, strip = tile // tiles, tile % tiles * T.strips + tl.arange(0, T.strips)
    first_row, column = strip // out_width * T.rows, strip % out_width
    first_h, first_w = first_row * L.stride_h - L.top, column * L.stride_w - L.left
    corners = x + (((image * height + first_h) * width + first_w) * CHANNELS)[:, None] + c[None, :]
    is_channel = (c < CHANNELS)[None, :]

    start = tl.zeros((T.strips, T.channels), tl.float32)
    if bias is not None:
        start += tl.load(bias + c[None, :], is_channel, 0.0)
    totals = ()  # type: tl.tuple
    for _ in tl.static_range(T.rows):
        totals += (start,)
    await_inputs(OVERLAP)
    for s in tl.static_range(L.columns):
        w = first_w + s * L.dilation_w
        updated = ()  # type: tl.tuple
        for row in tl.static_range(T.rows):
            total = totals[row]
            # Rows share input pixels, and the compiler merges their identical loads.
            for r in tl.static_range(L.rows):
                h = first_h + (row * L.stride_h + r * L.dilation_h)
                real = ((w >= 0) & (w < width) & (h >= 0) & (h < height))[:, None] & is_channel
                tap = (row * L.stride_h + r * L.dilation_h) * width + s * L.dilation_w
                value = tl.load(corners + tap * CHANNELS, real, 0.0).to(tl.float32)
                factor = tl.load(weight + (r * L.columns + s) * CHANNELS + c[None, :], is_channel)
                total += value * factor.to(tl.float32)
            updated += (total,)
        totals = updated

    summed = tl.zeros((T.strips, T.channels), tl.float32)
    for row in tl.static_range(T.rows):
        pixel = ((image * out_height + first_row + row) * out_width + column)[:, None]
        inside = (first_row + row < out_height)[:, None] & is_channel
        offsets = pixel * CHANNELS + c[None, :]
        total = totals[row]
        if residual is not None:
            total += tl.load(residual + offsets, inside).to(tl.float32)
        total = activate(total, L.activation)
        if vectors is not None:
            total = take_steps(total, vectors, c, addend, offsets, inside, EPILOGUE, CHANNELS)
        tl.store(out + pixel * aligned(pitch, out, CHANNELS) + c[None, :], total, inside)
        summed += tl.where(inside, total, 0.0)
    if sums is not None:
        tl.store(sums + tile * CHANNELS + c, tl.sum(summed, 0), c < CHANNELS)
