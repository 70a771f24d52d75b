"""What a file records of the modules that stayed Python: their weights, but never their code."""

import itertools
from typing import Any

from torch import Tensor, nn

from sparsify.capture.copying import hooks_of
from sparsify.errors import SparsifyError
from sparsify.storage.container import digest
from sparsify.storage.tensors import TensorWriter


def write_python_part(path: str, module: nn.Module, tensors: TensorWriter) -> dict[str, Any]:
    return {
        "path": path,
        "class": type(module).__name__,
        "hooks": _hook_count(module),
        "state": {name: tensors.add(tensor) for name, tensor in _state(module).items()},
    }


def restore_python_part(entry: dict[str, Any], model: nn.Module, tensors: list[Tensor]) -> None:
    """Checks that `model` has the part as it was saved, and gives it the saved weights."""
    path = entry["path"]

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
    if _hook_count(module) != entry["hooks"]:
        raise refuse(f"has {_hook_count(module)} hooks, where {entry['hooks']} were saved")
    state = _state(module)
    if unmatched := state.keys() ^ entry["state"].keys():
        raise refuse(f"does not match the saved part at {min(unmatched)!r}")
    for name, tensor in state.items():
        saved = tensors[entry["state"][name]]
        if saved.shape != tensor.shape:
            raise refuse(f"has {name!r} of shape {tuple(tensor.shape)}, not {tuple(saved.shape)}")
        tensor.data = saved.clone()


def source_digest(model: nn.Module, python_paths: list[str]) -> str:
    """Tells whether a model has the weights that were folded into the graph."""
    saved = {id(t) for path in python_paths for t in _state(model.get_submodule(path)).values()}
    return digest({name: t for name, t in _state(model).items() if id(t) not in saved})


def describe(path: str) -> str:
    return repr(path) if path else "the top-level forward"


def _state(module: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _hook_count(module: nn.Module) -> int:
    return sum(len(hooks_of(inner)) for inner in module.modules())
