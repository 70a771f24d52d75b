"""Proves that a graph treats each sample of a batch by itself. What it does not know, it denies.

It reads only the operations and the inputs' ranks, so the proof holds at any size, and for a graph
that came from a file.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from sparsify.runtime.layers import FusedLayer, Region
from sparsify.runtime.operations import ELEMENTWISE, JOINS, POOLING, is_in_place, operation


class _Samples(NamedTuple):
    """A tensor whose entry i along the first axis follows from the inputs' entries i alone."""

    rank: int
    memory: fx.Node  # the node whose result it may be a view of


class _Shape(NamedTuple):
    rank: int


class _Plain(enum.Enum):
    BATCH_SIZE = enum.auto()
    FIXED = enum.auto()  # a Python value that is the same for any batch size


_Value = _Samples | _Shape | _Plain | Tensor
_ARITHMETIC = frozenset(("add", "sub", "mul", "floordiv", "truediv", "mod", "getitem"))
_CHECKS = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "assume"))
_ON_IMAGES = POOLING | {"interpolate", "group_norm", "pixel_shuffle", "pixel_unshuffle"}
_REDUCTIONS = frozenset(("mean", "sum", "amax", "amin"))
_SAME_VALUES = frozenset(("restore", "contiguous", "detach", "float", "half", "bfloat16"))


def keeps_samples_apart(part: fx.GraphModule, input_ranks: Sequence[int]) -> bool:
    """Whether the outputs for some pieces of a batch, joined, are the outputs for the batch."""
    inputs = part.graph.find_nodes(op="placeholder")
    values: dict[fx.Node, _Value] = {
        node: _Samples(rank, node) for node, rank in zip(inputs, input_ranks, strict=True)
    }
    if min(input_ranks, default=0) < 1:
        return False
    *body, output = (node for node in part.graph.nodes if node.op != "placeholder")
    for node in body:
        if (value := _result(part, node, values)) is None:
            return False
        values[node] = value
    returned = output.args[0] if isinstance(output.args[0], list | tuple) else output.args
    results = [values[node] for node in returned if isinstance(node, fx.Node)]
    # Joining makes new tensors, which would hide that two of them share memory.
    memories = {result.memory for result in results if isinstance(result, _Samples)}
    return 0 < len(memories - set(inputs)) == len(returned)


def _result(part: fx.GraphModule, node: fx.Node, values: dict[fx.Node, _Value]) -> _Value | None:
    if node.op == "get_attr":
        constant = getattr(part, str(node.target), None)
        return constant if isinstance(constant, Tensor) else None
    name, operands = operation(node), [values[value] for value in node.all_input_nodes]
    first = values.get(node.args[0]) if node.args and isinstance(node.args[0], fx.Node) else None
    if "out" in node.kwargs or node.kwargs.get("return_indices"):
        return None
    if name in _ARITHMETIC | _CHECKS and all(value is _Plain.FIXED for value in operands):
        return _Plain.FIXED
    if isinstance(first, _Shape):
        return _length(first.rank, node.args[1]) if name == "getitem" else None

    rank, memory = None, node
    if node.op == "call_module":
        layer = part.get_submodule(str(node.target))
        if isinstance(first, _Samples) and _takes_batch(layer, first.rank):
            rank = _broadcast_rank(operands)
    elif name in ELEMENTWISE:
        rank = _broadcast_rank(operands)
    elif name in JOINS:
        if all(isinstance(value, _Samples) for value in operands):
            rank = _broadcast_rank(operands)
        rank = rank if rank and _axes(_argument(node, 1, "dim"), rank) else None
    elif isinstance(first, _Samples):
        if (fact := _fact(node, name, first.rank)) is not None:
            return fact
        if (rank := _view_rank(node, name, first.rank, values)) is not None:
            memory = first.memory
        elif all(value is _Plain.FIXED or isinstance(value, Tensor) for value in operands[1:]):
            rank = _computed_rank(node, name, first.rank)
    if is_in_place(node):
        if not isinstance(first, _Samples):
            return None
        memory = first.memory
    return None if rank is None else _Samples(rank, memory)


