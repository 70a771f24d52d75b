"""Reorders channels so that unstructured masks fit 2:4. The producers' filters move with them."""

import collections
import functools

import numpy as np
import torch
from torch import Tensor

from sparsify.ir.layer import mask_digest
from sparsify.kernels.cuda import ordering
from sparsify.kernels.cuda.work import CELL_BYTES, CELL_CHANNELS
from sparsify.kernels.triton.block_sparse.packing import occupied
from sparsify.passes.channels import Channels, Space
from sparsify.passes.context import Context
from sparsify.runtime.part import TracedPart
from sparsify.support.workers import running

_DENSEST_SEARCHED = 0.3  # past this, no order brings a random mask near 2:4
_VECTOR = 16  # the fewest filters that `block_sparse` skips together


def reorder_channels(part: TracedPart, context: Context) -> None:
    if "two_four" not in context.kernels or not context.target.features.has_sparse_cores:
        return
    channels = Channels(part)
    readers: dict[Space, list[Tensor]] = collections.defaultdict(list)
    writers: dict[Space, list[Tensor]] = collections.defaultdict(list)
    for node, layer in channels.layers.items():
        if layer.geometry.groups > 1:
            continue
        mask = (layer.weight != 0).cpu()
        for space, at in channels.segments(node):
            writers[space].append(mask[at])
        for space, at in channels.segments(node.args[0]):
            # Readers that are 2:4 already take part too, so that no order spoils them.
            is_narrow = context.is_int8 or layer.dtype.itemsize == 2
            fits = is_narrow and at.start % 4 == 0 and space.width >= 16
            if fits and not space.is_pinned and _density(mask[:, at]) <= 0.5:
                readers[space].append(mask[:, at])

    worthwhile = {
        space: masks
        for space, masks in readers.items()
        if any(_density(mask) <= _DENSEST_SEARCHED for mask in masks)
    }
    orders = {
        space: order
        for space, order in _search(worthwhile, context).items()
        if not torch.equal(order, torch.arange(space.width))
        and all(_keeps_vectors(mask, order) for mask in writers[space])
    }
    for node, layer in channels.layers.items():
        layer.is_reordered |= channels.index(node.args[0], orders) is not None
    if orders:
        channels.select(orders)


def _search(masks: dict[Space, list[Tensor]], context: Context) -> dict[Space, Tensor]:
    cell = CELL_BYTES if context.is_int8 else CELL_CHANNELS
    subjects = {
        space: ("order", cell, [(tuple(mask.shape), mask_digest(mask)) for mask in own])
        for space, own in masks.items()
    }
    missing = [space for space in masks if context.cache.get(subjects[space]) is None]
    jobs = [
        functools.partial(_order_of, [m.numpy() for m in masks[space]], cell) for space in missing
    ]
    with running(jobs) as replies:
        found = {reply.position: reply.result for reply in replies}
    for position, space in enumerate(missing):
        context.cache.put(subjects[space], found.get(position) or jobs[position]())
    return {space: torch.tensor(context.cache.get(subjects[space])) for space in masks}


def _order_of(masks: list[np.ndarray], cell_channels: int) -> list[int]:
    return ordering.channel_order(list(map(torch.from_numpy, masks)), cell_channels).tolist()


def _keeps_vectors(mask: Tensor, order: Tensor) -> bool:
    """Filters that were pruned together would be scattered by a new order."""
    before, after = (int(occupied(m, _VECTOR, 1).sum()) for m in (mask, mask[order]))
    return after <= 1.5 * before


def _density(mask: Tensor) -> float:
    return int(torch.count_nonzero(mask)) / mask.numel()
