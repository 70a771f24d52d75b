"""Turns a layer's measurements and plan into its entry in the report."""

from sparsify.calibration.choice import NOISE, Candidate
from sparsify.calibration.measuring import Measurement
from sparsify.calibration.survey import Call
from sparsify.kernels import KERNEL_NAMES, KERNELS
from sparsify.options import Options
from sparsify.reporting.data import LayerReport, Trial, percent
from sparsify.reporting.summary import sparsity_to_draw_level
from sparsify.runtime.layers import FusedLayer, Plan

_SKIP_ZEROS = {kernel.name for kernel in KERNELS if kernel.skips_zeros}


def describe_call(
    call: Call,
    call_index: int,
    batch_size: int,
    results: list[Measurement],
    candidates: list[Candidate],
    options: Options,
) -> LayerReport:
    region = call.region
    plan = region.plans[call.size] if isinstance(region, FusedLayer) and call.size else None
    if plan is None:
        cause = "an empty input" if isinstance(region, FusedLayer) else region.form
        trials = [Trial(name, None, f"{name} is not measured on {cause}") for name in KERNEL_NAMES]
        reason = f"torch's own kernel runs it: sparsify has none for {cause}"
    else:
        trials = [_trial(name, results, candidates, plan) for name in KERNEL_NAMES]
        reason = _reason(plan.kernel.name, trials, region.sparsity, options)
    kernel = "dense" if plan is None else plan.kernel.name
    times = {trial.kernel: trial.microseconds for trial in trials}
    baseline, time = times["dense"], times[kernel]
    return LayerReport(
        name=region.name,
        call_index=call_index,
        batch_size=batch_size,
        operation=region.form,
        input_shape=call.input_shape,
        weight_shape=_weight_shape(call),
        sparsity=region.sparsity,
        fused_with=tuple(region.fused_with),
        fused_operations=tuple(region.fused_operations),
        kernel=kernel,
        config="" if plan is None else str(plan.config),
        microseconds=time,
        sparsity_gain=baseline / time if kernel in _SKIP_ZEROS and baseline and time else 1.0,
        reason=reason,
        trials=tuple(trials),
    )


def _weight_shape(call: Call) -> tuple[int, ...]:
    shape = tuple(call.region.weight.shape)
    return {"linear": shape[:2], "conv1d": shape[:2] + shape[3:]}.get(call.region.form, shape)


def _trial(name: str, results: list[Measurement], candidates: list[Candidate], plan: Plan) -> Trial:
    own = [result for result in results if result.kernel == name]
    if not own:
        return Trial(name, None, f"{name} is left out by kernels=")
    if all(result.microseconds is None for result in own):
        return Trial(name, None, own[0].rejected)
    shown = min(
        (candidate for candidate in candidates if candidate.kernel.name == name),
        key=lambda candidate: (candidate.config != plan.config, candidate.microseconds),
    )
    return Trial(name, shown.microseconds, None, str(shown.config))


def _reason(kernel: str, trials: list[Trial], sparsity: float, options: Options) -> str:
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
        outcome = f"{fastest} is faster alone, but not after the layout changes that it needs"
    elif kernel == "dense" or "dense" not in times:
        outcome = f"{kernel} wins"
    else:
        outcome = f"{kernel} wins, at {times['dense'] / times[kernel]:.2f}x the speed of dense"
    if kernel in _SKIP_ZEROS or fastest in _SKIP_ZEROS or "csr" not in options.kernels:
        return outcome
    return f"{outcome}; sparsity gains nothing here: {_remedy(times[kernel], trials, sparsity)}"


def _remedy(to_beat: float, trials: list[Trial], sparsity: float) -> str:
    csr = next(trial for trial in trials if trial.kernel == "csr")
    if csr.microseconds is None:
        return str(csr.rejected)
    needed = sparsity_to_draw_level(sparsity, csr.microseconds, to_beat)
    return (
        f"csr takes {csr.microseconds / to_beat:.1f}x as long at {percent(sparsity)}, "
        f"and needs at least {percent(needed)} to draw level"
    )
