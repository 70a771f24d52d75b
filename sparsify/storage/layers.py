"""A layer's logical weights, geometry and kernel hints, to and from the file."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from sparsify.calibration.bench import Bench
from sparsify.errors import why_failed
from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.layer import DTYPE_NAMES, FLOATING_DTYPES, Geometry, mask_digest
from sparsify.ir.phases import Phases
from sparsify.ir.quantisation import Format, Formats, Quantisation
from sparsify.ir.regions import LoneLayer
from sparsify.kernels import find_kernel
from sparsify.runtime.layers import PLAIN_FORMS, CompiledLayer, FusedLayer, PlainConvolution, Size
from sparsify.storage.choices import checked_choice
from sparsify.storage.container import are_whole, require
from sparsify.storage.tensors import TensorWriter, held_at
from sparsify.storage.values import read_value, write_value

_LARGEST_CHECKED_IMAGE = 64
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def write_layer(layer: CompiledLayer, tensors: TensorWriter) -> dict[str, Any]:
    device = layer.weight.device
    entry: dict[str, Any] = {
        "name": layer.name,
        "form": layer.form,
        "weight": tensors.add(layer.weight),
        "bias": tensors.add(layer.bias),
        "fused_operations": layer.fused_operations,
    }
    if isinstance(layer, PlainConvolution):
        entry["options"] = {key: write_value(v, device) for key, v in layer.options.items()}
    if isinstance(layer, FusedLayer):
        entry.update(describe_layer(layer), border=tensors.add(layer.border))
        if layer.formats:
            entry.update(scales=tensors.add(layer.scales), formats=_write_formats(layer.formats))
    if layer.phases:
        entry["phases"] = asdict(layer.phases)
    return entry


def describe_layer(layer: FusedLayer) -> dict[str, Any]:
    """All but the tensors. Exported programs hold this too, so a change needs a version there."""
    activation = layer.activation
    return {
        "name": layer.name,
        "form": layer.form,
        "fused_operations": layer.fused_operations,
        "geometry": asdict(layer.geometry),
        "activation": write_value(
            [activation.name, activation.alpha, activation.beta], layer.device
        ),
        "has_residual": layer.has_residual,
        "plans": [
            {"size": size, "kernel": plan.kernel.name, "config": plan.config.to_dict()}
            for size, plan in layer.plans.items()
        ],
    }


def read_layer(
    entry: dict[str, Any], tensors: list[Tensor], autocast: torch.dtype | None, problems: list[str]
) -> CompiledLayer:
    """Adds to `problems` the reason for each hint that gives way to `dense`.

    `limits.check_layers` has vouched for the sizes.
    """
    layer = read_unpacked(entry, tensors, autocast)
    if isinstance(layer, FusedLayer) and entry["plans"]:
        digest = mask_digest(layer.weight)
        for hint in entry["plans"]:
            _follow(layer, hint, digest, problems)
    return layer


def read_unpacked(
    entry: dict[str, Any], tensors: list[Tensor], autocast: torch.dtype | None
) -> CompiledLayer:
    """The layer with no plans, which torch's own operations run."""
    name, form, weight = str(entry["name"]), entry["form"], held_at(tensors, entry["weight"])
    bias = None if entry["bias"] is None else held_at(tensors, entry["bias"])
    dtypes = (torch.int8,) if "formats" in entry and form not in PLAIN_FORMS else FLOATING_DTYPES
    require(weight.dtype in dtypes and weight.numel(), f"{name!r} has no usable weight")
    is_usable = bias is None or (bias.dtype in FLOATING_DTYPES and bias.device == weight.device)
    require(is_usable, f"{name!r} has no usable bias")
    layer: CompiledLayer
    if form in PLAIN_FORMS:
        require("geometry" not in entry, f"{name!r} has a geometry that its form cannot have")
        options = {key: read_value(v, weight.device) for key, v in entry["options"].items()}
        require(_plain_fits(form, weight, bias, options), f"{name!r}'s weights do not fit it")
        layer = PlainConvolution(name, form, weight.dtype, options)
    else:
        require(form in ("conv1d", "conv2d", "linear"), f"{name!r} is of the unknown form {form!r}")
        geometry = read_geometry(entry["geometry"], name)
        require(_suits(form, geometry), f"{name!r} has a geometry that its form cannot have")
        fits = weight.shape == geometry.weight_shape and (
            bias is None or bias.shape == weight.shape[:1]
        )
        require(fits, f"{name!r}'s weights do not fit its geometry")
        layer = FusedLayer(name, form, weight.dtype, geometry, autocast)
        function, alpha, beta = read_value(entry["activation"], weight.device)
        require(function in ACTIVATIONS, f"{name!r} has the unknown activation {function!r}")
        layer.activation = Activation(function, float(alpha), float(beta))
        layer.has_residual = bool(entry["has_residual"])
        layer.phases = _read_phases(entry["phases"], geometry, name) if "phases" in entry else None
        if entry["border"] is not None:
            layer.border = border = held_at(tensors, entry["border"])
            fits = border.shape == (len(weight), 1, *geometry.kernel_size)
            is_usable = border.dtype in FLOATING_DTYPES and border.device == weight.device
            require(
                fits and is_usable and geometry.groups == 1, f"{name!r}'s border does not fit it"
            )
        if "formats" in entry:
            _read_int8(layer, entry, held_at(tensors, entry["scales"]), weight)
    layer.fused_operations = [str(operation) for operation in entry["fused_operations"]]
    layer.set_weights(weight, bias)
    return layer


