"""The report as plain text, as `print` shows it."""

from sparsify.reporting import summary
from sparsify.reporting.data import Report
from sparsify.reporting.text import page, printable, table, wrapped

_WORDS = ("layer", "input", "weight", "fused", "choice", "limit")


def render(report: Report) -> str:
    blocks = [printable(summary.title(report))]
    for section in summary.sections(report):
        tables = [table(header, rows, _WORDS) for header, rows in section.tables]
        blocks += [wrapped(section.sentences), *tables, wrapped(section.notes)]
    return page(*blocks, wrapped(summary.python_notes(report)))
