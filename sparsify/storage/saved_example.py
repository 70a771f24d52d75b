"""What is kept of the example, so that `refit` can run the model again."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import SparsifyError
from sparsify.storage.container import require
from sparsify.storage.values import read_structure, read_value, write_structure, write_value
from sparsify.support.example import Example
from sparsify.support.spilling import spill
from sparsify.support.storages import axis_order
from sparsify.support.structure import Structure, build, flatten, map_tensors

_HOST = torch.device("cpu")
_MODELS = torch.device("meta")  # stands for the model's device, whichever it is by then
MOST_ELEMENTS = 2**31  # of an example that a file asks for
_FEWEST_HIDDEN = 16  # distinct values


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its values, which are the user's data and stay out of files."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    low: float
    high: float

    @staticmethod
    def of(tensor: Tensor) -> "TensorSpec":
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise SparsifyError("the example holds a tensor that is not a plain array")
        values = (tensor.real if tensor.is_complex() else tensor).double().nan_to_num(0, 0, 0)
        low, high = 0.0, 1.0
        # Of a few values, even a rough range would tell too much.
        if len(values.unique()) >= _FEWEST_HIDDEN:
            low, high = -_power_of_two_within(-values.min()), _power_of_two_within(values.max())
        return TensorSpec(tuple(tensor.shape), axis_order(tensor), tensor.dtype, low, high)

    def made_up(self) -> Tensor:
        """Roughly within the example's range, where indices and pixels are valid."""
        generator = torch.Generator().manual_seed(0)
        values = torch.rand(self.shape, generator=generator, dtype=torch.float64, device=_HOST)
        values = values.mul_(self.high - self.low).add_(self.low)
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            values.round_()
        like = torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=_HOST)
        return like.copy_(values)

    def to_list(self) -> list[Any]:
        dtype = write_value(self.dtype, _MODELS)
        return [list(self.shape), list(self.order), dtype, self.low, self.high]

    @staticmethod
    def from_list(data: Any) -> "TensorSpec":
        shape, order, dtype, low, high = data
        require(all(type(size) is int and size >= 0 for size in (*shape, *order)), "a bad size")
        require(sorted(order) == list(range(len(shape))), "a bad order of axes")
        require(isinstance(dtype := read_value(dtype, _MODELS), torch.dtype), "a bad dtype")
        require(math.isfinite(high - low), "a bad range")
        return TensorSpec(tuple(shape), tuple(order), dtype, float(low), float(high))


@dataclass(frozen=True)
class SavedExample:
    structure: Structure
    tensors: tuple[Tensor | TensorSpec, ...]  # in host memory or a temporary file
    on_device: tuple[bool, ...]
    device: torch.device

    @staticmethod
    def of(example: Example) -> "SavedExample":
        call = map_tensors(
            (example.args, example.kwargs), lambda t: t.detach().to(_HOST, copy=True)
        )
        structure, tensors = flatten(call, strict=False)
        spill(tensors)
        on_device = tuple(tensor.device == example.device for tensor in example.tensors)
        return SavedExample(structure, tuple(tensors), on_device, example.device)

    @property
    def elements(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @property
    def is_made_up(self) -> bool:
        return any(isinstance(tensor, TensorSpec) for tensor in self.tensors)

    def example(self, device: torch.device) -> Example:
        values = (t.made_up() if isinstance(t, TensorSpec) else t for t in self.tensors)
        tensors = [
            tensor.to(device) if is_moved else tensor
            for tensor, is_moved in zip(values, self.on_device, strict=True)
        ]
        args, kwargs = build(
            self.structure, tensors, lambda value: device if _is(value, self.device) else value
        )
        require(type(args) is tuple and type(kwargs) is dict, "the example is no call")
        return Example(args, kwargs, device)

    def to_dict(self) -> dict[str, Any]:
        """Raises SparsifyError if the example holds an object that a file cannot."""
        outlines = (t if isinstance(t, TensorSpec) else TensorSpec.of(t) for t in self.tensors)
        return {
            "structure": write_structure(self.structure, self.device),
            "tensors": [outline.to_list() for outline in outlines],
            "on_device": list(self.on_device),
        }

    @staticmethod
    def from_dict(data: Any) -> "SavedExample":
        return SavedExample(
            read_structure(data["structure"], _MODELS),
            tuple(map(TensorSpec.from_list, data["tensors"])),
            tuple(map(bool, data["on_device"])),
            _MODELS,
        )


def _power_of_two_within(bound: Tensor) -> float:
    return math.ldexp(0.5, math.frexp(bound)[1]) if bound > 0 else 0.0


def _is(value: Any, device: torch.device) -> bool:
    return isinstance(value, torch.device) and value == device
