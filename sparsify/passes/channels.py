"""Follows channels from the layers that write them to the layers that read them.

Values whose channels line up, such as the two sides of a residual add, share a `Space`. A space
that only layers and channel-wise operations touch can be narrowed or reordered unseen.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.nodes import arguments, constant, example, integers, layer_of, replace_constant
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import ELEMENTWISE, JOINS, POOLING, is_in_place, operation
from sparsify.runtime.part import TracedPart

PER_CHANNEL = ELEMENTWISE | {"batch_norm", "prelu"}


@dataclass(eq=False)
class Space:
    width: int
    is_pinned: bool = False  # something else sees these channels
    merged_into: "Space | None" = None

    @property
    def root(self) -> "Space":
        space = self
        while space.merged_into is not None:
            space = space.merged_into
        return space


class Channels:
    def __init__(self, part: TracedPart, cut: Collection[fx.Node] = ()) -> None:
        """The `cut` nodes are about to go: they pin nothing, and the last starts a new space."""
        self.part = part
        self.layers: dict[fx.Node, FusedLayer] = {}
        self._spaces: dict[fx.Node, list[Space]] = {}  # more than one after a concatenation
        aliasing = Aliasing(part)
        for node in part.graph.nodes:
            if node in cut:
                if node is max(cut):
                    self._spaces[node] = [Space(node.meta["example"].shape[1])]
                continue
            is_hidden_write = node.meta.get("writes_all") or (
                is_in_place(node) and not aliasing.may_skip_write(node)
            )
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
        for space in self._spaces[value] if value in self else ():
            found.append((space.root, slice(start, start + space.width)))
            start += space.width
        return found

    def width(self, value: fx.Node) -> int:
        return sum(space.width for space in self._spaces[value])

    def _pin(self, *values: Any) -> None:
        for value in values:
            for space, _ in self.segments(value):
                space.is_pinned = True

    def _unite(self, values: list[Any]) -> list[Space] | None:
        if not all(value in self for value in values):
            return None
        first, *others = ([space for space, _ in self.segments(value)] for value in values)
        if any([s.width for s in other] != [s.width for s in first] for other in others):
            return None
        for other in others:
            for ours, theirs in zip(first, other, strict=True):
                if ours.root is not theirs.root:
                    ours.root.is_pinned |= theirs.root.is_pinned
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
        for node in self._spaces:
            filters = self.index(node, kept)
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
    return [Space(tensor.shape[1], is_pinned=True)]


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
