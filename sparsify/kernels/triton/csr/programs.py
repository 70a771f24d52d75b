"""Direct sparse convolution in Triton."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import activate, await_inputs, block_index


@triton.jit
def convolve(
    x: tl.tensor,
    longest_first: tl.tensor,
    row_starts: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    filters: tl.tensor,
    batch_vectors: tl.tensor,
    positions: tl.tensor,
    out_width: tl.tensor,
    row_step: tl.tensor,
    column_step: tl.tensor,
    VECTOR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    UNROLL: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A block's filters walk the channels side by side, so they share input through L1."""
    index = block_index(WIDE)
    batch = batch_vectors.to(index.dtype) * VECTOR
    pixels = positions * batch
    pixel_blocks = tl.cdiv(pixels, BLOCK_PIXELS)
    pixel = index % pixel_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    rank = index // pixel_blocks * BLOCK_FILTERS + tl.arange(0, BLOCK_FILTERS)

    # Pixels past the end repeat the last position, so that loads need no mask for them.
    position = tl.minimum(pixel // batch, positions - 1)
    corner = position // out_width * row_step + position % out_width * column_step
    windows = x + (corner * batch + pixel % batch)[None, :]

    exists = rank < filters
    row = tl.load(longest_first + rank, exists, 0)
    start = tl.load(row_starts + row)
    length = tl.where(exists, tl.load(row_starts + row + 1) - start, 0)
    longest = tl.max(length)
    total = tl.zeros((BLOCK_FILTERS, BLOCK_PIXELS), tl.float32)
    if bias is not None:
        total += tl.load(bias + row)[:, None]
    await_inputs(OVERLAP)

    done = 0
    while done < longest:
        for ahead in tl.static_range(UNROLL):
            live = done + ahead < length
            offset = tl.load(offsets + start + done + ahead, live, 0)
            value = tl.load(values + start + done + ahead, live, 0.0)
            run = tl.load(windows + (offset * batch)[:, None], live[:, None], 0.0)
            total += value[:, None] * run.to(tl.float32)
        done += UNROLL

    target = (row * pixels)[:, None] + pixel[None, :]
    inside = exists[:, None] & (pixel < pixels)[None, :]
    if residual is not None:
        total += tl.load(residual + target, inside).to(tl.float32)
    tl.store(out + target, activate(total, ACTIVATION), inside)
