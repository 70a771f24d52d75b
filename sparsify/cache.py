"""Measurements and searches on disk, one small file for each, so that processes never contend."""

import functools
import hashlib
import importlib.metadata
import json
import warnings
from pathlib import Path
from typing import Any

import torch

from sparsify.errors import SparsifyWarning
from sparsify.files import write_atomically
from sparsify.kernels.gpu.launch import has_triton


class Cache:
    """Also remembers in memory, so that without a directory nothing is measured twice."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._is_writable = directory is not None
        self._memory: dict[str, Any] = {}

    def get(self, subject: object) -> Any:
        """None for an entry that is missing or damaged."""
        key = _key(subject)
        if key not in self._memory and self._directory is not None:
            try:
                entry = json.loads(self._path(key).read_bytes())
                if entry["check"] == _digest(key + json.dumps(entry["value"])):
                    self._memory[key] = entry["value"]
            except (OSError, ValueError, LookupError, TypeError, RecursionError):
                return None
        return self._memory.get(key)

    def put(self, subject: object, value: Any) -> None:
        key = _key(subject)
        self._memory[key] = value
        if not self._is_writable:
            return
        entry = {"value": value, "check": _digest(key + json.dumps(value))}
        try:
            self._path(key).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), json.dumps(entry).encode())
        except OSError as error:
            self._is_writable = False
            warnings.warn(
                f"cannot write to the cache at {self._directory} ({error.strerror}), so the next "
                "compile will measure again; pass cache= a writable directory, or False",
                SparsifyWarning,
                stacklevel=2,
            )

    def _path(self, key: str) -> Path:
        assert self._directory is not None
        return self._directory / "calibration" / f"{key}.json"


def _key(subject: object) -> str:
    cudnn = torch.backends.cudnn
    return _digest(repr((subject, cudnn.enabled, cudnn.deterministic, _software())))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def _software() -> tuple[object, ...]:
    sources = hashlib.sha256()
    for folder in ("kernels", "calibration"):
        for path in sorted(Path(__file__).with_name(folder).rglob("*")):
            if path.suffix in (".py", ".c", ".h", ".cu"):
                sources.update(path.read_bytes())
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = str(has_triton())
    cudnn = torch.backends.cudnn.version() if torch.cuda.is_available() else None
    return torch.__version__, triton, cudnn, sources.hexdigest()
