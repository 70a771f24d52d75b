"""The PTX that a candidate runs. Building it needs no GPU."""

from typing import Any

import torch

from sparsify.calibration.bench import Bench
from sparsify.cli.racing import prepare
from sparsify.errors import Refusal, SparsifyError
from sparsify.kernels.building import dry_run
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.triton import launch


def ptx_of(bench: Bench, kernel: Kernel, config: Config, out_dtype: torch.dtype) -> str:
    """Raises `Refusal` for a kernel that has none."""
    if kernel.name == "dense":
        raise Refusal("dense is the vendor's library, and has no PTX to show")
    if launch.interpreting():
        raise SparsifyError("Triton's interpreter builds no PTX; unset TRITON_INTERPRET")
    x = config.layout.empty(bench.region.inputs[0].shape, bench.constants.weights[0][0])
    with dry_run() as programs:
        prepare(bench, kernel, config, x, out_dtype)()
    listings = []
    program: Any
    for program in dict.fromkeys(programs):
        if isinstance(program, launch.TritonProgram):
            listings.append(_for_target(program, bench, config).build().asm["ptx"])
        elif hasattr(program, "ptx"):
            listings.append(program.ptx())
    if not listings:
        raise Refusal(f"{kernel.name} has no PTX to show")
    return "\n".join(listings)


def _for_target(
    program: launch.TritonProgram, bench: Bench, config: Config
) -> launch.TritonProgram:
    """A launch on CPU tensors describes a program for no GPU at all."""
    if program.capability:
        return program
    constants = {**dict(program.constants), "OVERLAP": getattr(config, "overlap", False)}
    capability = bench.region.target.capability
    return program._replace(capability=capability, constants=tuple(constants.items()))
