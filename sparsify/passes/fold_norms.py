"""Folds batch norms, and any other per-channel scale and shift, into the layer before them.

Permutes may lie between.
"""

from typing import Any

import torch
from torch import Tensor, fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.nodes import (
    arguments,
    constant,
    example,
    note_fusion,
    same_shape_and_dtype,
    same_strides,
)
from sparsify.passes.views import permutation
from sparsify.runtime.layers import CompiledLayer, PlainConvolution
from sparsify.runtime.operations import is_in_place, operation
from sparsify.runtime.part import TracedPart

Affine = tuple[Any, Any]  # scale and shift: numbers, or float64 vectors over the channels


def fold_norms(part: TracedPart, context: Context) -> None:
    aliasing = Aliasing(part)
    for node, layer in list(part.layers()):
        weight, bias = node.meta.pop("weights")
        out = example(node)
        assert out is not None
        axis = out.dim() - (1 if layer.form == "linear" else weight.dim() - 1)
        scale = torch.ones(out.shape[axis], dtype=torch.float64)
        shift = torch.zeros_like(scale) if bias is None else _wide(bias)
        peaks, tip = None, node
        while reader := aliasing.sole_reader(tip):
            if order := permutation(reader):
                tip, axis = reader, order.index(axis)
                continue
            if not same_shape_and_dtype(tip, reader):
                break
            is_norm = operation(reader) == "batch_norm"
            # A norm lays its result out anew. Only a Linear's strides never change.
            may_move = is_norm and layer.form != "linear"
            if tip is not node and (may_move or not same_strides(tip, reader)):
                break
            step = _as_affine(part, tip, reader, axis)
            if step is None:
                break
            peaks = _filter_peaks(layer, weight) if peaks is None else peaks
            new_scale, new_shift = scale * step[0], shift * step[0] + step[1]
            if not fits(peaks, new_scale, new_shift, layer.dtype):
                break
            scale, shift = new_scale, new_shift
            note_fusion(layer, reader, "batch_norm" if is_norm else "affine")
            aliasing.replace(reader, tip)
        if {"batch_norm", "affine"} & set(layer.fused_operations):
            wide = torch.promote_types(weight.dtype, torch.float32)
            filters = _by_filter(layer, weight).to(wide)
            factors = scale.to(weight.device, wide).view(*filters.shape[:2], 1, 1)
            folded = _from_filters(layer, filters * factors, weight.shape)
            layer.set_weights(folded, shift := shift.to(weight.device, wide))
            if "batch_norm" in layer.fused_operations and "add" in map(operation, node.users):
                node.meta["weights"] = folded, shift  # unrounded, for `merge_branches`


def _as_affine(part: TracedPart, node: fx.Node, reader: fx.Node, axis: int) -> Affine | None:
    name = operation(reader)
    if name == "batch_norm":
        reads_channels = axis == 1 and reader.args[:1] == (node,) and not node.meta["is_squeezed"]
        return batch_norm_affine(part, reader) if reads_channels else None
    if len(reader.args) != 2 or reader.kwargs:
        return None
    is_first = reader.args[0] is node
    other = _per_channel(part, reader.args[1 if is_first else 0], node, axis)
    if other is None or (is_in_place(reader) and not is_first):
        return None
    if name in ("div", "truediv", "true_divide"):
        return (1 / other, 0.0) if is_first else None
    subtraction = (1.0, -other) if is_first else (-1.0, other)
    return {"mul": (other, 0.0), "add": (1.0, other), "sub": subtraction}.get(name)


def batch_norm_affine(part: TracedPart, node: fx.Node) -> Affine | None:
    vectors = {"running_mean": None, "running_var": None, "weight": None, "bias": None}
    call = arguments(node, input=None, **vectors, training=False, momentum=0.1, eps=1e-5)
    if call is None or call["training"] is not False or isinstance(call["eps"], fx.Node):
        return None
    mean, variance, gamma, beta = found = [constant(part, call[name]) for name in vectors]
    if mean is None or variance is None:
        return None
    if any(
        value is None and call[name] is not None for name, value in zip(vectors, found, strict=True)
    ):
        return None
    scale = (1.0 if gamma is None else _wide(gamma)) / (_wide(variance) + call["eps"]).sqrt()
    return scale, (0.0 if beta is None else _wide(beta)) - _wide(mean) * scale


def _per_channel(part: TracedPart, value: Any, node: fx.Node, axis: int) -> Tensor | None:
    if type(value) in (int, float):
        return torch.tensor(value, dtype=torch.float64)
    tensor, out = constant(part, value), example(node)
    if tensor is None or out is None:
        return None
    if node.meta["is_squeezed"] and tensor.dim() > out.dim() - axis:
        return None  # at a lower rank, broadcasting would add dimensions
    shape = (1,) * (out.dim() - tensor.dim()) + tensor.shape
    return _wide(tensor).flatten() if tensor.numel() == shape[axis] else None


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def fits(peaks: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype) -> bool:
    """The folded weights must neither overflow nor all sink into the subnormal numbers."""
    limits = torch.finfo(dtype)
    largest = float((peaks * scale.abs()).max())
    too_small = 0 < largest < 4 * limits.tiny
    return largest <= limits.max and float(shift.abs().max()) <= limits.max and not too_small


def _filter_peaks(layer: CompiledLayer, weight: Tensor) -> Tensor:
    return _wide(_by_filter(layer, weight).abs().amax((2, 3)).flatten())


def _by_filter(layer: CompiledLayer, weight: Tensor) -> Tensor:
    """(groups, filters, channels, taps). Transposed convolutions store channels before filters."""
    if isinstance(layer, PlainConvolution) and "transpose" in layer.form:
        return weight.flatten(2).unflatten(0, (layer.options["groups"], -1)).transpose(1, 2)
    return weight.reshape(1, *weight.shape[:2], -1)


def _from_filters(layer: CompiledLayer, filters: Tensor, shape: torch.Size) -> Tensor:
    return (filters.transpose(1, 2) if "transpose" in layer.form else filters).reshape(shape)
