"""The outer file: safetensors, with the JSON document and a checksum in its metadata."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sparsify.errors import SparsifyError, one_line
from sparsify.support.files import write_for_user

VERSION = 4
MOST_HEADER_BYTES = 48 << 20
MOST_NESTING = 64
MOST_VALUES = 4_000_000


class Damaged(Exception):
    """Completes "the file is damaged: ..."."""


class PastLimit(Damaged):
    """Completes "the file is past the format's limits: ...", and names the fix."""


def write(path: Path, document: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    """Returns the file's size."""
    text = to_text(document)
    metadata = {"sparsify": str(VERSION), "document": text, "sha256": digest(tensors, text)}
    content = safetensors.torch.save(tensors, metadata)
    _check_header_size(content)
    write_for_user(path, content)
    return len(content)


def read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    try:
        if path.exists() and not path.is_file():  # a pipe would block, a device never end
            raise SparsifyError(f"cannot read {path}: it is not a regular file; check the path")
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise SparsifyError(f"cannot read {path}: {error.strerror}; check the path") from error
    foreign = SparsifyError(
        f"{path} is not a sparsify file; load only what sparsify.save wrote. For a checkpoint, "
        "load it into its model and call sparsify.compile"
    )
    if len(start) == 9:
        if not start.endswith(b"{"):
            raise foreign
        _check_header_size(start)
    try:
        with safetensors.safe_open(path, "pt") as opened:
            metadata = opened.metadata() or {}
            if "sparsify" not in metadata:
                raise foreign
            check_version(int(metadata["sparsify"]), VERSION, str(path))
            # Cloned, because the file may be replaced while its mapping is still in use.
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise Damaged(f"it is truncated, or not a sparsify file ({error})") from error
    if metadata["sha256"] != digest(tensors, metadata["document"]):
        raise Damaged("its checksum does not match")
    return from_text(metadata["document"]), tensors


def check_version(version: Any, newest: int, subject: str) -> None:
    require(type(version) is int and version > 0, "its version is no positive number")
    if version > newest:
        raise SparsifyError(
            f"{subject} has format version {version}, newer than the {newest} that this sparsify "
            "reads; upgrade sparsify"
        )


def to_text(document: Any) -> str:
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def from_text(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise Damaged(f"it holds {constant}, which is not JSON")

    # Counted before parsing, which takes thirty times the memory of the densest text.
    if sum(map(text.count, ",[{")) > MOST_VALUES:
        raise PastLimit(f"it has over {MOST_VALUES:,} values; compile for fewer batch sizes")
    too_deep = PastLimit(f"it nests values more than {MOST_NESTING} deep; flatten them")
    try:
        document = json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(MOST_NESTING):
        held = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        level = [item for items in held for item in items if type(item) in (dict, list)]
    if level:
        raise too_deep
    return document


def _check_header_size(start: bytes) -> None:
    size = int.from_bytes(start[:8], "little")
    if size > MOST_HEADER_BYTES:
        raise PastLimit(
            f"its header has {size:,} bytes, and at most {MOST_HEADER_BYTES:,} are allowed; "
            "compile for fewer batch sizes"
        )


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


def are_whole(numbers: Any, least: int = 0) -> bool:
    """Whether this is a list of ints; JSON's `true` and `1.0` are not."""
    return isinstance(numbers, list | tuple) and all(type(n) is int and n >= least for n in numbers)


@contextlib.contextmanager
def reading(subject: str) -> Iterator[None]:
    """Whatever trips over foreign data inside becomes a SparsifyError."""
    try:
        yield
    except (Warning, torch.OutOfMemoryError, MemoryError):
        raise
    except PastLimit as error:
        raise SparsifyError(f"{subject} is past the format's limits: {error}") from None
    except Exception as error:
        if isinstance(error, SparsifyError) and not isinstance(error, ValueError):
            raise  # a ValueError is about a record inside, and does not name the file
        cause = str(error)[:300] if isinstance(error, Damaged) else one_line(error)
        raise SparsifyError(f"{subject} is damaged: {cause}; copy or save it again") from error
