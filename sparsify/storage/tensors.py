"""Tensors as they are stored: whole, or as a bitmask and the non-zeros where that is smaller."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sparsify.errors import SparsifyError
from sparsify.storage.container import require

_Held = TypeVar("_Held")


class TensorWriter:
    def __init__(self, device: torch.device) -> None:
        self.stored: dict[str, Tensor] = {}
        self.index: list[dict[str, Any]] = []
        self._device = device
        self._numbers: dict[tuple[Any, ...], int] = {}

    def add(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise SparsifyError("cannot save a sparse or quantized tensor; hold it as a dense one")
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        if key not in self._numbers:
            self._numbers[key] = number = len(self.index)
            self._store(number, tensor.detach())
        return self._numbers[key]

    def _store(self, number: int, tensor: Tensor) -> None:
        self.index.append(
            {
                "shape": list(tensor.shape),
                "order": list(tensor.dim_order()),
                "on_host": tensor.device != self._device,
            }
        )
        values = tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        mask = values != 0
        saved_bytes = (len(values) - int(mask.sum())) * values.element_size() - len(values) / 8
        if saved_bytes > 64:  # what a second entry in the header costs
            self.stored[f"{number}.mask"] = torch.from_numpy(np.packbits(mask.numpy()))
            values = values[mask]
        self.stored[f"{number}.values"] = values


def read_tensors(
    index: list[dict[str, Any]], stored: dict[str, Tensor], device: torch.device
) -> list[Tensor]:
    """`limits.check_document` has vouched for the shapes."""
    listed = {f"{number}.{kind}" for number in range(len(index)) for kind in ("values", "mask")}
    require(stored.keys() <= listed, "it stores a tensor that its document does not list")
    return [_read(number, entry, stored, device) for number, entry in enumerate(index)]


def held_at(tensors: Sequence[_Held], number: Any, kind: str = "tensor") -> _Held:
    is_listed = type(number) is int and 0 <= number < len(tensors)
    require(is_listed, f"it refers to {kind} {number!r}, and has {len(tensors)}")
    return tensors[number]


def _read(
    number: int, entry: dict[str, Any], stored: dict[str, Tensor], device: torch.device
) -> Tensor:
    shape, values, bits = entry["shape"], stored[f"{number}.values"], stored.get(f"{number}.mask")
    size = math.prod(shape)
    if bits is not None:
        fits = bits.dtype == torch.uint8 and bits.shape == ((size + 7) // 8,)
        require(fits, f"tensor {number}'s mask does not fit its shape")
        flags = np.unpackbits(bits.numpy()).view(np.bool_)
        require(not flags[size:].any(), f"tensor {number}'s mask does not fit its shape")
        fits = values.shape == (np.count_nonzero(flags),)
        require(fits, f"tensor {number}'s mask does not fit its values")
        mask = torch.from_numpy(flags[:size])
        values = values.new_zeros(size).masked_scatter_(mask, values)
    require(values.shape == (size,), f"tensor {number}'s shape does not fit its values")
    home = torch.device("cpu") if entry["on_host"] else device
    tensor = torch.empty_permuted(shape, entry["order"], dtype=values.dtype, device=home)
    return tensor.copy_(values.view(shape))
