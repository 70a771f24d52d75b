"""The functions that sparsify itself puts in a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsify.ir.quantisation import Quantisation
from sparsify.kernels import max_pool as pooling
from sparsify.kernels.layouts import NCHW, NHWC


class AssumptionFailed(RuntimeError):
    """The source model would have taken a path that the graph does not have."""


class AnotherPath(AssumptionFailed):
    """Because of a shape."""


def assume(condition: object, expected: bool, place: str) -> None:
    if bool(condition) != expected:
        raise AnotherPath(f"the input's shape takes another path {place}")


def is_channels_last(x: Tensor) -> bool:
    """Whether torch's own convolution would answer this input in channels-last."""
    if x.dim() == 3:
        x = x.unsqueeze(0)
    if x.dim() != 4 or x.stride(1) > x.stride(3):
        return False
    # As `suggest_memory_format` decides, which imports sympy: some 35 MB.
    if not x.numel() or not x.stride(1):
        return False
    least = x.stride(1)
    for axis in (1, 3, 2, 0):
        if x.stride(axis) < least or (axis == 0 and least == x.stride(1)):
            return False
        least = x.stride(axis) * x.shape[axis]
    return True


def reaches(x: Tensor, height: int, width: int) -> bool:
    return x.shape[-2] >= height or x.shape[-1] >= width


def restore(x: Tensor, channels_last: Sequence[bool], dtype: torch.dtype | None) -> Tensor:
    """Gives a value the layout and dtype that it has in the source model."""
    if x.dim() == 3 and all(channels_last):
        return restore(x.unsqueeze(0), channels_last, dtype).squeeze(0)
    if x.dim() != 4:
        return x.to(dtype or x.dtype).contiguous()
    is_last = all(channels_last)
    if x.requires_grad:
        layout = torch.channels_last if is_last else torch.contiguous_format
        return strided_as(x.to(dtype or x.dtype).contiguous(memory_format=layout), is_last)
    return strided_as((NHWC if is_last else NCHW).convert(x, dtype), is_last)


def strided_as(x: Tensor, channels_last: bool) -> Tensor:
    """torch reads even the strides of axes of one element, to choose its result's layout."""
    _, channels, height, width = x.shape
    size = channels * height * width
    strides = (size, height * width, width, 1)
    if channels_last:
        strides = (size, 1, width * channels, channels)
    return x if x.stride() == strides or not x.numel() else x.as_strided(x.shape, strides)


def pad_beyond(x: Tensor, amounts: Sequence[int], own: Sequence[int], zero: int = 0) -> Tensor:
    """Pads with the zeros that the next layer's `own` padding leaves; `x` itself if none."""
    rest = [amount - least for amount, least in zip(amounts, own, strict=True)]
    if any(type(amount) is int and amount < 0 for amount in rest):
        raise AssumptionFailed("the input's shape asks for less padding than a layer has taken on")
    is_spared = all(type(amount) is int and amount == 0 for amount in rest)
    return x if is_spared else torch.nn.functional.pad(x, rest, value=zero)


def interleave(x: Tensor, stride: Sequence[int], crop: Sequence[int]) -> Tensor:
    """Spreads `x`'s channels over `stride` times as many rows and columns, in new memory.

    Channel `(i * stride[1] + j) * channels + k` of pixel `(y, x)` becomes channel `k` of pixel
    `(y * stride[0] + i, x * stride[1] + j)`. Then `crop` leaves the top, bottom, left and right.
    A sequence is an image of one row.
    """
    if x.dim() == 3:
        return interleave(x.unsqueeze(2), (1, *stride), (0, 0, *crop)).squeeze(2)
    batch, phased, height, width = x.shape
    (rows, columns), (top, bottom, left, right) = stride, crop
    if height * rows <= top + bottom or width * columns <= left + right or min(crop) < 0:
        raise RuntimeError("this transposed convolution's padding does not fit its input")
    channels = phased // (rows * columns)
    phases = x.unflatten(1, (rows, columns, channels)).permute(0, 4, 1, 5, 2, 3)
    whole = phases.reshape(batch, height * rows, width * columns, channels)
    kept = whole[:, top : height * rows - bottom, left : width * columns - right]
    is_new = min(rows, columns, height, width) > 1 and not any(crop)
    return (kept if is_new else kept.clone()).permute(0, 3, 1, 2)


def max_pool(
    x: Tensor,
    kernel_size: tuple[int, int],
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    ceil_mode: bool,
) -> Tensor:
    if (
        x.dim() == 4
        and len(x) == x.stride(1) == 1
        and not is_channels_last(x)
        and x.is_floating_point()
    ):
        # To torch, the stride of the one image can mean that this is not channels-last.
        return torch.max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode)
    return pooling.max_pool(x, pooling.Window(kernel_size, stride, padding, dilation, ceil_mode))


def quantise(x: Tensor, scale: float, zero_point: int, dtype: torch.dtype) -> Tensor:
    return Quantisation(scale, zero_point, dtype).quantise(x)


def dequantise(q: Tensor, scale: float, zero_point: int, dtype: torch.dtype) -> Tensor:
    return Quantisation(scale, zero_point, q.dtype).dequantise(q, dtype)


def fake_quantise(x: Tensor, scale: float, least: int, most: int) -> Tensor:
    """Unlike torch's, it lets NaN through, which is how the passes write a value that varies."""
    return (
        (x.to(torch.promote_types(x.dtype, torch.float32)) / scale)
        .round()
        .clamp(least, most)
        .mul(scale)
        .to(x.dtype)
    )


def interpolate(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For the nearest 8-bit pixel: torch has that only for uint8."""
    return torch.nn.functional.interpolate(x.view(torch.uint8), *args, **kwargs).view(x.dtype)


def nans_in(x: Tensor, counts_infinity: bool) -> Tensor:
    """For each sample, NaN if it holds one, and otherwise zero. No byte can stand for NaN."""
    if not x.numel():
        return x.new_zeros(x.shape[:1])
    means = x.mean(tuple(range(1, x.dim()))) if x.dim() > 1 else x
    return means * 0 if counts_infinity else means.clamp(0, 0)


def with_nans(y: Tensor, nans: Tensor, by_sample: bool) -> Tensor:
    """Unless their first axes are the same samples, any NaN reaches all of `y`."""
    if by_sample and y.dim() and y.shape[:1] == nans.shape:
        return y + nans.to(y.dtype).view(-1, *[1] * (y.dim() - 1))
    return y + nans.sum().to(y.dtype)
