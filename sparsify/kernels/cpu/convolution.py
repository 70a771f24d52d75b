"""One packed layer, and the call into the engine."""

import ctypes
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry, Layer
from sparsify.ir.quantisation import EIGHT_BITS, Quantisation
from sparsify.kernels.contract import require_dtype
from sparsify.kernels.cpu import abi, library, sweeps
from sparsify.kernels.cpu.blocking import MOST_TAPS, DirectFilters
from sparsify.kernels.cpu.layout import CNHW, padded_strides, pooled

NO_SCRATCH = "the CPU engine could not allocate its scratch memory"
_FOREIGN = "these weights were packed for another kind of processor"
_MOST_PLANS = 64
_FEWEST_SHARED_PRODUCTS = 100_000  # below this, waking other threads costs more than it saves


class _Plan(NamedTuple):
    """What follows from an input's shape and strides."""

    sweep: bytes
    out_shape: tuple[int, int, int, int]
    out_strides: tuple[int, int, int, int]
    out_count: int
    converts_input: bool
    is_small: bool


class Ending(NamedTuple):
    """What follows the sums. The residual and the output are floats unless they are quantised."""

    activation: Activation
    residual: Quantisation | None = None
    output: Quantisation | None = None
    adds_last: bool = False  # the residual comes after the activation


class Filters(Protocol):
    """Packed weights, in the form that one of the engine's functions reads."""

    function: ClassVar[str]

    @property
    def lanes(self) -> int: ...

    @property
    def values(self) -> np.ndarray: ...

    def describe(self, geometry: Geometry, **shared: Any) -> ctypes.Structure: ...


class Sums(NamedTuple):
    """Of an 8-bit layer, for each filter."""

    scales: Tensor
    totals: Tensor  # of its weights


