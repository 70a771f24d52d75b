"""The implicit GEMM in Triton. `L` is a `Product`, and `T` a `Tile`."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import (
    INPUT,
    OUTPUT,
    aligned,
    await_inputs,
    block_index,
    encoded,
    finished,
    load_or,
    load_terms,
    locate,
    multiply,
    no_sums,
    to_bytes,
    to_steps,
    with_terms,
)

FEW = tl.constexpr(16)  # pixels of a rare path, lest it set the number of registers


@triton.jit
def position(pixel: tl.tensor, out_height: tl.tensor, out_width: tl.tensor) -> tl.tuple:
    band = pixel // out_width
    return band // out_height, band % out_height, pixel % out_width


@triton.jit
def corner_of(
    pixel: tl.tensor, place: tl.tuple, height: tl.tensor, width: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """The input pixel under the first tap of the output `pixel`, which lies at `place`."""
    if not L.is_pointwise:
        image, row, column = place
        pixel = (image * height + row * L.stride_h - L.top) * width + column * L.stride_w - L.left
    return pixel


@triton.jit
def accumulate(
    total: tl.tensor,
    patches: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    place: tl.tuple,
    size: tl.tuple,
    strides: tl.tuple,
    split: tl.tensor,
    L: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    only: tl.tuple,
    numbers: tl.tuple,
) -> tl.tensor:
    """Adds the products of a column of pointers to patches and a row of pointers to filters.

    `strides` are those of the input's channels, rows and columns. `gates` scale its channels.
    `only` is None, or the first and the count of the channels that count.
    """
    STEPS: tl.constexpr = (L.depth + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    HAS_BYTES: tl.constexpr = patches.dtype.element_ty.is_int()
    first_h, first_w = place[1] * L.stride_h - L.top, place[2] * L.stride_w - L.left
    for step in range(STEPS):
        start = (split * STEPS + step) * BLOCK_K
        k = start + tl.arange(0, BLOCK_K)
        if L.taps == 1:
            tap, channel = tl.zeros((1,), tl.int32), k
        elif L.channels % BLOCK_K == 0:
            # The whole step lies in one tap, so the padding is checked once for each pixel.
            tap = tl.zeros((1,), tl.int32) + start // L.channels
            channel = tl.multiple_of(start % L.channels, BLOCK_K) + tl.arange(0, BLOCK_K)
        else:
            tap, channel = k // L.channels, k % L.channels
        down, across = tap // L.columns * L.dilation_h, tap % L.columns * L.dilation_w
        real = tl.full((1, 1), True, tl.int1)
        if L.is_padded:
            h, w = first_h[:, None] + down[None, :], first_w[:, None] + across[None, :]
            real = (h >= 0) & (h < size[0]) & (w >= 0) & (w < size[1])
        if L.depth % (BLOCK_K * SPLITS) == 0:
            b = tl.load(weights + k[:, None])
        else:
            real = real & (k < L.depth)[None, :]
            b = tl.load(weights + k[:, None], (k < L.depth)[:, None], 0.0)
        offsets = channel * strides[0] + down * strides[1] + across * strides[2]
        a = load_or(patches + offsets[None, :], real, L.fill if HAS_BYTES else 0.0)
        if a.dtype != b.dtype and not L.is_int8:
            a = a.to(tl.float32).to(b.dtype)
        if gates is not None:
            a *= tl.load(gates + channel[None, :], real, 0.0)
        if L.is_int8 and not HAS_BYTES:
            a = to_steps(a.to(tl.float32), numbers[INPUT], numbers[INPUT + 1])
            a = to_bytes(a, L.is_unsigned)
        if only is not None:
            a = tl.where(((channel >= only[0]) & (channel < only[0] + only[1]))[None, :], a, 0.0)
        total = multiply(a, b, total, L.tf32)
    return total


@triton.jit
def accumulate_input(
    total: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    pixel: tl.tensor,
    place: tl.tuple,
    size: tl.tuple,
    strides: tl.tuple,
    group: tl.tensor,
    split: tl.tensor,
    L: tl.constexpr,
    T: tl.constexpr,
    only: tl.tuple = None,
    numbers: tl.tuple = None,
) -> tl.tensor:
    """The same, from the start of an input. Unless the tile gathers, the last stride is a pitch."""
    CHANNELS: tl.constexpr = L.groups * L.channels
    if T.gathers:
        start = place[0] * strides[0] + group * L.channels * strides[1]
        start += (place[1] * L.stride_h - L.top) * strides[2]
        start += (place[2] * L.stride_w - L.left) * strides[3]
        steps = strides[1], strides[2], strides[3]
    else:
        pitch = aligned(strides[3], x, CHANNELS)
        start = corner_of(pixel, place, size[0], size[1], L) * pitch + group * L.channels
        steps = 1, size[1] * pitch, pitch
    if gates is not None:
        gates += (place[0] * CHANNELS + group * L.channels)[:, None]
    patches = x + start[:, None]
    return accumulate(
        total, patches, weights, gates, place, size, steps, split, L, T.k, T.splits, only, numbers
    )


@triton.jit
def filter_rows(weight: tl.tensor, group: tl.tensor, n: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Columns past the edge repeat the last real one, so that loads need no mask."""
    if tl.constexpr(L.filters) % n.shape[0] != 0:
        n = tl.minimum(n, L.filters - 1)
    return weight + ((group * L.filters + n) * L.depth)[None, :]


