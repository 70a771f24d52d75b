"""Gives every layer its plan for each batch size, and says why."""

import collections
import warnings

import torch
from torch import Tensor, fx

from sparsify.calibration.bench import Bench
from sparsify.calibration.choice import choose
from sparsify.calibration.explaining import describe_call
from sparsify.calibration.floors import Ceilings
from sparsify.calibration.measuring import (
    LEAST_SPARSITY,
    UNAFFORDABLE,
    Candidate,
    Measurer,
    Outcome,
    Subject,
)
from sparsify.calibration.survey import Call
from sparsify.calibration.timer import Timer
from sparsify.errors import Refusal, SparsifyWarning
from sparsify.fusion.joins import channel_ranges
from sparsify.ir.layer import Layer, mask_digest
from sparsify.kernels.cpu.library import why_unavailable
from sparsify.kernels.triton.launch import can_launch_on
from sparsify.kernels.vendor import portable
from sparsify.options import Options
from sparsify.reporting.data import LayerReport
from sparsify.runtime.layers import CompiledLayer, FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.runtime.replay import unpin_cached_blocks
from sparsify.support.cache import Cache

_OFF_TAPE = 40  # microseconds that Python takes, from cold caches, for a layer that no tape plays


def plan_layers(
    root: TracedPart, surveys: dict[int, list[Call]], options: Options, cache: Cache
) -> list[LayerReport]:
    modules = {call.layer: None for calls in surveys.values() for call in calls if call.size}
    digests = {module: digest_of(module, module.weight, options) for module in modules}
    layers = {
        call: call.layer.describe(call.size, digests[call.layer])
        for calls in surveys.values()
        for call in calls
        if call.size and isinstance(call.layer, FusedLayer)
    }
    is_for_engine = root.device.type == "cpu" and layers and options.kernels != ("dense",)
    if is_for_engine and (reason := why_unavailable()):
        warnings.warn(
            f"layers run without the CPU engine, and so far slower, because {reason}",
            SparsifyWarning,
            stacklevel=5,
        )
    measurer = measurer_for(root.device, options, cache)
    benches = {layer: bench_of(call.layer, layer) for call, layer in layers.items()}
    measured = measurer.measure(
        {Subject(b.region): b for b in benches.values()}, "Measuring layers"
    )
    outcomes = {layer: measured[Subject(bench.region)] for layer, bench in benches.items()}

    reports, ceilings = [], Ceilings(root.device, cache)
    for batch_size, calls in surveys.items():
        runs: dict[tuple[TracedPart, int], dict[fx.Node, Call]] = collections.defaultdict(dict)
        for call in filter(layers.__contains__, calls):
            runs[call.part, call.repeat][call.node] = call
        for (part, _), run in runs.items():
            field = {
                node: (
                    layers[call],
                    _competing(call, layers[call], outcomes[layers[call]], options),
                )
                for node, call in run.items()
            }
            ranges = channel_ranges(part) if can_launch_on(root.device) else ()
            off_tape = _OFF_TAPE if len(field) > 1 and root.device.type == "cpu" else 0
            choices = choose(part.graph, field, measurer.conversion, ranges, off_tape)
            unpin_cached_blocks(root.device)
            for node, choice in choices.items():
                module = run[node].layer
                if isinstance(module, FusedLayer) and run[node].size not in module.plans:
                    module.adopt(choice.kernel, choice.config, field[node][0])
        seen: collections.Counter[str] = collections.Counter()
        for call in calls:
            outcome = outcomes[layers[call]] if call in layers else None
            reports.append(
                describe_call(call, seen[call.layer.name], batch_size, outcome, options, ceilings)
            )
            seen[call.layer.name] += 1
    return reports


def digest_of(module: CompiledLayer, weight: Tensor, options: Options) -> str:
    """Rounding leaves a few zeros in any layer. Without a digest, layers of one shape are one."""
    return mask_digest(weight) if options.is_forced or module.sparsity >= LEAST_SPARSITY else ""


def measurer_for(device: torch.device, options: Options, cache: Cache) -> Measurer:
    """`dense` is always timed: it is the baseline, and runs what no other kernel accepts."""
    kernels = tuple(dict.fromkeys(("dense", *options.kernels)))
    return Measurer(kernels, Timer(device, replayed=options.cuda_graphs), cache, options.progress)


def bench_of(module: CompiledLayer, layer: Layer) -> Bench:
    assert isinstance(module, FusedLayer)
    return Bench.of(layer, module.weight, module.bias, module.scales)


def _competing(call: Call, layer: Layer, outcome: Outcome, options: Options) -> list[Candidate]:
    if allowed := [c for c in outcome.candidates if c.kernel.name in options.kernels]:
        return allowed
    # If even the vendor's library could not be measured, make the call that the source makes.
    plain = portable.configs(layer, call.layer.weight != 0)[0]
    return outcome.candidates or [Candidate(portable.KERNEL, plain, UNAFFORDABLE)]


def audit(root: TracedPart, layers: list[LayerReport]) -> None:
    """Raises, unless each chosen kernel passes the check that comes before timing."""
    for trial in (trial for layer in layers for trial in layer.trials):
        is_timed = isinstance(trial.microseconds, float) and trial.microseconds > 0
        if not (is_timed or (trial.microseconds is None and isinstance(trial.rejected, str))):
            raise Refusal(f"{trial.kernel} has neither a time nor a refusal")
    for module in (module for part in root.parts for _, module in part.layers()):
        for plan in module.plans.values() if isinstance(module, FusedLayer) else ():
            bench_of(module, plan.layer).checked(plan.kernel, plan.config)
