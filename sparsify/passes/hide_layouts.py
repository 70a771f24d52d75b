"""Frees layers to write any layout and a narrower dtype, without either showing outside.

A value is *free* if it comes from a layer through operations that give the same numbers for any
strides. Wherever anything else reads a free value, it first gets the source model's strides and
dtype back. Those strides depend on the caller's: torch's convolutions answer channels-last input
in channels-last. So each free value lists the tensors whose layouts decide its own.
"""

from typing import Any

import torch
from torch import Tensor, fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.context import Context
from sparsify.passes.nodes import example, region_of
from sparsify.runtime.functions import is_channels_last, restore
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.module import CompiledModule
from sparsify.runtime.operations import (
    ELEMENTWISE,
    JOINS,
    POOLING,
    is_in_place,
    is_shape_query,
    operation,
)

FREE = "free"  # the key in a node's meta
# The source's value is channels-last if all of these are; None if it never is.
Deciders = frozenset[fx.Node] | None
# These overflow or underflow too readily to inherit a layer's narrow dtype.
_NEED_RANGE = frozenset(
    ("div", "truediv", "true_divide", "pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "log")
)
_FOLLOW_THEIR_INPUT = POOLING | {"batch_norm", "interpolate", "pad", "mean"}


def hide_layouts(part: CompiledModule, context: Context) -> None:
    aliasing = Aliasing(part)
    free: dict[fx.Node, Deciders] = {}
    flags: dict[fx.Node, fx.Node] = {}
    nodes = list(part.graph.nodes)
    flexible: set[fx.Node] = set()
    from_layers: set[fx.Node] = set()
    for node in nodes:
        is_safe = not is_in_place(node) or aliasing.may_skip_write(node)
        if is_safe and _takes_any_layout(part, node, context, from_layers):
            flexible.add(node)
            if node.op == "call_module" or not from_layers.isdisjoint(node.all_input_nodes):
                from_layers.add(node)
    for node in nodes:
        is_layer = isinstance(region_of(part, node), FusedLayer)
        if not is_layer and not (node in flexible and any(n in free for n in node.all_input_nodes)):
            continue
        deciders = _deciders(part, node, free)
        strict = [user for user in node.users if user not in flexible and not is_shape_query(user)]
        # Two copies of a value would drift apart at the next write, so then there is only one.
        is_shared = bool(strict) and aliasing.is_written(node, after=node)
        readers = list(node.users) if is_shared else strict
        node.meta[FREE] = True
        if not is_shared:
            free[node] = deciders
        if readers:
            _insert_restore(node, deciders, readers, flags, context.dtype is not None)


def _takes_any_layout(
    part: CompiledModule, node: fx.Node, context: Context, from_layers: set[fx.Node]
) -> bool:
    if isinstance(region_of(part, node), FusedLayer):
        return True
    name, out = operation(node), example(node)
    if out is None or not out.is_floating_point() or node.meta["writes_all"]:
        return False
    if name in ELEMENTWISE:
        is_arithmetic = name in ("add", "sub", "mul")
        keeps_range = len(node.all_input_nodes) > 1 if is_arithmetic else name not in _NEED_RANGE
        # Led by a caller's tensor, the result may have any strides at all; torch knows which.
        return (
            _leader(node) in from_layers
            and _is_standard(out)
            and (keeps_range or not context.dtype)
        )
    if out.dim() != 4 or not _is_standard(out) or "dtype" in node.kwargs:
        return False
    if name == "pad":
        return bool(node.kwargs.get("mode", (*node.args[2:], "constant")[0]) == "constant")
    if name == "prelu":
        return context.dtype is None
    if name in ("max", "min"):
        return len(node.all_input_nodes) == 2 and _leader(node) is node.args[0] in from_layers
    if name == "interpolate":
        return context.dtype is None and not node.kwargs.get("antialias")
    if name == "batch_norm":
        # Its own parameters may be wider than its input only if they are fp32.
        return context.dtype is None or out.dtype == torch.float32
    if name == "mean":
        return tuple(out.shape[2:]) == (1, 1)
    is_list = bool(node.args) and isinstance(node.args[0], list | tuple)
    return name in _FOLLOW_THEIR_INPUT or (name in JOINS and is_list)


def _deciders(part: CompiledModule, node: fx.Node, free: dict[fx.Node, Deciders]) -> Deciders:
    def of(value: Any) -> Deciders:
        return free.get(value, frozenset([value]))

    layer, out = region_of(part, node), example(node)
    assert out is not None
    deciders: Deciders
    if layer is not None and layer.form != "conv2d":
        return None
    if layer is not None and node.meta.get("follows_residual"):
        deciders = of(node.args[1])
    elif layer is not None:
        deciders = frozenset() if node.meta["channels_last"] else of(node.args[0])
    elif operation(node) in JOINS:
        each = [of(value) for value in node.all_input_nodes if example(value) is not None]
        deciders = None if None in each else frozenset().union(*each)  # type: ignore[arg-type]
    else:
        deciders = of(_leader(node) if operation(node) in ELEMENTWISE else node.all_input_nodes[0])
    # Where the example shows that torch does not follow the rule, the example is right.
    expects_last = deciders is not None and all(_is_last(example(value)) for value in deciders)
    if out.dim() == 4 and out.is_contiguous() and expects_last and not _is_last(out):
        return None  # one pixel or one channel, where only the strides themselves tell
    if out.is_contiguous() == _is_dense_last(out) or expects_last == _is_dense_last(out):
        return deciders
    return None if out.is_contiguous() else frozenset()


def _leader(node: fx.Node) -> fx.Node | None:
    """An elementwise result is laid out like the first operand that is not broadcast."""
    out = example(node)
    for value in node.all_input_nodes:
        operand = example(value)
        if operand is not None and out is not None and operand.shape == out.shape:
            return value
    return None


def _insert_restore(
    node: fx.Node,
    deciders: Deciders,
    readers: list[fx.Node],
    flags: dict[fx.Node, fx.Node],
    casts: bool,
) -> None:
    graph, out = node.graph, example(node)
    assert out is not None
    for value in sorted(deciders or ()):
        if value not in flags:
            # Asked at once, so that the tensor itself need not be kept.
            anchor = graph.find_nodes(op="placeholder")[-1] if value.op == "placeholder" else value
            with graph.inserting_after(anchor):
                flags[value] = graph.call_function(is_channels_last, (value,))
            flags[value].meta.update(from_shapes=True)
    conditions = [False] if deciders is None else [flags[value] for value in sorted(deciders)]
    with graph.inserting_after(node):
        restored = graph.call_function(restore, (node, conditions, out.dtype if casts else None))
    restored.meta.update(example=out, on_device=node.meta["on_device"], module=node.meta["module"])
    for reader in readers:
        reader.replace_input_with(node, restored)


def _is_last(tensor: Tensor | None) -> bool:
    return tensor is not None and is_channels_last(tensor)


def _is_dense_last(tensor: Tensor) -> bool:
    images = tensor.unsqueeze(0) if tensor.dim() == 3 else tensor
    return images.dim() == 4 and images.is_contiguous(memory_format=torch.channels_last)


def _is_standard(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.is_contiguous() or _is_dense_last(tensor))
