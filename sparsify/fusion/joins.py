"""Plans buffers in which concatenations along the channels are only addresses."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from torch import fx

from sparsify.fusion.proposal import layer_at
from sparsify.passes.aliasing import Aliasing
from sparsify.passes.hide_layouts import FREE
from sparsify.passes.nodes import example, joined
from sparsify.runtime.operations import is_shape_query, operation
from sparsify.runtime.part import TracedPart
from sparsify.runtime.partition import CAPTURABLE, between
from sparsify.runtime.program import Join, Span

_MOST_LEAVES = 1024


def find_joins(
    part: TracedPart, can_write: Callable[[fx.Node], bool], fused: Container[fx.Node] = ()
) -> list[Join]:
    """The widest first, so that one whose operands lie side by side already needs no buffer.

    Of the `fused` nodes, only those that `can_write` have a value of their own.
    """
    aliasing = Aliasing(part)

    def is_steady(node: fx.Node) -> bool:
        return not aliasing.is_written(node, after=node)

    leaves: dict[fx.Node, tuple[fx.Node, ...]] = {}
    for node in part.graph.nodes:
        operands = joined(node) if node.meta.get(FREE) and node not in fused else []
        if operands and all(map(_width, operands)):
            parts = [leaves[o] if o in leaves and is_steady(o) else (o,) for o in operands]
            flat = tuple(_made_whole(part, [leaf for own in parts for leaf in own]))
            exist = all(n in operands or n not in fused or can_write(n) for n in flat)
            is_sound = exist and all(map(is_steady, flat)) and all(map(_width, flat))
            leaves[node] = flat if is_sound else tuple(operands)

    joins: list[Join] = []
    placed: set[fx.Node] = set()
    for node in sorted(leaves, key=lambda node: (len(leaves[node]), node), reverse=True):
        own, is_shareable = leaves[node], is_steady(node) and all(map(is_steady, leaves[node]))
        for index, join in enumerate(joins if is_shareable else ()):
            if is_steady(join.spans[0].node) and (shared := _sharing(join, node, own)):
                joins[index] = shared
                break
        else:
            in_place = tuple(
                index
                for index, leaf in enumerate(own)
                if own.count(leaf) == 1
                and leaf not in placed
                and can_write(leaf)
                and leaf.meta.get(FREE)
                and is_steady(leaf)
                # A write to the whole would reach the leaf's other readers.
                and (is_steady(node) or _readers(leaf) == [node])
                and _is_one_replay(leaf, node)
            )
            if in_place:
                placed.update(own[index] for index in in_place)
                joins.append(
                    Join(own, tuple(map(_width, own)), in_place, (Span(node, 0, len(own)),))
                )
    return joins


def channel_ranges(part: TracedPart) -> set[fx.Node]:
    """The values that would lie among a wider tensor's channels, if every kernel allowed it."""
    found = set()
    for join in find_joins(part, lambda node: layer_at(part, node) is not None):
        found |= {*(join.operands[i] for i in join.in_place), *(s.node for s in join.spans[1:])}
    for node in part.graph.nodes:
        found |= set(node.users) if _pieces(part, node)[1] else set()
    return found


def holds(part: TracedPart, node: fx.Node, leaves: Sequence[fx.Node]) -> bool:
    """Whether `node` is a concatenation of just these values, however it is nested or split."""

    def flat(values: list[fx.Node]) -> list[fx.Node]:
        while len(values) <= _MOST_LEAVES:
            flatter = [leaf for v in _made_whole(part, values) for leaf in joined(v) or [v]]
            if flatter == values:
                break
            values = flatter
        return values

    return bool(joined(node)) and flat([node]) == flat(list(leaves))


def _sharing(join: Join, node: fx.Node, leaves: tuple[fx.Node, ...]) -> Join | None:
    """`join` with `node` as a part of it. The whole may leave the model, so it has one owner."""
    count, widest = len(leaves), join.spans[0].node
    starts = (i for i in range(len(join.operands)) if join.operands[i : i + count] == leaves)
    first = next(starts, None)
    if first is None or count == len(join.operands) or not _is_one_replay(node, widest):
        return None
    return replace(join, spans=(*join.spans, Span(node, first, count)))


def _made_whole(part: TracedPart, leaves: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """With the value that was split in place of all its pieces, where they stand in order."""
    position = 0
    while position < len(leaves):
        leaf, count = leaves[position], 1
        if operation(leaf) == "getitem" and isinstance(split := leaf.args[0], fx.Node):
            whole, pieces = _pieces(part, split)
            following = [(operation(n), n.args) for n in leaves[position : position + pieces]]
            if pieces and following == [("getitem", (split, i)) for i in range(pieces)]:
                leaf, count = whole, pieces
        yield leaf
        position += count


def _pieces(part: TracedPart, split: fx.Node) -> tuple[fx.Node, int]:
    """What `split` cuts along its channels, and into how many pieces whatever the input; or 0."""
    name = operation(split)
    if name not in ("chunk", "split", "split_with_sizes") or len(split.args) < 2:
        return split, 0
    whole, how, dim = (*split.args, split.kwargs.get("dim", 0))[:3]
    if not isinstance(whole, fx.Node) or dim not in (1, -3):
        return split, 0
    if isinstance(how, list | tuple):
        return whole, len(how)
    if type(how) is not int:
        return split, 0
    if name == "chunk":
        return whole, how
    layer = layer_at(part, whole, "conv2d")
    return whole, -(-layer.geometry.out_channels // how) if layer and how > 0 else 0


def _width(node: fx.Node) -> int:
    """0 unless it is images whose channels fill whole vectors."""
    value = example(node)
    if value is None or value.dim() != 4:
        return 0
    return 0 if value.shape[1] % (16 if value.itemsize == 1 else 4) else value.shape[1]


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not is_shape_query(user)]


def _is_one_replay(*ends: fx.Node) -> bool:
    return all(n.op == "get_attr" or n.meta.get(CAPTURABLE) for n in between(min(ends), max(ends)))
