"""Follows a saved choice of kernel, for a saved model and for an exported program alike."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from sparsify.calibration.bench import Bench
from sparsify.errors import Refusal
from sparsify.ir.regions import Constants, Region, TensorType
from sparsify.kernels import kernels_for
from sparsify.kernels.contract import Choice, Plan

NO_FUSED_KERNELS = "fused kernels need a CUDA GPU and Triton, got {}"
_LARGEST_CHECKED = 2**28  # elements of one image, in any of a group's values


def checked_choice(name: str, saved: Any, region: Region, bench: Bench) -> Choice:
    """The kernel `name` with the config whose JSON is `saved`, or raises why not.

    `bench` has the region at a small size, which is enough to see that the kernel builds, and is
    right, on this device.
    """
    refusals = []
    for kernel in kernels_for(region, name):
        try:
            choice = Choice(kernel, kernel.validate(region, saved))
        except Refusal as refusal:
            refusals.append(str(refusal))
            continue
        bench.checked(*choice)
        return choice
    raise Refusal("; ".join(refusals) or f"no kernel called {name!r} fuses these nodes")


def checked_plan(
    name: str,
    saved: Any,
    region: Region,
    constants: Constants,
    device: torch.device,
    region_for: Callable[[tuple[TensorType, ...]], Region],
) -> Plan:
    """For a fused region, which is checked on one image."""
    shapes = [x.shape for x in region.inputs] + [layer.output_shape for layer in region.layers]
    if max(math.prod(shape[1:]) for shape in shapes) > _LARGEST_CHECKED:
        raise Refusal(f"{name} cannot be checked on images so large")
    one = region_for(tuple(replace(x, shape=(1, *x.shape[1:])) for x in region.inputs))
    choice = checked_choice(name, saved, region, Bench(one, constants, device))
    return Plan.of(*choice, region, constants)
