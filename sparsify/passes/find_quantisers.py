"""Finds a trained model's fake quantisers, and moves them to where 8-bit layers round."""

import torch
from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.fuse_epilogues import as_activation
from sparsify.passes.nodes import arguments, constant
from sparsify.runtime.functions import fake_quantise
from sparsify.runtime.operations import LAYER_OPERATIONS, is_shape_query, operation
from sparsify.runtime.part import TracedPart

_FOLDED = LAYER_OPERATIONS | {"batch_norm"}
# A model has no quantiser after these, since they keep their input's range.
_KEEP_RANGE = ("relu", "relu6", "hardtanh", "avg_pool2d", "adaptive_avg_pool2d", "mean")


def find_quantisers(part: TracedPart, context: Context) -> None:
    found = [node for node in part.graph.nodes if context.is_int8 and _take_over(part, node)]
    for node in found:
        for reader in list(node.users):
            users = (user for user in reader.users if not is_shape_query(user))
            if operation(reader) in _KEEP_RANGE and any(
                u.target is not fake_quantise for u in users
            ):
                found.append(_repeat_after(node, reader))
    aliasing, fused = Aliasing(part), set[fx.Node]()
    for node in found:
        x, reader = node.all_input_nodes[0], aliasing.sole_reader(node)
        if reader is None or reader in fused or aliasing.sole_reader(x) != node:
            continue
        # A layer takes these on before it rounds.
        is_epilogue = operation(reader) in ("batch_norm", "add") or as_activation(reader)
        if is_epilogue and operation(x) in _FOLDED | {"add"} and not aliasing.is_outside(x):
            fused.add(reader)
            aliasing.replace(node, x)


def _take_over(part: TracedPart, node: fx.Node) -> bool:
    names = ("input", "scale", "zero_point", "quant_min", "quant_max")
    call = arguments(node, **dict.fromkeys(names))
    if operation(node) != "fake_quantize_per_tensor_affine" or call is None:
        return False
    held = {name: constant(part, call[name]) for name in names[1:]}
    numbers = [call[name] if x is None else x.item() for name, x in held.items()]
    if any(isinstance(number, fx.Node) for number in numbers):
        return False
    scale, zero_point, least, most = float(numbers[0]), *map(round, numbers[1:])
    if most - least > 255 or not 0 < scale < torch.inf or not least <= zero_point <= most:
        return False
    node.target, node.kwargs = fake_quantise, {}
    node.args = call["input"], scale, least - zero_point, most - zero_point
    return True


def _repeat_after(quantiser: fx.Node, node: fx.Node) -> fx.Node:
    _, scale, least, most = quantiser.args
    if operation(node) in ("relu", "relu6"):
        least = 0
    readers = list(node.users)
    with node.graph.inserting_after(node):
        again = node.graph.call_function(fake_quantise, (node, scale, least, most))
    again.meta = dict(node.meta)
    for reader in readers:
        reader.replace_input_with(node, again)
    return again
