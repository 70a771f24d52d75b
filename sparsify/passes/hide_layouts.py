"""Frees layers to write any layout and a narrower dtype, without either showing outside.

A value is *free* if it comes from a layer through operations that give the same numbers for any
strides. Wherever anything else reads a free value, it first gets the source model's strides and
dtype back. Those strides depend on the caller's: torch's convolutions answer channels-last input
in channels-last. So each free value lists the conditions under which it is channels-last.

A view of a free value is free too. Other readers get the same view of the restored value.
"""

import functools
from typing import Any, NamedTuple

from torch import fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.ambiguous_layouts import NEEDS_PIXELS, NEVER_LAST, changes_size, least_size
from sparsify.passes.any_layout import FREE, Readers
from sparsify.passes.context import Context
from sparsify.passes.nodes import example, layer_of
from sparsify.passes.strides import (
    FOLLOWS_RESIDUAL,
    Order,
    Strides,
    image_behind,
    is_dense_last,
    leader,
)
from sparsify.passes.views import TO_IMAGES, base_of, permutation
from sparsify.runtime.functions import is_channels_last, reaches, restore
from sparsify.runtime.operations import ELEMENTWISE, JOINS, is_shape_query, operation
from sparsify.runtime.part import TracedPart

__all__ = ["FREE", "hide_layouts"]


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
    hider = _Hider(part, context)
    nodes = list(part.graph.nodes)
    for node in nodes:
        hider.visit(node)
    for node in nodes:
        if node.meta.get(FREE) and operation(node) == "contiguous":
            node.replace_all_uses_with(node.all_input_nodes[0])
            part.graph.erase_node(node)


class _Hider:
    def __init__(self, part: TracedPart, context: Context) -> None:
        self._part, self._casts = part, context.dtype is not None
        self._aliasing = Aliasing(part)
        self._strides = Strides(part, self._aliasing)
        self._readers = Readers(part, context, self._aliasing, self._strides)
        self._free: dict[fx.Node, Deciders] = {}
        self._descents: dict[fx.Node, _Descent] = {}
        self._flags: dict[_Condition, fx.Node] = {}
        self._restored: dict[fx.Node, fx.Node] = {}
        self._least = functools.cache(functools.partial(least_size, part))

    def visit(self, node: fx.Node) -> None:
        readers = self._readers
        reads_free = any(value in self._free for value in node.all_input_nodes)
        if not readers.is_always_free(node) and (not reads_free or is_shape_query(node)):
            return
        node.meta[FREE] = True
        readers.adapt(node)
        self._free[node] = self._deciders(node)
        strict = [u for u in node.users if not (readers.takes_freely(u, node) or is_shape_query(u))]
        if not strict:
            return
        # Two copies of a value would drift apart at the next write, so then there is only one.
        is_shared = self._aliasing.is_written(node, after=node)
        strict = list(node.users) if is_shared else strict
        restored = self._restore(node)
        for reader in strict:
            reader.replace_input_with(node, restored)
        if is_shared:
            del self._free[node]

    def _deciders(self, node: fx.Node) -> Deciders:
        main = leader(node) if operation(node) in ELEMENTWISE else node.all_input_nodes[0]
        assert main is not None
        origin, path = self._descents[main] if main in self._free else (main, ())
        if base_of(node) is not None and self._strides.order(node) is not Order.SLICED:
            origin, path = node, ()  # its last axes are not those of what came before
        elif changes_size(self._part, node):
            path = (*path, node)
        self._descents[node] = origin, path
        deciders = None if node.meta.get(NEVER_LAST) else self._inherited(node, main)
        if deciders is not None and node.meta.get(NEEDS_PIXELS):
            deciders = _with_size(deciders, origin, self._least(path))
        return deciders if node in self._readers.views else _as_in_example(node, deciders)

    def _inherited(self, node: fx.Node, main: fx.Node) -> Deciders:
        order = self._strides.order(node)
        if order is Order.CONTIGUOUS:
            return None
        if (layer := layer_of(self._part, node)) is not None:
            if layer.form != "conv2d":
                return None
            if node.meta.get(FOLLOWS_RESIDUAL):
                return self._of(node.args[1])
            return frozenset() if node.meta["channels_last"] else self._of(main)
        if operation(node) in JOINS:
            each = [self._of(v) for v in node.all_input_nodes if example(v) is not None]
            return None if None in each else frozenset().union(*each)  # type: ignore[arg-type]
        if permutation(node) == TO_IMAGES:
            image = image_behind(main)
            return frozenset() if image is None else self._of(image)
        # Nothing that could be seen depends on a view of unknown order.
        return None if node in self._readers.views and order is Order.UNKNOWN else self._of(main)

    def _of(self, value: Any) -> Deciders:
        if value not in self._free and self._strides.order(value) is Order.CONTIGUOUS:
            return None
        return self._free.get(value, frozenset([_Condition(value)]))

    def _restore(self, node: fx.Node) -> fx.Node:
        if node not in self._restored:
            make = self._view_again if node in self._readers.views else self._convert
            self._restored[node] = make(node)
        return self._restored[node]

    def _view_again(self, node: fx.Node) -> fx.Node:
        base = node.all_input_nodes[0]
        restored = self._restore(base)
        with node.graph.inserting_after(node):
            view = node.graph.node_copy(node, lambda value: restored if value is base else value)
        del view.meta[FREE]
        return view

    def _convert(self, node: fx.Node) -> fx.Node:
        graph, out, deciders = node.graph, example(node), self._free[node]
        assert out is not None
        strict = (user for user in node.users if not self._readers.takes_freely(user, node))
        only_flattened = all(operation(u) == "flatten" or is_shape_query(u) for u in strict)
        if (
            out.shape[2:] == (1, 1)
            and only_flattened
            and self._readers.views.isdisjoint(node.users)
        ):
            deciders = deciders and frozenset(c for c in deciders if not c.size)
        flags: list[Any] = [False] if deciders is None else [*map(self._flag, sorted(deciders))]
        with graph.inserting_after(max([node, *filter(None, flags)])):
            restored = graph.call_function(
                restore, (node, flags, out.dtype if self._casts else None)
            )
        restored.meta = {key: node.meta[key] for key in ("example", "on_device", "module")}
        return restored

    def _flag(self, condition: _Condition) -> fx.Node:
        if condition not in self._flags:
            # Asked at once, so that the tensor itself need not be kept.
            (value, size), graph = condition, self._part.graph
            anchor = graph.find_nodes(op="placeholder")[-1] if value.op == "placeholder" else value
            with graph.inserting_after(anchor):
                flag = graph.call_function(reaches if size else is_channels_last, (value, *size))
            flag.meta.update(from_shapes=True)
            self._flags[condition] = flag
        return self._flags[condition]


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
    if out.is_contiguous() == is_dense_last(out) or expects_last == is_dense_last(out):
        return deciders
    return None if out.is_contiguous() else frozenset()
