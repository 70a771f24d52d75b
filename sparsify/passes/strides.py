"""What is known of each value's strides in the source model, and whether anybody could tell."""

import enum

import torch
from torch import Tensor, fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.ambiguous_layouts import TRIED
from sparsify.passes.nodes import arguments, example, integers, layer_of
from sparsify.passes.views import SPLITS, TO_IMAGES, base_of, permutation, slices_channels
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import (
    ELEMENTWISE,
    FRESH,
    JOINS,
    POOLING,
    is_in_place,
    is_shape_query,
    operation,
)
from sparsify.runtime.part import TracedPart

FOLLOWS_RESIDUAL = "follows_residual"  # in a layer's meta: the residual came first in the sum
TURNED_RESIDUAL = "turned_residual"  # in that residual's: it is a standard image, permuted
ALWAYS_CONTIGUOUS = frozenset(("layer_norm", "softmax", "log_softmax"))
FOLLOW_THEIR_INPUT = POOLING | {
    "batch_norm",
    "interpolate",
    "pad",
    "mean",
    "prelu",
    "interleave",
    "pad_beyond",
}
_VIEWS = SPLITS | frozenset(
    """permute transpose t swapaxes swapdims movedim moveaxis narrow select unbind squeeze unsqueeze
    unflatten getitem expand detach""".split()  # noqa: SIM905
)
_VIEWS_OR_COPIES = frozenset(
    ("reshape", "flatten", "contiguous", "to", "float", "type_as", "pad_beyond")
)


class Order(enum.Enum):
    """Of a value's axes in memory, for any input of the model."""

    CONTIGUOUS = enum.auto()
    STANDARD = enum.auto()  # contiguous or channels-last
    SLICED = enum.auto()  # some channels of a standard image
    UNKNOWN = enum.auto()


class Strides:
    def __init__(self, part: TracedPart, aliasing: Aliasing) -> None:
        self._part, self._aliasing = part, aliasing
        self._orders: dict[fx.Node, Order] = {}
        self._unseen: set[fx.Node] = set()
        for node in part.graph.nodes:
            self._orders[node] = self._find_order(node)
        for node in reversed(part.graph.nodes):
            if node.op != "output" and all(self._hides(user, node) for user in node.users):
                self._unseen.add(node)

    def order(self, node: fx.Node | None) -> Order:
        return self._orders.get(node, Order.UNKNOWN)  # type: ignore[arg-type]

    def is_unseen(self, node: fx.Node) -> bool:
        """Whether the model gives the same results, strides and effects for any strides here."""
        return node in self._unseen

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        self._orders[new] = self.order(old)

    def ignores(self, user: fx.Node, value: fx.Node) -> bool:
        """Whether not even the strides of `user`'s result depend on those of `value`."""
        if isinstance(layer := layer_of(self._part, user), FusedLayer):
            if user.meta.get(FOLLOWS_RESIDUAL):
                return value is not user.args[1]
            return layer.form != "conv2d" or value is not user.args[0]
        return operation(user) in ALWAYS_CONTIGUOUS or is_shape_query(user)

    def _hides(self, user: fx.Node, value: fx.Node) -> bool:
        if self.ignores(user, value):
            return True
        name = operation(user)
        if name in _VIEWS_OR_COPIES:  # the strides decide which, and a write would show it
            hands_on = not self._aliasing.is_written(user, after=user)
        else:
            hands_on = name in FRESH | _VIEWS or layer_of(self._part, user) is not None
        return hands_on and not user.meta.get("writes_all") and user in self._unseen

    def _find_order(self, node: fx.Node) -> Order:
        name, out, inputs = operation(node), example(node), node.all_input_nodes
        if isinstance(layer := layer_of(self._part, node), FusedLayer):
            if layer.form == "conv2d":
                return Order.STANDARD
            follows = node.meta.get(FOLLOWS_RESIDUAL)
            is_known = not follows or self.order(inputs[-1]) is Order.CONTIGUOUS
            return Order.CONTIGUOUS if is_known else Order.UNKNOWN
        if (base := base_of(node)) is not None:
            return self._order_of_view(node, base)
        if not inputs or out is None or not is_standard(out) or node.meta.get("writes_all"):
            return Order.UNKNOWN
        is_pooled = pools_to_rows(node) and self.order(inputs[0]) is Order.STANDARD
        if (
            is_pooled
            or name in ALWAYS_CONTIGUOUS
            or name == "embedding"
            or (name in JOINS and out.dim() < 4)
        ):
            return Order.CONTIGUOUS if out.is_contiguous() else Order.UNKNOWN
        if name in ELEMENTWISE or (name in ("max", "min") and len(inputs) == 2):
            order = self.order(leader(node)) if _follows_its_leader(node) else Order.UNKNOWN
            if order is Order.SLICED:
                return Order.UNKNOWN if is_in_place(node) else Order.STANDARD
            is_mistaken = order is Order.CONTIGUOUS and not out.is_contiguous()
            return Order.UNKNOWN if is_mistaken else order
        follows = name in FOLLOW_THEIR_INPUT and self.order(inputs[0]) is not Order.UNKNOWN
        is_known = out.dim() == 4 and (follows or name in JOINS or TRIED in node.meta)
        return Order.STANDARD if is_known else Order.UNKNOWN

    def _order_of_view(self, node: fx.Node, base: fx.Node) -> Order:
        out, order = example(node), self.order(base)
        if permutation(node) == TO_IMAGES:
            is_known = order is Order.CONTIGUOUS or image_behind(base) is not None
            return Order.STANDARD if is_known else Order.UNKNOWN
        # What is computed from a slice of one channel follows rules of its own.
        is_wide = out is None or (out.dim() == 4 and out.shape[1] > 1)
        is_known = order is not Order.UNKNOWN and is_wide and slices_channels(node)
        return Order.SLICED if is_known else Order.UNKNOWN


