"""The report as one page, with no script and nothing to fetch."""

import base64
import functools
import html
import math
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from sparsify.reporting import breakdown, masks, summary
from sparsify.reporting.data import Findings, LayerReport, ModelTime, percent
from sparsify.reporting.text import figure, printable, ratio

_COLOURS = 9  # in page.css
_MOST_STEPS = 12


@dataclass(frozen=True)
class _Picture:
    number: int
    rows: int
    columns: int
    whole: str
    corner: str


@dataclass(frozen=True)
class _Row:
    layer: LayerReport
    name: str
    before: float | None
    picture: _Picture | None
    facts: list[tuple[str, str]]
    longest_trial: float

    @property
    def matrix(self) -> tuple[int, int]:
        return math.prod(self.layer.weight_shape[:1]), math.prod(self.layer.weight_shape[1:])


@dataclass(frozen=True)
class _Batch:
    time: ModelTime
    next_steps: list[str]
    totals: list[breakdown.Row]
    slowest: list[breakdown.Row]
    findings: list[str]
    rows: list[_Row]
    sparsity: float | None
    kernels: list[tuple[str, int, float]]  # each one's name, layers and time, longest first

    @property
    def longest(self) -> float:
        return max((max(r.before or 0, r.layer.microseconds or 0) for r in self.rows), default=0)


def as_html(report: Findings) -> str:
    pictures = _pictures(report)
    names = [trial.kernel for layer in report.layers for trial in layer.trials]
    names += [layer.kernel for layer in report.layers]
    others = dict.fromkeys(name for name in names if name != "dense")
    return _template().render(
        report=report,
        title=summary.title(report),
        batches=[_batch(report, *batch, pictures) for batch in summary.batches(report)],
        pictures=pictures.values(),
        colours={"dense": 0} | {name: 1 + i % _COLOURS for i, name in enumerate(others)},
        python_notes=summary.python_notes(report),
    )


def framed(report: Findings) -> str:
    """For a notebook, which the frame keeps apart from the page's styles and ids."""
    most_layers = max((len(layers) for _, layers in summary.batches(report)), default=0)
    height = min(860, 620 + 48 * most_layers)
    return (
        f'<iframe title="sparsify report" sandbox="" srcdoc="{html.escape(as_html(report))}" '
        f'style="width: 100%; height: {height}px; border: 0"></iframe>'
    )


def _pictures(report: Findings) -> dict[str, _Picture]:
    """A layer has the same mask at every batch size, and the page holds it once."""
    pictures: dict[str, _Picture] = {}
    for text in dict.fromkeys(layer.mask_picture for layer in report.layers):
        if views := masks.views(text):
            rows, columns = views.corner.shape
            whole, corner = (
                base64.b64encode(masks.as_png(view)).decode()
                for view in (views.whole, views.corner)
            )
            pictures[text] = _Picture(len(pictures), rows, columns, whole, corner)
    return pictures


def _batch(
    report: Findings, time: ModelTime, layers: list[LayerReport], pictures: dict[str, _Picture]
) -> _Batch:
    times: dict[str, list[float]] = {}
    for layer in layers:
        if layer.microseconds:
            times.setdefault(layer.kernel, []).append(layer.microseconds)
    steps = breakdown.steps_at(report, time)
    return _Batch(
        time,
        breakdown.next_steps(report, time),
        breakdown.totals(steps),
        breakdown.slowest(steps, _MOST_STEPS),
        summary.findings(report, time, layers),
        [_row(layer, pictures.get(layer.mask_picture)) for layer in layers],
        summary.overall_sparsity(layers) if layers else None,
        sorted(((k, len(own), sum(own)) for k, own in times.items()), key=lambda k: -k[2]),
    )


def _row(layer: LayerReport, picture: _Picture | None) -> _Row:
    times = {trial.kernel: trial.microseconds for trial in layer.trials}
    longest = max((time or 0 for time in times.values()), default=0)
    name = summary.display_name(layer)
    return _Row(layer, name, times.get("dense"), picture, _facts(layer), longest)


def _facts(layer: LayerReport) -> list[tuple[str, str]]:
    def known(value: Any, words: str) -> str:
        return "" if value is None else words.format(value)

    removed = ((layer.removed_filters, "filters"), (layer.removed_channels, "input channels"))
    facts = {
        "Input": [_shape(layer.input_shape)],
        "Weight": [
            _shape(layer.weight_shape),
            f"{percent(layer.sparsity)} zeros in the source",
            layer.pattern,
        ],
        "Precision": [
            summary.why_floating(layer) or layer.precision,
            known(layer.int8_error, "{:.1%} error in 8 bits"),
        ],
        "Runs inside it": [name.replace("_", " ") for name in layer.fused_operations],
        "Modules absorbed": list(layer.fused_with),
        "Removed as dead": [f"{count:,} {what}" for count, what in removed if count],
        "Channels": ["reordered"] * layer.is_reordered,
        "Fusion": [layer.fusion or ""],
        "Floor": [
            "" if layer.floor_microseconds is None else _duration(layer.floor_microseconds),
            known(layer.floor_limit, "set by {}"),
            known(layer.floor_share, "{:.0%} of its time"),
        ],
        "Tiles": [
            known(layer.tiles, "{:,}"),
            known(layer.empty_tile_share, "{:.0%} empty"),
            known(layer.waves, "{:,.2f} waves"),
        ],
    }
    return [(name, ", ".join(filter(None, own))) for name, own in facts.items() if any(own)]


def _duration(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    value, unit = (microseconds / 1000, "ms") if microseconds >= 999.5 else (microseconds, "µs")
    return f"{value:,.{(value < 99.95) + (value < 9.995)}f} {unit}"


def _times(value: float | None) -> str:
    return figure(value, ",.2f", "\N{MULTIPLICATION SIGN}")


def _shape(sizes: tuple[int, ...]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes))


def _width(part: float | None, whole: float) -> str:
    return f"{min(1, part / whole) if part and whole else 0:.2%}"


def _shown(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _template() -> jinja2.Template:
    files = resources.files(__package__)
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=_duration, times=_times, shape=_shape, percent=percent, of=_width, over=ratio
    )
    style = Markup(files.joinpath("page.css").read_text("utf-8"))
    return environment.from_string(files.joinpath("page.html").read_text("utf-8"), {"style": style})
