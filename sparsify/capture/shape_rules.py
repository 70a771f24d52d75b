"""Finds an operation's shape at any size, by running it on tensors that have no elements."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.runtime.memo import on_host, with_rows
from sparsify.runtime.operations import (
    ELEMENTWISE,
    JOINS,
    KEEP_SHAPE,
    LAYER_OPERATIONS,
    POOLING,
    is_in_place,
    operation,
)

# Runs a function or a method by name, or adds it to a graph.
Call = Callable[[Any, Any, Any], Any]
# Given a node, a blank for each of its operands and a `Call`: a blank for its result.
Rule = Callable[[fx.Node, Callable[[fx.Node], Any], Call], Any]

_SHAPES_ONLY = {"view": "reshape", "view_as": "reshape_as"}  # blanks have other strides
# Where one of these gives no rows for no rows, it has as many as its operands.
_ROW_BY_ROW = (
    ELEMENTWISE
    | JOINS
    | LAYER_OPERATIONS
    | POOLING
    | {"interpolate", "bmm", "scaled_dot_product_attention", "mean", "sum", "amax", "var"}
)


def example_of(node: Any) -> Tensor | None:
    return node.meta.get("example") if isinstance(node, fx.Node) else None


def blank_dtype(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_floating_point() else like.dtype


def rules_for(node: fx.Node) -> list[Rule]:
    """To try in order. torch's own rules would import its compiler, which takes some 170 MB."""
    if _keeps_shape(node):
        return [of_its_input]
    is_by_rows = operation(node) in _ROW_BY_ROW and example_of(node) is not None
    return [_without_rows, _by_torch] if is_by_rows else [_by_torch]


def _keeps_shape(node: fx.Node) -> bool:
    name, operands = operation(node), node.all_input_nodes
    tensors = [value for value in operands if example_of(value) is not None]
    is_unary = name in ELEMENTWISE and (len(tensors) == 1 or is_in_place(node))
    if not (is_unary or name in KEEP_SHAPE) or not tensors or tensors[0] is not operands[0]:
        return False
    before, after = tensors[0].meta["example"], example_of(node)
    return after is not None and blank_dtype(before) == blank_dtype(after)


def of_its_input(node: fx.Node, blank_for: Callable[[fx.Node], Any], call: Call) -> Any:
    return blank_for(node.all_input_nodes[0])


def _without_rows(node: fx.Node, blank_for: Callable[[fx.Node], Any], call: Call) -> Any:
    rank, batches = node.meta["example"].dim(), list[Any]()
    has_weights = operation(node) in LAYER_OPERATIONS - {"matmul"}

    def emptied(value: fx.Node) -> Any:
        if (like := example_of(value)) is None:
            return blank_for(value)
        if is_batch := like.dim() >= rank and not (has_weights and batches):
            batches.append(blank_for(value))
        return call(on_host, (blank_for(value), is_batch), {})

    result = call(node.target, *fx.map_arg((node.args, node.kwargs), emptied))
    return call(with_rows, (result, *batches), {})


def _by_torch(node: fx.Node, blank_for: Callable[[fx.Node], Any], call: Call) -> Any:
    target = _SHAPES_ONLY.get(node.target, node.target) if node.op == "call_method" else node.target  # type: ignore[arg-type]
    return call(target, *fx.map_arg((node.args, node.kwargs), blank_for))
