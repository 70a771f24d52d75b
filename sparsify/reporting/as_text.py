"""The report as plain text, as `print` shows it."""

import io
import textwrap

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sparsify.reporting import summary
from sparsify.reporting.data import Report


def render(report: Report) -> str:
    blocks = [summary.title(report)]
    for section in summary.sections(report):
        blocks += [_wrapped(section.sentences), _table(section), _wrapped(section.notes)]
    blocks.append(_wrapped(summary.python_notes(report)))
    return "\n\n".join(block for block in blocks if block)


def _wrapped(sentences: list[str]) -> str:
    return "\n".join(textwrap.fill(_printable(sentence), 100) for sentence in sentences)


def _table(section: summary.Section) -> str:
    if not section.rows:
        return ""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in section.header:
        is_number = name.endswith(" us") or name == "zeros"
        table.add_column(name, justify="right" if is_number else "left", no_wrap=True)
    for row in section.rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))
    page = io.StringIO()
    Console(file=page, width=10_000, color_system=None, force_jupyter=False).print(table)
    # The rule is drawn in ASCII so that any terminal or log can show it.
    return "\n".join(line.rstrip() for line in page.getvalue().replace("─", "-").splitlines())


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
