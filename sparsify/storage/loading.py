"""`load`."""

import os
import warnings

import torch
from torch import fx, nn

from sparsify.capture.copying import baked_copy
from sparsify.errors import SparsifyError, SparsifyWarning, one_line
from sparsify.options import check_model
from sparsify.runtime.source import SourceModel
from sparsify.storage import container, limits
from sparsify.storage.assembling import assemble
from sparsify.storage.copies import CompiledModel
from sparsify.storage.python_parts import describe
from sparsify.support.files import user_path
from sparsify.support.modes import working_on


def load(
    path: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    device: torch.device | str | None = None,
    max_bytes: int | None = None,
) -> fx.GraphModule:
    """Reads what `save` wrote, with no calibration, and without running any code from the file.

    Args:
        path: The file.
        model: Supplies the code of the parts that stayed Python. It is never modified.
        device: By default, the kind of device that the model was compiled on, or else the CPU.
        max_bytes: The memory that the file may ask for. By default it grows with the file.
    """
    source = user_path(path)
    if model is not None:
        check_model(model)
    with container.reading(str(source)):
        file_bytes = source.stat().st_size if os.path.isfile(source) else 0  # noqa: PTH113
        allowed = limits.allowance(file_bytes, max_bytes)
        limits.check_bytes(file_bytes, allowed)
        document, stored = container.read(source)
        limits.check_bytes(limits.check_document(document, stored), allowed)
        target = _device(device, document["device"])
        python_paths = [entry["path"] for entry in document["python_parts"]]
        if python_paths and model is None:
            raise SparsifyError(
                f"{', '.join(map(describe, python_paths))} stayed Python, and a file holds no "
                "code; pass the source model as sparsify.load(path, model=...)"
            )
        with working_on(target):
            whole = None if model is None else SourceModel(baked_copy(model).to(target))
        root, notes = assemble(document, stored, whole, target, source.name, spare_bytes=allowed)
    for note in notes:
        warnings.warn(note, SparsifyWarning, stacklevel=2)
    return CompiledModel(root)


def _device(wanted: torch.device | str | None, saved_kind: str) -> torch.device:
    if wanted is None:
        wanted = "cuda" if saved_kind == "cuda" and torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=wanted).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise SparsifyError(
            f"device {wanted!r} is not available ({one_line(error)}); pass device='cpu'"
        ) from error
    if device.type == "meta":
        raise SparsifyError("the meta device holds no weights; pass device='cpu' or 'cuda'")
    return device
