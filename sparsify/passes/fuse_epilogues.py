"""Moves a residual add, and then an activation, into the layer whose output they read.

A permute may lie between. The addend is then permuted the other way, which is only a view.
"""

from torch import fx

from sparsify.ir.activations import Activation
from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.nodes import (
    TRANSPOSITION,
    arguments,
    example,
    layer_of,
    note_fusion,
    same_shape_and_dtype,
    same_strides,
)
from sparsify.passes.strides import FOLLOWS_RESIDUAL, TURNED_RESIDUAL, Order, Strides
from sparsify.passes.views import TO_IMAGES, Permutation, inverse, permutation
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import is_in_place, operation
from sparsify.runtime.part import TracedPart

_WITHOUT_PARAMETERS = ("relu", "silu", "hardswish", "hardsigmoid", "sigmoid", "tanh")


def fuse_epilogues(part: TracedPart, context: Context) -> None:
    aliasing = Aliasing(part)
    strides = Strides(part, aliasing)
    for reader in list(part.graph.nodes):
        is_add = operation(reader) == "add" and len(reader.args) == 2 and not reader.kwargs
        activation = as_activation(reader)
        for tip in reader.all_input_nodes if is_add or activation else ():
            is_moved = permutation(tip)
            node = tip.all_input_nodes[0] if is_moved else tip
            layer = layer_of(part, node)
            if not isinstance(layer, FusedLayer) or layer.activation:
                continue
            if aliasing.sole_reader(tip) != reader or not same_shape_and_dtype(tip, reader):
                continue
            if is_moved and aliasing.sole_reader(node) != tip:
                continue
            if activation:
                layer.activation = activation
            elif layer.has_residual or not _take_residual(
                layer, node, tip, reader, aliasing, strides
            ):
                continue
            note_fusion(layer, reader, activation.name if activation else "residual")
            strides.replace(reader, tip)
            aliasing.replace(reader, tip)
            break


def _take_residual(
    layer: FusedLayer,
    node: fx.Node,
    tip: fx.Node,
    add: fx.Node,
    aliasing: Aliasing,
    strides: Strides,
) -> bool:
    """`tip` is the operand of `add`: the layer's `node`, or its permute."""
    if (split := node.meta.get(TRANSPOSITION)) and (split.stride != (1, 1) or any(split.crop)):
        return False  # its pixels are in their places only after the layer
    is_first = add.args[0] is tip
    residual, x = add.args[1 if is_first else 0], node.all_input_nodes[0]
    if not isinstance(residual, fx.Node) or residual is tip or not residual.meta["on_device"]:
        return False
    order = None if tip is node else permutation(tip)
    if not same_shape_and_dtype(tip, residual) or (order and residual.meta["is_squeezed"]):
        return False
    # The layer will run where the add is, so its input must last until then.
    if max(len(node.users), len(tip.users)) > 1 or aliasing.is_written(x, after=node, before=add):
        return False
    is_told = False
    if not is_first:
        if is_in_place(add) and not aliasing.may_skip_write(add):
            return False
        # A sum takes the strides of its first operand, so those must be known or not matter.
        is_told = _tells_strides(layer, order, add, strides)
        if not (is_told or (strides.is_unseen(add) and residual.meta["from_values"])):
            return False
        node.meta[FOLLOWS_RESIDUAL] = True
    if order:
        residual = _turned(residual, inverse(order), add, aliasing)
        residual.meta[TURNED_RESIDUAL] = is_told
    for moved in dict.fromkeys((node, tip)):
        aliasing.move_before(moved, add)
    tip.meta["example"] = example(add)
    node.args = (x, residual)
    layer.has_residual = True
    return True


def _tells_strides(
    layer: FusedLayer, order: Permutation | None, add: fx.Node, strides: Strides
) -> bool:
    """Whether `hide_layouts` could give the layer's result the strides of this sum."""
    first, known = add.all_input_nodes[0], strides.order(add)
    if known is Order.UNKNOWN or not (
        same_strides(first, add) or strides.order(first) is Order.SLICED
    ):
        return False
    if order:
        return order == TO_IMAGES and layer.form == "linear"
    return layer.form == "conv2d" or known is Order.CONTIGUOUS


def _turned(value: fx.Node, order: Permutation, add: fx.Node, aliasing: Aliasing) -> fx.Node:
    with add.graph.inserting_before(add):
        view = add.graph.call_method("permute", (value, *order))
    like = {key: value.meta[key] for key in ("on_device", "from_values", "is_squeezed")}
    view.meta = {**like, "module": add.meta["module"], "from_shapes": False, "writes_all": False}
    view.meta["example"] = value.meta["example"].permute(order)
    aliasing.add_view(view, value, add)
    return view


def as_activation(node: fx.Node) -> Activation | None:
    name = operation(node)
    if len(node.all_input_nodes) != 1:
        return None
    if name in _WITHOUT_PARAMETERS and arguments(node, input=None, inplace=False):
        return Activation(name)
    if name == "relu6":
        return Activation("hardtanh", 0.0, 6.0)
    if name == "hardtanh":
        call = arguments(node, input=None, min_val=-1.0, max_val=1.0, inplace=False)
        return Activation(name, float(call["min_val"]), float(call["max_val"])) if call else None
    if name == "leaky_relu":
        call = arguments(node, input=None, negative_slope=0.01, inplace=False)
        return Activation(name, float(call["negative_slope"])) if call else None
    if name == "gelu" and (call := arguments(node, input=None, approximate="none")):
        return Activation("gelu_tanh" if call["approximate"] == "tanh" else "gelu")
    return None
