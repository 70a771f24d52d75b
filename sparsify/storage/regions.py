"""A layer's logical weights, geometry and kernel hints, to and from the file."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from sparsify.calibration.bench import Bench
from sparsify.errors import Refusal, one_line
from sparsify.kernels import find_kernel
from sparsify.kernels.activations import ACTIVATIONS, Activation
from sparsify.kernels.layer import DTYPE_NAMES, Geometry, mask_digest
from sparsify.runtime.layers import PLAIN_FORMS, FusedLayer, PlainConvolution, Region
from sparsify.storage.container import require
from sparsify.storage.tensors import TensorWriter
from sparsify.storage.values import read_value, write_value

_LARGEST_CHECKED_IMAGE = 64


def write_region(region: Region, tensors: TensorWriter) -> dict[str, Any]:
    device = region.weight.device
    entry: dict[str, Any] = {
        "name": region.name,
        "form": region.form,
        "weight": tensors.add(region.weight),
        "bias": tensors.add(region.bias),
        "fused_operations": region.fused_operations,
    }
    if isinstance(region, PlainConvolution):
        entry["options"] = {key: write_value(v, device) for key, v in region.options.items()}
    if isinstance(region, FusedLayer):
        activation = region.activation
        entry["geometry"] = asdict(region.geometry)
        entry["activation"] = write_value(
            [activation.name, activation.alpha, activation.beta], device
        )
        entry["border"] = tensors.add(region.border)
        entry["has_residual"] = region.has_residual
        entry["plans"] = [
            {"size": size, "kernel": plan.kernel.name, "config": plan.config.to_dict()}
            for size, plan in region.plans.items()
        ]
    return entry


def read_region(
    entry: dict[str, Any], tensors: list[Tensor], autocast: torch.dtype | None, problems: list[str]
) -> Region:
    """Adds to `problems` the reason for each hint that gives way to `dense`."""
    name, form, weight = str(entry["name"]), entry["form"], tensors[entry["weight"]]
    bias = None if entry["bias"] is None else tensors[entry["bias"]]
    require(weight.dtype in DTYPE_NAMES and weight.numel(), f"{name!r} has no usable weight")
    region: Region
    if form in PLAIN_FORMS:
        options = {key: read_value(v, weight.device) for key, v in entry["options"].items()}
        region = PlainConvolution(name, form, weight.dtype, options)
    else:
        require(form in ("conv1d", "conv2d", "linear"), f"{name!r} is of the unknown form {form!r}")
        geometry = _geometry(entry["geometry"], name)
        fits = weight.shape == geometry.weight_shape and (
            bias is None or bias.shape == weight.shape[:1]
        )
        require(fits, f"{name!r}'s weights do not fit its geometry")
        region = FusedLayer(name, form, weight.dtype, geometry, autocast)
        function, alpha, beta = read_value(entry["activation"], weight.device)
        require(function in ACTIVATIONS, f"{name!r} has the unknown activation {function!r}")
        region.activation = Activation(function, float(alpha), float(beta))
        region.has_residual = bool(entry["has_residual"])
        if entry["border"] is not None:
            region.border = border = tensors[entry["border"]]
            fits = border.shape == (len(weight), 1, *geometry.kernel_size)
            require(fits and border.is_floating_point(), f"{name!r}'s border does not fit it")
    region.fused_operations = [str(operation) for operation in entry["fused_operations"]]
    region.set_weights(weight, bias)
    if isinstance(region, FusedLayer):
        digest = mask_digest(weight)
        for hint in entry["plans"]:
            _follow(region, hint, digest, problems)
    return region


def _geometry(entry: dict[str, Any], name: str) -> Geometry:
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in entry.items()}
    g = Geometry(**fields)
    positive = (g.in_channels, g.out_channels, g.groups, *g.kernel_size, *g.stride, *g.dilation)
    require(
        [len(g.kernel_size), len(g.stride), len(g.dilation), len(g.padding)] == [2, 2, 2, 4]
        and all(type(number) is int and 0 <= number < 2**31 for number in positive + g.padding)
        and min(positive) > 0
        and g.in_channels % g.groups == g.out_channels % g.groups == 0,
        f"{name!r} has an impossible geometry",
    )
    return g


def _follow(region: FusedLayer, hint: dict[str, Any], digest: str, problems: list[str]) -> None:
    batch, height, width = size = tuple(hint["size"])
    sound = all(type(n) is int and n > 0 for n in size)
    require(sound and min(region.geometry.output_size(height, width)) > 0, "a plan has a bad size")
    layer = region.describe((batch, height, width), digest)
    try:
        kernel = find_kernel(hint["kernel"], layer.target.kind)
        offered = kernel.configs(layer, region.weight != 0)
        matching = [config for config in offered if config.to_dict() == hint["config"]]
        if not matching:
            raise Refusal(f"{kernel.name} does not offer the config {hint['config']} here")
        config = matching[0]
        # A small input is enough to see that the kernel builds, and is right, on this device.
        small = (
            min(batch, 2),
            min(height, _LARGEST_CHECKED_IMAGE),
            min(width, _LARGEST_CHECKED_IMAGE),
        )
        if min(region.geometry.output_size(*small[1:])) < 1:
            small = (1, height, width)
        Bench(replace(layer, input_size=small), region.weight, region.bias).checked(kernel, config)
    except Exception as error:
        if hint["kernel"] != "dense":
            problems.append(str(error) if isinstance(error, Refusal) else one_line(error))
        kernel = find_kernel("dense", layer.target.kind)
        config = kernel.configs(layer, region.weight != 0)[0]
    region.adopt(kernel, config, layer)
