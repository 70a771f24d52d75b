"""The report as users hold it."""

import os
from pathlib import Path

from sparsify.errors import SparsifyError
from sparsify.reporting.as_html import as_html, framed
from sparsify.reporting.data import Findings
from sparsify.reporting.formats import as_csv, as_csv_of_steps, as_json, as_markdown, as_text
from sparsify.support.files import user_path, write_for_user

FORMATS = {
    ".html": as_html,
    ".json": as_json,
    ".csv": as_csv,
    ".md": as_markdown,
    ".txt": as_text,
    ".steps.csv": as_csv_of_steps,
}


class Report(Findings):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the format that the file's suffix names."""
        target = user_path(path)
        write_for_user(target, FORMATS[format_of(target)](self).encode())

    def _repr_html_(self) -> str:
        return framed(self)

    def __repr__(self) -> str:
        return as_text(self)


def format_of(path: Path) -> str:
    endings = [ending for ending in FORMATS if path.name.lower().endswith(ending)]
    if not endings:
        raise SparsifyError(
            f"cannot tell a report's format from {path.name!r}; end the name with one of "
            f"{', '.join(FORMATS)}"
        )
    return max(endings, key=len)
