"""Holds an exported program to the compiled model, since tracing can silently drop behaviour."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sparsify.comparison import mismatch, model_tolerance
from sparsify.errors import SparsifyError
from sparsify.example import Example
from sparsify.exporting.traceable import compiled_autocast
from sparsify.runtime.module import CompiledModule
from sparsify.state import Snapshot, rehearsal
from sparsify.structure import map_tensors


def expected_outcome(root: CompiledModule, example: Example) -> Any:
    """What the compiled model does with two calls in a row. It is left as it was."""
    snapshot = Snapshot(nn.Module() if root.python_model is None else root.python_model)
    has_warned, root._has_warned = root._has_warned, True
    try:
        with rehearsal(snapshot, root.device), compiled_autocast(root):
            outcome = _outcome(root, example)
            changed = snapshot.restore()
    finally:
        root._has_warned = has_warned
    if changed:
        raise SparsifyError(
            f"this model's {min(type(module).__name__ for module in changed)} keeps state "
            "between calls, which an exported program would not; use sparsify.save or torch.save"
        )
    return outcome


def difference(root: CompiledModule, program: nn.Module, example: Example, expected: Any) -> Any:
    """How the program's outcome differs, if it does. Raises if the program refuses the call."""
    with rehearsal(Snapshot(nn.Module()), root.device):
        actual = _outcome(program, example)
    dtypes = [region.dtype for part in root.parts for _, region in part.regions()]
    return mismatch(actual, expected, model_tolerance(dtypes, root.device.type == "cuda"))


def _outcome(model: Callable[..., Any], example: Example) -> Any:
    """The results, and the arguments as the calls leave them."""
    calls = [example.fresh(), example.fresh()]
    results = [model(*args, **kwargs) for args, kwargs in calls]
    return [map_tensors(value, torch.Tensor.contiguous) for value in (*results, *calls)]
