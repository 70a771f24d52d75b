"""Removes what only permutes channels, by permuting the weights on one side of it instead."""

import contextlib

import torch
from torch import Tensor, fx

from sparsify.passes.aliasing import Aliasing
from sparsify.passes.channels import Channels
from sparsify.passes.context import Context
from sparsify.passes.nodes import (
    arguments,
    constant,
    evaluate,
    example,
    integers,
    joined,
    same_shape_and_dtype,
)
from sparsify.passes.strides import Strides
from sparsify.passes.views import SPLITS, base_of, slices_channels
from sparsify.runtime.operations import is_in_place, operation
from sparsify.runtime.part import TracedPart


def fold_channel_orders(part: TracedPart, context: Context) -> None:
    for node in list(part.graph.nodes):
        if found := _rearranged(part, node):
            _fold(part, node, *found)


def _rearranged(part: TracedPart, node: fx.Node) -> tuple[fx.Node, set[fx.Node]] | None:
    """The images of which `node` takes whole channels, and the nodes that do so."""
    if pieces := joined(node):
        members, sources = {node}, set()
        for piece in pieces:
            while slices_channels(piece) and (base := base_of(piece)):
                members.add(piece)
                piece = base
            sources.add(piece)
        others = {user for member in members - {node} for user in member.users} - members
        is_closed = all(map(_counts_pieces, others))
        return (sources.pop(), members) if len(sources) == 1 and is_closed else None
    name, x = operation(node), node.args[0] if node.args else None
    if not isinstance(x, fx.Node) or (images := example(x)) is None or images.dim() != 4:
        return None
    is_along_channels = name == "channel_shuffle"
    if name == "flip" and (call := arguments(node, input=None, dims=None)):
        is_along_channels = integers(call["dims"], 1) in ((1,), (-3,))
    elif name == "index_select" and (call := arguments(node, input=None, dim=None, index=None)):
        is_along_channels = call["dim"] in (1, -3)
    elif name == "getitem" and isinstance(index := node.args[1], tuple) and len(index) > 1:
        is_list = isinstance(index[1], list) or constant(part, index[1]) is not None
        is_along_channels = is_list and all(i in (slice(None), ...) for i in index[2:])
        is_along_channels &= index[0] == slice(None)
    return (x, {node}) if is_along_channels and not is_in_place(node) else None


def _fold(part: TracedPart, node: fx.Node, x: fx.Node, members: set[fx.Node]) -> None:
    order, aliasing = _order(part, node, x, members), Aliasing(part)
    # Such a node might take other channels at another size.
    is_sized = any(v.meta["from_shapes"] for m in members for v in m.all_input_nodes)
    if order is None or is_sized or not Strides(part, aliasing).is_unseen(node):
        return
    # The readers will get `x` itself, so nobody may write to either.
    if aliasing.is_written(x, after=min(members)) or aliasing.is_written(node, after=node):
        return
    channels = Channels(part, cut=members)
    if not channels.has_fixed_width(x) and operation(node) not in ("channel_shuffle", "flip"):
        return  # at another width, it might be no permutation
    before, after = ([space for space, _ in channels.segments(value)] for value in (x, node))
    if not set(before).isdisjoint(after):
        return
    if len(after) == 1 and not after[0].is_pinned:
        orders = {after[0]: order.argsort()}
    elif len(before) == 1 and not before[0].is_pinned:
        orders = {before[0]: order}
    else:
        return
    for call, layer in channels.layers.items():
        layer.is_reordered |= any(
            channels.index(v, orders) is not None for v in (call, call.args[0])
        )
    channels.select(orders)
    node.replace_all_uses_with(x)
    for member in sorted(members, reverse=True):
        for count in filter(_counts_pieces, list(member.users)):
            count.replace_all_uses_with(count.meta["value"])  # the width fixes it
            part.graph.erase_node(count)
        part.graph.erase_node(member)


def _counts_pieces(node: fx.Node) -> bool:
    return operation(node) == "len" and operation(node.all_input_nodes[0]) in SPLITS


def _order(part: TracedPart, node: fx.Node, x: fx.Node, members: set[fx.Node]) -> Tensor | None:
    """Which of `x`'s channels each of `node`'s is, if that is a permutation."""
    images = example(x)
    if images is None or images.dim() != 4 or not same_shape_and_dtype(x, node):
        return None
    numbers = torch.arange(images.shape[1], device="cpu")
    known = {v: held.cpu() for v in node.all_input_nodes if (held := constant(part, v)) is not None}
    with contextlib.suppress(LookupError, RuntimeError):
        known[x] = numbers.double().view(1, -1, 1, 1)
        order = evaluate(node, known, members).flatten().long()
        return order if torch.equal(order.sort().values, numbers) else None
    return None
