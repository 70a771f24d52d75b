"""`tiled`: im2col as an implicit GEMM on tensor cores. The unfolded input is never stored.

M runs over output pixels, N over filters, and K over a filter's taps and channels.
"""

from sparsify.kernels.contract import layer_kernel
from sparsify.kernels.triton.tiled.convolution import pack, run
from sparsify.kernels.triton.tiled.space import configs, validate

KERNEL = layer_kernel(
    "tiled",
    "cuda",
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_out=True,
)
