"""The report as Markdown."""

import re

from sparsify.reporting import summary
from sparsify.reporting.data import Report
from sparsify.reporting.text import printable

# Markup, and what turns a bare address into a link.
_ACTIVE = re.compile(r"[\\`*_\[\]<>|#&~$!@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?=[\s-])")


def render(report: Report) -> str:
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