def _write_formats(formats: Formats) -> dict[str, Any]:
    def write(form: Format | None) -> Any:
        if isinstance(form, Quantisation):
            return [form.scale, form.zero_point, DTYPE_NAMES[form.dtype]]
        return form and DTYPE_NAMES[form]

    return {role: write(form) for role, form in vars(formats).items()}


def _read_int8(layer: FusedLayer, entry: dict[str, Any], scales: Tensor, weight: Tensor) -> None:
    def read(form: Any) -> Any:
        if isinstance(form, list):
            scale, zero_point, dtype = form
            return Quantisation(scale, zero_point, _DTYPES[dtype])
        require(form is None or _DTYPES[form] in FLOATING_DTYPES, "a format lacks its scale")
        return form and _DTYPES[form]

    formats = Formats(**{role: read(form) for role, form in entry["formats"].items()})
    has_border, is_quantised = layer.border is not None, isinstance(formats.residual, Quantisation)
    fits = (formats.residual is not None) == (layer.has_residual or has_border)
    fits &= isinstance(formats.input, Quantisation) and formats.output is not None
    require(fits and not (has_border and is_quantised), f"{layer.name!r}'s formats do not fit it")
    fits = (scales.shape, scales.dtype) == (weight.shape[:1], torch.float32)
    require(fits and scales.device == weight.device, f"{layer.name!r}'s scales do not fit it")
    layer.formats, layer.scales = formats, scales.contiguous()


def read_geometry(entry: dict[str, Any], name: str) -> Geometry:
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in entry.items()}
    g = Geometry(**fields)
    positive = (g.in_channels, g.out_channels, g.groups, *g.kernel_size, *g.stride, *g.dilation)
    require(
        [len(g.kernel_size), len(g.stride), len(g.dilation), len(g.padding)] == [2, 2, 2, 4]
        and are_whole(positive, 1)
        and are_whole(g.padding)
        and max(positive + g.padding) < 2**31
        and g.in_channels % g.groups == g.out_channels % g.groups == 0,
        f"{name!r} has an impossible geometry",
    )
    return g


def _read_phases(entry: dict[str, Any], geometry: Geometry, name: str) -> Phases:
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in entry.items()}
    p = Phases(**fields)
    require(
        len(p.stride) == len(p.crop) == 2
        and are_whole((*p.stride, p.count), 1)
        and are_whole((*p.crop, p.first))
        and p.first + p.count <= p.stride[0] * p.stride[1]
        and geometry.out_channels % p.count == 0,
        f"{name!r} has impossible phases",
    )
    return p


def _suits(form: str, g: Geometry) -> bool:
    if form == "linear":
        return g.is_pointwise and g.groups == 1
    return form == "conv2d" or (g.kernel_size[0] == 1 and not any(g.padding[:2]))


def _plain_fits(form: str, weight: Tensor, bias: Tensor | None, options: dict[str, Any]) -> bool:
    axes, groups = int(form[-2]), options.get("groups", 1)
    is_transposed = "transpose" in form
    if weight.dim() != axes + 2 or not are_whole([groups], 1) or len(weight) % groups:
        return False
    least = {"stride": 1, "dilation": 1, "padding": 0, "groups": 1}
    least.update({"output_padding": 0} if is_transposed else {})
    for key, value in options.items():
        numbers = value if isinstance(value, tuple | list) else [value]
        is_named = key == "padding" and not is_transposed and value in ("same", "valid")
        if not is_named and not (
            key in least and are_whole(numbers, least[key]) and len(numbers) in (1, axes)
        ):
            return False
    filters = weight.shape[1] * groups if is_transposed else len(weight)
    return bias is None or bias.shape == (filters,)


def checked_size(geometry: Geometry, size: Size) -> Size:
    """A small input is enough to see that a kernel builds, and is right, on this device."""
    batch, height, width = size
    image = min(height, _LARGEST_CHECKED_IMAGE), min(width, _LARGEST_CHECKED_IMAGE)
    return (min(batch, 2), *image) if min(geometry.output_size(*image)) > 0 else (1, height, width)


def _follow(module: FusedLayer, hint: dict[str, Any], digest: str, problems: list[str]) -> None:
    batch, height, width = size = tuple(hint["size"])
    require(size not in module.plans, f"{module.name!r} has two plans for one size")
    layer = module.describe((batch, height, width), digest)
    try:
        small = replace(layer, input_size=checked_size(module.geometry, layer.input_size))
        bench = Bench.of(small, module.weight, module.bias, module.scales)
        kernel, config = checked_choice(hint["kernel"], hint["config"], LoneLayer.of(layer), bench)
    except Exception as error:
        if hint["kernel"] != "dense":
            problems.append(why_failed(hint["kernel"], error))
        kernel = find_kernel("dense", layer.target.kind, bool(layer.formats))
        config = kernel.configs(LoneLayer.of(layer), [module.weight != 0])[0]
    module.adopt(kernel, config, layer)
