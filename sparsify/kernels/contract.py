"""What every kernel provides. Calibration, the cache, the report and the tests loop over it."""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import DTYPE_NAMES, Layer
from sparsify.ir.regions import Constants, LoneLayer, Region
from sparsify.kernels.layouts import NHWC, Layout


@dataclass(frozen=True)
class Config:
    """One way to run a kernel. Fields are ints, bools and strings, so that it fits in JSON."""

    @property
    def layout(self) -> Layout:
        """The layout that the kernel writes, and reads without converting."""
        raise NotImplementedError

    @property
    def product_share(self) -> float:
        """For the report: its multiplications, over those of a direct convolution."""
        return 1.0

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float] | None:
        """For the report: how many tiles it launches, and the share of weight tiles it skips."""
        return None

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.to_dict().items())

    def to_dict(self) -> dict[str, Any]:
        unsaid = {f.name: f.default for f in fields(self) if f.metadata.get("is_optional")}
        return {k: v for k, v in asdict(self).items() if unsaid.get(k, MISSING) != v}

    @classmethod
    def from_dict(cls, saved: Any, **allowed: Container[Any]) -> Self:
        """Raises `Refusal`, unless each field is of its type and among its `allowed` values."""
        known = {own.name: own for own in fields(cls)}
        needed = {name for name, own in known.items() if own.default is MISSING}
        if not (isinstance(saved, dict) and needed <= saved.keys() <= known.keys()):
            raise Refusal(f"the saved config {str(saved)[:200]} does not have {', '.join(known)}")
        for name, value in saved.items():
            if type(value) is not known[name].type or value not in allowed.get(name, (True, False)):
                raise Refusal(f"the saved config has {name}={str(value)[:40]}, which cannot run")
        return cls(**saved)


def optional(default: Any) -> Any:
    """A config's field that is not written at its default, so older choices read as they did."""
    return field(default=default, metadata={"is_optional": True})


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << bits for bits in range(least.bit_length() - 1, most.bit_length()))


@dataclass(frozen=True, eq=False)
class Kernel:
    """Four functions, for one form of region on one kind of device. Several may share a name.

    configs(region, masks)
        The configs worth timing, likeliest first, or raises `Refusal`. There is a mask,
        `weight != 0`, for each of `region.layers`.
    validate(region, saved)
        The config whose `to_dict` a file holds, or raises `Refusal`. It asks only whether the
        kernel can run that config, so a saved choice outlives any change to `configs`.
    pack(region, config, constants)
        Whatever `run` needs. A weight is (K, C / groups, R, S) in its layer's dtype with
        channels-last strides, and may be kept but not changed. A bias is fp32 or wider, or None.
    run(packed, inputs, out=None)
        The region's results, in new memory from `layouts.allocate` and in `config.layout`. The
        inputs have the described dtypes, any strides, and any shapes that `region.output_shapes`
        accepts. It neither synchronises nor keeps state, so that graphs can capture it and threads
        can share it.

    `out` is given only with `takes_out`, and for configs whose layout is NHWC. It receives the
    first result. It is an NHWC tensor, or a range of the channels of one; then its start, its width
    and the whole's width are multiples of 16 bytes.

    Without `takes_int8`, `configs` and `validate` refuse every region that has an 8-bit tensor.
    """

    name: str  # `kernels=` admits all of one name, or none
    device: str  # as in torch.device.type, or "any"
    takes: type[Region]
    skips_zeros: bool
    configs: Callable[[Any, Sequence[Tensor]], Sequence[Config]]
    validate: Callable[[Any, Any], Config]
    pack: Callable[[Any, Any, Any], Any]
    run: Callable[..., Sequence[Tensor]]
    takes_out: bool = True
    takes_int8: bool = False

    def __post_init__(self) -> None:
        if not self.takes_int8:
            for name in ("configs", "validate"):
                check = functools.partial(_unless_int8, self.name, getattr(self, name))
                object.__setattr__(self, name, check)


def _unless_int8(kernel: str, function: Callable[..., Any], region: Region, other: Any) -> Any:
    if region.has_int8:
        raise Refusal(f"{kernel} needs floating-point values, got 8-bit ones")
    return function(region, other)


class Choice(NamedTuple):
    kernel: Kernel
    config: Config


@dataclass(frozen=True)
class Plan:
    """A choice, packed with a region's weights."""

    kernel: Kernel
    config: Config
    region: Region
    packed: Any

    @staticmethod
    def of(kernel: Kernel, config: Config, region: Region, constants: Constants) -> "Plan":
        return Plan(kernel, config, region, kernel.pack(region, config, constants))

    @functools.cached_property
    def layer(self) -> Layer:
        """Of a lone layer's plan."""
        (layer,) = self.region.layers
        return layer

    @property
    def takes_out(self) -> bool:
        return self.kernel.takes_out and self.config.layout == NHWC


def layer_kernel(
    name: str,
    device: str,
    skips_zeros: bool,
    configs: Callable[[Layer, Tensor], Sequence[Config]],
    validate: Callable[[Layer, Any], Config],
    pack: Callable[..., Any],
    run: Callable[..., Tensor],
    takes_out: bool = False,
    takes_int8: bool = False,
) -> Kernel:
    """For a lone layer, from functions of its one mask, weight, bias, input and residual.

    An 8-bit layer's `pack` gets the scales after the bias.
    """

    @functools.wraps(run)
    def run_layer(packed: Any, inputs: Sequence[Tensor], out: Tensor | None = None) -> list[Tensor]:
        x, residual = inputs[0], inputs[1] if len(inputs) > 1 else None
        return [run(packed, x, residual) if out is None else run(packed, x, residual, out)]

    return Kernel(
        name,
        device,
        LoneLayer,
        skips_zeros,
        lambda region, masks: configs(region.layer, masks[0]),
        lambda region, saved: validate(region.layer, saved),
        lambda region, config, held: pack(region.layer, config, *held.weights[0], *held.scales),
        run_layer,
        takes_out,
        takes_int8,
    )


def require_dtype(kernel: str, layer: Layer, *dtypes: torch.dtype) -> None:
    if layer.dtype not in dtypes:
        wanted = " or ".join(DTYPE_NAMES[dtype] for dtype in dtypes)
        raise Refusal(
            f"{kernel} needs {wanted}, got {DTYPE_NAMES[layer.dtype]}; pass dtype={dtypes[0]}"
        )
