"""The PTX that a candidate runs. Building it needs no GPU."""

from typing import Any

import torch

from sparsify.calibration.bench import Bench
from sparsify.cli.racing import prepare
from sparsify.cli.targets import Offers
from sparsify.errors import Refusal, SparsifyError
from sparsify.kernels.building import dry_run
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.triton import launch


def _ptx_of(bench: Bench, kernel: Kernel, config: Config, out_dtype: torch.dtype) -> str:
    """Raises `Refusal` for a kernel that has none."""
    if kernel.name == "dense":
        raise Refusal("dense is the vendor's library, and has no PTX to show")
    kind = bench.region.inputs[0]
    x = config.layout.empty(kind.shape, bench.constants.weights[0][0], kind.dtype)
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
    """A launch describes a program for its tensors' GPU, or on a CPU for none at all."""
    if launch.interpreting():
        raise SparsifyError("Triton's interpreter builds no PTX; unset TRITON_INTERPRET")
    target = bench.region.target
    if program.capability == target.capability:
        return program
    overlap = getattr(config, "overlap", False) and target.features.overlaps_launches
    constants = {**dict(program.constants), "OVERLAP": overlap}
    return program._replace(capability=target.capability, constants=tuple(constants.items()))


def listings_of(
    bench: Bench, found: Offers, out_dtype: torch.dtype
) -> tuple[dict[str, str], dict[str, str]]:
    """The PTX of each kernel's first config under its title, and why other kernels have none."""
    listings, refusals = {}, {}
    for kernel, (config, *_) in found.items():
        try:
            listings[f"{kernel.name} {config}"] = _ptx_of(bench, kernel, config, out_dtype)
        except Refusal as refusal:
            refusals[kernel.name] = str(refusal)
    return listings, refusals


def as_assembly(listings: dict[str, str]) -> list[str]:
    return [f"// {title}\n{text}" for title, text in listings.items()]
