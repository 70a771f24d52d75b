"""The whole model, called as the source is, with its graphs lowered to ops."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sparsify.capture.copying import deep_copy
from sparsify.errors import SparsifyError
from sparsify.exporting.lowering import ExportedRun, lower
from sparsify.exporting.results import portable
from sparsify.runtime.convention import Convention, Parameters, kind_of
from sparsify.runtime.guard import Guard, is_literal
from sparsify.runtime.part import TracedPart
from sparsify.storage.guards import read_guard, write_guard
from sparsify.support.modes import autocast_dtype
from sparsify.support.structure import UnknownObject, build, flatten


def traceable(root: TracedPart, positional: int, keywords: list[str], is_whole: bool) -> nn.Module:
    """Shares no state with `root`. Its signature names the inputs."""
    python_model = None if root.python_model is None else deep_copy(root.python_model)
    graphs = {
        part: lower(part, python_model, root.uses_cuda_graphs, is_whole) for part in root.parts
    }
    for part in root.nested:
        assert python_model is not None and root.python_model is not None
        if part.guard is None or not part.guard.changes():
            module = python_model.get_submodule(part.path)
            guard = _literal_guard(part, python_model)
            lowered = functools.partial(_run_part, part, graphs[part], guard, module.forward)
            vars(module)["forward"] = lowered

    if root.convention is None:
        assert python_model is not None
        names, run = Parameters.of(python_model.forward).positional, python_model.__call__
    else:
        names = root.convention.parameters.positional
        guard = _literal_guard(root, python_model)
        run = functools.partial(_run_part, root, graphs[root], guard, _refuse)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with compiled_autocast(root):
            return portable(run(*args, **kwargs))

    forward.__signature__ = _signature(names, positional, keywords)  # type: ignore[attr-defined]
    model: nn.Module = type("Compiled", (nn.Module,), {"forward": forward})()
    for module in (child for graph in graphs.values() for child in graph.children()):
        if isinstance(module, ExportedRun):
            module.hand_weights_to(model)
    if root.convention is not None:
        model.layers = graphs[root]
    if root.nested:
        model.parts = nn.ModuleList(graphs[part] for part in root.nested)
    if python_model is not None:
        model.source = python_model
    return model


def compiled_autocast(root: TracedPart) -> contextlib.AbstractContextManager[Any]:
    """A model that was compiled under autocast is exported with it."""
    dtype = getattr(root.convention or root.recipe, "autocast", None)
    return contextlib.nullcontext() if dtype is None else torch.autocast(root.device.type, dtype)


def _run_part(
    part: TracedPart,
    graph: nn.Module,
    guard: Guard | None,
    source: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`TracedPart._dispatch`, for a call whose tensors are stand-ins."""
    assert part.convention is not None
    tensors = _match(part.convention, args, kwargs)
    if tensors is None or (guard is not None and guard.changes()):
        return source(*args, **kwargs)
    result = nn.Module.__call__(graph, *tensors)  # fx's own call would print each failure
    return build(part.convention.result, result if type(result) is tuple else (result,))


def _match(convention: Convention, args: Any, kwargs: Any) -> list[Any] | None:
    try:
        structure, tensors = flatten(convention.parameters.bind(args, kwargs))
    except UnknownObject:
        return None
    is_alike = structure == convention.arguments
    is_alike = is_alike and tuple(map(kind_of, tensors)) == convention.tensors
    return (
        tensors if is_alike and autocast_dtype(convention.device) == convention.autocast else None
    )


def _refuse(*args: Any, **kwargs: Any) -> Any:
    raise SparsifyError(
        "the compiled graph does not cover this call; export with arguments like the example "
        "that was compiled, and outside torch.autocast"
    )


def _literal_guard(part: TracedPart, model: nn.Module | None) -> Guard | None:
    """The part's guard over the copy, less the objects, which tracing may replace."""
    if model is None:
        return None
    reads = read_guard(write_guard(part.guard), model).reads
    guard = Guard(read for read in reads if is_literal(read.value) and not read.is_shared)
    guard.expose({}, set())
    return guard


def _signature(names: tuple[str, ...], positional: int, keywords: list[str]) -> inspect.Signature:
    given = [*names[:positional], *(f"input_{i}" for i in range(len(names), positional))]
    kind = inspect.Parameter
    return inspect.Signature(
        [kind(name, kind.POSITIONAL_OR_KEYWORD) for name in ("self", *given, *keywords)]
    )
