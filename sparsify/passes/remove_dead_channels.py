"""Removes the channels that no layer reads, and those that are constant, such as a zeroed filter's.

A constant channel still adds to the layers that read it: to their bias or, where zero padding
makes its share uneven, to their `border`.
"""

import torch
from torch import Tensor

from sparsify.ir.reference import in_float64
from sparsify.kernels import SPARSE_KERNEL_NAMES
from sparsify.kernels.triton.launch import ceil_div
from sparsify.passes.channels import Channels
from sparsify.passes.constant_channels import constant_channels
from sparsify.passes.context import Context
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart

_MOST_ROUNDS = 4  # removing a filter may leave a channel before it unread, or one after it constant
_RUN = 4  # channels in one of a CPU's 8-bit dot products


def remove_dead_channels(part: TracedPart, context: Context) -> None:
    if SPARSE_KERNEL_NAMES.isdisjoint(context.kernels):
        return
    for _ in range(_MOST_ROUNDS):
        if not _remove_some(Channels(part), context):
            break


def _remove_some(channels: Channels, context: Context) -> bool:
    known = constant_channels(channels)
    spaces = {space for node in channels for space, _ in channels.segments(node)}
    needed = {s: torch.zeros(s.width, dtype=torch.bool) for s in spaces if not s.is_pinned}
    readers = [
        (layer, node.all_input_nodes[0])
        for node, layer in channels.layers.items()
        if layer.geometry.groups == 1 and node.args[0] in channels
    ]
    for layer, x in readers:
        is_needed = layer.weight.ne(0).any(0).flatten(1).any(1).cpu() & known[x].isnan()
        for space, at in channels.segments(x):
            if space in needed:
                needed[space] |= is_needed[at]
    for layer, x in readers if context.is_int8 and context.target.kind == "cpu" else ():
        for space, at in channels.segments(x):
            if space in needed and at.start % _RUN == 0 and _has_runs(layer.weight[:, at] != 0):
                needed[space] = needed[space].view(-1, _RUN).any(1).repeat_interleave(_RUN)
    kept = {space: _rounded(flags, context) for space, flags in needed.items()}
    kept = {space: index for space, index in kept.items() if len(index) < space.width}
    for layer, x in readers:
        if (index := channels.index(x, kept)) is not None:
            _absorb(layer, known[x].nan_to_num(0.0).index_fill(0, index, 0.0))
    if kept:
        channels.select(kept)
    return bool(kept)


def _has_runs(mask: Tensor) -> bool:
    """Whether its zeros come in runs of channels, which removing one channel would put askew."""
    if mask.shape[1] % _RUN:
        return False
    runs = mask.unflatten(1, (-1, _RUN)).any(2)
    return bool(runs.float().mean() < 0.9 and mask.sum() > 0.9 * _RUN * runs.sum())


def _rounded(needed: Tensor, context: Context) -> Tensor:
    """The needed channels, and enough dead ones to make a width that runs well."""
    width = good_width(int(needed.sum()), context.target.kind)
    if context.is_int8 and context.target.kind == "cuda":
        width = ceil_div(width, 16) * 16  # a pixel's bytes are read 16 at a time
    return (~needed).int().argsort(stable=True)[:width].sort().values


def good_width(count: int, device_kind: str) -> int:
    # Tensor cores work in tiles, so on a GPU a slightly narrower layer is only a more ragged one.
    multiple = 8 if device_kind == "cpu" or count <= 32 else 32 if count <= 256 else 64
    return ceil_div(max(1, count), multiple) * multiple


def _absorb(layer: FusedLayer, constants: Tensor) -> None:
    if not constants.any():
        return
    weight = in_float64(layer.weight)
    summed = (weight * constants.to(weight.device).view(1, -1, 1, 1)).sum(1, keepdim=True)

    def added_to(old: Tensor | None, share: Tensor) -> Tensor:
        total = share if old is None else share + in_float64(old)
        return total.to(layer.wide_dtype).to(layer.device)

    if any(layer.geometry.padding):
        layer.border = added_to(layer.border, summed)
    else:
        layer.set_weights(layer.weight, added_to(layer.bias, summed.flatten(1).sum(1)))
