"""Every kernel that competes in calibration."""

from sparsify.errors import Refusal
from sparsify.ir.regions import LoneLayer, Region
from sparsify.kernels.contract import Kernel
from sparsify.kernels.cpu import kernels as cpu_kernels
from sparsify.kernels.cuda import kernels as cuda_kernels
from sparsify.kernels.triton import block_sparse, depthwise, generated, tiled
from sparsify.kernels.triton import csr as triton_csr
from sparsify.kernels.triton.pointwise import global_pool, one_pass, squeeze_excite
from sparsify.kernels.triton.tiled import conv_chain, shortcut
from sparsify.kernels.triton.tiled import conv_epilogue as tiled_epilogue
from sparsify.kernels.vendor import cudnn, onednn, portable

KERNELS: tuple[Kernel, ...] = (
    cudnn.KERNEL,
    onednn.KERNEL,
    portable.KERNEL,
    tiled.KERNEL,
    triton_csr.KERNEL,
    *cpu_kernels.KERNELS,
    cuda_kernels.TWO_FOUR,
    block_sparse.KERNEL,
    depthwise.KERNEL,
    cuda_kernels.PATCH,
    tiled_epilogue.KERNEL,
    shortcut.KERNEL,
    conv_chain.KERNEL,
    depthwise.CONV_EPILOGUE,
    one_pass.KERNEL,
    generated.KERNEL,
    generated.AROUND_A_LAYER,
    global_pool.KERNEL,
    squeeze_excite.KERNEL,
    *cuda_kernels.FUSED_PATCH,
    *cuda_kernels.FUSED_TWO_FOUR,
)
KERNEL_NAMES = tuple(dict.fromkeys(kernel.name for kernel in KERNELS if kernel.takes is LoneLayer))
SPARSE_KERNEL_NAMES = frozenset(kernel.name for kernel in KERNELS if kernel.skips_zeros)


def find_kernel(name: str, device: str, is_int8: bool = False) -> Kernel:
    """The one called `name` for lone layers on a kind of device, or raises `Refusal`."""
    namesakes = [kernel for kernel in KERNELS if (kernel.name, kernel.takes) == (name, LoneLayer)]
    for kernel in sorted(namesakes, key=lambda kernel: is_int8 and not kernel.takes_int8):
        if kernel.device in (device, "any"):
            return kernel
    if not namesakes:
        raise Refusal(f"this version of sparsify has no kernel called {name!r}")
    homes = " or ".join("a CUDA GPU" if k.device == "cuda" else "a CPU" for k in namesakes)
    raise Refusal(f"{name} needs {homes}, got {device}")


def kernels_for(region: Region, name: str) -> list[Kernel]:
    """Those of this name that take the region's form. May raise `Refusal`."""
    if isinstance(region, LoneLayer):
        return [find_kernel(name, region.target.kind, region.has_int8)]
    return [kernel for kernel in KERNELS if (kernel.name, kernel.takes) == (name, type(region))]
