"""The CPU engine's kernels."""

from sparsify.kernels.cpu import csr, panel, winograd

KERNELS = (csr.KERNEL, panel.KERNEL, winograd.KERNEL)
