"""What a pass may know besides the graph."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Context:
    dtype: torch.dtype | None  # to compute in, if not the model's own
    weight_owners: dict[int, list[str]]  # by a weight's id, the modules that hold it

    @staticmethod
    def of(model: nn.Module, dtype: torch.dtype | None) -> "Context":
        owners: dict[int, list[str]] = {}
        for path, module in model.named_modules():
            for weight in module.parameters(recurse=False):
                owners.setdefault(id(weight), []).append(path)
        return Context(dtype, owners)
