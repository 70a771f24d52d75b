"""Turns a group's hints into packed kernels, each checked on the device that is to run it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal, why_failed
from sparsify.exporting.released import layer_ops
from sparsify.exporting.released.group_description import Description, Hint, Size, resized
from sparsify.ir.layer import Target, mask_digest
from sparsify.ir.regions import Constants, Region, TensorType
from sparsify.kernels.contract import Plan
from sparsify.kernels.triton.launch import can_launch_on
from sparsify.runtime.layers import FusedLayer
from sparsify.storage import container, limits
from sparsify.storage.choices import NO_FUSED_KERNELS, checked_plan
from sparsify.storage.layers import read_unpacked

_CHECKING_BYTES_PER_ELEMENT = 8


def pack_group(
    description: Description, constants: Sequence[Tensor], device: torch.device, problems: list[str]
) -> dict[Size, Plan | None]:
    """Adds to `problems` the reason for each hint that gives way to the layers' own kernels."""
    with container.reading(layer_ops.SUBJECT):
        layers, vectors = _read_layers(description, constants)
    digests = {role: mask_digest(layer.weight) for role, layer in layers.items()}
    placed = replace(description.region, target=Target.of(device))
    held = Constants([(layer.weight, layer.bias) for layer in layers.values()], vectors)

    def region_for(inputs: tuple[TensorType, ...]) -> Region:
        return resized(
            placed, inputs, lambda role, size: layers[role].describe(size, digests[role])
        )

    def follow(hint: Hint) -> Plan:
        if not can_launch_on(device):
            raise Refusal(NO_FUSED_KERNELS.format(device))
        if any(constant.device != device for constant in constants):
            raise Refusal(f"{hint.kernel} needs all its weights on {device}")
        region = region_for(hint.inputs)
        if [k.dtype for k in region.layers] != [k.dtype for k in placed.layers]:
            raise Refusal(f"{hint.kernel} was chosen for weights of another dtype")
        return checked_plan(hint.kernel, hint.config, region, held, device, region_for)

    plans: dict[Size, Plan | None] = dict.fromkeys(description.hints)
    for size, hint in description.hints.items():
        try:
            plans[size] = hint and follow(hint)
        except torch.OutOfMemoryError:
            raise  # the next call may have room
        except Exception as error:
            problems.append(why_failed(hint.kernel if hint else "", error))
    return plans


def _read_layers(
    description: Description, constants: Sequence[Tensor]
) -> tuple[dict[str, FusedLayer], Tensor | None]:
    """Without plans, once the memory that the hints ask for is known to be within the limits."""
    weights, vectors = description.split(constants)
    hints = [hint for hint in description.hints.values() if hint]
    elements = (math.prod(operand.shape[1:]) for hint in hints for operand in hint.inputs)
    asked = _CHECKING_BYTES_PER_ELEMENT * sum(elements)
    outline = description.region
    fusions = [
        resized(outline, hint.inputs, lambda r, size: replace(getattr(outline, r), input_size=size))
        for hint in hints
    ]
    layers: dict[str, Any] = {}
    for role, (weight, bias) in weights.items():
        entry = layer_ops.layer_entry(description.layers[role], bias, None)
        plans = [{"size": getattr(region, role).input_size} for region in fusions]
        asked += limits.check_layers([{**entry, "plans": plans}], [weight.nbytes])
        layers[role] = read_unpacked(entry, [t for t in (weight, bias) if t is not None], None)
    limits.check_bytes(asked, limits.allowance(sum(tensor.nbytes for tensor in constants)))
    return layers, None if vectors is None else vectors.float().contiguous()
