"""What the kernels offer for a layer, on this device or on a GPU that is not here."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Layer, Target
from sparsify.ir.regions import LoneLayer
from sparsify.kernels import find_kernel
from sparsify.kernels.contract import Config, Kernel

Offers = dict[Kernel, Sequence[Config]]


def target_for(place: torch.device, capability: int | None) -> Target:
    """The device itself, unless another kind of card was asked for."""
    here = Target.of(place)
    return (
        here if capability is None or capability == here.capability else Target.example(capability)
    )


def offers(layer: Layer, weight: Tensor, names: Iterable[str]) -> tuple[Offers, dict[str, str]]:
    """Each kernel's configs, and by name, why the other kernels have none."""
    found: Offers = {}
    refusals = {}
    for name in names:
        try:
            kernel = find_kernel(name, layer.target.kind)
            found[kernel] = kernel.configs(LoneLayer.of(layer), [weight != 0])
        except Refusal as refusal:
            refusals[name] = str(refusal)
    return found, refusals
