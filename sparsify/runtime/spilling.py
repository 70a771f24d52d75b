"""Keeps weights that are seldom read out of the process's memory."""

import contextlib
import ctypes
import mmap
import tempfile
from collections.abc import Iterable

import torch
from torch import Tensor

from sparsify.runtime.storages import with_bases

_SMALLEST_SPILLED = 2**16  # bytes


def spill(tensors: Iterable[Tensor]) -> None:
    """Backs CPU tensors by a nameless file. They still work, and page in when they are read."""
    large = [tensor for tensor in with_bases(tensors) if _is_worth_spilling(tensor)]
    starts: dict[int, int] = {}
    # Without room on disk, they stay where they are.
    with contextlib.suppress(OSError, ValueError), tempfile.TemporaryFile() as file:
        for tensor in large:
            if tensor.data_ptr() not in starts:
                starts[tensor.data_ptr()] = file.tell()
                file.write(_bytes_of(tensor).numpy().data)
                file.write(bytes(-file.tell() % 64))
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        for tensor, start in [(tensor, starts[tensor.data_ptr()]) for tensor in large]:
            flat = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=start)
            tensor.data = flat.as_strided(tensor.shape, tensor.stride())


def return_freed_memory() -> None:
    """glibc otherwise keeps what calibration freed."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _is_worth_spilling(tensor: Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_quantized
    return is_plain and _SMALLEST_SPILLED <= tensor.nbytes == tensor.untyped_storage().nbytes()


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
