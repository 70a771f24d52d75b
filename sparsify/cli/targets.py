"""What the kernels offer for a layer, on this device or on a GPU that is not here."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from sparsify.calibration.bench import Bench
from sparsify.errors import Refusal
from sparsify.ir.layer import Target, mask_digest
from sparsify.ir.quantisation import Formats, Quantisation
from sparsify.kernels import find_kernel
from sparsify.kernels.contract import Config, Kernel
from sparsify.quantising.ranges import quantised_weight

Offers = dict[Kernel, Sequence[Config]]
_UNSIGNED, _SIGNED = (Quantisation(1 / 32, 0, dtype) for dtype in (torch.uint8, torch.int8))


def target_for(place: torch.device, capability: int | None) -> Target:
    """The device itself, unless another kind of card was asked for."""
    here = Target.of(place)
    return (
        here if capability is None or capability == here.capability else Target.example(capability)
    )


def in_8_bits(bench: Bench, out_dtype: torch.dtype = torch.int8) -> Bench:
    """The same layer on made-up ranges, which suit values of about 1."""
    (layer,), ((weight, bias),) = bench.region.layers, bench.constants.weights
    steps, scales = quantised_weight(weight, is_on_steps=False)
    output = _SIGNED if out_dtype == torch.int8 else out_dtype
    formats = Formats(_UNSIGNED, output, _SIGNED if layer.has_residual else None)
    layer = replace(layer, dtype=torch.int8, formats=formats, allow_tf32=False)
    return Bench.of(replace(layer, mask_digest=mask_digest(steps)), steps, bias, scales)


def offers(bench: Bench, names: Iterable[str]) -> tuple[Offers, dict[str, str]]:
    """Each kernel's configs, and by name, why the other kernels have none."""
    found: Offers = {}
    refusals = {}
    for name in names:
        try:
            kernel = find_kernel(name, bench.region.target.kind)
            found[kernel] = kernel.configs(bench.region, [bench.constants.weights[0][0] != 0])
        except Refusal as refusal:
            refusals[name] = str(refusal)
    return found, refusals
