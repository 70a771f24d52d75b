"""`load`."""

import contextlib
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.capture.chain import install
from sparsify.capture.copying import baked_copy
from sparsify.errors import SparsifyError, SparsifyWarning, one_line
from sparsify.files import user_path
from sparsify.kernels.layer import Target
from sparsify.options import check_model
from sparsify.reporting.data import Report
from sparsify.runtime.functions import AssumptionFailed
from sparsify.runtime.module import CompiledModule
from sparsify.runtime.source import Source
from sparsify.state import working_on
from sparsify.storage import container
from sparsify.storage.container import Damaged
from sparsify.storage.graphs import read_part
from sparsify.storage.python_parts import (
    describe,
    read_guard,
    require_hooks,
    restore_python_part,
    source_digest,
)
from sparsify.storage.tensors import read_tensors

_SIGNS_OF_DAMAGE = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError),
    *(RuntimeError, SyntaxError, TypeError, ValueError),
)


def load(
    path: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    device: torch.device | str | None = None,
) -> fx.GraphModule:
    """Reads what `save` wrote, with no calibration, and without running anything from the file.

    Args:
        path: The file.
        model: Supplies the code of the parts that stayed Python. It is never modified.
        device: By default, the kind of device that the model was compiled on, or else the CPU.
    """
    source = user_path(path)
    if model is not None:
        check_model(model)
    try:
        document, stored = container.read(source)
        target = _device(device, document["device"])
        with working_on(target), torch.autocast(target.type, enabled=False):
            fast = _assemble(source, document, stored, model, target)
            fast.release_spare_memory()
    except torch.OutOfMemoryError:
        raise
    except (Damaged, *_SIGNS_OF_DAMAGE) as error:
        cause = str(error) if isinstance(error, Damaged) else one_line(error)
        raise SparsifyError(f"{source} is damaged: {cause}; copy or save it again") from error
    return fast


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


def _assemble(
    path: Path,
    document: dict[str, Any],
    stored: dict[str, Tensor],
    model: nn.Module | None,
    device: torch.device,
) -> CompiledModule:
    python_paths = [entry["path"] for entry in document["python_parts"]]
    if python_paths and model is None:
        raise SparsifyError(
            f"{', '.join(map(describe, python_paths))} stayed Python, and a file holds no code; "
            "pass the source model as sparsify.load(path, model=...)"
        )
    tensors = read_tensors(document["tensors"], stored, device)
    twin = nn.Module() if model is None else baked_copy(model).to(device)
    for entry in document["python_parts"]:
        restore_python_part(entry, twin, tensors)

    problems: list[str] = []
    parts = [read_part(p, tensors, device, twin.get_submodule, problems) for p in document["parts"]]
    for part, data in zip(parts, document["parts"], strict=True):
        part.guard = read_guard(data["guard"], twin, device)
    root = parts.pop(0) if document["root_is_traced"] else CompiledModule.around(twin)
    root.device, root.nested, root.source_digest = device, tuple(parts), document["source_digest"]
    # With other weights, the model would answer some calls as a different network.
    may_stand_in = model is not None and document["root_is_traced"]
    if may_stand_in and source_digest(twin, python_paths) == root.source_digest:
        root.source = Source(twin, twin.forward)
    for part in parts:
        module = twin.get_submodule(part.path)
        part.source = Source(module, module.forward)
        install(part, module)

    root.report = Report.from_dict(document["report"])
    if python_paths:
        require_hooks(root.report, twin)
        root.keep_python_model(twin)
    here = Target.of(device).name
    if here != root.report.device:
        _warn(
            f"{path.name}'s kernels were chosen on {root.report.device}, and this is {here}: it "
            "runs right, but compile it again here for the best speed"
        )
        for part in root.parts:
            part.prefers_source = {}
    if problems:
        _warn(f"{len(problems)} of {path.name}'s kernel choices give way to dense: {problems[0]}")
        root.report = _with_dense_stand_ins(root, root.report)
    root.tuned_inputs = document["tuned_inputs"]
    with root.warming_up(bool(document["cuda_graphs"]), len(root.report.model_times)):
        if root.uses_cuda_graphs and device.type == "cuda":
            _record_graphs(root)
    return root


def _record_graphs(root: CompiledModule) -> None:
    """Now, because a server's threads may make it unsafe later."""
    if root.convention is None:
        return
    autocast = root.convention.autocast
    for inputs in root.tuned_inputs:
        # Too little memory, say: calls still work, without a graph.
        with contextlib.suppress(RuntimeError, AssumptionFailed):
            tensors = [
                torch.empty_permuted(shape, order, dtype=dtype, device=device).zero_()
                for (shape, order), (_, dtype, device) in zip(
                    inputs, root.convention.tensors, strict=True
                )
            ]
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                root.record(tensors)


def _with_dense_stand_ins(root: CompiledModule, report: Report) -> Report:
    running = {
        (region.name, plan.kernel.name)
        for part in root.parts
        for _, region in part.regions()
        for plan in getattr(region, "plans", {}).values()
    }
    layers = [
        layer
        if layer.kernel == "dense" or (layer.name, layer.kernel) in running
        else layer.run_by_dense(f"{layer.kernel} was chosen, but cannot run where it was loaded")
        for layer in report.layers
    ]
    return replace(report, layers=layers)


def _warn(message: str) -> None:
    warnings.warn(message, SparsifyWarning, stacklevel=4)
