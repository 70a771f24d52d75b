"""What the bytes of an 8-bit tensor mean."""

import math
import operator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

EIGHT_BITS = (torch.int8, torch.uint8)


@dataclass(frozen=True)
class Quantisation:
    """An element `q` stands for `scale * (q - zero_point)`."""

    scale: float
    zero_point: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        """A file's numbers reach the kernels this way."""
        is_scale = isinstance(self.scale, int | float) and 0 < self.scale < math.inf
        is_byte = self.dtype in EIGHT_BITS and type(self.zero_point) is int
        if not (is_scale and is_byte and self.limits[0] <= self.zero_point <= self.limits[1]):
            raise ValueError(f"no 8-bit tensor has {str(self)[:200]}")

    @property
    def limits(self) -> tuple[int, int]:
        return torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max

    def quantise(self, x: Tensor) -> Tensor:
        """Rounds to nearest even, and saturates. NaN has no byte, so the graph looks for it."""
        steps = x.to(torch.promote_types(x.dtype, torch.float32)) / self.scale
        return steps.round_().add_(self.zero_point).clamp_(*self.limits).to(self.dtype)

    def dequantise(self, q: Tensor, dtype: torch.dtype) -> Tensor:
        wide = q.to(torch.promote_types(dtype, torch.float32), copy=True)
        return wide.sub_(self.zero_point).mul_(self.scale).to(dtype)


Format = Quantisation | torch.dtype  # the latter is a floating one


@dataclass(frozen=True)
class Formats:
    """Of the tensors that an 8-bit layer reads and writes."""

    input: Quantisation
    output: Format
    residual: Format | None = None


def dtype_of(form: Format) -> torch.dtype:
    return form.dtype if isinstance(form, Quantisation) else form


def decoded(x: Tensor, form: Format | None, dtype: torch.dtype) -> Tensor:
    """The numbers that `x` stands for."""
    return form.dequantise(x, dtype) if isinstance(form, Quantisation) else x.to(dtype)


def encoded(x: Tensor, form: Format) -> Tensor:
    return form.quantise(x) if isinstance(form, Quantisation) else x.to(form)


def without_scales(value: Any) -> Any:
    """A region or a layer, as far as its speed can tell."""
    if isinstance(value, Quantisation):
        return Quantisation(1.0, int(value.zero_point != 0), value.dtype)
    if type(value) is tuple:
        blind = tuple(map(without_scales, value))
        return value if all(map(operator.is_, blind, value)) else blind
    if not is_dataclass(value) or isinstance(value, type):
        return value
    own = {field.name: getattr(value, field.name) for field in fields(value)}
    changed = {name: new for name, old in own.items() if (new := without_scales(old)) is not old}
    return replace(value, **changed) if changed else value