def pools_to_rows(node: fx.Node) -> bool:
    """Whether `node` is the mean of each channel of each image, as a matrix."""
    call = (
        arguments(node, input=None, dim=None, keepdim=False) if operation(node) == "mean" else None
    )
    if call is None or call["keepdim"] or (x := example(call["input"])) is None or x.dim() != 4:
        return False
    return {axis % 4 for axis in integers(call["dim"], 2) or ()} == {2, 3}


def image_behind(layer: fx.Node) -> fx.Node | None:
    """The image that a Linear takes, permuted, as the residual that decides the sum's strides."""
    if not layer.meta.get(FOLLOWS_RESIDUAL):
        return None
    residual = layer.all_input_nodes[-1]
    return residual.all_input_nodes[0] if residual.meta.get(TURNED_RESIDUAL) else None


def leader(node: fx.Node) -> fx.Node | None:
    """An elementwise result is laid out like the first operand that is not broadcast."""
    out = example(node)
    for value in node.all_input_nodes:
        operand = example(value)
        if operand is not None and out is not None and operand.shape == out.shape:
            return value
    return None


def _follows_its_leader(node: fx.Node) -> bool:
    """Not a power of a number, which is contiguous. And a broadcast operand before the leader
    orders its own axes, so it must not have both channels and pixels."""
    if operation(node) == "pow" and node.args and example(node.args[0]) is None:
        return False
    inputs, main = node.all_input_nodes, leader(node)
    earlier = (example(value) for value in inputs[: inputs.index(main) if main else 0])
    shapes = (x.shape[-3:] for x in earlier if x is not None and x.dim() > 2)
    return not any(channels > 1 and height * width > 1 for channels, height, width in shapes)


def is_dense_last(tensor: Tensor) -> bool:
    images = tensor.unsqueeze(0) if tensor.dim() == 3 else tensor
    return images.dim() == 4 and images.is_contiguous(memory_format=torch.channels_last)


def is_standard(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.is_contiguous() or is_dense_last(tensor))
