"""The modules that stand in a compiled graph for a convolution or Linear and what it absorbed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.kernels.activations import Activation
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.layer import Geometry, Layer, Target, tf32_allowed
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.reference import convolve
from sparsify.runtime.convention import autocast_dtype

Size = tuple[int, int, int]  # batch, height, width
PLAIN_FORMS = ("conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


class Region(nn.Module):
    """What the report lists: one call of a layer, with its weights folded."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, name: str, form: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.name = name
        self.form = form  # the torch function that the source model calls
        self.dtype = dtype
        self.sparsity = 0.0
        self.fused_with: list[str] = []
        self.fused_operations: list[str] = []
        self.register_buffer("weight", None)
        self.register_buffer("bias", None)
        self.training = False

    def set_weights(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight.detach().to(self.dtype)
        self.bias = None if bias is None else bias.detach().to(self.dtype)

    def extra_repr(self) -> str:
        return " + ".join([f"{self.form} {self.name!r}", *self.fused_operations])


class PlainConvolution(Region):
    """A transposed or 3-D convolution: norms fold into it, and torch runs it."""

    def __init__(self, name: str, form: str, dtype: torch.dtype, options: dict[str, Any]) -> None:
        super().__init__(name, form, dtype)
        self.options = options

    def forward(self, x: Tensor) -> Tensor:
        return getattr(torch, self.form)(x, self.weight, self.bias, **self.options)


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    config: Config
    layer: Layer
    packed: Any


class FusedLayer(Region):
    """A Conv2d, Conv1d or Linear with its epilogue, and a packed kernel for each tuned size."""

    def __init__(
        self,
        name: str,
        form: str,
        dtype: torch.dtype,
        geometry: Geometry,
        autocast: torch.dtype | None,
    ) -> None:
        super().__init__(name, form, dtype)
        self.geometry = geometry
        self.autocast = autocast
        self.activation = Activation()
        self.has_residual = False
        self.plans: dict[Size, Plan] = {}

    def set_weights(self, weight: Tensor, bias: Tensor | None) -> None:
        """In the form that dense kernels use as it is, so that they hold no second copy."""
        weight = weight.detach().reshape(self.geometry.weight_shape).to(self.dtype)
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        wide = torch.promote_types(self.dtype, torch.float32)
        self.bias = None if bias is None else bias.detach().to(wide).contiguous()

    def describe(self, size: Size, mask_digest: str = "") -> Layer:
        is_linear, device = self.form == "linear", self.weight.device
        may_use_tf32 = self.dtype == torch.float32 and device.type == "cuda"
        return Layer(
            self.geometry,
            size,
            self.dtype,
            Target.of(device),
            self.activation,
            has_bias=self.bias is not None,
            has_residual=self.has_residual,
            is_linear=is_linear,
            allow_tf32=may_use_tf32 and tf32_allowed(is_linear),
            mask_digest=mask_digest,
        )

    def adopt(self, kernel: Kernel, config: Config, layer: Layer) -> None:
        packed = kernel.pack(layer, config, self.weight, self.bias)
        self.plans[layer.input_size] = Plan(kernel, config, layer, packed)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        images = self.as_images(x)
        if autocast_dtype(x.device) != self.autocast:
            return self._finish(self._plain_product(images), x, residual)
        if not self._kernel_may_run(images, residual):
            residual = None if residual is None else residual.to(self.dtype)
            with torch.autocast(x.device.type, enabled=False):
                return self._finish(self._plain_product(images.to(self.dtype)), x, residual)
        plan = self._plan_for(images)
        if images.dtype != self.dtype:
            images = plan.config.layout.convert(images, self.dtype)
        if residual is not None:
            residual = self.as_images(residual).to(self.dtype)
        if self.autocast is None:
            return self._like(plan.kernel.run(plan.packed, images, residual), x)
        with torch.autocast(x.device.type, enabled=False):
            return self._like(plan.kernel.run(plan.packed, images, residual), x)

    def as_images(self, x: Tensor) -> Tensor:
        if self.form == "linear":
            return x.reshape(math.prod(x.shape[:-1]), x.shape[-1], 1, 1)
        if self.form == "conv1d":
            x = x.unsqueeze(-2)
        return x.unsqueeze(0) if x.dim() == 3 else x

    def _like(self, out: Tensor, x: Tensor) -> Tensor:
        """Undoes `as_images`."""
        if self.form == "linear":
            return out.reshape(*x.shape[:-1], out.shape[1])
        if self.form == "conv1d":
            out = out.squeeze(2)
        return out.squeeze(0) if out.dim() > x.dim() else out

    def _kernel_may_run(self, images: Tensor, residual: Tensor | None) -> bool:
        """Everything else goes to torch, which also raises the errors that the source would."""
        if not self.plans or images.dim() != 4 or images.device != self.weight.device:
            return False
        batch, channels, height, width = images.shape
        shape = self.geometry.output_shape(batch, height, width)
        if channels != self.geometry.in_channels or min(*shape, height, width) < 1:
            return False
        needs_grad = images.requires_grad
        if residual is not None:
            needs_grad |= residual.requires_grad
            if residual.dim() == 0 or self.as_images(residual).shape != shape:
                return False
        if needs_grad and torch.is_grad_enabled():
            return False
        tuned = next(iter(self.plans.values())).layer
        return not tuned.allow_tf32 or tf32_allowed(tuned.is_linear)

    def _plan_for(self, images: Tensor) -> Plan:
        batch, _, height, width = images.shape
        size = (batch, height, width)
        return self.plans.get(size) or self.plans[nearest(self.plans, size)]

    def _plain_product(self, images: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.dtype)
        if self.form != "linear":
            return convolve(images, self.weight, bias, self.geometry)
        rows = nn.functional.linear(images.permute(NHWC.order), self.weight.flatten(1), bias)
        return rows.permute(0, 3, 1, 2)

    def _finish(self, out: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
        out = self._like(out, x)
        return self.activation(out if residual is None else out + residual)


def nearest(sizes: Iterable[tuple[int, ...]], wanted: tuple[int, ...]) -> Any:
    """The tuned size closest in batch and then in area, so that a model's layers choose alike."""

    def distance(size: tuple[int, ...]) -> tuple[float, float]:
        ratios = size[0] / wanted[0], math.prod(size[1:]) / math.prod(wanted[1:])
        return abs(math.log(ratios[0])), abs(math.log(ratios[1]))

    return min(sizes, key=distance)
