"""Estimates what each step that a user could take next would gain.

The gains come from the benchmarks, and the times that they apply to from this model.
"""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn

from sparsify.capture.copying import has_hooks
from sparsify.ir.layer import LayerModule
from sparsify.kernels import SPARSE_KERNEL_NAMES
from sparsify.options import Options
from sparsify.reporting.data import Advice, LayerReport, ModelTime, StepReport, by_gain
from sparsify.reporting.summary import overall_sparsity
from sparsify.runtime.part import TracedPart

_GAIN_OF_FP16 = 3.0
# The amount to prune, and the gain over dense weights.
_PATTERNS = {"2:4": (0.5, 1.25), "block": (0.75, 1.5), "channel": (0.5, 1.3)}
_UNSTRUCTURED_AMOUNTS = (0.9, 0.95)
_LEAST_STEP = 0.02  # in sparsity


def advise(
    root: TracedPart,
    model: nn.Module,
    layers: list[LayerReport],
    steps: list[StepReport],
    whole: ModelTime,
    python_parts: Mapping[str, str],
    options: Options,
) -> list[Advice]:
    """`steps` are of one batch size. The largest gain comes first."""
    if not steps:
        return []
    times: dict[str, float] = collections.defaultdict(float)
    for step in steps:
        for name in step.layers:
            times[name] += step.microseconds / len(step.layers)
    overhead = sum(step.microseconds for step in steps if step.kind == "overhead")
    size, is_gpu = steps[0].batch_size, root.device.type == "cuda"
    layers = [layer for layer in layers if layer.batch_size == size]
    holders = {path for path, module in model.named_modules() if isinstance(module, LayerModule)}
    prunable = [layer for layer in layers if layer.name in holders]
    found = [*_pruning(prunable, times, is_gpu), *_tracing(model, steps, python_parts)]
    if is_gpu and not options.is_int8:
        wide = {k.name for p in root.parts for _, k in p.layers() if k.dtype == torch.float32}
        spent = sum(times[name] for name in wide)
        count = sum(layer.name in wide for layer in layers)
        found.append(Advice(size, "dtype", spent * (1 - 1 / _GAIN_OF_FP16), layers=count))
    if is_gpu and not options.cuda_graphs:
        found.append(Advice(size, "cuda_graphs", overhead))
    # Where the source runs instead, a step has to catch up with it first.
    behind = whole.overruled_microseconds or 0.0
    behind -= min(behind, whole.source_microseconds or 0.0)
    net = (replace(a, saved_microseconds=a.saved_microseconds - behind) for a in by_gain(found))
    return by_gain(net)


def _pruning(layers: list[LayerReport], times: dict[str, float], is_gpu: bool) -> Iterator[Advice]:
    # One amount for all, since `prune` takes one.
    least = overall_sparsity(layers) + _LEAST_STEP if layers else 0.0
    further = next((a for a in _UNSTRUCTURED_AMOUNTS if a >= least), _UNSTRUCTURED_AMOUNTS[-1])
    calls = collections.Counter(layer.name for layer in layers)
    for layer in layers:
        pattern = layer.faster_pattern
        if not is_gpu and layer.kernel in SPARSE_KERNEL_NAMES:
            pattern = "unstructured"
        if pattern == "unstructured":
            if (amount := further) < layer.sparsity + _LEAST_STEP:
                continue
            left = _time_at(amount) / _time_at(layer.sparsity)
            if layer.floor_limit == "memory":  # its activations still have to move
                left = max(left, layer.floor_share or 0)
        elif pattern in _PATTERNS:
            amount, gain = _PATTERNS[pattern]
            left = 1 / gain
        else:
            continue
        saved = times.get(layer.name, 0.0) / calls[layer.name] * (1 - left)
        yield Advice(layer.batch_size, "prune", saved, pattern=pattern, amount=amount, layers=1)


def _time_at(sparsity: float) -> float:
    """Of a layer on a CPU, over its dense time: a line through ResNet-50's at 80, 90 and 95%."""
    return min(1.0, 0.14 + 1.45 * (1 - sparsity))


def _tracing(
    model: nn.Module, steps: list[StepReport], parts: Mapping[str, str]
) -> Iterator[Advice]:
    modules = dict(model.named_modules())
    for step in (step for step in steps if step.kind == "python"):
        # A part inside another is usually what keeps that one in Python.
        inside = [path for path in parts if not step.name or f"{path}.".startswith(f"{step.name}.")]
        path = max(inside, key=lambda path: (bool(path), path.count(".")), default=step.name)
        is_hooked = path in modules and has_hooks(modules[path])
        yield Advice(
            step.batch_size, "unhook" if is_hooked else "trace", step.microseconds, part=path
        )
