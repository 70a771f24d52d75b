"""Moves a residual add, and then an activation, into the layer whose output they read."""

from torch import fx

from sparsify.ir.activations import Activation
from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.nodes import arguments, example, layer_of, note_fusion, same_shape_and_dtype
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import is_in_place, operation
from sparsify.runtime.part import TracedPart

_WITHOUT_PARAMETERS = ("relu", "silu", "hardswish", "hardsigmoid", "sigmoid", "tanh")


def fuse_epilogues(part: TracedPart, context: Context) -> None:
    aliasing = Aliasing(part)
    for reader in list(part.graph.nodes):
        is_add = operation(reader) == "add" and len(reader.args) == 2 and not reader.kwargs
        activation = as_activation(reader)
        for node in reader.all_input_nodes if is_add or activation else ():
            layer = layer_of(part, node)
            if not isinstance(layer, FusedLayer) or layer.activation:
                continue
            if aliasing.sole_reader(node) != reader or not same_shape_and_dtype(node, reader):
                continue
            if activation:
                layer.activation = activation
                note_fusion(layer, reader, activation.name)
                aliasing.replace(reader, node)
                break
            if not layer.has_residual and _take_residual(part, layer, node, reader, aliasing):
                break


def _take_residual(
    part: TracedPart, layer: FusedLayer, node: fx.Node, add: fx.Node, aliasing: Aliasing
) -> bool:
    is_first = add.args[0] is node
    residual, x = add.args[1 if is_first else 0], node.all_input_nodes[0]
    if not isinstance(residual, fx.Node) or residual is node or not residual.meta["on_device"]:
        return False
    if not same_shape_and_dtype(node, residual):
        return False
    # The layer will run where the add is, so its input must last until then.
    if len(node.users) > 1 or aliasing.is_written(x, after=node, before=add):
        return False
    if not is_first:
        if is_in_place(add) and not aliasing.may_skip_write(add):
            return False
        # A sum takes the strides of its first operand, and only a layer's are known.
        ours, theirs = example(node), example(add)
        if not isinstance(layer_of(part, residual), FusedLayer):
            return False
        if ours is None or theirs is None or ours.stride() != theirs.stride():
            return False
        node.meta["follows_residual"] = True
    aliasing.move_before(node, add)
    node.args = (x, residual)
    layer.has_residual = True
    note_fusion(layer, add, "residual")
    aliasing.replace(add, node)
    return True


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
