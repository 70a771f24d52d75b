"""A layer in plain torch operations: the meaning that every kernel is held to."""

import torch.nn.functional as F
from torch import Tensor

from sparsify.ir.layer import Geometry, Layer
from sparsify.ir.quantisation import Quantisation, decoded


def pad_unevenly(x: Tensor, geometry: Geometry) -> tuple[Tensor, tuple[int, int]]:
    """Applies the padding that torch's convolutions cannot, and returns what is left for them."""
    top, bottom, left, right = geometry.padding
    # With all three, a row's taps may meet nothing but padding, and oneDNN then crashes.
    may_miss = not x.is_cuda and left and min(geometry.stride[1], geometry.dilation[1]) > 1
    if top == bottom and left == right and not may_miss:
        return x, (top, left)
    return F.pad(x, (left, right, top, bottom)), (0, 0)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    x, padding = pad_unevenly(x, geometry)
    return F.conv2d(x, weight, bias, geometry.stride, padding, geometry.dilation, geometry.groups)


def finish(layer: Layer, out: Tensor, residual: Tensor | None) -> Tensor:
    """Adds the residual and activates, in place."""
    if residual is not None:
        out += residual
    return layer.activation(out, inplace=True)


def reference(
    layer: Layer,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scales: Tensor | None = None,
) -> Tensor:
    """The layer's result in float64, which no precision flag affects and which holds any byte."""
    x, weight, formats = in_float64(x), in_float64(weight), layer.formats
    wide_bias = None if bias is None else in_float64(bias)
    residual = None if residual is None else residual.to(x.device)
    if formats is None:
        return finish(layer, convolve(x, weight, wide_bias, layer.geometry), residual)
    assert scales is not None
    # A library may sum by a transform, which leaves whole numbers a little off.
    out = convolve(x - formats.input.zero_point, weight, None, layer.geometry).round_()
    out *= in_float64(scales)[:, None, None] * formats.input.scale
    if wide_bias is not None:
        out += wide_bias[:, None, None]
    if residual is not None:
        residual = decoded(residual, formats.residual, out.dtype)
    out = finish(layer, out, residual)
    if isinstance(formats.output, Quantisation):
        return formats.output.quantise(out).double()
    return out


def in_float64(tensor: Tensor) -> Tensor:
    """On the host, unless the device is sure to have float64: Apple's and some Intel's lack it."""
    return (tensor if tensor.is_cuda else tensor.cpu()).double()
