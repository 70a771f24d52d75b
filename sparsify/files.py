"""Writes that leave either the old file or the new one, whatever interrupts them."""

import os
import uuid
from pathlib import Path

from sparsify.errors import SparsifyError


def write_atomically(path: Path, content: bytes) -> None:
    target = path.resolve()  # through a link, not over it
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def default_cache() -> Path:
    """Raises RuntimeError if there is no home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparsify"


def user_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SparsifyError(f"path must be a str or a Path, got a {type(path).__name__}")
    return Path(path).expanduser()


def write_for_user(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise SparsifyError(
            f"cannot write {path}: {error.strerror}; choose a file in a writable folder that exists"
        ) from error
