"""Reads a file of tensors by its content, whatever it is called, and runs no code from it."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from sparsify.cli.pickles import unpickle
from sparsify.errors import SparsifyError, one_line

_FORMATS = "safetensors, torch.save, .npz or .npy"


def read_file(path: Path) -> Any:
    """A tensor, or containers of them."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise SparsifyError(f"cannot read {path}: {error.strerror}; name a file") from error
    if start.startswith(b"version https://git-lfs"):
        raise SparsifyError(f"{path} is only a Git LFS pointer; run git lfs pull")
    try:
        return _read(path, start)
    except (SparsifyError, MemoryError):
        raise
    except Exception as error:
        raise SparsifyError(
            f"{path} is damaged or truncated ({one_line(error)[:120]}); copy or save it again"
        ) from error


def _read(path: Path, start: bytes) -> Any:
    if start.startswith(b"\x93NUMPY"):
        return torch.from_numpy(np.load(path))
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if all(member.endswith(".npy") for member in members):
            with np.load(path) as arrays:
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        if any(member.endswith("/constants.pkl") for member in members):
            raise SparsifyError(f"{path} is TorchScript; save torch.jit.load(...).state_dict()")
        return unpickle(path)
    if start[6:9] == b"\0\0{":
        with safetensors.safe_open(path, "pt") as opened:
            if "sparsify" in (opened.metadata() or {}):
                raise SparsifyError(f"{path} is a compiled model; pass the source's own file")
        return safetensors.torch.load_file(path)
    if start.startswith(b"\x80"):
        return unpickle(path)
    if start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{"):
        return _shards(path)
    raise SparsifyError(f"{path} is {'of no known format' if start else 'empty'}; use {_FORMATS}")


def _shards(index: Path) -> dict[str, Any]:
    """A Hugging Face index maps each tensor's name to a file beside it."""
    content = json.loads(index.read_bytes())
    if not isinstance(content.get("weight_map"), dict):
        raise SparsifyError(f"{index} is JSON, but no index of shards; use {_FORMATS}")
    state: dict[str, Any] = {}
    for name in dict.fromkeys(content["weight_map"].values()):
        shard = index.parent / name
        if Path(name).name != name or shard.suffix == ".json" or not shard.is_file():
            raise SparsifyError(f"{index} lists {name}, which is no shard beside it; put it there")
        held = read_file(shard)
        state |= {k: v for k, v in held.items() if content["weight_map"].get(k) == name}
    return state
