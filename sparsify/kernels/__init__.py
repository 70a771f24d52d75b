"""Every kernel that competes in calibration."""

from sparsify.errors import Refusal
from sparsify.kernels import block_sparse, csr, dense, panel, tiled, two_four
from sparsify.kernels.contract import Kernel

KERNELS: tuple[Kernel, ...] = (
    dense.CUDA,
    dense.CPU,
    dense.PORTABLE,
    tiled.KERNEL,
    csr.CUDA,
    csr.CPU,
    panel.KERNEL,
    two_four.KERNEL,
    block_sparse.KERNEL,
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
