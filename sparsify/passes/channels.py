"""Follows channels from the layers that write them to the layers that read them.

Values whose channels line up, such as the two sides of a residual add, share a `Space`. A space
that only layers and channel-wise operations touch can be narrowed or reordered unseen.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.nodes import (
    arguments,
    constant,
    example,
    integers,
    layer_of,
    replace_constant,
    run_node,
)
from sparsify.passes.strides import is_standard
from sparsify.passes.views import SPLITS, base_of, slices_channels
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import ELEMENTWISE, JOINS, POOLING, is_in_place, operation
from sparsify.runtime.part import TracedPart

PER_CHANNEL = ELEMENTWISE | {"batch_norm", "prelu"}


@dataclass(eq=False)
class Space:
    width: int
    is_pinned: bool = False  # something else sees these channels
    is_foreign: bool = False  # only a layer that reads them all fixes their number
    merged_into: "Space | None" = None
    parts: "list[Space]" = field(default_factory=list)  # which stand for it once it is cut

    @property
    def root(self) -> "Space":
        space = self
        while space.merged_into is not None:
            space = space.merged_into
        return space

    def leaves(self) -> Iterator["Space"]:
        for part in self.root.parts:
            yield from part.leaves()
        if not self.root.parts:
            yield self.root


class Channels:
    def __init__(self, part: TracedPart, cut: Collection[fx.Node] = ()) -> None:
        """The `cut` nodes are about to go: they pin nothing, and the last starts a new space."""
        self.part = part
        self.layers: dict[fx.Node, FusedLayer] = {}
        self._spaces: dict[fx.Node, list[Space]] = {}  # more than one after a concatenation
        self._slices: dict[fx.Node, list[tuple[int, int]]] = {}  # a split has several ranges
        aliasing = Aliasing(part)
        for node in part.graph.nodes:
            if node in cut:
                if node is max(cut):
                    self._spaces[node] = [Space(node.meta["example"].shape[1])]
                continue
            is_hidden_write = node.meta.get("writes_all") or (
                is_in_place(node) and not aliasing.may_skip_write(node)
            )
            if operation(node) in SPLITS and self._follow_split(node):
                continue
            is_opaque = is_hidden_write or example(node) is None or node.meta.get("is_squeezed")
            spaces = None if is_opaque else self._follow(node)
            if spaces is not None:
                self._spaces[node] = spaces
            elif not _ignores_channels(node):
                self._pin(*node.all_input_nodes)

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, fx.Node) and value in self._spaces

    def __iter__(self) -> Iterator[fx.Node]:
        return iter(self._spaces)

    def segments(self, value: Any) -> list[tuple[Space, slice]]:
        """Each space in `value`, and which of its channels that is."""
        found, start = [], 0
        spaces = self._spaces[value] if value in self else ()
        for space in (leaf for whole in spaces for leaf in whole.leaves()):
            found.append((space, slice(start, start + space.width)))
            start += space.width
        return found

    def width(self, value: fx.Node) -> int:
        return sum(space.width for space in self._spaces[value])

    def sliced_from(self, node: fx.Node) -> tuple[fx.Node, slice] | None:
        """The value whose channels `node` is a run of, and which."""
        view = node if node in self._slices else next(iter(node.all_input_nodes), node)
        if view not in self._slices or (view is not node and operation(view) not in SPLITS):
            return None
        bounds = self._slices[view][0 if view is node else node.args[1]]  # type: ignore[index]
        return view.all_input_nodes[0], slice(*bounds)

    def has_fixed_width(self, value: fx.Node) -> bool:
        return value in self and not any(space.is_foreign for space, _ in self.segments(value))

    def _cut(self, value: fx.Node, places: Iterable[int]) -> None:
        """Makes one of `value`'s spaces end before each of these channels."""
        for place in places:
            for space, at in self.segments(value):
                if at.start < place < at.stop:
                    widths = place - at.start, at.stop - place
                    space.parts = [Space(w, space.is_pinned, space.is_foreign) for w in widths]

    def _follow_split(self, node: fx.Node) -> bool:
        """Or a single slice. Notes its ranges, if they are the same on every call."""
        x, *others = node.all_input_nodes
        if others or not (slices_channels(node) and self.has_fixed_width(x)):
            return False
        is_split = operation(node) in SPLITS
        if is_split and not all(base_of(u) or operation(u) == "len" for u in node.users):
            return False
        numbers = torch.arange(self.width(x), device="cpu").view(1, -1, 1, 1)
        pieces = run_node(node, lambda _: numbers)
        runs = [piece.flatten().tolist() for piece in (pieces if is_split else [pieces])]
        if not all(runs):
            return False
        self._slices[node] = [(run[0], run[-1] + 1) for run in runs]
        self._cut(x, [end for bounds in self._slices[node] for end in bounds])
        return True

    def _pin(self, *values: Any) -> None:
        for value in values:
            for space, _ in self.segments(value):
                space.is_pinned = True
            # A slice's strides show how wide its base is.
            if value in self and (found := self.sliced_from(value)):
                self._pin(found[0])
            elif value in self and is_in_place(value):
                self._pin(value.args[0])

    def _unite(self, values: list[Any]) -> list[Space] | None:
        if not all(value in self for value in values):
            return None
        if len({self.width(value) for value in values}) == 1:
            ends = {at.stop for value in values for _, at in self.segments(value)}
            for value in values:
                self._cut(value, ends)
        first, *others = ([space for space, _ in self.segments(value)] for value in values)
        if any([s.width for s in other] != [s.width for s in first] for other in others):
            return None
        for other in others:
            for ours, theirs in zip(first, other, strict=True):
                if ours.root is not theirs.root:
                    ours.root.is_pinned |= theirs.root.is_pinned
                    ours.root.is_foreign |= theirs.root.is_foreign
                    theirs.root.merged_into = ours.root
        return first

    def _follow(self, node: fx.Node) -> list[Space] | None:
        name, layer, out = operation(node), layer_of(self.part, node), example(node)
        assert out is not None
        if isinstance(layer, FusedLayer):
            return self._follow_layer(node, layer, out)
        if name in JOINS:
            call = arguments(node, tensors=None, dim=0)
            if call is None or call["dim"] not in (1, 1 - out.dim()):
                return None
            if not isinstance(call["tensors"], list | tuple):
                return None
            pieces = [self._spaces.get(value) or _unknown(value, out) for value in call["tensors"]]
            return None if None in pieces else [space for piece in pieces for space in piece or ()]
        if name in ("getitem", "narrow") and node.args[0] in self:
            self._follow_split(node)
        if name in ("getitem", "narrow") and (found := self.sliced_from(node)):
            whole, run = found
            return [s for s, at in self.segments(whole) if run.start <= at.start < run.stop]
        if name in PER_CHANNEL:
            return self._follow_per_channel(node, out)
        x = node.args[0] if node.args else None
        return (
            self._spaces[x] if isinstance(x, fx.Node) and x in self and _is_spatial(node) else None
        )

    def _follow_layer(self, node: fx.Node, layer: FusedLayer, out: Tensor) -> list[Space] | None:
        geometry = layer.geometry
        is_depthwise = geometry.groups == geometry.in_channels == geometry.out_channels
        is_batched = out.dim() == {"linear": 2, "conv1d": 3, "conv2d": 4}[layer.form]
        if not is_batched or not (geometry.groups == 1 or is_depthwise):
            return None
        # A depthwise layer's output lines up with its input, and any layer's with its residual.
        partners = list(node.args if geometry.groups > 1 else node.args[1:])
        spaces = self._unite(partners) if partners else [Space(geometry.out_channels)]
        if spaces is None or sum(space.width for space in spaces) != geometry.out_channels:
            self._pin(*partners)
            spaces = [Space(geometry.out_channels, is_pinned=True)]
        self.layers[node] = layer
        return spaces

    def _follow_per_channel(self, node: fx.Node, out: Tensor) -> list[Space] | None:
        operands = [v for v in node.all_input_nodes if not v.meta.get("from_shapes")]
        flowing = [value for value in operands if constant(self.part, value) is None]
        if not flowing or any(v not in self or _rank(v) != out.dim() for v in flowing):
            return None
        if operation(node) == "batch_norm" and node.kwargs.get("training") is not False:
            return None
        width = max(self.width(value) for value in flowing)
        for value in set(operands) - set(flowing):
            tensor, axis = constant(self.part, value), self.channel_axis(node, value)
            if axis is not None and tensor is not None and tensor.shape[axis] != width:
                return None
        self._pin(*(value for value in flowing if self.width(value) < width))
        return self._unite([value for value in flowing if self.width(value) == width])

    def channel_axis(self, node: fx.Node, value: fx.Node) -> int | None:
        """The axis of the constant `value` that runs over `node`'s channels, if one does."""
        tensor = constant(self.part, value)
        assert tensor is not None
        axis = tensor.dim() - _rank(node) + 1 if operation(node) in ELEMENTWISE else 0
        return axis if 0 <= axis < tensor.dim() and tensor.shape[axis] > 1 else None

    def index(self, value: Any, kept: dict[Space, Tensor]) -> Tensor | None:
        """Which of `value`'s channels remain, in their new order; None if nothing changes."""
        segments = self.segments(value)
        if not any(space in kept for space, _ in segments):
            return None
        return torch.cat([kept.get(s, torch.arange(s.width)) + at.start for s, at in segments])

    def select(self, kept: dict[Space, Tensor]) -> None:
        """Rewrites every weight so that each space holds these channels. Ends this analysis."""
        for node, ranges in self._slices.items():
            if (index := self.index(x := node.all_input_nodes[0], kept)) is not None:
                _reslice(node, x, [tuple(int((index < end).sum()) for end in r) for r in ranges])
        for node in self._spaces:
            filters = self.index(node, kept)
            if filters is not None:
                node.meta["example"] = _narrowed(node.meta["example"], len(filters))
            if node in self.layers:
                _select_in_layer(self.layers[node], self.index(node.args[0], kept), filters)
            elif filters is not None and operation(node) in PER_CHANNEL:
                for value in node.all_input_nodes:
                    self._select_in_constant(node, value, filters)

    def _select_in_constant(self, node: fx.Node, value: fx.Node, index: Tensor) -> None:
        tensor = constant(self.part, value)
        if tensor is None or (axis := self.channel_axis(node, value)) is None:
            return
        replace_constant(self.part, node, value, tensor.index_select(axis, index.to(tensor.device)))


