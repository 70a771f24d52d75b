"""What `sparsify::run` is told of its work: a graph and its programs, as a saved model has them.

A call costs the host for each tensor and each character that it passes. So the tensors lie in one
buffer for each dtype, and the text is compressed.
"""

import base64
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsify.exporting.registering import SUBJECT
from sparsify.exporting.strides import OutputStrides
from sparsify.storage import container, limits
from sparsify.storage.container import are_whole, require
from sparsify.storage.tensors import TensorWriter, held_at
from sparsify.support.storages import axis_order

VERSION = 3


class FlatWriter(TensorWriter):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._pieces: dict[torch.dtype, list[Tensor]] = {}

    def _store(self, number: int, tensor: Tensor) -> None:
        pieces, order = self._pieces.setdefault(tensor.dtype, []), axis_order(tensor)
        place = list(self._pieces).index(tensor.dtype), sum(map(len, pieces))
        self.index.append({"shape": list(tensor.shape), "order": list(order), "place": place})
        pieces.append(tensor.permute(order).reshape(-1))

    def buffers(self) -> list[Tensor]:
        return [torch.cat(pieces) for pieces in self._pieces.values()]


def write_description(document: dict[str, Any]) -> str:
    packed = zlib.compress(container.to_text({"version": VERSION, **document}).encode(), 9)
    return base64.b64encode(packed).decode()


@functools.lru_cache(maxsize=256)
def read_description(text: str) -> dict[str, Any]:
    with container.reading(SUBJECT):
        unpacker = zlib.decompressobj()
        content = unpacker.decompress(base64.b64decode(text), container.MOST_HEADER_BYTES)
        require(unpacker.eof, "its description is cut short, or too long")
        document: dict[str, Any] = container.from_text(content.decode())
        container.check_version(document["version"], VERSION, SUBJECT)
        limits.check_counts([document], document["tensors"])
        require(all(are_whole(entry["place"]) for entry in document["tensors"]), "a bad place")
    return document


def tensors_of(document: dict[str, Any], buffers: Sequence[Tensor]) -> list[Tensor]:
    """As views."""
    tensors = []
    for entry in document["tensors"]:
        (number, start), shape = entry["place"], entry["shape"]
        buffer, end = held_at(buffers, number, "buffer"), start + math.prod(shape)
        require(buffer.dim() == 1 and end <= buffer.shape[0], "a tensor lies outside its buffer")
        order = entry["order"]
        laid = buffer[start:end].view([shape[axis] for axis in order])
        tensors.append(laid.permute([order.index(axis) for axis in range(len(order))]))
    return tensors


def strides_of(document: dict[str, Any]) -> list[OutputStrides]:
    return [OutputStrides(tuple(order)) for order in document["orders"]]
