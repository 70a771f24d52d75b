"""Reads a file of tensors by its content, whatever it is called, and runs no code from it."""

import argparse
import collections
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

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
        return _unpickle(path)
    if start[8:9] == b"{":
        with safetensors.safe_open(path, "pt") as opened:
            if "sparsify" in (opened.metadata() or {}):
                raise SparsifyError(f"{path} is a compiled model; pass the source's own file")
        return safetensors.torch.load_file(path)
    if start.startswith(b"\x80"):
        return _unpickle(path)
    raise SparsifyError(f"{path} is {'of no known format' if start else 'empty'}; use {_FORMATS}")


def _unpickle(path: Path) -> Any:
    try:
        # An open file, because torch goes by the suffix of a path.
        with (
            torch.serialization.safe_globals(_plain_data()),
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise SparsifyError(
            f"{path} holds {f'a pickled {found[1]}' if found else 'more than tensors'}, and "
            "reading that could run any code; if you trust the file, load it in Python and "
            "torch.save(model.state_dict(), ...)"
        ) from error


def _plain_data() -> list[Any]:
    """What training scripts keep beside the weights: their options, and NumPy's numbers."""
    makers: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    cores = ("numpy.core", "numpy._core")
    renamed = [(maker, f"{core}.multiarray.{maker.__name__}") for maker in makers for core in cores]
    dtypes = [type(np.dtype(code)) for code in "?bBhilqefd"]
    return [argparse.Namespace, collections.defaultdict, np.dtype, np.ndarray, *dtypes, *renamed]
