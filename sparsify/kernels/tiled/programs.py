"""The implicit GEMM in Triton."""

import triton
import triton.language as tl

from sparsify.kernels.gpu.programs import activate, await_inputs, block_index, round_to_tf32


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    R: tl.constexpr,
    S: tl.constexpr,
    STRIDE_H: tl.constexpr,
    STRIDE_W: tl.constexpr,
    DILATION_H: tl.constexpr,
    DILATION_W: tl.constexpr,
    TOP: tl.constexpr,
    LEFT: tl.constexpr,
    PADDED: tl.constexpr,
    TF32: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    RESIDUAL_FIRST: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`CHANNELS` and `FILTERS` are those of one group. With splits, `out` takes partial sums."""
    DEPTH: tl.constexpr = R * S * CHANNELS
    STEPS: tl.constexpr = (DEPTH + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    FILTER_TILES: tl.constexpr = (FILTERS + BLOCK_N - 1) // BLOCK_N
    PITCH: tl.constexpr = GROUPS * CHANNELS

    # Blocks that read the same pixels are neighbours, so that they meet in the L2 cache.
    index = block_index(WIDE)
    n = index % FILTER_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    group = index // FILTER_TILES % GROUPS
    split = index // (FILTER_TILES * GROUPS) % SPLITS
    m = index // (FILTER_TILES * GROUPS * SPLITS) * BLOCK_M + tl.arange(0, BLOCK_M)

    # Rows and columns past the edge repeat the last real one, so that loads need no mask.
    pixel = tl.minimum(m, pixels - 1)
    filters = group * FILTERS + n
    loaded_filters = filters
    if FILTERS % BLOCK_N != 0:
        loaded_filters = group * FILTERS + tl.minimum(n, FILTERS - 1)
    if R * S * STRIDE_H * STRIDE_W == 1 and not PADDED:
        corner = pixel
    else:
        row = pixel // out_width
        first_h = row % out_height * STRIDE_H - TOP
        first_w = pixel % out_width * STRIDE_W - LEFT
        corner = (row // out_height * height + first_h) * width + first_w
    patches = x + (corner * PITCH + group * CHANNELS)[:, None]
    weights = weight + (loaded_filters * DEPTH)[None, :]

    offsets = (m * (GROUPS * FILTERS))[:, None] + filters[None, :]
    inside = (m < pixels)[:, None] & (n < FILTERS)[None, :]
    if bias is not None:
        shift = tl.load(bias + filters, n < FILTERS)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    await_inputs(OVERLAP)
    if residual is not None and RESIDUAL_FIRST:
        addend = tl.load(residual + offsets, inside)

    for step in range(STEPS):
        start = (split * STEPS + step) * BLOCK_K
        k = start + tl.arange(0, BLOCK_K)
        if R * S == 1:
            tap, channel = tl.zeros((1,), tl.int32), k
        elif CHANNELS % BLOCK_K == 0:
            # The whole step lies in one tap, so the padding is checked once for each pixel.
            tap = tl.zeros((1,), tl.int32) + start // CHANNELS
            channel = tl.multiple_of(start % CHANNELS, BLOCK_K) + tl.arange(0, BLOCK_K)
        else:
            tap, channel = k // CHANNELS, k % CHANNELS
        down, across = tap // S * DILATION_H, tap % S * DILATION_W
        real = tl.full((1, 1), True, tl.int1)
        if PADDED:
            h, w = first_h[:, None] + down[None, :], first_w[:, None] + across[None, :]
            real = (h >= 0) & (h < height) & (w >= 0) & (w < width)
        if DEPTH % (BLOCK_K * SPLITS) == 0:
            b = tl.load(weights + k[:, None])
        else:
            real = real & (k < DEPTH)[None, :]
            b = tl.load(weights + k[:, None], (k < DEPTH)[:, None], 0.0)
        a = tl.load(patches + ((down * width + across) * PITCH + channel)[None, :], real, 0.0)
        if TF32:
            total = tl.dot(round_to_tf32(a), b, total, input_precision="tf32")
        else:
            total = tl.dot(a, b, total, input_precision="ieee")

    if SPLITS > 1:
        tl.store(out + split * pixels * (GROUPS * FILTERS) + offsets, total, inside)
    else:
        if bias is not None:
            total += shift[None, :]
        if residual is not None:
            if not RESIDUAL_FIRST:
                addend = tl.load(residual + offsets, inside)
            total += addend.to(tl.float32)
        tl.store(out + offsets, activate(total, ACTIVATION, ALPHA, BETA), inside)
