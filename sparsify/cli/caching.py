"""`sparsify cache`."""

import contextlib
import enum
import re
from pathlib import Path
from typing import Annotated

import typer

from sparsify.cli import options
from sparsify.cli.output import Output
from sparsify.errors import SparsifyError
from sparsify.reporting.text import page, printable, table
from sparsify.support.files import default_cache

# Entries are named by their digests. Nothing else is ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{16,}(-[0-9a-f]+)?(\.json|\.so)?")


class Action(enum.StrEnum):
    show = "show"
    clear = "clear"


def cache(
    action: Annotated[Action, typer.Argument(metavar="[show|clear]")] = Action.show,
    directory: Annotated[
        Path | None,
        options.option("--cache", metavar="DIR", help="The folder that compile was given."),
    ] = None,
    as_json: options.Json = False,
) -> Output:
    """Show or clear the measurements and built code on disk."""
    root = default_cache() if directory is None else directory.expanduser()
    if directory is not None and not root.is_dir():
        raise SparsifyError(f"there is no folder {root}; pass the one that compile was given")
    # A folder of the user's choosing holds only measurements, and perhaps much that is not ours.
    pattern = "*/*" if root.resolve() == default_cache().resolve() else "calibration/*.json"
    kinds: dict[str, dict[str, int]] = {}
    for path in sorted(root.glob(pattern)):
        if _ENTRY.fullmatch(path.name) and path.is_file():
            with contextlib.suppress(FileNotFoundError):  # another process may be clearing too
                size = path.stat().st_size
                if action is Action.clear:
                    path.unlink()
                kind = kinds.setdefault(path.parent.name, {"entries": 0, "bytes": 0})
                kind.update(entries=kind["entries"] + 1, bytes=kind["bytes"] + size)
    total = {name: sum(kind[name] for kind in kinds.values()) for name in ("entries", "bytes")}
    amount = f"{total['entries']:,} entries, {total['bytes'] / 1e6:,.1f} MB"
    sentence = f"Removed {amount}, from {root}" if action is Action.clear else f"{root}: {amount}"
    rows = [[name, f"{k['entries']:,}", f"{k['bytes'] / 1e3:,.0f}"] for name, k in kinds.items()]
    text = page(printable(sentence), table(["kind", "entries", "kB"], rows, ["kind"]))
    data = {"directory": str(root), "cleared": action is Action.clear, **total, "kinds": kinds}
    return Output(text, data, as_json)
