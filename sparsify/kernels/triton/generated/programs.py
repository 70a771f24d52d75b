"""What generated source may call, besides Triton's language."""

import triton
import triton.language as tl

from sparsify.kernels.triton.programs import from_bytes, to_bytes, to_steps


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """Bytes become whole numbers."""
    if x.dtype.is_int():
        x = from_bytes(x, 0.0)
    return x.to(tl.float32)


@triton.jit
def narrowed(x: tl.tensor, out: tl.tensor) -> tl.tensor:
    if out.dtype.element_ty.is_int():
        x = to_bytes(x, out.dtype.element_ty == tl.uint8)
    return x


@triton.jit
def quantise(
    x: tl.tensor, factor: tl.tensor, zero_point: tl.tensor, LEAST: tl.constexpr
) -> tl.tensor:
    return tl.minimum(tl.maximum(to_steps(x, factor, zero_point), LEAST), LEAST + 255.0)


@triton.jit
def number(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of the sum.
    total = 1.0 + x
    corrected = tl.where(total == 1.0, x, tl.log(total) * (x / (total - 1.0)))
    return tl.where(x > 1.0, tl.log(total), corrected)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0))
    series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail)))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1.0)


@triton.jit
def total(x: tl.tensor, inside: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(inside, x, 0.0), AXIS, keep_dims=True)


@triton.jit
def largest(x: tl.tensor, inside: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`tl.max` alone would drop a NaN."""
    x = tl.where(inside, x, float("-inf"))
    return tl.max(x, AXIS, keep_dims=True) + total(x, x != x, AXIS)


@triton.jit
def normalize(
    x: tl.tensor, inside: tl.tensor, count: tl.tensor, eps: tl.tensor, CENTRED: tl.constexpr
) -> tl.tensor:
    if CENTRED:
        x = x - total(x, inside, 1) / count
    return x * tl.rsqrt(total(x * x, inside, 1) / count + eps)


@triton.jit
def softmax(x: tl.tensor, inside: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    x = x - tl.max(tl.where(inside, x, float("-inf")), 1, keep_dims=True)
    powers = tl.exp(x)
    sums = total(powers, inside, 1)
    return x - tl.log(sums) if LOG else powers * (1.0 / sums)
