"""Recognises a channel shuffle that is spelt as view, transpose, contiguous and view."""

from typing import Any

import torch
from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.ambiguous_layouts import NEVER_LAST, TRIED
from sparsify.passes.any_layout import FREE
from sparsify.passes.context import Context
from sparsify.passes.nodes import example, same_shape_and_dtype
from sparsify.passes.views import permutation
from sparsify.runtime.operations import is_shape_query, operation
from sparsify.runtime.part import TracedPart


def find_shuffles(part: TracedPart, context: Context) -> None:
    aliasing = Aliasing(part)
    for turn in list(part.graph.nodes):
        if permutation(turn) != (0, 2, 1, 3, 4):
            continue
        chain = [turn.all_input_nodes[0], turn, *list(turn.users)[:1]]
        if operation(chain[-1]) == "contiguous" and not chain[-1].kwargs:
            chain += list(chain[-1].users)[:1]
        split, last = chain[0], chain[-1]
        if any(len(node.users) != 1 for node in chain[:-1]) or not _is_shuffle(split, last):
            continue
        x = split.all_input_nodes[0]
        if aliasing.is_written(x, after=split, before=last):
            continue
        with part.graph.inserting_before(last):
            shuffle = part.graph.call_function(torch.channel_shuffle, (x, _sizes(split)[1]))
        shuffle.meta = {**last.meta, FREE: True, NEVER_LAST: True, TRIED: True}
        aliasing.replace(last, shuffle)
        for node in reversed(chain[:-1]):
            _erase(node)


def _is_shuffle(split: fx.Node, last: fx.Node) -> bool:
    """At every size, and into new contiguous memory."""
    before, after = _sizes(split), _sizes(last)
    if (len(before), len(after)) != (5, 4) or type(before[1]) is not int or before[1] < 2:
        return False
    x, out, groups = split.all_input_nodes[0], example(last), example(split)
    if out is None or groups is None or not same_shape_and_dtype(x, last) or groups.shape[2] < 2:
        return False
    if not out.is_contiguous() or not out.is_floating_point() or x.meta.get("is_squeezed"):
        return False
    return all(
        [_axis_asked(size, x) for size in (sizes[0], *sizes[-2:])] == [0, 2, 3]
        for sizes in (before, after)
    )


def _sizes(node: fx.Node) -> tuple[Any, ...]:
    if operation(node) not in ("view", "reshape") or node.kwargs:
        return ()
    sizes: Any = node.args[1:]
    return tuple(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes)


def _axis_asked(size: Any, x: fx.Node) -> int | None:
    if not isinstance(size, fx.Node) or len(size.args) != 2 or type(size.args[1]) is not int:
        return None
    query = size.all_input_nodes[0] if operation(size) == "getitem" else size
    is_size = operation(query) in ("size", "getattr") and is_shape_query(query)
    return size.args[1] % 4 if is_size and query.args[0] is x else None


def _erase(node: fx.Node) -> None:
    """With the sizes that only it needed."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for value in inputs:
        if value.meta.get("from_shapes") and not value.users and not value._erased:
            _erase(value)
