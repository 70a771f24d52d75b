"""Holds an exported program to the compiled model, since tracing can silently drop behaviour."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sparsify.errors import SparsifyError
from sparsify.exporting.traceable import compiled_autocast
from sparsify.runtime.part import TracedPart
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.runtime.state import Snapshot
from sparsify.support.comparison import mismatch, model_tolerance
from sparsify.support.example import Example
from sparsify.support.structure import map_tensors


def expected_outcome(root: TracedPart, example: Example) -> Any:
    """What the compiled model does with two calls in a row. It is left as it was."""
    rehearse, has_warned = Rehearsal(root.python_model), list(root.has_warned)
    root.has_warned.append(True)
    try:
        with rehearse(), compiled_autocast(root):
            outcome = _outcome(root, example)
            is_steady = _is_steady(root, example, rehearse.snapshot, outcome)
            changed = rehearse.snapshot.restore()
    finally:
        root.has_warned[:] = has_warned
    if changed and not is_steady:
        raise SparsifyError(
            f"this model's {min(type(module).__name__ for module in changed)} keeps state "
            "between calls, which an exported program would not; use sparsify.save or torch.save"
        )
    return outcome


def _is_steady(root: TracedPart, example: Example, before: Snapshot, outcome: Any) -> bool:
    """`transformers` installs hooks on a model's first call, which tracing does again."""
    if not before.has_only_set_up():
        return False
    after = Snapshot(root.python_model)
    return not _mismatch(root, _outcome(root, example), outcome) and not after.restore()


def difference(root: TracedPart, program: nn.Module, example: Example, expected: Any) -> Any:
    """How the program's outcome differs, if it does. Raises if the program refuses the call."""
    with Rehearsal(None)():
        return _mismatch(root, _outcome(program, example), expected)


def _mismatch(root: TracedPart, actual: Any, expected: Any) -> str | None:
    dtypes = [layer.dtype for part in root.parts for _, layer in part.layers()]
    tolerance = model_tolerance(dtypes, root.device.type == "cuda")
    rounding = root.quantisation.tolerance if root.quantisation else 0.0
    return mismatch(actual, expected, max(tolerance, rounding))


def _outcome(model: Callable[..., Any], example: Example) -> Any:
    """The results, and the arguments as the calls leave them."""
    calls = [example.fresh(), example.fresh()]
    results = [model(*args, **kwargs) for args, kwargs in calls]
    return [map_tensors(value, torch.Tensor.contiguous) for value in (*results, *calls)]
