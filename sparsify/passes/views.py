"""Recognises the views that the passes can see through."""

from typing import Any

import torch
from torch import fx

from sparsify.passes.nodes import arguments, example, integers
from sparsify.runtime.operations import is_in_place, operation

Permutation = tuple[int, ...]
TO_ROWS, TO_IMAGES = (0, 2, 3, 1), (0, 3, 1, 2)
SPLITS = frozenset(("chunk", "split", "split_with_sizes", "tensor_split"))
_ALL = slice(None)


def base_of(node: fx.Node) -> fx.Node | None:
    """What `node` is a view of, if it takes the same elements whatever the strides are."""
    name, base = operation(node), node.args[0] if node.args else None
    if not isinstance(base, fx.Node) or is_in_place(node) or base.meta.get("is_squeezed"):
        return None
    if (x := example(base)) is None:
        is_piece = name == "getitem" and operation(base) in SPLITS and type(node.args[1]) is int
        return base if is_piece and base_of(base) else None
    if not all(value is base or value.meta.get("from_shapes") for value in node.all_input_nodes):
        return None
    if name == "getitem":
        return base if is_basic_index(node.args[1]) else None
    if name == "flatten":  # of the pixels alone, which no layout has to copy for
        call = arguments(node, input=None, start_dim=0, end_dim=-1)
        return base if call and x.dim() == 4 and call["start_dim"] in (2, -2) else None
    return base if name in SPLITS or name in ("narrow", "contiguous") or permutation(node) else None


def permutation(node: Any) -> Permutation | None:
    """The order in which `node` lists its input's axes, if that is all that it does."""
    x = example(node.args[0]) if isinstance(node, fx.Node) and node.args else None
    if x is None or x.dim() < 2 or is_in_place(node) or node.meta.get("is_squeezed"):
        return None
    name, (_, *rest) = operation(node), node.args
    if name not in ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis"):
        return None
    if len(node.all_input_nodes) > 1:
        return None
    # Each axis is told by its length.
    marked = torch.empty(tuple(range(x.dim())), device="meta")
    function = getattr(torch.Tensor, name) if node.op == "call_method" else node.target
    return tuple(function(marked, *rest, **node.kwargs).shape)


def inverse(order: Permutation) -> Permutation:
    return tuple(map(order.index, range(len(order))))


def slices_channels(node: fx.Node) -> bool:
    """Whether `node` is a run of an image's channels, or several such runs."""
    name, base = operation(node), base_of(node)
    if base is None:
        return False
    if (x := example(base)) is None:
        return slices_channels(base)
    if x.dim() != 4:
        return False
    if name == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else ()
        is_run = len(index) > 1 and isinstance(index[1], slice) and index[1].step in (None, 1)
        return is_run and index[0] == _ALL and all(item in (_ALL, ...) for item in index[2:])
    if name not in SPLITS and name != "narrow":
        return False
    at = 1 if name == "narrow" else 2
    axis = node.kwargs.get("dim", node.args[at] if len(node.args) > at else 0)
    return integers(axis, 1) in ((1,), (-3,))


def is_basic_index(index: Any) -> bool:
    if isinstance(index, tuple):
        return all(is_basic_index(item) for item in index)
    if isinstance(index, slice):
        return is_basic_index((index.start, index.stop, index.step))
    return (
        bool(index.meta.get("from_shapes"))
        if isinstance(index, fx.Node)
        else not isinstance(index, list)
    )