def _reslice(node: fx.Node, x: fx.Node, ranges: list[tuple[int, ...]]) -> None:
    widths, is_split = [stop - start for start, stop in ranges], operation(node) in SPLITS
    node.op, node.target, node.kwargs = "call_method", "split" if is_split else "narrow", {}
    node.args = (x, widths, 1) if is_split else (x, 1, ranges[0][0], widths[0])


def _narrowed(like: Tensor, width: int) -> Tensor:
    """As dense as it was, and with its axes in the same order."""
    narrow = like.narrow(1, 0, width)
    return torch.empty_like(narrow) if width < like.shape[1] and is_standard(like) else narrow


def _select_in_layer(layer: FusedLayer, channels: Tensor | None, filters: Tensor | None) -> None:
    geometry, weight, bias = layer.geometry, layer.weight, layer.bias
    if filters is not None:
        filters = filters.to(weight.device)
        weight, bias = weight[filters], None if bias is None else bias[filters]
        layer.border = None if layer.border is None else layer.border[filters]
    if channels is not None and geometry.groups == 1:
        weight = weight[:, channels.to(weight.device)]
    groups = 1 if geometry.groups == 1 else len(weight)
    layer.geometry = replace(
        geometry, in_channels=weight.shape[1] * groups, out_channels=len(weight), groups=groups
    )
    layer.removed_channels += geometry.in_channels - layer.geometry.in_channels
    layer.removed_filters += geometry.out_channels - len(weight)
    layer.set_weights(weight, bias)


