"""The CPU engine's kernels."""

from sparsify.kernels.cpu import csr, depthwise, panel, winograd

KERNELS = (csr.KERNEL, panel.KERNEL, winograd.KERNEL, depthwise.KERNEL)
