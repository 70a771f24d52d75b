"""Triton code that the kernels share: the prologue, the epilogue and copies."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sparsify.kernels.triton.launch import interpreting

# Where a tensor's factor lies among a program's `numbers`. Its zero point follows.
INPUT, RESIDUAL, ADDEND, OUTPUT = map(tl.constexpr, range(0, 8, 2))
# Between 2**23 and 2**24, the last bit of an fp32 is one. Adding this converts at the full rate.
ROUNDER, ROUNDER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
INTERPRETED = tl.constexpr(interpreting())
_TO_BYTES = (
    "{{.reg .s32 a, b, c, d; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; "
    "cvt.rni.s32.f32 d, $4; cvt.pack.sat.{0}.s32.b32 c, d, c, 0; "
    "cvt.pack.sat.{0}.s32.b32 $0, b, a, c;}}"
)
TO_SIGNED, TO_UNSIGNED = (tl.constexpr(_TO_BYTES.format(kind)) for kind in ("s8", "u8"))


@triton.jit
def block_index(WIDE: tl.constexpr) -> tl.tensor:
    """Every offset derives from this, and so takes its width."""
    index = tl.program_id(0)
    if WIDE:
        index = index.to(tl.int64)
    return index


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Must precede every access to activations: the previous kernel may still be running."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def from_bytes(x: tl.tensor, zero_point: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32) + ROUNDER_BITS).to(tl.float32, bitcast=True) - (zero_point + ROUNDER)


@triton.jit
def to_steps(x: tl.tensor, factor: tl.tensor, zero_point: tl.tensor) -> tl.tensor:
    """Whole numbers, not yet saturated. The zero point follows the rounding, or ties would move."""
    return (x * factor + ROUNDER) + (zero_point - ROUNDER)


@triton.jit
def to_bytes(steps: tl.tensor, IS_UNSIGNED: tl.constexpr) -> tl.tensor:
    """Saturates. From sm_86 on, this assembles to one instruction for every two values."""
    if INTERPRETED:
        LEAST: tl.constexpr = 0.0 if IS_UNSIGNED else -128.0
        packed = tl.minimum(tl.maximum(steps, LEAST), LEAST + 255.0)
        packed = packed.to(tl.uint8 if IS_UNSIGNED else tl.int8)
    elif IS_UNSIGNED:
        packed = tl.inline_asm_elementwise(TO_UNSIGNED, "=r,r,r,r,r", [steps], tl.uint8, True, 4)
    else:
        packed = tl.inline_asm_elementwise(TO_SIGNED, "=r,r,r,r,r", [steps], tl.int8, True, 4)
    return packed


@triton.jit
def decoded(x: tl.tensor, numbers: tl.tuple, PLACE: tl.constexpr) -> tl.tensor:
    """What was loaded, as the fp32 that it stands for."""
    if x.dtype.is_int():
        x = from_bytes(x, numbers[PLACE + 1]) * numbers[PLACE]
    return x.to(tl.float32)


@triton.jit
def encoded(x: tl.tensor, out: tl.tensor, numbers: tl.tuple, PLACE: tl.constexpr) -> tl.tensor:
    """Ready to be stored in `out`."""
    if out.dtype.element_ty.is_int():
        x = to_steps(x, numbers[PLACE], numbers[PLACE + 1])
        x = to_bytes(x, out.dtype.element_ty == tl.uint8)
    return x


@triton.jit
def load_or(pointers: tl.tensor, real: tl.tensor, FILL: tl.constexpr) -> tl.tensor:
    """Triton extends the sign of an 8-bit `other` over the neighbouring bytes."""
    if pointers.dtype.element_ty.is_int() and FILL != 0:
        x = tl.load(pointers, real, 0)
        x |= tl.where(real, 0, FILL).to(x.dtype)
    else:
        x = tl.load(pointers, real, FILL)
    return x


@triton.jit
def no_sums(M: tl.constexpr, N: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    return tl.zeros((M, N), tl.int32 if L.is_int8 else tl.float32)


@triton.jit
def load_terms(
    bias: tl.tensor, filters: tl.tensor, real: tl.tensor, COUNT: tl.constexpr, IS_INT8: tl.constexpr
) -> tl.tuple:
    """Some filters' columns of what `scaling.terms_of` gives for `COUNT` filters."""
    terms = ()  # type: tl.tuple
    if bias is not None:
        for row in tl.static_range(3 if IS_INT8 else 1):
            terms += (tl.load(bias + row * COUNT + filters, real),)
    return terms


@triton.jit
def with_terms(total: tl.tensor, terms: tl.tuple) -> tl.tensor:
    """From a layer's sums to its value in fp32, before any residual."""
    if len(terms) > 1:
        total = (total + terms[2].to(tl.int32, bitcast=True)).to(tl.float32) * terms[1]
    if len(terms) > 0:
        total += terms[0]
    return total


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The exponential form cancels near zero, where the series is exact to fp32.
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))))
    return tl.where(square < 0.02, series, 2.0 * tl.sigmoid(2.0 * x) - 1.0)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    # The normal distribution's tail is 2 to the power of a polynomial: as close as erf, and faster.
    z = tl.minimum(tl.abs(x), 7.0)
    tail = ((z * 2.65734317e-5 - 7.11012321e-4) * z + 7.88567514e-3) * z - 0.0531052156
    tail = ((tail * z - 0.459001828) * z - 1.15112768) * z - 1.0
    return tl.where(x < 0.0, 0.0, x) - z * tl.exp2(tail)


