"""`dense` on a CPU: oneDNN, as torch calls it."""

from dataclasses import replace

from sparsify.kernels.dense import portable

KERNEL = replace(portable.KERNEL, device="cpu")
