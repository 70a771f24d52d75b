"""`dense`: the vendor's library, under the same contract as every other kernel."""

from sparsify.kernels.dense.cpu import KERNEL as CPU
from sparsify.kernels.dense.cuda import KERNEL as CUDA
from sparsify.kernels.dense.portable import KERNEL as PORTABLE

__all__ = ["CPU", "CUDA", "PORTABLE"]
