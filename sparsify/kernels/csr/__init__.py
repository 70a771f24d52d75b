"""`csr`: direct sparse convolution, whose cost follows the number of non-zero weights."""

from sparsify.kernels.csr.cpu import KERNEL as CPU
from sparsify.kernels.csr.cuda import KERNEL as CUDA

__all__ = ["CPU", "CUDA"]