def _rank(value: Any) -> int:
    tensor = example(value)
    return -1 if tensor is None else tensor.dim()


def _unknown(value: Any, out: Tensor) -> list[Space] | None:
    """Channels from elsewhere, if the weights before them fix their number."""
    tensor = example(value)
    is_fixed = tensor is not None and value.op in ("call_module", "placeholder", "get_attr")
    if tensor is None or not is_fixed or tensor.dim() != out.dim():
        return None
    return [Space(tensor.shape[1], is_pinned=True, is_foreign=True)]


def _is_spatial(node: fx.Node) -> bool:
    """Whether `node` treats each channel alone and alike, and leaves them on axis 1."""
    name, x, rank = operation(node), node.args[0], _rank(node.args[0])
    if name in POOLING:
        return rank == 4
    if name in ("interpolate", "pad_beyond"):
        return True
    if name == "pad":
        call = arguments(node, input=None, pad=None, mode="constant", value=None)
        amounts = call and call["pad"]
        return isinstance(amounts, list | tuple) and len(amounts) <= 2 * (rank - 2)
    if name == "mean":
        call = arguments(node, input=None, dim=None, keepdim=False)
        dims = call and integers(
            call["dim"], len(call["dim"]) if isinstance(call["dim"], list | tuple) else 1
        )
        return bool(dims) and all(dim % rank > 1 for dim in dims or ())
    if name == "flatten" and isinstance(x, fx.Node) and operation(x) == "adaptive_avg_pool2d":
        call, pool = (
            arguments(node, input=None, start_dim=0, end_dim=-1),
            arguments(x, input=None, output_size=None),
        )
        is_global = pool is not None and integers(pool["output_size"], 2) == (1, 1)
        return is_global and call is not None and (call["start_dim"], call["end_dim"]) == (1, -1)
    return False


def _ignores_channels(node: fx.Node) -> bool:
    """A question about a value's shape whose answer does not include its number of channels."""
    name, rank = operation(node), _rank(node.args[0]) if node.args else -1
    if rank < 0 or node.kwargs:
        return False

    def skips_axis_1(index: Any) -> bool:
        try:
            axes = range(rank)[index]
        except (TypeError, IndexError):
            return False
        return 1 not in (axes if isinstance(axes, range) else [axes])

    if name == "size" and len(node.args) == 2:
        return skips_axis_1(node.args[1])
    if name == "size" or (name == "getattr" and node.args[1] == "shape"):
        return all(
            operation(user) == "getitem" and (skips_axis_1(user.args[1]) or not user.users)
            for user in node.users
        )
    return name in ("dim", "len")