@triton.jit
def activate(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Comparisons select, where `tl.maximum` would drop a NaN."""
    if A.name == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif A.name == "hardtanh":
        x = clamp(x, A.alpha, A.beta)
    elif A.name == "leaky_relu":
        x = tl.where(x < 0.0, x * A.alpha, x)
    elif A.name == "silu":
        x = x * tl.sigmoid(x)
    elif A.name == "hardswish":
        x = x * clamp(x + 3.0, 0.0, 6.0) * (1.0 / 6.0)
    elif A.name == "hardsigmoid":
        x = clamp(x + 3.0, 0.0, 6.0) * (1.0 / 6.0)
    elif A.name == "sigmoid":
        x = tl.sigmoid(x)
    elif A.name == "tanh":
        x = tanh(x)
    elif A.name == "gelu":
        x = gelu(x)
    elif A.name == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(A.name == "identity")
    return x


@triton.jit
def take_step(
    x: tl.tensor,
    vector: tl.tensor,
    addend: tl.tensor,
    inside: tl.tensor,
    numbers: tl.tuple,
    STEP: tl.constexpr,
) -> tl.tensor:
    if STEP.operation == "scale":
        x *= vector
    elif STEP.operation == "shift":
        x += vector
    elif STEP.operation == "maximum":
        x = tl.maximum(x, vector, tl.PropagateNan.ALL)
    elif STEP.operation == "minimum":
        x = tl.minimum(x, vector, tl.PropagateNan.ALL)
    elif STEP.operation == "slope":
        x = tl.where(x > 0.0, x, x * vector)
    elif STEP.operation == "add":
        x += decoded(tl.load(addend, inside, 0.0), numbers, ADDEND) * vector
    else:
        x = activate(x, STEP.activation)
    return x


@triton.jit
def take_steps(
    x: tl.tensor,
    vectors: tl.tensor,
    channel: tl.tensor,
    addend: tl.tensor,
    pixel: tl.tensor,
    pitch: tl.tensor,
    inside: tl.tensor,
    numbers: tl.tuple,
    EPILOGUE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """An epilogue's chain on a tile of pixels by channels. `pitch` is the addend's."""
    if addend is not None:
        addend = locate(addend, pixel, pitch, channel, CHANNELS)
    for index in tl.static_range(EPILOGUE.step_count):
        vector = tl.load(vectors + index * CHANNELS + channel, channel < CHANNELS, 0.0)[None, :]
        x = take_step(x, vector, addend, inside, numbers, EPILOGUE.steps[index])
    return x


@triton.jit
def aligned(pitch: tl.tensor, base: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """The same pitch, rounded so that the compiler knows how wide an access may be."""
    WIDEST: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    VECTOR: tl.constexpr = WIDEST if CHANNELS % WIDEST == 0 else CHANNELS & (0 - CHANNELS)
    return pitch // VECTOR * VECTOR


@triton.jit
def locate(
    base: tl.tensor, pixel: tl.tensor, pitch: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Pointers to pixels by channels, in an NHWC tensor or a range of its channels."""
    return base + ((pixel * aligned(pitch, base, CHANNELS))[:, None] + channel[None, :])


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if b.dtype == tl.int8:
        if a.dtype == tl.uint8:  # Triton multiplies only signed bytes; the terms make up for this
            a = (a ^ 128).to(tl.int8, bitcast=True)
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif TF32:
        total = tl.dot(round_to_tf32(a), b, total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def finished(
    total: tl.tensor,
    terms: tl.tuple,
    loaded: tl.tensor,
    residual: tl.tensor,
    vectors: tl.tensor,
    addend: tl.tensor,
    numbers: tl.tuple,
    pitches: tl.tuple,
    pixel: tl.tensor,
    filters: tl.tensor,
    inside: tl.tensor,
    L: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """A tile of sums as fp32 results. `pitches` are the residual's, unless it is `loaded`, and the
    addend's."""
    FILTERS: tl.constexpr = L.groups * L.filters
    total = with_terms(total, terms)
    if residual is not None:
        if loaded is None:
            loaded = tl.load(locate(residual, pixel, pitches[0], filters, FILTERS), inside)
        total += decoded(loaded, numbers, RESIDUAL)
    total = activate(total, L.activation)
    if vectors is not None:
        total = take_steps(
            total, vectors, filters, addend, pixel, pitches[1], inside, numbers, EPILOGUE, FILTERS
        )
    return total


@triton.jit
def finish(
    sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    total: tl.tensor,
    residual_pitch: tl.tensor,
    pitch: tl.tensor,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The epilogue alone, over `PARTS` partial NHWC results of `total` pixels each."""
    size = total * CHANNELS
    offsets = block_index(WIDE) * BLOCK + tl.arange(0, BLOCK)
    inside, pixel, channel = offsets < size, offsets // CHANNELS, offsets % CHANNELS
    IS_INT8: tl.constexpr = sums.dtype.element_ty == tl.int32
    value = tl.zeros((BLOCK,), tl.int32 if IS_INT8 else tl.float32)
    terms = load_terms(bias, channel, None, CHANNELS, IS_INT8)
    if not IS_INT8:
        value = with_terms(value, terms)
    await_inputs(OVERLAP)
    for part in tl.static_range(PARTS):
        value += tl.load(sums + part * size + offsets, inside).to(value.dtype)
    if IS_INT8:
        value = with_terms(value, terms)
    if residual is not None:
        sources = pixel * aligned(residual_pitch, residual, CHANNELS) + channel
        value += decoded(tl.load(residual + sources, inside), numbers, RESIDUAL)
    targets = pixel * aligned(pitch, out, CHANNELS) + channel
    tl.store(out + targets, encoded(activate(value, ACTIVATION), out, numbers, OUTPUT), inside)


@triton.jit
def copy_padded(
    x: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    stride_n: tl.tensor,
    stride_c: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    out_channels: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    SOURCE_RUN: tl.constexpr,
    SOURCE_VECTOR: tl.constexpr,
    OUT_ORDER: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copies any strides into a dense, zero-padded tensor, whose bytes `numbers` may describe.

    `SOURCE_RUN` names the source's contiguous axis, if that is "c" or "n". The `VECTOR`s divide
    the contiguous axis of each side; rounding by them tells the compiler that wide accesses fit.
    """
    if SOURCE_RUN != "":
        stride_h = stride_h // SOURCE_VECTOR * SOURCE_VECTOR
        stride_w = stride_w // SOURCE_VECTOR * SOURCE_VECTOR
    if SOURCE_RUN == "c":
        channels = channels // SOURCE_VECTOR * SOURCE_VECTOR
        stride_n = stride_n // SOURCE_VECTOR * SOURCE_VECTOR
    if SOURCE_RUN == "n":
        batch = batch // SOURCE_VECTOR * SOURCE_VECTOR
        stride_c = stride_c // SOURCE_VECTOR * SOURCE_VECTOR
    if OUT_ORDER == "CHWN":
        batch = batch // OUT_VECTOR * OUT_VECTOR
    if OUT_ORDER == "NHWC":
        out_channels = out_channels // OUT_VECTOR * OUT_VECTOR

    index = block_index(WIDE)
    channel_blocks = tl.cdiv(out_channels, BLOCK_C)
    c = index % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    pixel = index // channel_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    image = out_height * out_width
    if OUT_ORDER == "CHWN" or SOURCE_RUN == "n":
        n, place = pixel % batch, pixel // batch
    else:
        n, place = pixel // image, pixel % image
    h, w = place // out_width - top, place % out_width - left
    exists = pixel < batch * image
    real = exists & (h >= 0) & (h < height) & (w >= 0) & (w < width)

    source_c = c if SOURCE_RUN == "c" else c * stride_c
    source_n = n if SOURCE_RUN == "n" else n * stride_n
    source = source_c[:, None] + (source_n + h * stride_h + w * stride_w)[None, :]
    if OUT_ORDER == "CHWN":
        target = (c * (image * batch))[:, None] + pixel[None, :]
    elif OUT_ORDER == "NHWC":
        target = c[:, None] + ((n * image + place) * out_channels)[None, :]
    else:
        target = (c * image)[:, None] + (n * out_channels * image + place)[None, :]
    await_inputs(OVERLAP)
    value = tl.load(x + source, (c < channels)[:, None] & real[None, :], 0.0)
    if x.dtype.element_ty.is_floating():
        value = value.to(tl.float32)
        if numbers is not None:
            value = encoded(value, out, numbers, INPUT)
    elif numbers is not None:
        value = tl.where(real[None, :], value, tl.cast(numbers[INPUT + 1], value.dtype))
    tl.store(out + target, value, (c < out_channels)[:, None] & exists[None, :])


@triton.jit
def compare(
    copy: tl.tensor,
    blocks: tl.tensor,
    flag: tl.tensor,
    WORDS: tl.constexpr,
    BYTES: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each row of `blocks` has an address, its place in `copy`, its bytes, and the most bytes."""
    row = blocks + 4 * block_index(WIDE)
    address, kept, count = tl.load(row), copy + tl.load(row + 1), tl.load(row + 2)
    if tl.load(row + 3) == BYTES:
        differs = _differs(address, kept, count, tl.uint8, BYTES)
    else:
        differs = _differs(address, kept, count // 8, tl.int64, WORDS)
    tl.store(flag, 1, differs != 0)


@triton.jit
def _differs(
    address: tl.tensor, kept: tl.tensor, count: tl.tensor, TYPE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    offsets = tl.arange(0, BLOCK)
    now = tl.load(address.to(tl.pointer_type(TYPE)) + offsets, offsets < count, 0)
    then = tl.load(kept.to(tl.pointer_type(TYPE)) + offsets, offsets < count, 0)
    return tl.max((now != then).to(tl.int32))
