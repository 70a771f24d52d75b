"""Tensor cores truncate fp32 to TF32, which would shrink every layer's output a little."""

import torch
from torch import Tensor


def round_to_tf32(weight: Tensor) -> Tensor:
    rounded = ((weight.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(weight.isfinite() & rounded.isfinite(), rounded, weight)
