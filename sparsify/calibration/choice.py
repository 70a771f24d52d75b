"""Chooses a kernel for every layer of a graph at once, counting the layout changes between."""

import functools
from collections.abc import Callable, Container
from typing import Any

from torch import fx

from sparsify.calibration.measuring import Candidate
from sparsify.ir.layer import Layer
from sparsify.kernels.layouts import NCHW, NHWC, Layout
from sparsify.passes.hide_layouts import FREE
from sparsify.passes.nodes import example
from sparsify.runtime.functions import is_channels_last, restore

NOISE = 1.02  # `dense` stays unless it loses by more than this
_BEAM = 32

Conversion = Callable[[Layer, tuple[int, ...], Layout, Layout], float]
# The name of the layout of each value still to be read, in graph order.
_Live = tuple[tuple[fx.Node, str], ...]


def _cost(candidate: Candidate) -> float:
    return candidate.microseconds * (1 if candidate.kernel.name == "dense" else NOISE)


def choose(
    graph: fx.Graph,
    layers: dict[fx.Node, tuple[Layer, list[Candidate]]],
    conversion: Conversion,
    ranges: Container[fx.Node] = (),
    off_tape: float = 0,
) -> dict[fx.Node, Candidate]:
    """Dynamic programming along the graph; exact while few values are alive at a time.

    `ranges` are the values that would lie among the channels of a wider tensor. `dense` costs
    `off_tape` microseconds more in the model than by itself.
    """

    def price(candidate: Candidate) -> float:
        return _cost(candidate) + (off_tape if candidate.kernel.name == "dense" else 0)

    def cost_at(node: fx.Node, candidate: Candidate) -> float:
        """A kernel that takes no such range needs a copy of it."""
        layer = layers[node][0]
        if candidate.kernel.takes_out and candidate.config.layout == NHWC:
            return price(candidate)
        shapes = layer.output_shape, layer.input_shape, layer.output_shape
        copied = (s for v, s in zip((node, *node.args), shapes, strict=False) if v in ranges)
        return price(candidate) + sum(conversion(layer, shape, NCHW, NHWC) for shape in copied)

    # A layout in which no layer is fastest can still spare conversions, if it is the caller's.
    useful = {min(own, key=price).config.layout for _, own in layers.values()}
    useful |= {NCHW, NHWC}
    position = {node: index for index, node in enumerate(graph.nodes)}
    last_read = {node: max(map(position.__getitem__, node.users), default=0) for node in position}
    origins: dict[fx.Node, fx.Node] = {}
    # For each state, the cheapest way to reach it, with its choices as a linked list.
    states: dict[_Live, tuple[float, Any]] = {(): (0.0, None)}

    def steps(node: fx.Node, live: dict[fx.Node, Layout]) -> list[tuple[float, Layout | None, Any]]:
        inputs = node.all_input_nodes
        if node in layers:
            layer, candidates = layers[node]
            operands: Any = node.args
            shapes = (layer.input_shape, layer.output_shape)
            reads = [
                (live.get(v) or _source_layout(v), s)
                for v, s in zip(operands, shapes, strict=False)
            ]
            cost_of = functools.partial(cost_at, node)
            best = {c.config.layout: c for c in sorted(candidates, key=cost_of, reverse=True)}
            return [
                (cost_of(c) + sum(conversion(layer, s, old, new) for old, s in reads), new, c)
                for new, c in best.items()
                if new in useful
            ]
        free = next((value for value in inputs if value in live), None)
        if free is None or not (node.meta.get(FREE) or node.target is restore):
            return [(0.0, None, None)]
        if node.target is not restore:
            origins[node] = origins[free]
            return [(0.0, live[free], None)]
        layer = layers[origins[free]][0]
        share = _size(node) / _size(origins[free])
        cost = conversion(layer, layer.output_shape, live[free], _source_layout(node))
        return [(share * cost, None, None)]

    origins.update({node: node for node in layers})
    layouts = {layout.name: layout for layout in useful}
    for node in graph.nodes:
        following: dict[_Live, tuple[float, Any]] = {}
        inputs, known = set(node.all_input_nodes), {}
        ending = {value for value in inputs if last_read[value] == position[node]}
        for live, (spent, choices) in states.items():
            # Many states differ only in values that this node does not read.
            if (read := tuple(item for item in live if item[0] in inputs)) not in known:
                known[read] = steps(node, {value: layouts[name] for value, name in read})
            kept = tuple(item for item in live if item[0] not in ending) if read else live
            for cost, layout, candidate in known[read]:
                key = (*kept, (node, layout.name)) if layout and node.users else kept
                if key not in following or spent + cost < following[key][0]:
                    chain = choices if candidate is None else (node, candidate, choices)
                    following[key] = (spent + cost, chain)
        states = dict(sorted(following.items(), key=lambda state: state[1][0])[:_BEAM])

    chosen = {}
    _, choices = next(iter(states.values()))
    while choices is not None:
        node, chosen[node], choices = choices
    return chosen


def _source_layout(node: fx.Node) -> Layout:
    value = example(node)
    return NHWC if value is not None and value.dim() == 4 and is_channels_last(value) else NCHW


def _size(node: fx.Node) -> int:
    value = example(node)
    return 1 if value is None else max(1, value.numel())
