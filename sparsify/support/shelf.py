"""Holds any amount of tensors in a bounded amount of memory."""

import itertools
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

from sparsify.errors import SparsifyError, one_line
from sparsify.support.structure import tensors_in

_IN_MEMORY = 1 << 30  # bytes


class Shelf:
    """Lists and dicts of tensors. Those that do not fit go to temporary files.

    Views of one tensor stay views, if they are put away together.
    """

    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[Any, int]] = {}
        self._bytes = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = itertools.count()

    def __enter__(self) -> "Shelf":
        return self

    def __exit__(self, *_: object) -> None:
        self._held.clear()
        if self._folder is not None:
            self._folder.cleanup()

    def put(self, key: Hashable, value: Any) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors_in(value))
        size = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        if self._bytes + size > _IN_MEMORY:
            value, size = self._written(value), 0
        self._held[key] = value, size
        self._bytes += size

    def get(self, key: Hashable) -> Any:
        value = self._held[key][0]
        return torch.load(value, weights_only=True) if isinstance(value, Path) else value

    def take(self, key: Hashable) -> Any:
        value = self.get(key)
        held, size = self._held.pop(key)
        self._bytes -= size
        if isinstance(held, Path):
            held.unlink()
        return value

    def _written(self, value: Any) -> Path:
        try:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="sparsify-")
            path = Path(self._folder.name, str(next(self._numbers)))
            torch.save(value, path)
        except (OSError, RuntimeError) as error:
            raise SparsifyError(
                f"cannot write to the temporary folder ({one_line(error)}); pass less data, or "
                "set TMPDIR to a folder with more room"
            ) from error
        return path
