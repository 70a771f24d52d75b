"""Follows a fused kernel's hint, for a saved model and for an exported program alike."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from sparsify.calibration.contests import Contest, Entry, FusionBench
from sparsify.errors import Refusal
from sparsify.ir.regions import Constants, Region, TensorType
from sparsify.kernels import FUSED_KERNELS
from sparsify.runtime.groups import GroupPlan

NO_FUSED_KERNELS = "fused kernels need a CUDA GPU and Triton, got {}"
_LARGEST_CHECKED = 2**28  # elements of one image, in any of a group's values


def checked_plan(
    name: str,
    wanted: Any,
    fusion: Region,
    constants: Constants,
    device: torch.device,
    fusion_for: Callable[[tuple[TensorType, ...]], Region],
) -> GroupPlan:
    """The kernel `name`, packed for the config whose JSON is `wanted`, or raises `Refusal`."""
    shapes = [o.shape for o in fusion.inputs] + [layer.output_shape for layer in fusion.layers]
    if max(math.prod(shape[1:]) for shape in shapes) > _LARGEST_CHECKED:
        raise Refusal(f"{name} cannot be checked on images so large")
    refusals = []
    for kernel in FUSED_KERNELS:
        if kernel.name == name and isinstance(fusion, kernel.fuses):
            try:
                config = kernel.validate(fusion, wanted)
            except Refusal as refusal:
                refusals.append(str(refusal))
                continue
            # One image is enough to see that the kernel builds, and is right, on this device.
            one = fusion_for(tuple(replace(o, shape=(1, *o.shape[1:])) for o in fusion.inputs))
            FusionBench(Contest(one, ""), Entry(constants, device)).checked(kernel, config)
            return GroupPlan(kernel, config, fusion, kernel.pack(fusion, config, constants))
    raise Refusal("; ".join(refusals) or f"no kernel called {name!r} fuses these nodes")
