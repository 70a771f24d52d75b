"""Keeps weights that are seldom read out of the process's memory."""

import contextlib
import ctypes
import tempfile
from collections.abc import Iterable

import torch
from torch import Tensor

from sparsify.support import private
from sparsify.support.storages import bytes_of, is_plain, laid_over, with_bases

_SMALLEST_SPILLED = 2**16  # bytes
_OMP_PAUSE_SOFT = 1


def spill(tensors: Iterable[Tensor]) -> None:
    """Backs CPU tensors by a nameless file. They still work, and page in when they are read."""
    large = [tensor for tensor in with_bases(tensors) if _is_worth_spilling(tensor)]
    if not large:
        return
    starts: dict[int, int] = {}
    # Without room on disk, they stay where they are.
    with contextlib.suppress(OSError, RuntimeError), tempfile.TemporaryFile() as file:
        for tensor in large:
            if tensor.data_ptr() not in starts:
                starts[tensor.data_ptr()] = file.tell()
                file.write(bytes_of(tensor.untyped_storage()).numpy().data)
                file.write(bytes(-file.tell() % 64))
        file.flush()
        # Python's own mapping would keep a descriptor open for as long as it lives.
        pages = torch.UntypedStorage.from_file(f"/dev/fd/{file.fileno()}", False, file.tell())
        for tensor, start in [(tensor, starts[tensor.data_ptr()]) for tensor in large]:
            tensor.data = laid_over(pages[start : start + tensor.nbytes], tensor)


def return_freed_memory() -> None:
    """glibc otherwise keeps what calibration freed."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def dismiss_threads() -> None:
    """Ends this thread's OpenMP workers, which a forked child would wait for in vain."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(private.extension_path).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _is_worth_spilling(tensor: Tensor) -> bool:
    is_array = tensor.is_cpu and is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg())
    return is_array and _SMALLEST_SPILLED <= tensor.nbytes == tensor.untyped_storage().nbytes()
