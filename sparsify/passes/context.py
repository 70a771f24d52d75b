"""What a pass may know besides the graph."""

from dataclasses import dataclass

import torch
from torch import nn

from sparsify.ir.layer import Target
from sparsify.options import Options
from sparsify.runtime.naming import names_of
from sparsify.support.cache import Cache


@dataclass(frozen=True)
class Context:
    dtype: torch.dtype | None  # to compute in, if not the model's own
    kernels: tuple[str, ...]
    device: torch.device
    target: Target
    cache: Cache
    weight_owners: dict[int | None, list[str]]  # by a weight's id, the modules that hold it
    source_names: frozenset[str]
    is_int8: bool = False  # the layers are quantised after the passes

    @staticmethod
    def of(model: nn.Module, device: torch.device, options: Options, cache: Cache) -> "Context":
        owners: dict[int | None, list[str]] = {}
        for path, module in model.named_modules():
            for weight in module.parameters(recurse=False):
                owners.setdefault(id(weight), []).append(path)
        return Context(
            None if options.is_int8 else options.dtype,
            options.kernels,
            device,
            Target.of(device),
            cache,
            owners,
            names_of(model),
            options.is_int8,
        )
