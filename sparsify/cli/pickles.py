"""Unpickles a checkpoint's tensors, and leaves everything else in it inert.

torch's `weights_only` refuses a file for any object that it does not know, and cannot read pickle's
protocol 4. Here nothing that the file names is imported or called, except what rebuilds a tensor.
"""

import collections
import pickle
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sparsify.support import private


class Inert(dict[Any, Any]):
    """Takes the place of any object. It keeps its items and its state, and does nothing."""

    name = "object"
    state: Any = None

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any, **__: Any) -> "Inert":
        return self

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


def _builders() -> dict[str, Callable[..., Any]]:
    return {
        "collections.OrderedDict": collections.OrderedDict,
        "torch.Size": torch.Size,
        "torch.device": torch.device,
        "torch.serialization._get_layout": private.layout_by_name,
        "torch._utils._rebuild_tensor": private.rebuild_tensor,
        "torch._utils._rebuild_tensor_v2": private.rebuild_tensor_v2,
        "torch._utils._rebuild_tensor_v3": private.rebuild_tensor_v3,
        "torch._utils._rebuild_sparse_tensor": private.rebuild_sparse_tensor,
        "torch._utils._rebuild_qtensor": private.rebuild_quantized_tensor,
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda build, _, args, __: build(*args),
    }


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (build := _builders().get(f"{module}.{name}")) is not None:
            # A pickle can set attributes on what it is given, so it gets a throwaway.
            return lambda *args: build(*args)
        constant = vars(torch).get(name) if module == "torch" else None
        if isinstance(constant, torch.dtype | torch.qscheme):
            return constant
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)  # torch asks it for nothing else
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})


def unpickle(path: Path) -> Any:
    reader = types.ModuleType(__name__)
    vars(reader).update(
        Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
    )
    with path.open("rb") as file:  # an open file, because torch goes by the suffix of a path
        return torch.load(file, "cpu", pickle_module=reader, weights_only=False)


def weights_of(module: Inert, depth: int = 32) -> dict[str, Any]:
    """The state dict of a pickled `nn.Module`, and nothing for any other object."""
    state = module.state if isinstance(module.state, dict) and depth else {}
    weights = {**state.get("_parameters", {}), **state.get("_buffers", {})}
    for name, child in state.get("_modules", {}).items():
        if isinstance(child, Inert):
            weights |= {f"{name}.{k}": v for k, v in weights_of(child, depth - 1).items()}
    return weights
