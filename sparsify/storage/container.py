"""The outer file: safetensors, with the JSON document and a checksum in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sparsify.errors import SparsifyError
from sparsify.files import write_for_user

VERSION = 1


class Damaged(Exception):
    """Completes "the file is damaged: ..."."""


def write(path: Path, document: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    metadata = {"sparsify": str(VERSION), "document": text, "sha256": digest(tensors, text)}
    write_for_user(path, safetensors.torch.save(tensors, metadata))


def read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise SparsifyError(f"cannot read {path}: {error.strerror}; check the path") from error
    foreign = SparsifyError(
        f"{path} is not a sparsify file; load only what sparsify.save wrote. For a checkpoint, "
        "load it into its model and call sparsify.compile"
    )
    if len(start) == 9 and not start.endswith(b"{"):
        raise foreign
    try:
        with safetensors.safe_open(path, "pt") as opened:
            metadata = opened.metadata() or {}
            if "sparsify" not in metadata:
                raise foreign
            if int(metadata["sparsify"]) > VERSION:
                raise SparsifyError(
                    f"{path} has format version {metadata['sparsify']}, newer than the {VERSION} "
                    "that this sparsify reads; upgrade sparsify"
                )
            # Cloned, because the file may be replaced while its mapping is still in use.
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise Damaged(f"it is truncated, or not a sparsify file ({error})") from error
    if metadata["sha256"] != digest(tensors, metadata["document"]):
        raise Damaged("its checksum does not match")
    return json.loads(metadata["document"]), tensors


def digest(tensors: Mapping[str, Tensor], text: str = "") -> str:
    total = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Damaged(problem)
