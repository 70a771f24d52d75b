"""The sentences and table rows that the formats for people share."""

import collections
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sparsify.reporting import breakdown
from sparsify.reporting.data import Findings, LayerReport, ModelTime, PythonPartReport, percent
from sparsify.reporting.text import call_name, figure, listing, shape

_MOST_STEPS = 15
# Each is shown if some layer has a value for it.
_LIMITS: dict[str, Callable[[LayerReport], str]] = {
    "pattern": lambda layer: "-" if layer.pattern in ("", "dense") else layer.pattern,
    "int8 error": lambda layer: figure(layer.int8_error, ".1%"),
    "floor us": lambda layer: figure(layer.floor_microseconds),
    "limit": lambda layer: layer.floor_limit or "-",
    "of peak": lambda layer: figure(layer.floor_share, ".0%"),
    "tiles": lambda layer: figure(layer.tiles, ","),
    "empty": lambda layer: figure(layer.empty_tile_share, ".0%"),
    "waves": lambda layer: figure(layer.waves, ",.2f"),
}


Table = tuple[list[str], list[list[str]]]  # the header, and the rows


@dataclass(frozen=True)
class Section:
    """One batch size."""

    sentences: list[str]
    tables: list[Table]
    notes: list[str]


def title(report: Findings) -> str:
    return f"sparsify on {report.device}, torch {report.torch_version}"


def python_notes(report: Findings) -> list[str]:
    return [python_note(part) for part in report.python_parts]


def python_note(part: PythonPartReport) -> str:
    return f"{part.name or 'The model itself'} stays Python: it {part.cause}."


def batches(report: Findings) -> list[tuple[ModelTime, list[LayerReport]]]:
    layers = collections.defaultdict(list)
    for layer in report.layers:
        layers[layer.batch_size].append(layer)
    return [(time, layers[time.batch_size]) for time in report.model_times]


def sections(report: Findings) -> list[Section]:
    return [_section(report, time, layers) for time, layers in batches(report)]


def _section(report: Findings, time: ModelTime, layers: list[LayerReport]) -> Section:
    trials = [trial for layer in layers for trial in layer.trials]
    timed = list(dict.fromkeys(t.kernel for t in trials if t.microseconds is not None))
    header = ["layer", "input", "weight", "zeros", "fused", *(f"{k} us" for k in timed), "choice"]
    rows = [_row(layer, timed) for layer in layers]
    fusions = [(display_name(layer), layer.fusion) for layer in layers]
    refusals = [(display_name(k), trial.rejected) for k in layers for trial in k.trials]
    floating = [(display_name(layer), why_floating(layer)) for layer in layers]
    notes = grouped(dict.fromkeys(floating + fusions + refusals), len(layers))
    steps = breakdown.steps_at(report, time)
    tables = [
        _shares("time in", "steps", breakdown.totals(steps), time.compiled_microseconds),
        _shares("slowest steps", "work", breakdown.slowest(steps, _MOST_STEPS), None),
        (header, rows),
        _limits(layers, report.quantisation is not None),
    ]
    sentences = [
        *breakdown.next_steps(report, time),
        _whole_model(time),
        *findings(report, time, layers),
    ]
    return Section(sentences, [table for table in tables if table[1]], notes)


def _shares(subject: str, detail: str, rows: list[breakdown.Row], total: float | None) -> Table:
    if rows and total:
        rows = [*rows, breakdown.Row("one call", "", total, 1.0)]
    cells = [
        [row.name, row.detail, figure(row.microseconds), f"{row.share:.1%}", figure(row.floor)]
        for row in rows
    ]
    columns = 5 if any(row.floor for row in rows) else 4
    return [subject, detail, "us", "share", "floor us"][:columns], [own[:columns] for own in cells]


def _limits(layers: list[LayerReport], is_int8: bool) -> Table:
    """A table of its own, since the first is as wide as a terminal already."""
    columns = {name: [cell(layer) for layer in layers] for name, cell in _LIMITS.items()}
    columns = ({"precision": [k.precision or "-" for k in layers]} if is_int8 else {}) | columns
    known = {name: cells for name, cells in columns.items() if set(cells) != {"-"}}
    if not (known or any(layer.fusion for layer in layers)):
        return [], []
    rows = [
        [display_name(layer), figure(layer.microseconds), *cells]
        for layer, *cells in zip(layers, *known.values(), strict=True)
    ]
    return ["layer", "runs in us", *known], rows


def findings(report: Findings, time: ModelTime, layers: list[LayerReport]) -> list[str]:
    if time.note:
        return []
    return list(
        filter(
            None,
            (_precision(report, layers), _narrowing(layers), _sparsity(layers), _patterns(layers)),
        )
    )


def grouped(remarks: Iterable[tuple[str, str | None]], layer_count: int) -> list[str]:
    """Each distinct remark once, after the layers that it is about."""
    names: dict[str, list[str]] = {}
    for name, remark in remarks:
        if remark:
            names.setdefault(remark.removesuffix("."), []).append(name)
    return [
        f"{'Every layer' if len(own) == layer_count else listing(own)}: {remark}."
        for remark, own in names.items()
    ]


def display_name(layer: LayerReport) -> str:
    return call_name(layer.name, layer.call_index)


def _row(layer: LayerReport, kernels: list[str]) -> list[str]:
    times = {trial.kernel: trial.microseconds for trial in layer.trials}
    short = {"batch_norm": "bn", "residual": "add"}
    fused = ["reorder"] * layer.is_reordered + [short.get(n, n) for n in layer.fused_operations]
    return [
        display_name(layer),
        shape(layer.input_shape),
        shape(layer.weight_shape),
        percent(layer.sparsity),
        "+".join(fused),
        *(figure(times.get(kernel)) for kernel in kernels),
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


def _precision(report: Findings, layers: list[LayerReport]) -> str | None:
    count = sum(layer.precision == "int8" for layer in layers)
    found = report.quantisation
    return None if found is None else f"{count} of {len(layers)} layers run in 8 bits. {found}"


def why_floating(layer: LayerReport) -> str | None:
    return layer.why_floating and f"stays in {layer.precision}, because {layer.why_floating}"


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
            f"layers together run at {gain:.2f}x the speed they have with no zeros skipped."
        )
    verdict = "Skipping zeros gains nothing here: every layer runs with its weights dense."
    levels = [level for layer, _ in timed if (level := break_even(layer)) is not None]
    if not any(layer.sparsity for layer in layers):
        return f"{verdict} No weight is zero; prune the model first."
    if not levels:
        return verdict
    now = overall_sparsity(layers)
    return (
        f"{verdict} {percent(now)} of them are zero, and in the median layer csr needs at least "
        f"{percent(statistics.median(levels))} to draw level."
    )


def overall_sparsity(layers: list[LayerReport]) -> float:
    weights = [math.prod(layer.weight_shape) for layer in layers]
    return statistics.fmean([layer.sparsity for layer in layers], weights)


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
    if counts.total() == 1:
        return f'One layer runs dense, and pruning it should pay with pattern="{min(counts)}".'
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
