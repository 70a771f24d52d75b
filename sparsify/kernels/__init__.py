"""Every kernel that competes in calibration."""

from sparsify.errors import Refusal
from sparsify.kernels import (
    block_sparse,
    csr,
    dense,
    depthwise,
    panel,
    patch,
    tiled,
    two_four,
    winograd_cpu,
)
from sparsify.kernels.contract import FusedKernel, Kernel
from sparsify.kernels.sweeps import averaging, exciting, finishing
from sparsify.kernels.tiled import finishing as tiled_finishing
from sparsify.kernels.tiled import merging, stacking

KERNELS: tuple[Kernel, ...] = (
    dense.CUDA,
    dense.CPU,
    dense.PORTABLE,
    tiled.KERNEL,
    csr.CUDA,
    csr.CPU,
    panel.KERNEL,
    winograd_cpu.KERNEL,
    two_four.KERNEL,
    block_sparse.KERNEL,
    depthwise.KERNEL,
    patch.KERNEL,
)
FUSED_KERNELS: tuple[FusedKernel, ...] = (
    tiled_finishing.KERNEL,
    merging.KERNEL,
    stacking.KERNEL,
    depthwise.FINISHING,
    finishing.KERNEL,
    averaging.KERNEL,
    exciting.KERNEL,
    patch.FINISHED,
    patch.STACKED,
    two_four.FINISHED,
    two_four.STACKED,
)
KERNEL_NAMES = tuple(dict.fromkeys(kernel.name for kernel in KERNELS))
SPARSE_KERNEL_NAMES = frozenset(kernel.name for kernel in KERNELS if kernel.skips_zeros)


def find_kernel(name: str, device: str) -> Kernel:
    """The kernel called `name` for a kind of device, or raises `Refusal`."""
    namesakes = [kernel for kernel in KERNELS if kernel.name == name]
    for kernel in namesakes:
        if kernel.device in (device, "any"):
            return kernel
    if not namesakes:
        raise Refusal(f"this version of sparsify has no kernel called {name!r}")
    homes = " or ".join("a CUDA GPU" if k.device == "cuda" else "a CPU" for k in namesakes)
    raise Refusal(f"{name} needs {homes}, got {device}")
