"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar(
    wanted: bool | None, title: str, total: int | None
) -> Iterator[Callable[[], None]]:
    """Yields a function that counts one step. It redraws only then, never during a timing."""
    console = Console(stderr=True)
    if wanted is None:
        wanted = console.is_jupyter or (sys.stderr is not None and sys.stderr.isatty())
    if not wanted or total == 0:
        yield lambda: None
        return
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
