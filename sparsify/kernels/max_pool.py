"""Max-pooling that keeps its input's layout. ATen's NHWC kernel also writes unused indices."""

from torch import Tensor

from sparsify.ir.epilogues import Epilogue, Pool, Window
from sparsify.kernels.cpu.pooling import try_max_pool
from sparsify.kernels.triton.epilogue import has_pitch
from sparsify.kernels.triton.launch import can_run_on
from sparsify.kernels.triton.pointwise.one_pass import MOST_TAPS, sweep


def max_pool(x: Tensor, window: Window) -> Tensor:
    rows, columns = window.kernel_size
    if (
        x.dim() == 4
        and not x.requires_grad
        and can_run_on(x)
        and rows * columns <= MOST_TAPS
        and x.shape[1] > 1
        and has_pitch(x)
        and min(window.output_length(x.shape[2 + axis], axis) for axis in (0, 1)) > 0
    ):
        return sweep(x, Epilogue(x.dtype, (), Pool(window), keeps_unpooled=False))
    if x.is_cpu and (out := try_max_pool(x, window)) is not None:
        return out
    return Pool(window)(x)
