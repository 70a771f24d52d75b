"""Turns a layer's measurements and plan into its entry in the report."""

import collections
import math
from dataclasses import replace

import torch
from torch import Tensor

from sparsify.calibration.choice import NOISE
from sparsify.calibration.floors import Ceilings, Floor
from sparsify.calibration.measuring import Outcome
from sparsify.calibration.survey import Call, Uncompiled
from sparsify.ir.layer import DTYPE_NAMES, Layer
from sparsify.ir.regions import LoneLayer
from sparsify.kernels import KERNEL_NAMES, KERNELS, SPARSE_KERNEL_NAMES
from sparsify.kernels.contract import Config, Plan
from sparsify.options import Options
from sparsify.reporting.data import LayerReport, Trial, percent
from sparsify.reporting.masks import thumbnail
from sparsify.reporting.summary import sparsity_to_draw_level
from sparsify.runtime.layers import FusedLayer

# Below these, a GPU layer waits on its launch or on memory, and skipping products cannot help.
_FEWEST_PRODUCTS = 2**29
_SHORTEST_FILTER = 512


def describe_call(
    call: Call,
    call_index: int,
    batch_size: int,
    outcome: Outcome | None,
    options: Options,
    ceilings: Ceilings,
) -> LayerReport:
    module = call.layer
    plan = module.plans[call.size] if isinstance(module, FusedLayer) and call.size else None
    kernel, pattern = "dense" if plan is None else plan.kernel.name, None
    names = _kernels_to_list(module.weight.device, options)
    if plan is None or outcome is None:
        cause = "an empty input" if isinstance(module, FusedLayer) else module.form
        trials = [Trial(name, None, f"no kernel is measured on {cause}") for name in names]
        reason = f"torch's own kernel runs it: sparsify has none for {cause}"
    else:
        trials = [_trial(name, outcome, plan) for name in names]
        reason = _reason(kernel, trials, options)
        reason += "".join(f"; {fault}" for fault in outcome.faults if fault not in reason)
        competes = not options.is_forced and SPARSE_KERNEL_NAMES & set(options.kernels)
        if competes and kernel not in SPARSE_KERNEL_NAMES:
            pattern = _faster_pattern(plan.layer, module.sparsity)
            reason += _remedy(kernel, trials, module.sparsity, pattern)
    times = {trial.kernel: trial.microseconds for trial in trials}
    without_skipping = [t for name, t in times.items() if t and name not in SPARSE_KERNEL_NAMES]
    baseline, time = min(without_skipping, default=None), times[kernel]
    is_sparse = kernel in SPARSE_KERNEL_NAMES
    shape = tuple(module.weight.shape)
    report = LayerReport(
        name=module.name,
        call_index=call_index,
        batch_size=batch_size,
        operation=module.operation,
        input_shape=call.input_shape,
        weight_shape={"linear": shape[:2], "conv1d": shape[:2] + shape[3:]}.get(module.form, shape),
        sparsity=module.sparsity,
        fused_with=tuple(module.fused_with),
        fused_operations=tuple(module.fused_operations),
        removed_channels=module.removed_channels,
        removed_filters=module.removed_filters,
        is_reordered=module.is_reordered,
        kernel=kernel,
        config="" if plan is None else str(plan.config),
        microseconds=time,
        sparsity_gain=baseline / time if is_sparse and baseline and time else 1.0,
        reason=reason,
        faster_pattern=pattern,
        trials=tuple(trials),
        mask_picture=thumbnail(module.weight),
        precision=DTYPE_NAMES[module.dtype],
        pattern=module.pattern,
    )
    if plan is None or time is None:
        return report
    layer = plan.layer
    moved = sum(math.prod(x.shape) * x.dtype.itemsize for x in plan.region.inputs)
    moved += math.prod(layer.output_shape) * layer.out_dtype.itemsize
    kept = 1 - is_sparse * module.sparsity
    floor = ceilings.floor([(layer, kept)], moved, plan.config)
    return with_tiling(with_floor(report, floor), plan.config, layer, module.weight)


