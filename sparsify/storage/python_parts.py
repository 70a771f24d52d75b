"""What a file records of the modules that stayed Python: their weights, but never their code."""

import itertools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.capture.chain import HAS_HOOKS
from sparsify.capture.copying import has_hooks
from sparsify.errors import SparsifyError
from sparsify.reporting.report import Report
from sparsify.runtime.guard import is_literal, table_of
from sparsify.storage.container import digest
from sparsify.storage.tensors import TensorWriter, held_at


def write_python_part(path: str, module: nn.Module, tensors: TensorWriter | None) -> dict[str, Any]:
    """Without `tensors` the weights are left out, for a copy that takes the module along."""
    state = {name: tensors.add(t) for name, t in _state(module).items()} if tensors else {}
    return {"path": path, "class": type(module).__name__, "state": state}


def restore_python_part(
    entry: dict[str, Any], model: nn.Module, tensors: list[Tensor]
) -> dict[int, Tensor]:
    """Checks that `model` has the part as it was saved, and gives it the saved weights.

    Returns those, by their numbers in the file.
    """
    path, restored = entry["path"], {}

    def refuse(difference: str) -> SparsifyError:
        return SparsifyError(
            f"{describe(path)} in model= {difference}; pass a model built like the compiled one"
        )

    try:
        module = model.get_submodule(path)
    except AttributeError:
        raise refuse("does not exist") from None
    if type(module).__name__ != entry["class"]:
        raise refuse(f"is a {type(module).__name__}, where a {entry['class']} was saved")
    weights, owners = dict(module.named_parameters()), dict(module.named_modules())
    if missing := weights.keys() - entry["state"].keys():
        raise refuse(f"has the weight {min(missing)!r}, which the saved part lacks")
    for name, number in entry["state"].items():
        saved, (owner_path, _, field) = held_at(tensors, number).clone(), name.rpartition(".")
        if owner_path not in owners:
            raise refuse(f"lacks {name!r}")
        table = table_of(owners[owner_path], field)
        held = getattr(owners[owner_path], field, None)
        if name in weights and saved.shape != weights[name].shape:
            raise refuse(
                f"has {name!r} of shape {tuple(weights[name].shape)}, not {tuple(saved.shape)}"
            )
        if isinstance(held, Tensor):
            held.data = saved
        elif is_literal(held) and field.isidentifier() and not hasattr(nn.Module, field):
            table[field] = held = saved  # such as a cache that forward fills
        else:
            raise refuse(f"has no tensor at {name!r}")
        restored[number] = held
    return restored


def require_hooks(report: Report, model: nn.Module) -> None:
    for part in report.python_parts:
        if part.cause == HAS_HOOKS and not has_hooks(model.get_submodule(part.name)):
            raise SparsifyError(
                f"{describe(part.name)} had hooks when it was compiled, and has none in model=; "
                "register the same hooks before loading"
            )


def holds(outer: str, inner: str) -> bool:
    return outer != inner and (not outer or inner.startswith(f"{outer}."))


def source_digest(model: nn.Module, python_paths: list[str], cached: Container[str] = ()) -> str:
    """Tells whether a model has the weights that were folded into the graph."""
    saved = {id(t) for path in python_paths for t in _state(model.get_submodule(path)).values()}
    state = _state(model).items()
    return digest({name: t for name, t in state if id(t) not in saved and name not in cached})


def describe(path: str) -> str:
    return repr(path) if path else "the top-level forward"


def _state(module: nn.Module) -> dict[str, Tensor]:
    plain = (
        (f"{path}.{name}".lstrip("."), value)
        for path, inner in module.named_modules()
        for name, value in vars(inner).items()
        if isinstance(value, Tensor)
    )
    named = itertools.chain(module.named_parameters(), module.named_buffers(), plain)
    return {name: tensor for name, tensor in named if tensor.layout == torch.strided}
