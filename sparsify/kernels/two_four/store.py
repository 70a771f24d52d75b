"""Results kept on disk between processes. A damaged or unwritable store costs only time."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = 32


def remembered(kind: str, key: bytes, compute: Callable[[], bytes]) -> bytes:
    """What `compute` returns, which `key` must determine."""
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # no home directory
        return compute()
    name = hashlib.sha256(key).hexdigest()[:40]
    path = root / "sparsify" / kind / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(name, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    content = compute()
    _write_atomically(path, _digest(name, content) + content)
    return content


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _write_atomically(path: Path, entry: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(entry)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
