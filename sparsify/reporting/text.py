"""Plain text that is safe to show, whatever names a model has."""

import io
import textwrap
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """Spells out terminal escapes, line breaks and the marks that reverse text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def page(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block)


def wrapped(sentences: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(printable(sentence), 100) for sentence in sentences)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: Iterable[str]) -> str:
    """The columns named in `left` hold words, and the others numbers."""
    if not rows:
        return ""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    words = set(left)
    for name in header:
        justify = "left" if name in words else "right"
        grid.add_column(Text(printable(name)), justify=justify, no_wrap=True)  # type: ignore[arg-type]
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    out = io.StringIO()
    console = Console(
        file=out,
        width=10_000,
        height=25,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
    )
    console.print(grid)
    # The rule is drawn in ASCII so that any terminal or log can show it.
    return "\n".join(line.rstrip() for line in out.getvalue().replace("─", "-").splitlines())


def shape(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


def figure(value: float | None, style: str = ",.1f", unit: str = "") -> str:
    return "-" if value is None else f"{value:{style}}{unit}"


def ratio(before: float | None, after: float | None) -> float | None:
    return before / after if before and after else None


def call_name(name: str, call_index: int) -> str:
    return (name or "(model)") + (f" #{call_index + 1}" if call_index else "")


def listing(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
