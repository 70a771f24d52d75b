"""What makes two compiles the same work, although their weights differ."""

import functools
from dataclasses import replace

import torch
from torch import nn

from sparsify.calibration.survey import Call
from sparsify.ir.layer import Target, mask_digest
from sparsify.options import Options
from sparsify.runtime.layers import CompiledLayer, FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.support.cache import Cache
from sparsify.support.example import Example
from sparsify.support.modes import autocast_dtype

Architecture = dict[str, str]  # a description of each module, by its path
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "groups")


def architecture_of(model: nn.Module) -> Architecture:
    """Of a baked copy, so that it does not matter how the masks were attached."""

    def describe(module: nn.Module) -> str:
        own = sorted(module.named_parameters(recurse=False))
        parts = [f"{name} {tuple(weight.shape)} {weight.dtype}" for name, weight in own]
        geometry = ((name, vars(module).get(name)) for name in _GEOMETRY)
        parts += [f"{name}={size}" for name, size in geometry if isinstance(size, int | tuple)]
        return f"{type(module).__name__}({', '.join(parts)})"

    return {path: describe(module) for path, module in model.named_modules()}


def mask_names(root: TracedPart, model: nn.Module) -> dict[str, str]:
    """Names each folded mask after the source's.

    Folding and rounding to fp16 turn a few weights into zeros, and other ones after training. That
    is no reason to measure again: kernels are packed from the weights as they are.
    """
    modules, names = dict(model.named_modules()), {}
    for layer in (layer for part in root.parts for _, layer in part.layers()):
        density = round(int(torch.count_nonzero(layer.weight)) / layer.weight.numel(), 2)
        if density == 1:
            names[mask_digest(layer.weight)] = "full"
        elif (source := _source_mask(modules[layer.name], layer)) is not None:
            names[mask_digest(layer.weight)] = f"{source} {density} {layer.is_reordered}"
    return names


def _source_mask(module: nn.Module, layer: CompiledLayer) -> str | None:
    """None unless the module's own tensors account for all of the layer's zeros."""
    weights = [weight for weight in module.parameters(recurse=False) if weight.dim() > 1]
    if len(weights) != 1 or weights[0].layout != torch.strided or not weights[0].numel():
        return None
    masks = [
        mask
        for mask in module.buffers(recurse=False)
        if (mask.shape, mask.device, mask.layout)
        == (weights[0].shape, weights[0].device, torch.strided)
    ]
    mask = functools.reduce(torch.logical_and, masks, weights[0] != 0)
    sparsity = 1 - int(torch.count_nonzero(mask)) / mask.numel()
    return mask_digest(mask) if sparsity == layer.sparsity else None


def job_of(
    architecture: Architecture,
    example: Example,
    surveys: dict[int, list[Call]],
    options: Options,
    cache: Cache,
) -> str:
    """Equal for two compiles that need the same measurements, on one kind of device."""
    digest = functools.cache(lambda layer: mask_digest(layer.weight))
    layers = [
        call.layer.describe(call.size, digest(call.layer))
        for calls in surveys.values()
        for call in calls
        if call.size and isinstance(call.layer, FusedLayer)
    ]
    inputs = [(tensor.shape, tensor.dtype) for tensor in example.tensors]
    settings = replace(options, cache=None, progress=None), autocast_dtype(example.device)
    return cache.key((Target.of(example.device), architecture, inputs, layers, settings))
