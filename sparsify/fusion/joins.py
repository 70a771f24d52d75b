"""Finds the operands of a concatenation that could be written straight into it."""

from collections.abc import Callable, Iterator

from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.hide_layouts import FREE
from sparsify.passes.nodes import arguments, example
from sparsify.runtime.operations import JOINS, is_shape_query, operation
from sparsify.runtime.part import TracedPart
from sparsify.runtime.partition import CAPTURABLE, between
from sparsify.runtime.program import Join


def joined(node: fx.Node) -> list[fx.Node]:
    """What `node` concatenates along the channels of images, if anything."""
    call = arguments(node, tensors=None, dim=0) if operation(node) in JOINS else None
    if call is None or call["dim"] != 1 or not isinstance(call["tensors"], list | tuple):
        return []
    return list(call["tensors"])


def find_joins(part: TracedPart, can_write: Callable[[fx.Node], bool]) -> Iterator[Join]:
    aliasing = Aliasing(part)
    for node in part.graph.nodes:
        operands = joined(node) if node.meta.get(FREE) else []
        values = [example(operand) for operand in operands]
        widths = tuple(value.shape[1] for value in values if value is not None and value.dim() == 4)
        if len(widths) < len(operands) or any(width % 4 or not width for width in widths):
            continue
        in_place = tuple(
            index
            for index, operand in enumerate(operands)
            if operands.count(operand) == 1
            and can_write(operand)
            and _may_share(operand, node, aliasing)
        )
        if in_place:
            yield Join(node, tuple(operands), widths, in_place)


def _may_share(operand: fx.Node, join: fx.Node, aliasing: Aliasing) -> bool:
    """Any other reader is a pool, which has read it before anything can write to the whole."""
    others = [user for user in operand.users if user is not join and not is_shape_query(user)]
    return (
        all(operation(user) == "max_pool" and user < join for user in others)
        and not aliasing.is_written(operand, after=operand)
        and all(n.op == "get_attr" or n.meta.get(CAPTURABLE) for n in between(operand, join))
    )
