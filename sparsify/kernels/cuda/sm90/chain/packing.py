"""Lays a stack's weights out in the order that its kernel reads them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.ir.layer import Geometry
from sparsify.ir.regions import Constants, ConvChain
from sparsify.kernels.cuda.sm90.chain.arguments import tap_order
from sparsify.kernels.cuda.sm90.chain.tiling import ChainPlan, DensePlan, SparsePlan, finishes_of
from sparsify.kernels.cuda.sm90.stream import ENDS_PATCH, Stream
from sparsify.kernels.cuda.sm90.tiling import HEADER_BYTES, Plan, Tile
from sparsify.kernels.cuda.work import BLOCK, round_up


class Weights(NamedTuple):
    stages: Tensor
    step_counts: Tensor  # of sparse stages
    vectors: Tensor  # [block of filters][row][64], for head, body and tail


def pack_panels(region: ConvChain, plan: DensePlan, constants: Constants) -> Weights:
    """On the weights' own device."""
    widths = [plan.work.chunk_channels] * len(constants.weights)
    if region.head:
        widths[1] = BLOCK
    if region.tail:
        widths[-1] = BLOCK
    layers = [_panels(w, width) for (w, _), width in zip(constants.weights, widths, strict=True)]
    head = [layers.pop(0).unflatten(1, (plan.work.chunks, -1))] if region.head else []
    tail = [layers.pop()] if region.tail else []
    # For each block of the body: its panels, the shortcut's, and those of the tail that read it.
    blocks = list(torch.cat([panels.flatten(1) for panels in layers], 1))
    for block, panels in enumerate(tail[0].unbind(1) if tail else ()):
        blocks.insert(2 * block + 1 + plan.lags, panels.flatten())
    taps = [panels[:, :, :, tap_order(plan)].permute(1, 3, 2, 0, 4).flatten() for panels in head]
    stages = torch.cat(taps + blocks)
    vectors = _vectors(region, plan, constants)
    if not plan.work.has_bytes:  # a thread's columns come in pairs, which are 8 apart
        vectors = vectors.view(-1, 2, 4, 2).transpose(1, 2).reshape(vectors.shape)
    return Weights(stages, stages.new_empty(0), vectors)


def _panels(weight: Tensor, channel_multiple: int) -> Tensor:
    """As [64 filters][64 channels][tap], each in matrices of [8 filters][16 bytes of channels]."""
    padded = _padded(_padded(weight.detach().flatten(2), 1, channel_multiple), 0, BLOCK)
    unit, taps = 16 // weight.itemsize, padded.shape[2]
    if weight.itemsize == 1:  # a thread's two pairs of columns round into one word
        padded = padded.unflatten(0, (-1, 4, 2, 2)).transpose(1, 2).flatten(0, 3)
    matrices = padded.reshape(len(padded) // BLOCK, 8, 8, -1, BLOCK // unit, unit, taps)
    return matrices.permute(0, 3, 6, 1, 4, 2, 5).flatten(3)


def pack_steps(
    pack_stream: Callable[[Plan, Sequence[Tensor]], Stream],
    region: ConvChain,
    plan: SparsePlan,
    constants: Constants,
) -> Weights:
    """Packs each layer as if it ran alone, and deals its stages out to the warpgroups."""
    weights = [weight.detach().cpu() for weight, _ in constants.weights]
    bodies, ends = plan.tile.warpgroups, plan.end_groups

    def blocks(geometry: Geometry, weight: Tensor, tile: Tile) -> list[np.ndarray]:
        """The stages of each block of filters."""
        work = replace(plan.work, geometry=geometry, shortcut=None)
        stream = pack_stream(Plan.of(work, replace(tile, warpgroups=1)), [weight])
        lengths = stream.step_counts.count_nonzero(1)
        return [stages[:n].numpy() for stages, n in zip(stream.stages, lengths, strict=True)]

    def over_slots(weight: Tensor, slot_bytes: int) -> list[np.ndarray]:
        """For a weight of [filter][slot][channel]. Slots side by side are like a filter's taps."""
        filters, slots, channels = weight.shape
        dilation = 1, slot_bytes // (channels * weight.itemsize)
        geometry = Geometry(channels, filters, (1, slots), dilation=dilation)
        return blocks(geometry, weight.mT[:, :, None], Tile(1, 1, 1, 1, 1, plan.tile.stage_steps))

    # Blocks of zeros even out the ends' shares.
    head, tail = [], []
    if region.head:
        own = blocks(region.head.geometry, _padded(weights.pop(0), 0, ends * BLOCK), plan.tile)
        head = [_by_patch(own[group::ends]) for group in range(ends)]
    if region.tail:
        weight = _padded(weights.pop(), 0, ends * BLOCK)
        parts = weight.reshape(len(weight), -1, plan.tail_slots, BLOCK).transpose(0, 1)
        tail = over_slots(parts.flatten(0, 1), plan.result_block_bytes)
    width = BLOCK if region.head else plan.work.chunk_channels
    weight = torch.cat([_padded(weight.flatten(1), 1, width) for weight in weights], 1)
    body = over_slots(weight.unflatten(1, (-1, width)), plan.patch_slot_bytes)
    streams = [body[group::bodies] for group in range(bodies)]
    streams += [head[group::ends] + tail[group::ends] for group in range(ends)]
    joined = [torch.from_numpy(np.concatenate(stream)) for stream in streams]
    stages = torch.nn.utils.rnn.pad_sequence(joined, batch_first=True)
    vectors = _vectors(region, plan, constants)
    stream = Stream.of(_headers(stages.numpy()), stages.to(vectors.device))
    return Weights(stream.stages, stream.step_counts, vectors)


def _padded(weight: Tensor, axis: int, multiple: int) -> Tensor:
    later = [0, 0] * (weight.ndim - 1 - axis)
    return F.pad(weight, [*later, 0, -weight.shape[axis] % multiple])


def _headers(stages: np.ndarray) -> np.ndarray:
    return stages[..., :HEADER_BYTES].view(np.uint16)


def _by_patch(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """The stages of blocks whose sums are held at once, and so take turns at each patch."""
    ends = [_headers(stages)[:, 1] & ENDS_PATCH for stages in blocks]
    patches = np.concatenate([np.cumsum(own) - own for own in ends])
    return np.concatenate(blocks)[np.argsort(patches, kind="stable")]


def _vectors(region: ConvChain, plan: ChainPlan, constants: Constants) -> Tensor:
    first, last = bool(region.head), len(region.layers) - bool(region.tail)
    tables = []
    owners = slice(first), slice(first, last), slice(last, None)
    for finish, own in zip(finishes_of(region), owners, strict=True):
        if weights := constants.weights[own]:
            filters = round_up(len(weights[0][0]), BLOCK)
            tables.append(finish.vectors(Constants(weights, scales=constants.scales[own]), filters))
    rows = torch.cat(tables, 1)[: plan.links.vector_rows]
    return rows.unflatten(1, (-1, BLOCK)).transpose(0, 1).contiguous()
