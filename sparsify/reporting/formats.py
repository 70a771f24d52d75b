"""A report as text, Markdown, JSON and CSV."""

import csv
import io
import json
import re
from dataclasses import fields

from sparsify.reporting import breakdown, summary
from sparsify.reporting.data import Findings, LayerReport, ModelTime, StepReport
from sparsify.reporting.text import page, printable, table, wrapped

_WORDS = {"layer", "input", "weight", "fused", "choice", "limit", "pattern"}
_WORDS |= {"time in", "steps", "slowest steps", "work"}


def as_text(report: Findings) -> str:
    blocks = [printable(summary.title(report))]
    for section in summary.sections(report):
        tables = [table(header, rows, _WORDS) for header, rows in section.tables]
        blocks += [wrapped(section.sentences), *tables, wrapped(section.notes)]
    return page(*blocks, wrapped(summary.python_notes(report)))


# Markup, and what turns a bare address into a link.
_ACTIVE = re.compile(r"[\\`*_\[\]<>|#&~$!@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?=[\s-])")


def as_markdown(report: Findings) -> str:
    blocks = [f"# {_text(summary.title(report))}"]
    for section in summary.sections(report):
        tables = [_table(header, rows) for header, rows in section.tables]
        blocks += [" ".join(map(_text, section.sentences)), *tables, _bullets(section.notes)]
    blocks.append(_bullets(summary.python_notes(report)))
    return "\n\n".join(block for block in blocks if block) + "\n"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_text, line))} |" for line in lines)


def _bullets(sentences: list[str]) -> str:
    return "\n".join("- " + _LIST_MARKER.sub(r"\1\\\2", _text(s).lstrip()) for s in sentences)


def _text(text: str) -> str:
    return _ACTIVE.sub(r"\\\g<0>", printable(text))


def as_json(report: Findings) -> str:
    return json.dumps(report.to_dict(), indent=2) + "\n"


_NOT_COLUMNS = ("trials", "mask_picture", "groups", "fusion_remarks")
_LAYER_COLUMNS = [f.name for f in fields(LayerReport) if f.name not in _NOT_COLUMNS]
_STEP_KINDS = ("layer", "operation", "python", "overhead")


def as_csv(report: Findings) -> str:
    kernels = dict.fromkeys(trial.kernel for layer in report.layers for trial in layer.trials)
    trial_columns = [(k, name) for k in kernels for name in ("microseconds", "config", "rejected")]
    wholes = {time.batch_size: _whole_model(report, time) for time in report.model_times}
    page = io.StringIO()
    writer = csv.writer(page)
    header = _LAYER_COLUMNS + [f"{kernel}_{name}" for kernel, name in trial_columns]
    writer.writerow(map(_cell, header + [*next(iter(wholes.values()), ())]))
    for layer in report.layers:
        trials = {trial.kernel: trial for trial in layer.trials}
        cells = [getattr(layer, name) for name in _LAYER_COLUMNS]
        cells += [getattr(trials.get(kernel), name, None) for kernel, name in trial_columns]
        cells += wholes[layer.batch_size].values()
        writer.writerow([_cell(cell) for cell in cells])
    return page.getvalue()


def _whole_model(report: Findings, time: ModelTime) -> dict[str, object]:
    steps = breakdown.steps_at(report, time)
    sums = {kind: sum(s.microseconds for s in steps if s.kind == kind) for kind in _STEP_KINDS}
    return {
        "model_source_microseconds": time.source_microseconds,
        "model_compiled_microseconds": time.compiled_microseconds,
        **{f"model_{kind}_microseconds": own if steps else None for kind, own in sums.items()},
        "model_int8_error": report.quantisation and report.quantisation.relative_error,
        "model_int8_agreement": report.quantisation and report.quantisation.agreement,
        "model_next_step": next(iter(breakdown.next_steps(report, time)), None),
    }


def as_csv_of_steps(report: Findings) -> str:
    page = io.StringIO()
    writer = csv.writer(page)
    writer.writerow(columns := [field.name for field in fields(StepReport)])
    writer.writerows([_cell(getattr(step, name)) for name in columns] for step in report.steps)
    return page.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        value = ("x" if all(isinstance(item, int) for item in value) else " ").join(map(str, value))
    if not isinstance(value, str):
        return value
    # A spreadsheet would run these as formulas.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
