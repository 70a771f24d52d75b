"""The modules that stand in a compiled graph for a convolution or Linear and what it absorbed."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sparsify.errors import SparsifyError
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry, Layer, Target, tf32_allowed
from sparsify.ir.phases import Phases
from sparsify.ir.quantisation import Formats, decoded, dtype_of, encoded
from sparsify.ir.reference import convolve, in_float64
from sparsify.ir.regions import Constants, LoneLayer
from sparsify.kernels.contract import Config, Kernel, Plan
from sparsify.kernels.layouts import NHWC
from sparsify.kernels.triton.launch import can_run_on
from sparsify.kernels.vendor.integer import exact_sums
from sparsify.runtime.joins import Slot
from sparsify.runtime.watched import ReadOnly
from sparsify.support import private
from sparsify.support.modes import autocast_dtype, foreign_mode, refuse_torch_export
from sparsify.support.spilling import is_on_host, recall
from sparsify.support.structure import tensors_in

Size = tuple[int, int, int]  # batch, height, width
_MOST_ROUTES = 64
_LARGEST_WHOLE_BORDER_MAP = 2**23  # elements; a larger one is broadcast on each call
_SOURCES_SETTINGS = ("stride", "padding", "dilation", "groups", "padding_mode", "kernel_size")
PLAIN_FORMS = ("conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


class CompiledLayer(nn.Module):
    """What the report lists: one call of a layer, with its weights folded."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, name: str, form: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.name = name
        self.form = form  # the torch function that the source model calls
        self.dtype = dtype
        self.phases: Phases | None = None  # with these, it calls the transposed form instead
        self.sparsity = 0.0
        self.pattern = ""
        self.fused_with: list[str] = []
        self.fused_operations: list[str] = []
        self.removed_channels = 0
        self.removed_filters = 0
        self.is_reordered = False
        self.plans: dict[Size, Plan] = {}
        self.overrides: dict[str, Any] = {}  # like a hook, one makes every layer run by itself
        self.register_buffer("weight", None)
        self.register_buffer("bias", None)
        self.training = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            self.overrides[name] = value
        self._refuse_if_sealed(name, value)
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._refuse_if_sealed(name, tensor)
        super().register_buffer(name, tensor, persistent)

    def seal(self, assumed: Iterable[str]) -> None:
        """From now on, what could not take effect raises. `assumed` are the source's names."""
        for name, tensor in self._buffers.items():
            if tensor is not None:
                self._buffers[name] = ReadOnly(f"the {name} of {self.name!r}").view_of(tensor)
        own = [*self._buffers, *(name for name in vars(self) if not name.startswith("_"))]
        self._sealed = frozenset([*own, *_SOURCES_SETTINGS, *assumed])

    def _refuse_if_sealed(self, name: str, value: Any) -> None:
        if name in vars(self).get("_sealed", ()) and getattr(self, name, self) is not value:
            raise SparsifyError(
                f"{self.name!r} is folded and packed, so setting its {name} could not take effect; "
                "change the source model instead, and compile or refit it"
            )

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        like = torch.empty(0, dtype=self.dtype, device=self.weight.device)
        if (fn(like).dtype, fn(like).device) != (like.dtype, like.device):
            self._refuse_if_sealed("weight", None)
        return self

    def __delattr__(self, name: str) -> None:
        self._refuse_if_sealed(name, self)
        super().__delattr__(name)
        self.overrides.pop(name, None)

    def set_weights(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight.detach().to(self.dtype)
        self.bias = None if bias is None else bias.detach().to(self.dtype)

    def tensors(self) -> list[Tensor]:
        """All that it holds, packed or not."""
        return list(self.buffers())

    @property
    def out_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def operation(self) -> str:
        return self.form.replace("conv", "conv_transpose") if self.phases else self.form

    def extra_repr(self) -> str:
        return " + ".join([f"{self.operation} {self.name!r}", *self.fused_operations])


class PlainConvolution(CompiledLayer):
    """A convolution that no kernel takes, such as a 3-D one: norms fold in, and torch runs it."""

    def __init__(self, name: str, form: str, dtype: torch.dtype, options: dict[str, Any]) -> None:
        super().__init__(name, form, dtype)
        self.options = options

    def forward(self, x: Tensor) -> Tensor:
        return getattr(torch, self.form)(x, self.weight, self.bias, **self.options)


class _Route(NamedTuple):
    """What follows from an input's shape alone."""

    plan: Plan
    out_shape: torch.Size
    is_images: bool


class FusedLayer(CompiledLayer):
    """A Conv2d, Conv1d or Linear with its epilogue, and a packed kernel for each tuned size.

    `border` stands for input channels that were removed because they are constant: it is their
    summed filter, which zero padding makes answer differently near the image's edges.

    With `formats` it has 8 bits: its weight is int8, and each filter has one of the `scales`.
    """

    border: Tensor | None
    scales: Tensor | None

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
        self.formats: Formats | None = None
        self.register_buffer("scales", None)
        self.register_buffer("border", None)
        self.border_maps: dict[Size, Tensor] = {}  # for the whole batch, or for one image
        self._routes: dict[torch.Size, _Route] = {}
        self._is_weight_spilled = self._are_plans_spilled = False

    def set_weights(self, weight: Tensor, bias: Tensor | None) -> None:
        """In the form that dense kernels use as it is, so that they hold no second copy."""
        weight = weight.detach().reshape(self.geometry.weight_shape).to(self.dtype)
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.bias = None if bias is None else bias.detach().to(self.wide_dtype).contiguous()
        self.device = weight.device

    @property
    def wide_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def out_dtype(self) -> torch.dtype:
        return dtype_of(self.formats.output) if self.formats else self.dtype

    @property
    def residual_dtype(self) -> torch.dtype:
        return dtype_of(self.formats.residual or self.dtype) if self.formats else self.dtype

    @property
    def constants(self) -> Constants:
        scales = () if self.scales is None else [self.scales]
        return Constants([(self.weight, self.bias)], scales=scales)

    def quantise(
        self, formats: Formats, weight: Tensor, bias: Tensor | None, scales: Tensor
    ) -> None:
        self.dtype, self.formats, self.scales = torch.int8, formats, scales
        self.set_weights(weight, bias)

    def describe(self, size: Size, mask_digest: str = "") -> Layer:
        is_linear = self.form == "linear"
        may_use_tf32 = self.dtype == torch.float32 and self.device.type == "cuda"
        return Layer(
            self.geometry,
            size,
            self.dtype,
            Target.of(self.device),
            self.activation,
            has_bias=self.bias is not None,
            has_residual=self.has_residual or self.border is not None,
            is_linear=is_linear,
            allow_tf32=may_use_tf32 and tf32_allowed(is_linear),
            mask_digest=mask_digest,
            formats=self.formats,
        )

    def adopt(self, kernel: Kernel, config: Config, layer: Layer) -> None:
        self.plans[layer.input_size] = Plan.of(kernel, config, LoneLayer.of(layer), self.constants)
        if self.border is not None:
            border_map = self.border_map(*layer.input_size[1:])
            whole = border_map.expand(layer.output_shape)
            is_small = whole.numel() <= _LARGEST_WHOLE_BORDER_MAP and not self.has_residual
            laid = config.layout.convert(whole if is_small else border_map)
            self.border_maps[layer.input_size] = laid
        self._routes.clear()

    def tensors(self) -> list[Tensor]:
        packed = [plan.packed for plan in self.plans.values()]
        return tensors_in([*self.buffers(), self.border_maps, *packed])

    def note_spilled(self) -> None:
        """The first call that needs what no program reads will then bring it back."""
        packed = tensors_in([self.border_maps, *(plan.packed for plan in self.plans.values())])
        self._is_weight_spilled = is_on_host(self.weight)
        self._are_plans_spilled = any(map(is_on_host, packed))

    def _recall(self) -> None:
        if recall(self.tensors()):
            self._is_weight_spilled = self._are_plans_spilled = False

    @contextlib.contextmanager
    def without_plans(self) -> Iterator[None]:
        kept = self.plans, self._routes
        self.plans, self._routes = {}, {}
        try:
            yield
        finally:
            self.plans, self._routes = kept

    def forward(
        self, x: Tensor, residual: Tensor | None = None, into: Slot | None = None
    ) -> Tensor:
        if private.dispatch_mode_count() and foreign_mode():
            refuse_torch_export()
            # It could not see into a kernel.
            return self._plain(x if self.formats else x.to(self.dtype), residual)
        route = self._routes.get(x.shape) or self.route(x)
        if autocast_dtype(self.device) != self.autocast:
            return self._plain(x, residual)
        if self.autocast is None:
            return self._run(route, x, residual, into)
        with torch.autocast(self.device.type, enabled=False):
            return self._run(route, x, residual, into)

    def _run(
        self, route: _Route | None, x: Tensor, residual: Tensor | None, into: Slot | None
    ) -> Tensor:
        if route is None or not self._kernel_may_run(route, x, residual):
            return self.by_torch(x, residual)
        if self._are_plans_spilled:
            self._recall()
        plan, _, is_images = route
        images = x if is_images else self.as_images(x)
        if self.formats:
            images = self._as_bytes(images)
        elif images.dtype is not self.dtype:
            images = plan.config.layout.convert(images, self.dtype)
        if residual is not None and not (is_images and residual.dtype is self.residual_dtype):
            residual = self.as_images(residual).to(self.residual_dtype)
        if self.border_maps:
            residual = self.with_border(plan, images, residual)
        inputs = (images,) if residual is None else (images, residual)
        if into is not None and is_images and plan.takes_out:
            return plan.kernel.run(plan.packed, inputs, into(route.out_shape, self.out_dtype, x))[0]
        (out,) = plan.kernel.run(plan.packed, inputs)
        return out if is_images else self.from_images(out, x)

    def as_images(self, x: Tensor) -> Tensor:
        if self.form == "linear":
            return x.reshape(math.prod(x.shape[:-1]), x.shape[-1], 1, 1)
        if self.form == "conv1d":
            x = x.unsqueeze(-2)
        return x.unsqueeze(0) if x.dim() == 3 else x

    def from_images(self, out: Tensor, x: Tensor) -> Tensor:
        """Undoes what `as_images` did to `x`."""
        if self.form == "linear":
            return out.reshape(*x.shape[:-1], out.shape[1])
        if self.form == "conv1d":
            out = out.squeeze(2)
        return out.squeeze(0) if out.dim() > x.dim() else out

    def route(self, x: Tensor) -> _Route | None:
        """None leaves the call to torch, which also raises the errors that the source would."""
        images = self.as_images(torch.empty(x.shape, device="meta"))
        if not self.plans or images.dim() != 4:
            return None
        batch, channels, height, width = images.shape
        shape = self.geometry.output_shape(batch, height, width)
        if channels != self.geometry.in_channels or min(*shape, height, width) < 1:
            return None
        plan = self.plans[nearest(self.plans, (batch, height, width))]
        out_shape = self.from_images(images.new_empty(shape), x).shape
        route = _Route(plan, out_shape, self.form == "conv2d" and x.dim() == 4)
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        self._routes[x.shape] = route
        return route

    def _kernel_may_run(self, route: _Route, x: Tensor, residual: Tensor | None) -> bool:
        needs_grad = x.requires_grad
        if residual is not None:
            needs_grad |= residual.requires_grad
            if residual.shape != route.out_shape or residual.device != self.device:
                return False
        if x.device != self.device or (needs_grad and torch.is_grad_enabled()):
            return False
        tuned = route.plan.layer
        return not tuned.allow_tf32 or tf32_allowed(tuned.is_linear)

    def border_map(self, height: int, width: int) -> Tensor:
        """In float64, which neither autocast nor TF32 touches."""
        assert self.border is not None
        border = in_float64(self.border)
        sums = convolve(border.new_ones((1, 1, height, width)), border, None, self.geometry)
        return sums.to(self.residual_dtype).to(self.device)

    def with_border(self, plan: Plan, images: Tensor, residual: Tensor | None) -> Tensor:
        batch, _, height, width = images.shape
        border_map = self.border_maps[plan.layer.input_size]
        if (height, width) != plan.layer.input_size[1:]:
            border_map = self.border_map(height, width)
        if len(border_map) != batch:
            border_map = border_map[:1].expand(batch, -1, -1, -1)
        return border_map if residual is None else residual + border_map

    def by_torch(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Without its kernels."""
        residual = None if residual is None else residual.to(self.residual_dtype)
        return self._plain(x if self.formats else x.to(self.dtype), residual)

    def _as_bytes(self, x: Tensor) -> Tensor:
        assert self.formats is not None
        form = self.formats.input
        if x.dtype is not form.dtype and not x.is_floating_point():
            raise RuntimeError(f"{self.name!r} takes {form.dtype} or floats, got {x.dtype}")
        if x.dtype is form.dtype:
            return x
        return NHWC.pad(x, x.shape[1], (0, 0, 0, 0), form) if can_run_on(x) else form.quantise(x)

    def _plain_int8(self, formats: Formats, x: Tensor, residual: Tensor | None) -> Tensor:
        assert self.scales is not None
        images = self._as_bytes(self.as_images(x))
        with torch.autocast(self.device.type, enabled=False):
            out = exact_sums(images, formats.input.zero_point, self.weight, self.geometry)
        out *= self.scales[:, None, None] * formats.input.scale
        if self.bias is not None:
            out += self.bias[:, None, None]
        if self.border is not None:
            out += self.border_map(*images.shape[2:])
        out = self.from_images(out, x)
        if residual is not None:
            out = out + decoded(residual, formats.residual, out.dtype)
        return encoded(self.activation(out), formats.output)

    def _plain(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self._is_weight_spilled:
            self._recall()
        if self.formats:
            return self._plain_int8(self.formats, x, residual)
        images, bias = self.as_images(x), None if self.bias is None else self.bias.to(self.dtype)
        if self.form == "linear":
            out = nn.functional.linear(x, self.weight.flatten(1), bias)
        else:
            # The weight's layout would otherwise decide the layout of the input's gradient.
            weight = self.weight.contiguous() if x.requires_grad else self.weight
            out = convolve(images, weight, bias, self.geometry)
            if self.border is not None:
                out = out + self.border_map(*images.shape[2:]).to(out.dtype)
            out = self.from_images(out, x)
        return self.activation(out if residual is None else out + residual)


def hook_tables(layers: Iterable[CompiledLayer]) -> list[dict[Any, Any]]:
    """Live tables. While any has an entry, someone expects each layer's own, whole call."""
    tables: list[dict[Any, Any]] = [
        private.global_hooks,
        private.global_pre_hooks,
    ]
    for layer in layers:
        tables += [layer._forward_hooks, layer._forward_pre_hooks, layer.overrides]
    return tables


def nearest(sizes: Iterable[tuple[int, ...]], wanted: tuple[int, ...]) -> Any:
    """The tuned size closest in batch and then in area, so that a model's layers choose alike."""

    def distance(size: tuple[int, ...]) -> tuple[float, float]:
        ratios = size[0] / wanted[0], math.prod(size[1:]) / math.prod(wanted[1:])
        return abs(math.log(ratios[0])), abs(math.log(ratios[1]))

    return min(sizes, key=distance)
