"""Measurements and searches on disk, one small file for each, so that processes never contend."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from sparsify.errors import SparsifyWarning
from sparsify.support.files import write_atomically

Entries = dict[str, Any]  # JSON values, by key
_MASK_DIGEST = re.compile(r"(?<=mask_digest=')\w+")


class Cache:
    """Also remembers in memory, so that without a directory nothing is measured twice."""

    def __init__(
        self, directory: Path | None, device: torch.device, known: Entries | None = None
    ) -> None:
        self.used: Entries = {}  # all that was found or put, which is enough to choose alike again
        self.known = known or {}  # from another compile; it goes before what is on disk
        self.mask_names: dict[str, str] = {}  # by digest; masks of one name share measurements
        self._directory = directory
        self._is_for_gpu = device.type == "cuda"
        self._is_writable = directory is not None

    def key(self, subject: object) -> str:
        cudnn = torch.backends.cudnn
        text = repr((subject, cudnn.enabled, cudnn.deterministic, _software(self._is_for_gpu)))
        return _digest(
            _MASK_DIGEST.sub(lambda found: self.mask_names.get(found[0], found[0]), text)
        )

    def get(self, subject: object) -> Any:
        """None for an entry that is missing or damaged."""
        key = self.key(subject)
        if key not in self.used:
            value = self.known[key] if key in self.known else self._read(key)
            if value is None or _is_false_order(subject, value):
                return None
            self.used[key] = value
        return self.used[key]

    def remember(self, subject: object, value: Any) -> None:
        """For what holds for this model alone, so that no other compile may find it on disk."""
        self.used[self.key(subject)] = value

    def put(self, subject: object, value: Any) -> None:
        key = self.key(subject)
        self.used[key] = value
        if not self._is_writable:
            return
        entry = {"value": value, "check": _digest(key + json.dumps(value))}
        try:
            self._path(key).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), json.dumps(entry).encode(), is_durable=False)
        except OSError as error:
            self._is_writable = False
            warnings.warn(
                f"cannot write to the cache at {self._directory} ({error.strerror}), so the next "
                "compile will measure again; pass cache= a writable directory, or False",
                SparsifyWarning,
                stacklevel=2,
            )

    def _read(self, key: str) -> Any:
        if self._directory is None:
            return None
        try:
            entry = json.loads(self._path(key).read_bytes())
            is_intact = entry["check"] == _digest(key + json.dumps(entry["value"]))
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None
        return entry["value"] if is_intact else None

    def _path(self, key: str) -> Path:
        assert self._directory is not None
        return self._directory / "calibration" / f"{key}.json"


def _is_false_order(subject: object, value: Any) -> bool:
    """Other entries only choose among right answers. A false order of channels loses some."""
    match subject:
        case ("order", [((_, int(channels), *_), _), *_]):
            is_whole = isinstance(value, list) and all(type(item) is int for item in value)
            return not is_whole or sorted(value) != list(range(channels))
    return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def code_digest() -> str:
    """Of sparsify's own code, as far as a kernel or its time depends on it."""
    sources = hashlib.sha256()
    for folder in ("ir", "kernels", "calibration"):
        for path in sorted((Path(__file__).parents[1] / folder).rglob("*")):
            if path.suffix in (".py", ".c", ".h", ".cu", ".cuh"):
                sources.update(path.read_bytes())
    return sources.hexdigest()


@functools.cache
def _software(is_for_gpu: bool) -> tuple[object, ...]:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = str(importlib.util.find_spec("triton") is not None)
    cudnn = torch.backends.cudnn.version() if is_for_gpu else None  # it raises beside an old card
    return torch.__version__, triton, cudnn, code_digest()
