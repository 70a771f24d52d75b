"""Keeps weights that are seldom read out of the process's memory, and out of the GPU's."""

import contextlib
import ctypes
import tempfile
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from sparsify.support import private
from sparsify.support.modes import is_being_transformed
from sparsify.support.storages import borrowed, bytes_of, is_plain, laid_over, relocate, with_bases

_SMALLEST_SPILLED = 2**16  # bytes
_OMP_PAUSE_SOFT = 1

_on_host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_recalling = threading.Lock()


def spill(tensors: Iterable[Tensor]) -> None:
    """Backs CPU tensors by a nameless file. They still work, and page in when they are read."""
    large = [t for t in with_bases(tensors) if t.is_cpu and _is_worth_spilling(t)]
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


def spill_to_host(tensors: Iterable[Tensor]) -> None:
    """Backs a GPU's tensors by pinned memory. They still work, and are read across the bus."""
    large = list(filter(_is_worth_spilling, with_bases(tensors)))

    def pinned(size: int) -> torch.UntypedStorage:
        host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        vars(block := borrowed(host.untyped_storage(), large[0].device))["owner"] = host
        return block

    with contextlib.suppress(RuntimeError):  # without memory to pin, they stay where they are
        relocate(large, pinned)
        _on_host.update(tensor.untyped_storage() for tensor in large)


def is_on_host(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.untyped_storage() in _on_host


def recall(tensors: Iterable[Tensor]) -> bool:
    """Undoes `spill_to_host`, or gives False if this is not the moment."""
    if is_being_transformed() or torch.cuda.is_current_stream_capturing():
        return False
    with _recalling, private.without_torch_function(), torch.inference_mode(False):
        away = list(filter(is_on_host, tensors))
        old = [tensor.untyped_storage() for tensor in away]
        with contextlib.suppress(torch.OutOfMemoryError):
            relocate(away)
            for tensor, storage in zip(away, old, strict=True):
                # Another thread or a CUDA graph may still read it.
                vars(tensor.untyped_storage())["earlier"] = storage
    return True


def return_freed_memory() -> None:
    """glibc otherwise keeps what calibration freed."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def dismiss_threads() -> None:
    """Ends this thread's OpenMP workers, which a forked child would wait for in vain."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(private.extension_path).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _is_worth_spilling(tensor: Tensor) -> bool:
    is_array = is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg())
    return is_array and _SMALLEST_SPILLED <= tensor.nbytes == tensor.untyped_storage().nbytes()
