"""Lays a stack's weights out in the order that chain.cu reads them, on their own device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.ir.regions import Constants
from sparsify.kernels.cuda.sm90.chain.arguments import tap_order
from sparsify.kernels.cuda.sm90.chain.tiling import ChainPlan
from sparsify.kernels.cuda.work import BLOCK


def pack_constants(plan: ChainPlan, constants: Constants) -> tuple[Tensor, Tensor]:
    """The panels of weights, and the biases of head, body and tail."""
    layers = [(_panels(weight), _padded(weight, bias)) for weight, bias in constants.weights]
    head = [layers.pop(0)] if plan.links.head_blocks else []
    tail = [layers.pop()] if plan.links.tail_blocks else []
    # For each block of the body: its panels, the shortcut's, and those of the tail that read it.
    blocks = [panels.flatten(1) for panels, _ in layers]
    blocks += [panels.transpose(0, 1).flatten(1) for panels, _ in tail]
    stream = [panels[:, :, tap_order(plan)].permute(1, 2, 0, 3).flatten() for panels, _ in head]
    stream.append(torch.cat(blocks, 1).flatten())

    body_bias = torch.stack([bias for _, bias in layers]).sum(0)
    biases = torch.cat([bias for _, bias in head] + [body_bias] + [bias for _, bias in tail])
    # Of 16 filters, a thread has a pair of the first 8 and a pair of the last.
    return torch.cat(stream), biases.view(-1, 2, 4, 2).transpose(1, 2).flatten()


def _panels(weight: Tensor) -> Tensor:
    """As [64 filters][64 channels][tap], each in 8x8 matrices like [8 filters][8 channels]."""
    filters, channels, height, width = weight.shape
    padded = F.pad(weight.detach().flatten(2), (0, 0, 0, -channels % BLOCK, 0, -filters % BLOCK))
    matrices = padded.reshape(len(padded) // BLOCK, 8, 8, -1, 8, 8, height * width)
    return matrices.permute(0, 3, 6, 1, 4, 2, 5).flatten(3)


def _padded(weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()
    return F.pad(bias.to(weight.device, torch.float32), (0, -len(bias) % BLOCK))
