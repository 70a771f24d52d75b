"""`save`."""

import os
import warnings
from typing import Any

from torch import Tensor, nn

from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.runtime.part import TracedPart
from sparsify.runtime.python_part import PythonPart, WholeModel
from sparsify.runtime.stand_in import compiled
from sparsify.storage import container, limits
from sparsify.storage.attachments import require_none
from sparsify.storage.attributes import write_attributes
from sparsify.storage.caches import cached_names
from sparsify.storage.graphs import write_part
from sparsify.storage.guards import write_guard
from sparsify.storage.programs import write_programs
from sparsify.storage.python_parts import describe, holds, source_digest, write_python_part
from sparsify.storage.settings import write_settings
from sparsify.storage.tensors import TensorWriter
from sparsify.support.files import user_path


def save(fast: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a compiled model to one file. An existing file is replaced only by a whole one."""
    root, target = compiled(fast, "save"), user_path(path)
    require_as_compiled(fast, "save")
    document, stored = describe_model(root)
    try:
        asked = limits.check_document(container.from_text(container.to_text(document)), stored)
        size = container.write(target, document, stored)
    except container.PastLimit as error:
        raise SparsifyError(f"the model is past the format's limits: {error}") from None
    if paths := [entry["path"] for entry in document["python_parts"]]:
        warnings.warn(
            f"{target.name} needs the model's code, because {', '.join(map(describe, paths))} "
            "stayed Python; load it with sparsify.load(path, model=...). sparsify.report says why",
            SparsifyWarning,
            stacklevel=2,
        )
    if asked > limits.allowance(size):
        warnings.warn(
            f"{target.name} asks for more memory than load allows a file of its size; load it "
            f"with max_bytes={asked}",
            SparsifyWarning,
            stacklevel=2,
        )


def require_as_compiled(fast: Any, function: str) -> None:
    """A file must answer as the model does now."""
    require_none(fast, function)
    root = fast._root
    if root.guard is not None and (changed := root.guard.changes()):
        raise SparsifyError(
            f"{changed[0]} has changed since compiling, and sparsify.{function} would write the "
            "model as it was; undo the change, or pass what sparsify.refit(fast) returns"
        )


def failed_its_check(root: TracedPart) -> bool:
    assert root.report is not None
    return any(time.compiled_microseconds is None for time in root.report.model_times)


def describe_model(
    root: TracedPart, *, with_python_state: bool = True
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The document and its tensors. Copies are made from these too, so all of it travels."""
    assert root.report is not None
    parts = root.parts
    python = {
        child.path: child.module
        for part in (root, *root.nested)
        for child in part.children()
        if isinstance(child, PythonPart | WholeModel)
    }
    if failed_its_check(root):
        # Graphs that failed their check must never run without the source to stand in for them.
        parts, python = (), {"": python[""] if root.source is None else root.source.module}
    outermost = [path for path in python if not any(holds(other, path) for other in python)]
    is_traced = "" not in python
    digest = root.source_digest
    if is_traced and root.source is not None:
        digest = source_digest(root.source.module, outermost, cached_names(parts))

    tensors, whole = TensorWriter(root.device), root.source_model
    made = whole.made_by_forward if whole and outermost else {}
    document = {
        "device": root.device.type,
        "cuda_graphs": root.uses_cuda_graphs,
        "tuned_inputs": root.tuned_inputs if is_traced else (),
        "root_is_traced": is_traced,
        "parts": [
            {
                **write_part(part, tensors),
                "guard": write_guard(part.guard),
                "schedules": write_programs(part),
            }
            for part in parts
        ],
        "python_parts": [
            write_python_part(path, python[path], tensors if with_python_state else None)
            for path in outermost
        ],
        "settings": write_settings(whole, outermost, tensors, root.device)
        if whole and outermost and with_python_state
        else [],
        "made_by_forward": [[*name, digest] for name, digest in made.items()],
        "attributes": {} if python else write_attributes(root, tensors),
        "assumed_names": sorted(root.assumed_names),
        "source_digest": digest,
        "tensors": tensors.index,
        "report": root.report.to_dict(),
        "recipe": root.recipe and root.recipe.to_dict(),
    }
    return document, tensors.stored
