"""The report as Markdown."""

import re

from sparsify.reporting import summary
from sparsify.reporting.data import Report


def render(report: Report) -> str:
    blocks = [f"# {_text(summary.title(report))}"]
    for section in summary.sections(report):
        rows = [section.header, ["---"] * len(section.header), *section.rows]
        table = "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)
        blocks += [" ".join(map(_text, section.sentences)), table, _bullets(section.notes)]
    blocks.append(_bullets(summary.python_notes(report)))
    return "\n\n".join(block for block in blocks if block) + "\n"


def _bullets(sentences: list[str]) -> str:
    return "\n".join(f"- {_text(sentence)}" for sentence in sentences)


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|#&~$!]", r"\\\g<0>", " ".join(text.splitlines()))
