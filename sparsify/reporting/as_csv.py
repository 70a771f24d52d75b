"""The report as CSV, one row for each layer and batch size."""

import csv
import io
from dataclasses import fields

from sparsify.reporting.data import LayerReport, Report
from sparsify.reporting.text import printable

_LAYER_COLUMNS = [f.name for f in fields(LayerReport) if f.name not in ("trials", "mask_picture")]
_MODEL_COLUMNS = ("source_microseconds", "compiled_microseconds")


def render(report: Report) -> str:
    kernels = dict.fromkeys(trial.kernel for layer in report.layers for trial in layer.trials)
    trial_columns = [(k, name) for k in kernels for name in ("microseconds", "config", "rejected")]
    times = {time.batch_size: time for time in report.model_times}
    page = io.StringIO()
    writer = csv.writer(page)
    header = _LAYER_COLUMNS + [f"{kernel}_{name}" for kernel, name in trial_columns]
    writer.writerow(map(_cell, header + [f"model_{name}" for name in _MODEL_COLUMNS]))
    for layer in report.layers:
        trials = {trial.kernel: trial for trial in layer.trials}
        cells = [getattr(layer, name) for name in _LAYER_COLUMNS]
        cells += [getattr(trials.get(kernel), name, None) for kernel, name in trial_columns]
        cells += [getattr(times[layer.batch_size], name) for name in _MODEL_COLUMNS]
        writer.writerow([_cell(cell) for cell in cells])
    return page.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        value = ("x" if all(isinstance(item, int) for item in value) else " ").join(map(str, value))
    if not isinstance(value, str):
        return value
    # A spreadsheet would run these as formulas.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