def with_uncompiled(
    layers: list[LayerReport],
    others: dict[int, list[Uncompiled]],
    python_parts: dict[str, str],
    device: torch.device,
    options: Options,
) -> list[LayerReport]:
    """Adds the convolutions that no module stands for, each in its place."""
    merged, names = [], _kernels_to_list(device, options)
    for batch_size, calls in others.items():
        own = [layer for layer in layers if layer.batch_size == batch_size]
        counts = collections.Counter(layer.name for layer in own)
        for added, call in enumerate(calls):
            cause = call.cause or "the source's own code calls it"
            if call.cause is None and call.name in python_parts:
                cause = f"its module stays Python: it {python_parts[call.name]}"
            trials = [Trial(name, None, f"torch runs it, because {cause}") for name in names]
            known = (call.name, counts[call.name], batch_size, call.form, call.input_shape)
            entry = LayerReport(
                *known,
                weight_shape=call.weight_shape,
                sparsity=call.sparsity,
                fused_with=(),
                fused_operations=(),
                removed_channels=0,
                removed_filters=0,
                is_reordered=False,
                kernel="dense",
                config="",
                microseconds=None,
                sparsity_gain=1.0,
                reason=f"torch's own kernel runs it, because {cause}",
                faster_pattern=None,
                trials=tuple(trials),
            )
            own.insert(call.position + added, entry)
            counts[call.name] += 1
        merged += own
    return merged


def _kernels_to_list(device: torch.device, options: Options) -> list[str]:
    """Another device's kernels only if the user has asked for them."""
    own = {k.name for k in KERNELS if k.takes is LoneLayer and k.device in (device.type, "any")}
    asked = options.kernels if options.is_forced else ()
    return [name for name in KERNEL_NAMES if name in own or name in asked]


def with_floor(report: LayerReport, floor: Floor | None) -> LayerReport:
    if floor is None or not report.microseconds:
        return report
    return replace(report.with_floor(floor.microseconds), floor_limit=floor.limit)


def with_tiling(report: LayerReport, config: Config, layer: Layer, weight: Tensor) -> LayerReport:
    tiles, empty = config.tiling(layer, weight != 0) or (None, None)
    waves = None if tiles is None else tiles / layer.target.processors
    return replace(report, tiles=tiles, empty_tile_share=empty, waves=waves)


def _trial(name: str, outcome: Outcome, plan: Plan) -> Trial:
    own = [candidate for candidate in outcome.candidates if candidate.kernel.name == name]
    if not own:
        return Trial(name, None, outcome.refusals.get(name, f"{name} is left out by kernels="))
    shown = min(
        own, key=lambda candidate: (candidate.config != plan.config, candidate.microseconds)
    )
    return Trial(name, shown.microseconds, None, str(shown.config))


def _reason(kernel: str, trials: list[Trial], options: Options) -> str:
    times = {t.kernel: t.microseconds for t in trials if t.microseconds is not None}
    if options.is_forced:
        if kernel in options.kernels:
            return f"{kernel} is the choice among kernels={list(options.kernels)}"
        refusals = "; ".join(str(t.rejected) for t in trials if t.kernel in options.kernels)
        return f"dense runs it, because {refusals}"
    if kernel not in times:
        return f"torch's own kernel runs it, because {trials[0].rejected}"
    fastest = min(times, key=times.__getitem__)
    if times[fastest] * NOISE < times[kernel]:
        return f"{kernel} wins: {fastest} is faster alone, but not after changing layouts"
    if kernel == "dense" or "dense" not in times:
        return f"{kernel} wins"
    return f"{kernel} wins, at {times['dense'] / times[kernel]:.2f}x the speed of dense"


def _remedy(kernel: str, trials: list[Trial], sparsity: float, pattern: str) -> str:
    times = {trial.kernel: trial.microseconds for trial in trials}
    csr, chosen = times.get("csr"), times[kernel]
    remedy = "; skipping zeros gains nothing here"
    if csr and chosen and csr > chosen:
        needed = percent(sparsity_to_draw_level(sparsity, csr, chosen))
        remedy += (
            f": csr takes {csr / chosen:.1f}x as long at {percent(sparsity)}, "
            f"and needs at least {needed} to draw level"
        )
    return f'{remedy}; pruning with pattern="{pattern}" should be faster'


def _faster_pattern(layer: Layer, sparsity: float) -> str:
    """From the benchmarks of each pattern, not from a measurement of this layer."""
    geometry = layer.geometry
    if layer.target.kind == "cpu":
        return "unstructured" if sparsity < 0.7 and geometry.groups == 1 else "channel"
    products = layer.output_pixels * geometry.out_channels * geometry.filter_length
    waits_on_arithmetic = (
        products >= _FEWEST_PRODUCTS and geometry.filter_length >= _SHORTEST_FILTER
    )
    if not waits_on_arithmetic or geometry.groups > 1 or not layer.target.features.has_sparse_cores:
        return "channel"
    return "2:4" if layer.dtype.itemsize <= 2 else "block"
