"""One packed layer, and the call into the engine."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsify.kernels.csr.cpu import abi, library
from sparsify.kernels.csr.cpu.blocking import BlockedFilters, Blocking
from sparsify.kernels.csr.cpu.layout import CNHW, padded_strides, pooled
from sparsify.kernels.layer import Layer

_MOST_PLANS = 64
_FEWEST_SHARED_PRODUCTS = 100_000  # below this, waking other threads costs more than it saves
_LONGEST_ROW = 2**30  # the engine counts columns in 32 bits


class _Plan(NamedTuple):
    """What follows from an input's shape and strides."""

    sweep: bytes
    out_shape: tuple[int, int, int, int]
    out_strides: tuple[int, int, int, int]
    out_floats: int
    converts_input: bool
    is_small: bool


class Convolution:
    def __init__(
        self, layer: Layer, blocking: Blocking, filters: BlockedFilters, bias: np.ndarray
    ) -> None:
        self.layer, self.blocking, self.filters, self.bias = layer, blocking, filters, bias
        geometry, activation = layer.geometry, layer.activation
        engine = library.load()
        if blocking.lanes != engine.lanes():
            raise library.BuildError("these weights were packed for another kind of processor")
        arrays = (filters.starts, filters.segments, filters.offsets, filters.values, bias)
        self._convolve = engine.convolve
        self._plans: dict[Any, _Plan] = {}
        self._weights = bytes(
            abi.Weights(
                *(array.ctypes.data for array in arrays),
                geometry.groups,
                geometry.out_channels // geometry.groups,
                geometry.in_channels // geometry.groups,
                blocking.chunk_filters,
                blocking.block_channels,
                blocking.row_vectors,
                abi.ACTIVATION_CODES.index(activation.name),
                activation.alpha,
                activation.beta,
            )
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must point at its own arrays."""
        return Convolution, (self.layer, self.blocking, self.filters, self.bias)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if x.dtype is not torch.float32:
            return self(x.float(), residual).to(x.dtype)
        plan = self._plans.get((x.shape, x.stride())) or self._plan(x)
        sweep, out_shape, out_strides, out_floats, converts_input, is_small = plan
        if converts_input:
            return self(CNHW.convert(x), residual)

        residual_address, residual_pitch = None, out_strides[1]
        if residual is not None:
            if (
                residual.stride() != out_strides
                or residual.shape != out_shape
                or residual.dtype is not torch.float32
            ):
                residual = CNHW.convert(residual.expand(out_shape), torch.float32)
                residual_pitch = residual.stride(1)
            residual_address = address(residual)

        out = pooled(out_shape, out_strides, out_floats)
        if not self._convolve(
            self._weights,
            sweep,
            address(x),
            residual_address,
            residual_pitch,
            out.data_ptr(),
            1 if is_small else torch.get_num_threads(),
        ):
            raise MemoryError("csr could not allocate its scratch memory")
        return out

    def _plan(self, x: Tensor) -> _Plan:
        geometry = self.layer.geometry
        batch, channels, height, width = x.shape
        shape = geometry.output_shape(batch, height, width)
        reach = geometry.padded_size(height, width)[1] + 16 * geometry.stride[1]
        if channels != geometry.in_channels or min(*shape, *x.shape) < 1 or reach > _LONGEST_ROW:
            raise RuntimeError(f"an input of shape {tuple(x.shape)} does not fit {geometry}")

        image_step, channel_step, *steps = x.stride()
        if width == 1:
            steps[1] = 1
        y_axis, x_axis = (
            abi.Axis(
                x.shape[2 + i],
                steps[i],
                shape[2 + i],
                geometry.kernel_size[i],
                geometry.stride[i],
                geometry.dilation[i],
                geometry.padding[2 * i],
            )
            for i in (0, 1)
        )
        pixels = batch * shape[2] * shape[3]
        if geometry.is_pointwise and pixels < _LONGEST_ROW and (step := _pixel_step(x)):
            # One long row keeps vectors whole, however narrow the images are.
            batch = 1
            y_axis, x_axis = abi.Axis(1, 0, 1, 1, 1, 1), abi.Axis(pixels, step, pixels, 1, 1, 1)

        strides = padded_strides(shape)
        bounds = (abi.extent(x.shape, x.stride()), strides[1], strides[0])
        sweep = abi.Sweep(batch, image_step, channels, channel_step, y_axis, x_axis, *bounds)
        products = (len(self.filters.values) + channels + shape[1]) * max(pixels, 16)
        plan = _Plan(
            bytes(sweep),
            shape,
            strides,
            shape[1] * strides[1],
            # Scattered rows are read float by float: better once than for every tap.
            converts_input=steps[1] != 1 and geometry.kernel_size != (1, 1),
            is_small=products < _FEWEST_SHARED_PRODUCTS,
        )
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[x.shape, x.stride()] = plan
        return plan


def address(x: Tensor) -> int:
    """Refuses tensors that have no memory here, which C would crash on."""
    if not x.is_cpu or not (start := x.data_ptr()):
        raise RuntimeError(f"csr needs a tensor with data on the CPU, got one on {x.device}")
    return start


def _pixel_step(x: Tensor) -> int | None:
    """The distance between one pixel and the next, if it is the same through the whole batch."""
    axes = [(x.shape[i], x.stride(i)) for i in (3, 2, 0) if x.shape[i] > 1]
    step = span = axes[0][1] if axes else 1
    for size, stride in axes:
        if stride != span:
            return None
        span *= size
    return step
