"""Finds the channels that hold one known number whatever the input is."""

from typing import Any

import torch
from torch import Tensor, fx

from sparsify.ir.reference import in_float64
from sparsify.passes.channels import PER_CHANNEL, Channels
from sparsify.passes.nodes import arguments, constant, example
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import JOINS, operation


def constant_channels(channels: Channels) -> dict[fx.Node, Tensor]:
    """For each value, a float64 vector with each channel's number, or NaN where it varies."""
    known: dict[fx.Node, Tensor] = {}
    values: Tensor | None
    for node in channels:
        name = operation(node)
        if node in channels.layers:
            values = _through_layer(channels.layers[node], node, known)
        elif found := channels.sliced_from(node):
            values = known[found[0]][found[1]]
        elif name in JOINS:
            values = _joined(node, known)
        elif name in PER_CHANNEL:
            values = _evaluated(channels, node, known)
        else:
            values = known[node.all_input_nodes[0]]
            if _mixes_in_padding(node):
                pads_with_zeros = name != "pad" or not node.kwargs.get("value", node.args[3:])
                values = values.where((values == 0) & pads_with_zeros, torch.nan)
        if values is None:
            values = _varying(channels.width(node))
        known[node] = values.where(values.isfinite(), torch.nan)
    return known


def _varying(width: int) -> Tensor:
    return torch.full((width,), torch.nan, dtype=torch.float64, device="cpu")


def _through_layer(layer: FusedLayer, node: fx.Node, known: dict[Any, Tensor]) -> Tensor:
    geometry = layer.geometry
    is_silent = ~layer.weight.flatten(1).ne(0).any(1).cpu()
    values = _varying(geometry.out_channels).masked_fill(is_silent, 0.0)
    if geometry.groups > 1 and node.args[0] in known:
        given = known[node.args[0]]
        given = given.where(given == 0, torch.nan) if any(geometry.padding) else given
        values = values.where(is_silent, given * in_float64(layer.weight).flatten(1).sum(1).cpu())
    if layer.border is not None:
        values[layer.border.flatten(1).ne(0).any(1).cpu()] = torch.nan
    if layer.bias is not None:
        values += layer.bias.cpu()
    if layer.has_residual:
        values += known.get(node.args[1], torch.nan)
    return layer.activation(values)


def _joined(node: fx.Node, known: dict[fx.Node, Tensor]) -> Tensor | None:
    call = arguments(node, tensors=None, dim=0)
    assert call is not None
    widths = [
        (value, tensor.shape[1])
        for value in call["tensors"]
        if (tensor := example(value)) is not None
    ]
    return torch.cat([known[value] if value in known else _varying(n) for value, n in widths])


def _evaluated(channels: Channels, node: fx.Node, known: dict[fx.Node, Tensor]) -> Tensor | None:
    """Runs the operation on one pixel, where NaN spreads just as not knowing does."""
    out = example(node)
    assert out is not None
    if out.is_complex():
        return None
    pixels: dict[fx.Node, Tensor] = {}
    for value in node.all_input_nodes:
        tensor = constant(channels.part, value)
        if value in known:
            pixels[value] = known[value].view(1, -1, *[1] * (out.dim() - 2)).clone()
        elif tensor is not None and _is_uniform_over_pixels(channels, node, value, tensor):
            pixels[value] = tensor.detach().to("cpu", torch.float64, copy=True)
        else:
            return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), pixels.__getitem__)
    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    result = function(*args, **kwargs).flatten()
    if operation(node) == "mul":  # a dead channel stays dead under a gate, as in squeeze-excite
        for value in known.keys() & pixels.keys():
            result = result.masked_fill(known[value] == 0, 0.0)
    return result


def _is_uniform_over_pixels(
    channels: Channels, node: fx.Node, value: fx.Node, tensor: Tensor
) -> bool:
    axis = channels.channel_axis(node, value)
    return tensor.numel() == (1 if axis is None else tensor.shape[axis])


def _mixes_in_padding(node: fx.Node) -> bool:
    if operation(node) in ("pad", "pad_beyond"):
        return True
    if operation(node) != "avg_pool2d":
        return False
    window = {"kernel_size": None, "stride": None, "padding": 0, "ceil_mode": False}
    call = arguments(node, input=None, **window, count_include_pad=True, divisor_override=None)
    return call is None or call["padding"] not in (0, (0, 0)) or bool(call["divisor_override"])
