"""Tensors as they are stored: whole, or as a bitmask and the non-zeros where that is smaller."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sparsify.errors import SparsifyError
from sparsify.storage.container import require
from sparsify.storage.values import read_value, write_value
from sparsify.support.storages import is_plain

_Held = TypeVar("_Held")
# safetensors or torch's masking lacks some of the others, so they are stored as bytes.
_STORED_AS_THEY_ARE = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
)


class TensorWriter:
    def __init__(self, device: torch.device) -> None:
        self.stored: dict[str, Tensor] = {}
        self.index: list[dict[str, Any]] = []
        self._device = device
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._added: list[Tensor] = []  # or a later one could get the same address

    def add(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        if not is_plain(tensor):
            raise SparsifyError(
                "cannot save a sparse or quantized tensor, or a subclass; hold it as a plain one"
            )
        key: tuple[Any, ...] = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        key += (tensor.device, tensor.is_conj(), tensor.is_neg())
        if key not in self._numbers:
            self._numbers[key] = number = len(self.index)
            self._added.append(tensor)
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
        if values.dtype not in _STORED_AS_THEY_ARE:
            self.index[-1]["dtype"] = write_value(values.dtype, self._device)
            values = values.view(torch.uint8)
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


def stored_bytes(entry: dict[str, Any], values: Tensor) -> int:
    """Of the whole tensor, with its zeros."""
    return math.prod(entry["shape"]) * _dtype(entry, values).itemsize


def _dtype(entry: dict[str, Any], values: Tensor) -> torch.dtype:
    dtype = read_value(entry["dtype"], values.device) if "dtype" in entry else values.dtype
    require(isinstance(dtype, torch.dtype), "a tensor has no dtype")
    return dtype


def held_at(tensors: Sequence[_Held], number: Any, kind: str = "tensor") -> _Held:
    is_listed = type(number) is int and 0 <= number < len(tensors)
    require(is_listed, f"it refers to {kind} {number!r}, and has {len(tensors)}")
    return tensors[number]


def _read(
    number: int, entry: dict[str, Any], stored: dict[str, Tensor], device: torch.device
) -> Tensor:
    shape, values, bits = entry["shape"], stored[f"{number}.values"], stored.get(f"{number}.mask")
    size = stored_bytes(entry, values) // values.element_size()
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
    values = values.view(_dtype(entry, values)) if size else values.to(_dtype(entry, values))
    home = torch.device("cpu") if entry["on_host"] else device
    tensor = torch.empty_permuted(shape, entry["order"], dtype=values.dtype, device=home)
    return tensor.copy_(values.view(shape))