def _takes_batch(layer: object, rank: int) -> bool:
    """With an axis fewer, a convolution takes the first for channels."""
    if isinstance(layer, FusedLayer):
        return rank >= 2 if layer.form == "linear" else rank == (3 if layer.form == "conv1d" else 4)
    return isinstance(layer, Region) and rank == layer.weight.dim()


def _broadcast_rank(operands: list[_Value]) -> int | None:
    """Samples must line up with samples, and a constant must be the same for each."""
    ranks = {value.rank for value in operands if isinstance(value, _Samples)}
    if len(ranks) != 1:
        return None
    (rank,) = ranks
    for value in operands:
        if isinstance(value, Tensor):
            if value.dim() > rank or (value.dim() == rank and len(value) != 1):
                return None
        elif not isinstance(value, _Samples) and value is not _Plain.FIXED:
            return None
    return rank


def _fact(node: fx.Node, name: str, rank: int) -> _Value | None:
    field = node.args[1] if name == "getattr" else name
    if field == "shape" or (name == "size" and _argument(node, 1, "dim") is None):
        return _Shape(rank)
    if name == "size":
        return _length(rank, _argument(node, 1, "dim"))
    if field in ("dim", "ndim") or (name == "is_channels_last" and rank == 4):
        return _Plain.FIXED
    return _Plain.BATCH_SIZE if name == "len" else None


def _length(rank: int, index: Any) -> _Plain | None:
    if type(index) is int:
        return _Plain.FIXED if index % rank else _Plain.BATCH_SIZE
    is_literal = isinstance(index, slice) and all(
        bound is None or type(bound) is int for bound in (index.start, index.stop, index.step)
    )
    return _Plain.FIXED if is_literal and 0 not in range(rank)[index] else None


def _view_rank(node: fx.Node, name: str, rank: int, values: dict[fx.Node, _Value]) -> int | None:
    rest: Any = node.args[1:]
    listed = rest[0] if len(rest) == 1 and isinstance(rest[0], list | tuple) else rest
    if name in _SAME_VALUES:
        return rank
    if name in ("view", "reshape") and listed:
        sizes = [values[n] if isinstance(n, fx.Node) else _Plain.FIXED for n in listed]
        if sizes[0] is _Plain.BATCH_SIZE and all(size is _Plain.FIXED for size in sizes[1:]):
            return len(sizes)
    if name == "flatten":
        ends = _axes((_argument(node, 1, "start_dim"), _argument(node, 2, "end_dim", -1)), rank)
        return rank - (ends[1] - ends[0]) if ends else None
    if name == "permute" and listed and listed[0] == 0 and _axes(listed[1:], rank):
        return rank
    return rank if name == "transpose" and len(rest) == 2 and _axes(rest, rank) else None


def _computed_rank(node: fx.Node, name: str, rank: int) -> int | None:
    if name in _REDUCTIONS:
        axes, keeps = _axes(_argument(node, 1, "dim"), rank), _argument(node, 2, "keepdim", False)
        return rank - (0 if keeps else len(axes)) if axes and type(keeps) is bool else None
    if name in ("softmax", "log_softmax"):
        is_apart = bool(_axes(_argument(node, 1, "dim"), rank))
    elif name == "layer_norm":
        shape = _argument(node, 1, "normalized_shape")
        is_apart = isinstance(shape, list | tuple) and len(shape) < rank
    elif name == "pad":
        widths = _argument(node, 1, "pad")
        is_apart = isinstance(widths, list | tuple) and len(widths) // 2 < rank
    elif name == "batch_norm":
        is_apart = _argument(node, 5, "training", False) is False
    else:
        is_apart = name in _ON_IMAGES and rank == 4
    return rank if is_apart else None


def _axes(axes: Any, rank: int) -> list[int]:
    """Counted from the front; empty unless they are literal, and leave out the first."""
    axes = axes if isinstance(axes, list | tuple) else [axes]
    spares_batch = all(type(axis) is int and axis % rank for axis in axes)
    return [axis % rank for axis in axes] if spares_batch else []


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)
