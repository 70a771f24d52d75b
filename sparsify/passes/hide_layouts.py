"""Frees layers to write any layout and a narrower dtype, without either showing outside.

A value is *free* if it comes from a layer through operations that give the same numbers for any
strides. Wherever anything else reads a free value, it first gets the source model's strides and
dtype back. Those strides depend on the caller's: torch's convolutions answer channels-last input
in channels-last. So each free value lists the conditions under which it is channels-last.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.ambiguous_layouts import NEEDS_PIXELS, NEVER_LAST, changes_size, least_size
from sparsify.passes.context import Context
from sparsify.passes.nodes import example, layer_of
from sparsify.runtime.functions import is_channels_last, reaches, restore
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import (
    ELEMENTWISE,
    JOINS,
    POOLING,
    is_in_place,
    is_shape_query,
    operation,
)
from sparsify.runtime.part import TracedPart

FREE = "free"  # the key in a node's meta
# These overflow or underflow too readily to inherit a layer's narrow dtype.
_NEED_RANGE = frozenset(
    ("div", "truediv", "true_divide", "pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "log")
)
_FOLLOW_THEIR_INPUT = POOLING | {"batch_norm", "interpolate", "pad", "mean"}


class _Condition(NamedTuple):
    """That `tensor` is channels-last or, with a `size`, that it `reaches` that."""

    tensor: fx.Node
    size: tuple[int, ...] = ()

    @property
    def holds_in_example(self) -> bool:
        x = example(self.tensor)
        return x is not None and (reaches(x, *self.size) if self.size else is_channels_last(x))


# The source's value is channels-last if all of these hold; None if it never is.
Deciders = frozenset[_Condition] | None
_Descent = tuple[fx.Node, tuple[fx.Node, ...]]  # a tensor that is not free, and what resized it


def hide_layouts(part: TracedPart, context: Context) -> None:
    aliasing = Aliasing(part)
    free: dict[fx.Node, Deciders] = {}
    descents: dict[fx.Node, _Descent] = {}
    flags: dict[_Condition, fx.Node] = {}
    least = functools.cache(functools.partial(least_size, part))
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
        is_layer = isinstance(layer_of(part, node), FusedLayer)
        if not is_layer and not (node in flexible and any(n in free for n in node.all_input_nodes)):
            continue
        main = _leader(node) if operation(node) in ELEMENTWISE else node.all_input_nodes[0]
        assert main is not None
        origin, path = descents[main] if main in free else (main, ())
        descents[node] = origin, path = origin, (*path, node) if changes_size(part, node) else path
        deciders = None if node.meta.get(NEVER_LAST) else _inherited(part, node, main, free)
        if deciders is not None and node.meta.get(NEEDS_PIXELS):
            deciders = _with_size(deciders, origin, least(path))
        deciders = _as_in_example(node, deciders)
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
    part: TracedPart, node: fx.Node, context: Context, from_layers: set[fx.Node]
) -> bool:
    if isinstance(layer_of(part, node), FusedLayer):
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


def _inherited(
    part: TracedPart, node: fx.Node, main: fx.Node, free: dict[fx.Node, Deciders]
) -> Deciders:
    def of(value: Any) -> Deciders:
        return free.get(value, frozenset([_Condition(value)]))

    if (layer := layer_of(part, node)) is not None:
        if layer.form != "conv2d":
            return None
        if node.meta.get("follows_residual"):
            return of(node.args[1])
        return frozenset() if node.meta["channels_last"] else of(main)
    if operation(node) in JOINS:
        each = [of(value) for value in node.all_input_nodes if example(value) is not None]
        return None if None in each else frozenset().union(*each)  # type: ignore[arg-type]
    return of(main)


def _with_size(
    deciders: frozenset[_Condition], tensor: fx.Node, size: tuple[int, ...] | None
) -> Deciders:
    if size is None:
        return None
    earlier = {c for c in deciders if c.tensor is tensor and c.size}
    largest = tuple(map(max, zip(size, *(c.size for c in earlier), strict=True)))
    return deciders - earlier | {_Condition(tensor, largest)}


def _as_in_example(node: fx.Node, deciders: Deciders) -> Deciders:
    """Where the example shows that torch does not follow the rule, the example is right."""
    out = example(node)
    assert out is not None
    expects_last = deciders is not None and all(c.holds_in_example for c in deciders)
    if out.dim() == 4 and out.is_contiguous() and expects_last and not is_channels_last(out):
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
    flags: dict[_Condition, fx.Node],
    casts: bool,
) -> None:
    graph, out = node.graph, example(node)
    assert out is not None
    if out.shape[2:] == (1, 1) and all(operation(reader) == "flatten" for reader in readers):
        deciders = deciders and frozenset(c for c in deciders if not c.size)
    for condition in sorted(set(deciders or ()) - flags.keys()):
        # Asked at once, so that the tensor itself need not be kept.
        value, size = condition
        anchor = graph.find_nodes(op="placeholder")[-1] if value.op == "placeholder" else value
        with graph.inserting_after(anchor):
            flag = graph.call_function(reaches if size else is_channels_last, (value, *size))
        flag.meta.update(from_shapes=True)
        flags[condition] = flag
    conditions = [False] if deciders is None else [flags[value] for value in sorted(deciders)]
    with graph.inserting_after(node):
        restored = graph.call_function(restore, (node, conditions, out.dtype if casts else None))
    restored.meta.update(example=out, on_device=node.meta["on_device"], module=node.meta["module"])
    for reader in readers:
        reader.replace_input_with(node, restored)


def _is_dense_last(tensor: Tensor) -> bool:
    images = tensor.unsqueeze(0) if tensor.dim() == 3 else tensor
    return images.dim() == 4 and images.is_contiguous(memory_format=torch.channels_last)


def _is_standard(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.is_contiguous() or _is_dense_last(tensor))
