"""What every kernel provides. Calibration, the cache, the report and the tests loop over it."""

from collections.abc import Callable, Container, Sequence
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import DTYPE_NAMES, Layer
from sparsify.ir.regions import Constants, Region
from sparsify.kernels.layouts import Layout


@dataclass(frozen=True)
class Config:
    """One way to run a kernel. Fields are ints, bools and strings, so that it fits in JSON."""

    @property
    def layout(self) -> Layout:
        """The layout that the kernel writes, and reads without converting."""
        raise NotImplementedError

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float] | None:
        """For the report: how many tiles it launches, and the share of weight tiles it skips."""
        return None

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.to_dict().items())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Any, **allowed: Container[Any]) -> Self:
        """Raises `Refusal`, unless each field is of its type and among its `allowed` values."""
        known = {field.name: field for field in fields(cls)}
        needed = {name for name, field in known.items() if field.default is MISSING}
        if not (isinstance(saved, dict) and needed <= saved.keys() <= known.keys()):
            raise Refusal(f"the saved config {str(saved)[:200]} does not have {', '.join(known)}")
        for name, value in saved.items():
            if type(value) is not known[name].type or value not in allowed.get(name, (True, False)):
                raise Refusal(f"the saved config has {name}={str(value)[:40]}, which cannot run")
        return cls(**saved)


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << bits for bits in range(least.bit_length() - 1, most.bit_length()))


@dataclass(frozen=True)
class Kernel:
    """Four functions. One name may have a `Kernel` for each kind of device.

    configs(layer, mask)
        The configs worth timing, likeliest first, or raises `Refusal`. `mask` is `weight != 0`.
    validate(layer, saved)
        The config whose `to_dict` a file holds, or raises `Refusal`. It asks only whether the
        kernel can run that config, so a saved choice outlives any change to `configs`.
    pack(layer, config, weight, bias)
        Whatever `run` needs. `weight` is (K, C / groups, R, S) in `layer.dtype` with channels-last
        strides, and may be kept but not changed. `bias` is fp32 or wider, or None.
    run(packed, x, residual)
        The layer's result in new memory from `layouts.allocate`. `x` and `residual` have the
        layer's dtype, logical NCHW shapes of any non-empty size, and any strides. It neither
        synchronises nor keeps state, so that graphs can capture it and threads can share it.

    With `takes_out`, `run` takes a fourth argument, `out`, for configs whose layout is NHWC. If
    given, that receives the result and is returned. It is an NHWC tensor, or a range of the
    channels of one; then its start, its width and the whole's width are multiples of 16 bytes.
    """

    name: str
    device: str  # as in torch.device.type, or "any"
    skips_zeros: bool
    configs: Callable[[Layer, Tensor], Sequence[Config]]
    validate: Callable[[Layer, Any], Config]
    pack: Callable[[Layer, Any, Tensor, Tensor | None], Any]
    run: Callable[..., Tensor]
    takes_out: bool = False


@dataclass(frozen=True)
class FusedKernel:
    """The same four functions for one kind of `Region`, on a CUDA GPU.

    configs(fusion, masks)
        With a mask for each of `fusion.layers`.
    validate(fusion, saved)
    pack(fusion, config, constants)
    run(packed, inputs, out=None)
        The fusion's results, in NHWC. The inputs have the described dtypes, any strides, and any
        shapes that `fusion.output_shapes` accepts. `out` is for the first result.
    """

    name: str  # of the `Kernel` that it extends: `kernels=` admits both or neither
    fuses: type[Region]
    skips_zeros: bool
    configs: Callable[[Any, Sequence[Tensor]], Sequence[Config]]
    validate: Callable[[Any, Any], Config]
    pack: Callable[[Any, Any, Constants], Any]
    run: Callable[..., list[Tensor]]
    device: str = "cuda"


def require_dtype(kernel: str, layer: Layer, *dtypes: torch.dtype) -> None:
    if layer.dtype not in dtypes:
        wanted = " or ".join(DTYPE_NAMES[dtype] for dtype in dtypes)
        raise Refusal(
            f"{kernel} needs {wanted}, got {DTYPE_NAMES[layer.dtype]}; pass dtype={dtypes[0]}"
        )
