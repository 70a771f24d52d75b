"""One layer on the test bench: made-up input, the right answer, and each candidate against it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sparsify.errors import Fault
from sparsify.ir.layer import Layer
from sparsify.ir.reference import convolve, in_float64, reference
from sparsify.kernels.building import Buildable, dry_run
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.layouts import Layout, poisoned_allocations
from sparsify.support.comparison import rounding, tensor_mismatch

ROUNDINGS_ALLOWED = 3
_PIXELS_CHECKED = 1024  # in whole images; the rest are only searched for unwritten elements


class Bench:
    def __init__(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> None:
        self.layer = layer
        self.weight = weight
        self.bias = bias
        self._operands: dict[Layout, tuple[Tensor, Tensor | None]] = {}

    def programs(self, kernel: Kernel, config: Config) -> list[Buildable]:
        """What running this candidate would compile."""
        with dry_run() as programs:
            layout, like = config.layout, self.weight
            x = layout.empty(self.layer.input_shape, like)
            residual = (
                layout.empty(self.layer.output_shape, like) if self.layer.has_residual else None
            )
            kernel.run(kernel.pack(self.layer, config, self.weight, self.bias), x, residual)
        return programs

    def checked(self, kernel: Kernel, config: Config) -> Callable[[], Tensor]:
        """The candidate, ready to time, or raises `Fault` if its result is wrong."""
        run = functools.partial(kernel.run, kernel.pack(self.layer, config, self.weight, self.bias))
        x, residual = self._in_layout(config.layout)
        with poisoned_allocations():
            out = run(x, residual)
        tolerance = ROUNDINGS_ALLOWED * rounding(self.layer.dtype, self.layer.allow_tf32)
        require_right(kernel.name, out, self._sample, self._expected, tolerance)
        del out
        if self.layer.activation:
            # A GPU's kernel may be built for its batch; a CPU's runs the same code for one image.
            images = 1 if self.layer.target.kind == "cpu" else len(x)
            spoiled = config.layout.empty((images, *x.shape[1:]), x).copy_(x[:images])
            spoiled[0] = torch.nan
            addend = residual if residual is None or images == len(x) else residual[:images]
            if not (run(spoiled, addend)[0].isnan() | ~self._reads_input).all():
                raise Fault(f"{kernel.name}'s fused {self.layer.activation.name} drops NaN")
        return functools.partial(run, x, residual)

    def _in_layout(self, layout: Layout) -> tuple[Tensor, Tensor | None]:
        if layout not in self._operands:
            x, residual = self._values
            residual = None if residual is None else layout.convert(residual)
            self._operands[layout] = layout.convert(x), residual
        return self._operands[layout]

    @functools.cached_property
    def _values(self) -> tuple[Tensor, Tensor | None]:
        device = self.weight.device
        generator = torch.Generator(device).manual_seed(0)

        def draw(shape: tuple[int, int, int, int]) -> Tensor:
            batch, channels, height, width = shape
            values = self.weight.new_empty((batch, height, width, channels))
            values.normal_(generator=generator)
            # torch chooses by strides, so a Linear's rows get those that they have in a model.
            is_rows = self.layer.is_linear and height == width == 1
            return values.view(shape) if is_rows else values.permute(0, 3, 1, 2)

        layer = self.layer
        return draw(layer.input_shape), draw(layer.output_shape) if layer.has_residual else None

    @functools.cached_property
    def _sample(self) -> Tensor:
        return sampled_images(self.layer.output_shape, self.weight.device)

    @functools.cached_property
    def _expected(self) -> Tensor:
        x, residual = (None if t is None else t[self._sample] for t in self._values)
        assert x is not None
        return (
            reference(self.layer, x, self.weight, self.bias, residual)
            .to(self.layer.dtype)
            .to(x.device)
        )

    @functools.cached_property
    def _reads_input(self) -> Tensor:
        """Where, in one image, a non-zero weight meets a real pixel."""
        geometry = self.layer.geometry
        taps = in_float64((self.weight != 0).any(1, keepdim=True))
        ones = taps.new_ones((1, geometry.groups, *self.layer.input_size[1:]))
        return (convolve(ones, taps, None, geometry)[0] > 0.5).to(self.weight.device)


def sampled_images(shape: tuple[int, ...], device: torch.device) -> Tensor:
    batch, _, height, width = shape
    count = min(batch, max(2, _PIXELS_CHECKED // (height * width)))
    return torch.linspace(0, batch - 1, count, dtype=torch.float64).long().to(device)


def require_right(
    kernel: str, out: Tensor, sample: Tensor, expected: Tensor, tolerance: float
) -> None:
    if problem := tensor_mismatch(out[sample], expected, tolerance):
        raise Fault(f"{kernel} gave a wrong result: it {problem}")
    if out.isnan().any():
        raise Fault(f"{kernel} left part of its output unwritten")
