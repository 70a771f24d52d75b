"""The model's plain attributes, such as its class names, for a file that is loaded without it."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.errors import SparsifyError
from sparsify.runtime.guard import PLUMBING, is_literal
from sparsify.runtime.part import TracedPart
from sparsify.runtime.watched import ReadOnly
from sparsify.storage.caches import cached_names
from sparsify.storage.container import require
from sparsify.storage.tensors import TensorWriter, held_at
from sparsify.storage.values import read_value, write_value
from sparsify.support import private

_MOST_ELEMENTS = 1024
_MOST_ITEMS = 2**16  # enough for the names of ImageNet-21k


def write_attributes(root: TracedPart, tensors: TensorWriter) -> dict[str, Any]:
    """Not those that the graph was traced from, since changing them could have no effect."""
    reads = root.guard.reads if root.guard else []
    traced = {id(read.value) for read in reads if isinstance(read.value, list | dict)}
    owner = root.plain_attributes if root.source is None else root.source.module
    left_out = PLUMBING | cached_names(root.parts) | {"training"}
    written: dict[str, Any] = {}
    for name, value in vars(owner).items() if owner is not None else ():
        if name in left_out or name.startswith("_"):
            continue
        with contextlib.suppress(SparsifyError), private.without_torch_function():
            if isinstance(value, Tensor) and value.numel() <= _MOST_ELEMENTS and not value.is_meta:
                written[name] = {"tensor": tensors.add(value.detach())}
            elif _is_data(value, traced):
                written[name] = {"value": write_value(value, root.device)}
    return written


def _is_data(value: Any, excluded: set[int]) -> bool:
    found = [value]
    for item in found:
        if type(item) in (list, tuple, dict):
            found += [*item, *item.values()] if type(item) is dict else item
        elif not is_literal(item):
            return False
        if id(item) in excluded or len(found) > _MOST_ITEMS:
            return False
    return True


def read_attributes(data: Any, tensors: list[Tensor], device: torch.device) -> nn.Module:
    owner = nn.Module()
    for name, entry in dict(data).items():
        require(not (name.startswith("_") or hasattr(owner, name)), f"{name!r} is no attribute")
        vars(owner)[name] = (
            ReadOnly(repr(name)).view_of(held_at(tensors, entry["tensor"]).clone())
            if "tensor" in entry
            else read_value(entry["value"], device)
        )
    return owner
