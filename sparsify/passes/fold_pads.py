"""Moves a padding with zeros into the layer that reads it."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.nodes import TRANSPOSITION, arguments, evaluate, example
from sparsify.runtime.functions import pad_beyond
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import operation
from sparsify.runtime.part import TracedPart


def fold_pads(part: TracedPart, context: Context) -> None:
    aliasing = Aliasing(part)
    for node, layer in list(part.layers()):
        is_convolution = layer.form != "linear" and TRANSPOSITION not in node.meta
        if isinstance(layer, FusedLayer) and is_convolution:
            _fold(layer, node, aliasing)


def _fold(layer: FusedLayer, node: fx.Node, aliasing: Aliasing) -> None:
    pad = node.all_input_nodes[0]
    call = arguments(pad, input=None, pad=(), mode="constant", value=None)
    if operation(pad) != "pad" or call is None or call["mode"] != "constant" or call["value"]:
        return
    x, amounts = call["input"], call["pad"] if isinstance(call["pad"], list | tuple) else ()
    if not 0 < len(amounts) <= (4 if layer.form == "conv2d" else 2):
        return
    is_fixed = all(type(amount) is int for amount in amounts)
    least = amounts if is_fixed else _least(amounts, x, layer.geometry.stride)
    if least is None or min(least) < 0 or aliasing.is_written(x, after=pad, before=node):
        return
    if aliasing.is_written(pad, after=pad, before=node) or not (is_fixed or len(pad.users) == 1):
        return
    left, right, top, bottom = [*least, 0, 0][:4]
    extra = top, bottom, left, right
    padding: Any = tuple(a + b for a, b in zip(layer.geometry.padding, extra, strict=True))
    layer.geometry = replace(layer.geometry, padding=padding)
    layer.fused_operations.append("pad")
    if not is_fixed:
        pad.op, pad.target, pad.kwargs = "call_function", pad_beyond, {}
        pad.args, pad.meta["example"] = (x, tuple(amounts), tuple(least)), example(x)
        return
    node.args = (x,)
    if not pad.users:
        node.graph.erase_node(pad)


def _least(amounts: Any, x: fx.Node, stride: tuple[int, int]) -> list[int] | None:
    """The smallest of amounts that repeat with the stride, as TensorFlow's "same" does.

    None unless the example has just these, and so is spared the copy.
    """
    images, period = example(x), stride[0] * stride[1]
    if images is None or images.dim() < len(amounts) // 2:
        return None
    kept, sides = images.shape[: -len(amounts) // 2], images.shape[-len(amounts) // 2 :]
    try:
        grown = ((*kept, *(side + more for side in sides)) for more in range(2 * period))
        seen = [evaluate(amounts, {x: torch.empty(shape, device="meta")}) for shape in grown]
    except (LookupError, ArithmeticError):  # they depend on another tensor
        return None
    least = list(map(min, zip(*seen, strict=True)))
    return least if seen[:period] == seen[period:] and least == list(seen[0]) else None
