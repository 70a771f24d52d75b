"""The sentences and table rows that the formats for people share."""

import collections
import math
import statistics
from dataclasses import dataclass

from sparsify.reporting.data import LayerReport, ModelTime, Report, percent


@dataclass(frozen=True)
class Section:
    """One batch size."""

    sentences: list[str]
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def title(report: Report) -> str:
    return f"sparsify on {report.device}, torch {report.torch_version}"


def python_notes(report: Report) -> list[str]:
    return [
        f"{part.name or 'The model itself'} stays Python: it {part.cause}."
        for part in report.python_parts
    ]


def sections(report: Report) -> list[Section]:
    return [
        _section(time, [layer for layer in report.layers if layer.batch_size == time.batch_size])
        for time in report.model_times
    ]


def _section(time: ModelTime, layers: list[LayerReport]) -> Section:
    trials = [trial for layer in layers for trial in layer.trials]
    timed = list(dict.fromkeys(t.kernel for t in trials if t.microseconds is not None))
    header = ["layer", "input", "weight", "zeros", "fused", *(f"{k} us" for k in timed), "choice"]
    refusals: dict[str, list[str]] = {}
    for layer in layers:
        for trial in layer.trials:
            if trial.rejected:
                refusals.setdefault(trial.rejected, []).append(display_name(layer))
    notes = [f"{_listing(names, len(layers))}: {why}." for why, names in refusals.items()]
    sentences = [_whole_model(time)]
    if not time.note:
        sentences += filter(None, (_narrowing(layers), _sparsity(layers), _patterns(layers)))
    return Section(sentences, header, [_row(layer, timed) for layer in layers], notes)


def display_name(layer: LayerReport) -> str:
    return (layer.name or "(model)") + (f" #{layer.call_index + 1}" if layer.call_index else "")


def _row(layer: LayerReport, kernels: list[str]) -> list[str]:
    times = {trial.kernel: trial.microseconds for trial in layer.trials}
    short = {"batch_norm": "bn", "residual": "add"}
    fused = ["reorder"] * layer.is_reordered + [short.get(n, n) for n in layer.fused_operations]
    return [
        display_name(layer),
        "x".join(map(str, layer.input_shape)),
        "x".join(map(str, layer.weight_shape)),
        percent(layer.sparsity),
        "+".join(fused),
        *("-" if times.get(kernel) is None else f"{times[kernel]:,.1f}" for kernel in kernels),
        f"{layer.kernel} {layer.config}".strip(),
    ]


def _whole_model(time: ModelTime) -> str:
    before, after = time.source_microseconds, time.compiled_microseconds
    if time.note or not (before and after):
        against = f", against {before:,.0f} us" if before else ""
        return f"Batch {time.batch_size}: {time.note}{against}."
    return (
        f"Batch {time.batch_size}: {before:,.0f} us before, {after:,.0f} us after, "
        f"{before / after:.2f}x the speed."
    )


def _sparsity(layers: list[LayerReport]) -> str:
    timed = [(layer, layer.microseconds) for layer in layers if layer.microseconds]
    if not timed:
        return "No layer was measured."
    spent = sum(time for _, time in timed)
    sparse = [layer for layer, _ in timed if layer.sparsity_gain != 1]
    if sparse:
        gain = sum(time * layer.sparsity_gain for layer, time in timed) / spent
        return (
            f"Sparse kernels run {len(sparse)} of {len(layers)} layers. Sparsity's own share: the "
            f"layers together run at {gain:.2f}x the speed they have with dense in their place."
        )
    verdict = "Skipping zeros gains nothing here: every layer runs with its weights dense."
    levels = [level for layer, _ in timed if (level := break_even(layer)) is not None]
    if not any(layer.sparsity for layer in layers):
        return f"{verdict} No weight is zero; prune the model first."
    if not levels:
        return verdict
    weights = [math.prod(layer.weight_shape) for layer in layers]
    now = statistics.fmean([layer.sparsity for layer in layers], weights)
    return (
        f"{verdict} {percent(now)} of them are zero, and in the median layer csr needs at least "
        f"{percent(statistics.median(levels))} to draw level."
    )


def _narrowing(layers: list[LayerReport]) -> str | None:
    narrowed = [layer for layer in layers if layer.removed_filters or layer.removed_channels]
    if not narrowed:
        return None
    filters = sum(layer.removed_filters for layer in narrowed)
    return (
        f"{filters:,} dead filters are removed, which narrows {len(narrowed)} layers for every "
        "kernel, dense included; the table shows what remains."
    )


def _patterns(layers: list[LayerReport]) -> str | None:
    counts = collections.Counter(layer.faster_pattern for layer in layers if layer.faster_pattern)
    advice = [f'pattern="{pattern}" in {count}' for pattern, count in counts.most_common()]
    layers_left = f"Of the {counts.total()} layers that run dense"
    return f"{layers_left}, pruning should pay with {', '.join(advice)}." if advice else None


def break_even(layer: LayerReport) -> float | None:
    csr = next((trial.microseconds for trial in layer.trials if trial.kernel == "csr"), None)
    if not (csr and layer.microseconds):
        return None
    return sparsity_to_draw_level(layer.sparsity, csr, layer.microseconds)


def sparsity_to_draw_level(sparsity: float, csr_time: float, time_to_beat: float) -> float:
    """A lower bound: csr's time falls no faster than its number of weights."""
    return max(sparsity, 1 - (1 - sparsity) * time_to_beat / csr_time)


def _listing(names: list[str], total: int) -> str:
    if len(names) == total:
        return "Every layer"
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
