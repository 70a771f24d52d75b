"""What every kernel provides. Calibration, the cache, the report and the tests loop over it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.kernels.layer import DTYPE_NAMES, Layer
from sparsify.kernels.layouts import Layout


@dataclass(frozen=True)
class Config:
    """One way to run a kernel. Fields are ints, bools and strings, so that it fits in JSON."""

    @property
    def layout(self) -> Layout:
        """The layout that the kernel writes, and reads without converting."""
        raise NotImplementedError

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.to_dict().items())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Kernel:
    """Three functions. One name may have a `Kernel` for each kind of device.

    configs(layer, mask)
        The configs worth timing, likeliest first, or raises `Refusal`. `mask` is `weight != 0`.
    pack(layer, config, weight, bias)
        Whatever `run` needs. `weight` is (K, C / groups, R, S) in `layer.dtype` with channels-last
        strides, and may be kept but not changed. `bias` is fp32 or wider, or None.
    run(packed, x, residual)
        The layer's result in new memory from `layouts.allocate`. `x` and `residual` have the
        layer's dtype, logical NCHW shapes of any non-empty size, and any strides. It neither
        synchronises nor keeps state, so that graphs can capture it and threads can share it.
    """

    name: str
    device: str  # as in torch.device.type, or "any"
    skips_zeros: bool
    configs: Callable[[Layer, Tensor], Sequence[Config]]
    pack: Callable[[Layer, Any, Tensor, Tensor | None], Any]
    run: Callable[[Any, Tensor, Tensor | None], Tensor]


def require_dtype(kernel: str, layer: Layer, *dtypes: torch.dtype) -> None:
    if layer.dtype not in dtypes:
        wanted = " or ".join(DTYPE_NAMES[dtype] for dtype in dtypes)
        raise Refusal(
            f"{kernel} needs {wanted}, got {DTYPE_NAMES[layer.dtype]}; pass dtype={dtypes[0]}"
        )
