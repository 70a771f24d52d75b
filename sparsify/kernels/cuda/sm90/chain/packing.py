"""Lays a stack's weights out in the order that its kernel reads them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, ConvChain
from sparsify.kernels.cuda.sm90.chain.arguments import tap_order
from sparsify.kernels.cuda.sm90.chain.tiling import ChainPlan, DensePlan, SparsePlan, finishes_of
from sparsify.kernels.cuda.sm90.stream import ENDS_PATCH, Stream
from sparsify.kernels.cuda.sm90.tiling import HEADER_BYTES, Plan
from sparsify.kernels.cuda.work import BLOCK, Work, round_up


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
        blocks.insert(2 * block + 1 + plan.tile.lags, panels.flatten())
    taps = [panels[:, :, :, tap_order(plan)].permute(1, 3, 2, 0, 4).flatten() for panels in head]
    stages = torch.cat(taps + blocks)
    vectors = _vectors(region, plan, constants)
    if not plan.work.has_bytes:  # a thread's columns come in pairs, which are 8 apart
        vectors = vectors.view(-1, 2, 4, 2).transpose(1, 2).reshape(vectors.shape)
    return Weights(stages, stages.new_empty(0), vectors)


def _panels(weight: Tensor, channel_multiple: int) -> Tensor:
    """As [64 filters][64 channels][tap], each in matrices of [8 filters][16 bytes of channels]."""
    filters, channels, height, width = weight.shape
    border = (0, 0, 0, -channels % channel_multiple, 0, -filters % BLOCK)
    padded, unit = F.pad(weight.detach().flatten(2), border), 16 // weight.itemsize
    if weight.itemsize == 1:  # a thread's two pairs of columns round into one word
        padded = padded.unflatten(0, (-1, 4, 2, 2)).transpose(1, 2).flatten(0, 3)
    matrices = padded.reshape(len(padded) // BLOCK, 8, 8, -1, BLOCK // unit, unit, height * width)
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

    def blocks(layer: Layer, *own: Tensor) -> list[np.ndarray]:
        """The stages of each block of filters."""
        work = Work(layer.geometry, shortcut=plan.work.shortcut if len(own) > 1 else None)
        groups = 1 if layer is region.body else ends  # blocks of zeros even their shares out
        stream = pack_stream(Plan.of(work, replace(plan.tile, warpgroups=groups)), own)
        lengths = stream.step_counts.count_nonzero(1)
        return [stages[:n].numpy() for stages, n in zip(stream.stages, lengths, strict=True)]

    head = [blocks(region.head, weights.pop(0))] if region.head else []
    tail = [blocks(region.tail, weights.pop())] if region.tail else []
    body = blocks(region.body, *weights)
    streams = [body[group::bodies] for group in range(bodies)]
    streams += [[_by_patch(end[group::ends]) for end in head + tail] for group in range(ends)]
    joined = [torch.from_numpy(np.concatenate(stream)) for stream in streams]
    stages = torch.nn.utils.rnn.pad_sequence(joined, batch_first=True)
    vectors = _vectors(region, plan, constants)
    stream = Stream.of(_headers(stages.numpy()), stages.to(vectors.device))
    return Weights(stream.stages, stream.step_counts, vectors)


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