@triton.jit
def prefetch(weights: tl.tensor, split: tl.tensor, L: tl.constexpr, T: tl.constexpr) -> None:
    """Brings a block's filters into the L2 cache while the kernel before it still runs."""
    LINE: tl.constexpr = 1024 // weights.dtype.element_ty.primitive_bitwidth
    SPAN: tl.constexpr = (L.depth + T.k * T.splits - 1) // (T.k * T.splits) * T.k
    for first in tl.static_range(0, SPAN if SPAN < 64 * LINE else 64 * LINE, 8 * LINE):
        k = tl.minimum(split * SPAN + first + tl.arange(0, 8) * LINE, L.depth - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
            "=r,l",
            [weights + k[:, None]],
            tl.int32,
            False,
            1,
        )


@triton.jit
def conclude(
    total: tl.tensor,
    terms: tl.tuple,
    loaded: tl.tensor,
    residual: tl.tensor,
    vectors: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    pitches: tl.tuple,
    m: tl.tensor,
    filters: tl.tensor,
    inside: tl.tensor,
    L: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Finishes and stores. The last of the `pitches` is the result's."""
    total = finished(
        total, terms, loaded, residual, vectors, addend, numbers, pitches, m, filters, inside, L,
        EPILOGUE,
    )  # fmt: skip
    targets = locate(out, m, pitches[2], filters, L.groups * L.filters)
    tl.store(targets, encoded(total, out, numbers, OUTPUT), inside)


@triton.jit
def redo_apart(
    x: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    terms: tl.tuple,
    residual: tl.tensor,
    vectors: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    pitches: tl.tuple,
    strides: tl.tuple,
    size: tl.tuple,
    out_size: tl.tuple,
    m: tl.tensor,
    exists: tl.tensor,
    group: tl.tensor,
    n: tl.tensor,
    L: tl.constexpr,
    EPILOGUE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """The pixels `m`, for each merged group alone: a NaN may have crossed the zeros between."""
    WIDTH: tl.constexpr = L.channels // T.merged_groups
    pixel, filters = tl.where(exists, m, 0), group * L.filters + n
    place = position(pixel, out_size[0], out_size[1])
    for member in range(T.merged_groups):
        total, own = tl.zeros((FEW, T.n), tl.float32), (member * WIDTH, WIDTH)
        total = accumulate_input(
            total, x, weights, gates, pixel, place, size, strides, group, 0, L, T, own
        )
        inside = exists[:, None] & (n // (L.filters // T.merged_groups) == member)[None, :]
        conclude(
            total, terms, None, residual, vectors, addend, out, numbers, pitches, m, filters,
            inside, L, EPILOGUE,
        )  # fmt: skip


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gates: tl.tensor,
    side: tl.tensor,
    side_weight: tl.tensor,
    side_bias: tl.tensor,
    vectors: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    residual_pitch: tl.tensor,
    addend_pitch: tl.tensor,
    pitch: tl.tensor,
    stride_n: tl.tensor,
    stride_c: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    side_height: tl.tensor,
    side_width: tl.tensor,
    side_pitch: tl.tensor,
    L: tl.constexpr,
    SHORTCUT: tl.constexpr,
    EPILOGUE: tl.constexpr,
    T: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The shortcut's products over `side` join the sums. With splits, `out` takes partial sums."""
    FILTER_TILES: tl.constexpr = (L.filters + T.n - 1) // T.n
    FILTERS: tl.constexpr = L.groups * L.filters
    # A short loop cannot hide the residual's latency; a long one needs its registers.
    RESIDUAL_FIRST: tl.constexpr = (L.depth <= 64 or T.overlap) and T.merged_groups == 1

    # Blocks that read the same pixels are neighbours, so that they meet in the L2 cache.
    index = block_index(WIDE)
    n = index % FILTER_TILES * T.n + tl.arange(0, T.n)
    group = index // FILTER_TILES % L.groups
    split = index // (FILTER_TILES * L.groups) % T.splits
    first = index // (FILTER_TILES * L.groups * T.splits) * T.m
    m = first + tl.arange(0, T.m)
    pixel = tl.minimum(m, pixels - 1)
    place = position(pixel, out_height, out_width)
    filters = group * L.filters + n

    inside = (m < pixels)[:, None] & (n < L.filters)[None, :]
    terms = load_terms(bias, filters, n < L.filters, FILTERS, L.is_int8)
    total, size = no_sums(T.m, T.n, L), (height, width)
    weights, strides = filter_rows(weight, group, n, L), (stride_n, stride_c, stride_h, stride_w)
    if OVERLAP:
        prefetch(weights, split, L, T)
    await_inputs(OVERLAP)
    if residual is not None and RESIDUAL_FIRST:
        loaded = tl.load(locate(residual, m, residual_pitch, filters, FILTERS), inside)
    else:
        loaded = None

    total = accumulate_input(
        total, x, weights, gates, pixel, place, size, strides, group, split, L, T, None, numbers
    )
    if side is not None:
        rows = filter_rows(side_weight, group, n, SHORTCUT)
        side_size, steps = (side_height, side_width), (0, 0, 0, side_pitch)
        # With scales of its own, the shortcut needs sums of its own.
        sums = no_sums(T.m, T.n, L) if L.is_int8 else total
        sums = accumulate_input(
            sums, side, rows, None, pixel, place, side_size, steps, group, split, SHORTCUT, T
        )
        if L.is_int8:
            side_terms = load_terms(side_bias, filters, n < L.filters, FILTERS, True)
            total, terms = with_terms(total, terms) + with_terms(sums, side_terms), ()
        else:
            total = sums

    if T.splits > 1:
        tl.store(out + ((split * pixels + m) * FILTERS)[:, None] + filters[None, :], total, inside)
    else:
        pitches = residual_pitch, addend_pitch, pitch
        if T.merged_groups > 1 and not L.is_int8 and tl.max((total != total).to(tl.int32)) != 0:
            for part in range(0, T.m, FEW):
                few = first + part + tl.arange(0, FEW)
                redo_apart(
                    x, weights, gates, terms, residual, vectors, addend, out, numbers, pitches,
                    strides, size, (out_height, out_width), few, few < pixels, group, n, L,
                    EPILOGUE, T,
                )  # fmt: skip
        else:
            conclude(
                total, terms, loaded, residual, vectors, addend, out, numbers, pitches, m, filters,
                inside, L, EPILOGUE,
            )  # fmt: skip
