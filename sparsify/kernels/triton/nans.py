"""Fills the samples that are marked with NaN, and does not touch the others."""

from torch import Tensor

from sparsify.kernels.layouts import NCHW, NHWC
from sparsify.kernels.triton.launch import can_run_on, launch


def try_fill(y: Tensor, nans: Tensor) -> bool:
    """`nans` has a number for each image, which is NaN or zero."""
    fits = y.dim() == 4 and y.shape[:1] == nans.shape and y.device == nans.device
    if not (fits and can_run_on(y) and can_run_on(nans) and (NHWC.holds(y) or NCHW.holds(y))):
        return False
    arguments = y, nans.contiguous(), y.numel() // len(y)
    launch("sparsify.kernels.triton.programs:fill_nans", len(y), arguments, {}, overlap=True)
    return True
