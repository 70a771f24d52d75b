"""`save`."""

import os

from torch import nn

from sparsify.files import user_path
from sparsify.runtime.module import compiled
from sparsify.runtime.python_part import PythonPart, WholeModel
from sparsify.storage import container
from sparsify.storage.graphs import write_part
from sparsify.storage.python_parts import source_digest, write_guard, write_python_part
from sparsify.storage.tensors import TensorWriter


def save(fast: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a compiled model to one file. An existing file is replaced only by a whole one."""
    root, target = compiled(fast, "save"), user_path(path)
    assert root.report is not None
    parts = root.parts
    python = {
        child.path: child.module
        for part in (root, *root.nested)
        for child in part.children()
        if isinstance(child, PythonPart | WholeModel)
    }
    if any(time.compiled_microseconds is None for time in root.report.model_times):
        # Graphs that failed their check must never run without the source to stand in for them.
        parts, python = (), {"": python[""] if root.source is None else root.source.module}
    outermost = [path for path in python if not any(_holds(other, path) for other in python)]
    is_traced = "" not in python
    digest = root.source_digest
    if is_traced and root.source is not None:
        digest = source_digest(root.source.module, outermost)

    model = nn.Module() if root.python_model is None else root.python_model
    tensors = TensorWriter(root.device)
    document = {
        "device": root.device.type,
        "cuda_graphs": root.uses_cuda_graphs,
        "tuned_inputs": root.tuned_inputs if is_traced else (),
        "root_is_traced": is_traced,
        "parts": [
            {**write_part(part, tensors), "guard": write_guard(part.guard, model, root.device)}
            for part in parts
        ],
        "python_parts": [write_python_part(path, python[path], tensors) for path in outermost],
        "source_digest": digest,
        "tensors": tensors.index,
        "report": root.report.to_dict(),
    }
    container.write(target, document, tensors.stored)


def _holds(outer: str, inner: str) -> bool:
    return outer != inner and (not outer or inner.startswith(f"{outer}."))
