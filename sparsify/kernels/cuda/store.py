"""Results kept on disk between processes. A damaged or unwritable store costs only time."""

import contextlib
import hashlib
from collections.abc import Callable

from sparsify.support.files import default_cache, write_atomically

_DIGEST_BYTES = 32


def remembered(kind: str, key: bytes, compute: Callable[[], bytes]) -> bytes:
    """What `compute` returns, which `key` must determine."""
    try:
        root = default_cache()
    except RuntimeError:  # no home directory
        return compute()
    name = hashlib.sha256(key).hexdigest()[:40]
    path = root / kind / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _digest(name, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    content = compute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _digest(name, content) + content, is_durable=False)
    return content


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