class Convolution:
    def __init__(
        self, layer: Layer, filters: Filters, bias: Tensor | None, sums: Sums | None = None
    ) -> None:
        self.layer, self.filters, self.bias, self.sums = layer, filters, bias, sums
        count, engine = layer.geometry.out_channels, library.load()
        if filters.lanes != engine.lanes():
            raise library.BuildError(_FOREIGN)
        # Dense filters are read a whole set or bundle at a time.
        spare = abi.BUNDLE_VECTORS * filters.lanes
        self._biases = self._starts = np.zeros(count + spare, np.float32)
        if bias is not None:
            self._biases[:count] = bias.detach().float().numpy()
        if layer.formats and sums:
            form = layer.formats.input
            self._scales = (sums.scales.double() * form.scale).float().numpy()
            self._starts = np.zeros(count + spare, np.int32)
            zero = abi.Format.of(form).zero - engine.panel_flip()
            self._starts[:count] = (sums.totals * -zero).int().numpy()
        self._dtypes = tuple(
            dtype if dtype in EIGHT_BITS else torch.float32
            for dtype in (layer.out_dtype, layer.in_dtype, layer.residual_dtype)
        )
        self._convolve = getattr(engine, filters.function)
        self._plans: dict[Any, _Plan] = {}
        self.weights = bytes(self.weights_with(self.ending))

    @property
    def ending(self) -> Ending:
        formats = self.layer.formats
        forms = (formats.residual, formats.output) if formats else (None, None)
        residual, output = (form if isinstance(form, Quantisation) else None for form in forms)
        return Ending(self.layer.activation, residual, output)

    def weights_with(self, ending: Ending) -> ctypes.Structure:
        epilogue = abi.Epilogue(abi.Activation.of(ending.activation), ending.adds_last)
        epilogue.residual, epilogue.output = map(abi.Format.of, (ending.residual, ending.output))
        if self.layer.formats:
            epilogue.input = abi.Format.of(self.layer.formats.input)
            epilogue.scales, epilogue.shifts = self._scales.ctypes.data, self._biases.ctypes.data
            largest = np.abs(self._scales).max() * 2.0**31 + np.abs(self._biases).max()
            largest += 255 * epilogue.residual.scale
            epilogue.is_bounded = bool(largest < 2.0**30 * epilogue.output.scale)
        bias = self._starts.ctypes.data
        return self.filters.describe(self.layer.geometry, bias=bias, epilogue=epilogue)

    @property
    def products(self) -> int:
        """For each pixel."""
        return len(self.filters.values) * (4 if self.filters.values.dtype == np.uint32 else 1)

    @property
    def may_end_in_bytes(self) -> bool:
        """With a residual or an output of them, whatever it reads."""
        if isinstance(filters := self.filters, DirectFilters):
            return not filters.blocking.patches.across
        return filters.function == "depthwise"

    def takes(self, *dtypes: torch.dtype) -> bool:
        """Whether the engine itself writes and reads these: the output, the input, any residual."""
        return dtypes == self._dtypes[: len(dtypes)]

    def is_small(self, pixels: int) -> bool:
        geometry = self.layer.geometry
        per_pixel = self.products + geometry.in_channels + geometry.out_channels
        return per_pixel * max(pixels, 16) < _FEWEST_SHARED_PRODUCTS

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must point at its own arrays."""
        return _restored, (
            library.load().pairs_saturate(),
            self.layer,
            self.filters,
            self.bias,
            self.sums,
        )

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        out_dtype, in_dtype, residual_dtype = self._dtypes
        if x.dtype is not in_dtype or x.is_neg():
            _require_convertible(x, in_dtype)
            out = self(x.resolve_neg().to(in_dtype), residual)
            return out if self.sums else out.to(x.dtype)
        plan = self._plans.get((x.shape, x.stride())) or self.plan(x)
        sweep, out_shape, out_strides, out_count, converts_input, is_small = plan
        if converts_input:
            return self(CNHW.convert(x), residual)

        residual_address, residual_pitch = None, out_strides[1]
        if residual is not None:
            if (
                residual.stride() != out_strides
                or residual.shape != out_shape
                or residual.dtype is not residual_dtype
                or residual.is_neg()
            ):
                _require_convertible(residual, residual_dtype)
                residual = CNHW.convert(residual.resolve_neg().expand(out_shape), residual_dtype)
                residual_pitch = residual.stride(1)
            residual_address = address(residual)

        out = pooled(out_shape, out_strides, out_count, out_dtype)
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
        return out.to(self.layer.out_dtype) if self.sums else out

    def plan(self, x: Tensor) -> _Plan:
        geometry = self.layer.geometry
        batch, channels, height, width = x.shape
        shape = geometry.output_shape(batch, height, width)
        reach = geometry.padded_size(height, width)[1] + 16 * geometry.stride[1]
        is_empty = min(*shape, *x.shape) < 1
        if channels != geometry.in_channels or is_empty or reach > sweeps.LONGEST_ROW:
            raise RuntimeError(f"an input of shape {tuple(x.shape)} does not fit {geometry}")

        steps = (*x.stride()[:3], x.stride(3) if width > 1 else 1)
        strides = padded_strides(shape, self._dtypes[0])
        window = (geometry.kernel_size, geometry.stride, geometry.dilation, geometry.padding[::2])
        sweep = sweeps.single_row(x.shape, steps, strides) if geometry.is_pointwise else None
        plan = _Plan(
            sweep or sweeps.sliding(x.shape, steps, shape, strides, *window),
            shape,
            strides,
            shape[1] * strides[1],
            # Scattered rows are slow to read: better once than for every tap.
            converts_input=steps[3] != 1 and (geometry.kernel_size != (1, 1) or bool(self.sums)),
            is_small=self.is_small(batch * shape[2] * shape[3]),
        )
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[x.shape, x.stride()] = plan
        return plan


def _require_convertible(x: Tensor, dtype: torch.dtype) -> None:
    if x.dtype is not dtype and (dtype in EIGHT_BITS or x.dtype in EIGHT_BITS):
        raise RuntimeError(f"this layer was packed to read {dtype}, got {x.dtype}")


def _restored(pairs_saturate: bool, layer: Layer, *rest: Any) -> Convolution:
    if layer.formats and pairs_saturate != library.load().pairs_saturate():
        raise library.BuildError(_FOREIGN)
    return Convolution(layer, *rest)


def require_engine(kernel: str, layer: Layer) -> None:
    require_dtype(kernel, layer, torch.float32, torch.bfloat16, torch.float16, torch.int8)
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
