"""Writes that leave either the old file or the new one, whatever interrupts them."""

import contextlib
import errno
import os
import stat
import uuid
from pathlib import Path

from sparsify.errors import SparsifyError

_ACCESS_LIST = "system.posix_acl_access"


def write_atomically(path: Path, content: bytes, is_durable: bool = True) -> None:
    """The new file has the old one's owner and permissions. A pipe or device is written to.

    A cache that checks its entries need not wait for the disk.
    """
    old = path.stat() if path.exists() else None
    if old is not None and not stat.S_ISREG(old.st_mode):
        path.write_bytes(content)
        return
    target = path.resolve()  # through a link, not over it
    if old is not None and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with os.fdopen(_open_draft(draft, 0o666 if old is None else 0o600), "wb") as file:
            file.write(content)
            file.flush()
            if old is not None and os.name == "posix":
                _copy_access(target, old, file.fileno())
            if is_durable:
                os.fsync(file.fileno())
            if not draft.exists():
                # Any `src_dir_fd` makes Python call `linkat`, which alone follows this link.
                name = f"/proc/self/fd/{file.fileno()}"
                os.link(name, target if old is None else draft, src_dir_fd=file.fileno())
    except FileExistsError:  # another process has just made the file
        write_atomically(path, content, is_durable)
    else:
        if draft.exists():
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _open_draft(draft: Path, mode: int) -> int:
    """Without a name where the system allows it, so that a kill leaves nothing behind."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with contextlib.suppress(OSError):
            return os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, mode)
    return os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY | getattr(os, "O_BINARY", 0), mode)


def _copy_access(target: Path, old: os.stat_result, descriptor: int) -> None:
    for owner in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, *owner)
    # What one group was allowed must not pass to another.
    is_same_group = os.fstat(descriptor).st_gid == old.st_gid
    with contextlib.suppress(OSError, AttributeError):  # not every file system has these
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode) & (0o7777 if is_same_group else 0o7707))
        if is_same_group:
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(target, _ACCESS_LIST))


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
            f"cannot write {path}: {error.strerror}; choose a writable file in a folder that exists"
        ) from error
