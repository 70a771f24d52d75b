"""One packed layer, and the call into the engine."""

import ctypes
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry, Layer
from sparsify.kernels.contract import require_dtype
from sparsify.kernels.cpu import abi, library, sweeps
from sparsify.kernels.cpu.blocking import MOST_TAPS
from sparsify.kernels.cpu.layout import CNHW, padded_strides, pooled

NO_SCRATCH = "the CPU engine could not allocate its scratch memory"
_MOST_PLANS = 64
_FEWEST_SHARED_PRODUCTS = 100_000  # below this, waking other threads costs more than it saves


class _Plan(NamedTuple):
    """What follows from an input's shape and strides."""

    sweep: bytes
    out_shape: tuple[int, int, int, int]
    out_strides: tuple[int, int, int, int]
    out_floats: int
    converts_input: bool
    is_small: bool


class Filters(Protocol):
    """Packed weights, in the form that one of the engine's functions reads."""

    function: ClassVar[str]

    @property
    def lanes(self) -> int: ...

    @property
    def values(self) -> np.ndarray: ...

    def describe(self, geometry: Geometry, **shared: Any) -> ctypes.Structure: ...


class Convolution:
    def __init__(self, layer: Layer, filters: Filters, bias: Tensor | None) -> None:
        self.layer, self.filters, self.bias = layer, filters, bias
        geometry = layer.geometry
        engine = library.load()
        if filters.lanes != engine.lanes():
            raise library.BuildError("these weights were packed for another kind of processor")
        # Dense filters are read a whole set or bundle at a time.
        spare = abi.BUNDLE_VECTORS * filters.lanes
        self._biases = np.zeros(geometry.out_channels + spare, np.float32)
        if bias is not None:
            self._biases[: geometry.out_channels] = bias.detach().float().numpy()
        self._convolve = getattr(engine, filters.function)
        self._plans: dict[Any, _Plan] = {}
        self.weights = bytes(self.weights_with(layer.activation))

    def weights_with(self, activation: Activation, adds_last: bool = False) -> ctypes.Structure:
        """With `adds_last`, the residual comes after the activation."""
        epilogue = abi.Epilogue(abi.Activation.of(activation), adds_last)
        bias = self._biases.ctypes.data
        return self.filters.describe(self.layer.geometry, bias=bias, epilogue=epilogue)

    def is_small(self, pixels: int) -> bool:
        geometry = self.layer.geometry
        per_pixel = len(self.filters.values) + geometry.in_channels + geometry.out_channels
        return per_pixel * max(pixels, 16) < _FEWEST_SHARED_PRODUCTS

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must point at its own arrays."""
        return Convolution, (self.layer, self.filters, self.bias)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if x.dtype is not torch.float32 or x.is_neg():
            return self(x.resolve_neg().float(), residual).to(x.dtype)
        plan = self._plans.get((x.shape, x.stride())) or self.plan(x)
        sweep, out_shape, out_strides, out_floats, converts_input, is_small = plan
        if converts_input:
            return self(CNHW.convert(x), residual)

        residual_address, residual_pitch = None, out_strides[1]
        if residual is not None:
            if (
                residual.stride() != out_strides
                or residual.shape != out_shape
                or residual.dtype is not torch.float32
                or residual.is_neg()
            ):
                residual = CNHW.convert(residual.resolve_neg().expand(out_shape), torch.float32)
                residual_pitch = residual.stride(1)
            residual_address = address(residual)

        out = pooled(out_shape, out_strides, out_floats)
        if not self._convolve(
            self.weights,
            sweep,
            address(x),
            residual_address,
            residual_pitch,
            out.data_ptr(),
            1 if is_small else torch.get_num_threads(),
        ):
            raise MemoryError(NO_SCRATCH)
        return out

    def plan(self, x: Tensor) -> _Plan:
        geometry = self.layer.geometry
        batch, channels, height, width = x.shape
        shape = geometry.output_shape(batch, height, width)
        reach = geometry.padded_size(height, width)[1] + 16 * geometry.stride[1]
        is_empty = min(*shape, *x.shape) < 1
        if channels != geometry.in_channels or is_empty or reach > sweeps.LONGEST_ROW:
            raise RuntimeError(f"an input of shape {tuple(x.shape)} does not fit {geometry}")

        steps = (*x.stride()[:3], x.stride(3) if width > 1 else 1)
        strides = padded_strides(shape)
        window = (geometry.kernel_size, geometry.stride, geometry.dilation, geometry.padding[::2])
        sweep = sweeps.single_row(x.shape, steps, strides) if geometry.is_pointwise else None
        plan = _Plan(
            sweep or sweeps.sliding(x.shape, steps, shape, strides, *window),
            shape,
            strides,
            shape[1] * strides[1],
            # Scattered rows are slow to read: better once than for every tap.
            converts_input=steps[3] != 1 and geometry.kernel_size != (1, 1),
            is_small=self.is_small(batch * shape[2] * shape[3]),
        )
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[x.shape, x.stride()] = plan
        return plan


def require_engine(kernel: str, layer: Layer) -> None:
    require_dtype(kernel, layer, torch.float32, torch.bfloat16, torch.float16)
    if reason := why_not_native(layer):
        raise Refusal(f"{kernel} needs the CPU engine, but {reason}")


def why_not_native(layer: Layer) -> str | None:
    rows, columns = layer.geometry.kernel_size
    if rows * columns > MOST_TAPS:
        return f"the engine takes at most {MOST_TAPS} taps, got {rows}x{columns}"
    if layer.activation.name not in abi.ACTIVATION_CODES:
        return f"the engine has no {layer.activation.name}"
    return library.why_unavailable()


def address(x: Tensor) -> int:
    """Refuses tensors that have no memory here, which C would crash on."""
    if not x.is_cpu or not (start := x.data_ptr()):
        raise RuntimeError(
            f"the CPU engine needs a tensor with data on the CPU, got one on {x.device}"
        )
    return start
