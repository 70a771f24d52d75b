"""`load`."""

import contextlib
import math
import os
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.capture.copying import baked_copy
from sparsify.errors import SparsifyError, SparsifyWarning, one_line
from sparsify.files import user_path
from sparsify.kernels.layer import Target
from sparsify.modes import working_on
from sparsify.options import check_model
from sparsify.recipe import Recipe
from sparsify.reporting.data import Report
from sparsify.runtime.compacting import compact_weights
from sparsify.runtime.functions import AssumptionFailed
from sparsify.runtime.guard import Guard
from sparsify.runtime.module import CompiledModule
from sparsify.runtime.naming import free_name, names_of
from sparsify.runtime.source import SourceModel
from sparsify.stand_in import StandIn
from sparsify.storage import container, limits
from sparsify.storage.container import require
from sparsify.storage.graphs import read_part
from sparsify.storage.guards import read_guard, rows_before_version_3
from sparsify.storage.python_parts import (
    describe,
    require_hooks,
    restore_python_part,
    restore_settings,
    source_digest,
)
from sparsify.storage.schedules import fused_layers, read_schedules
from sparsify.storage.tensors import read_tensors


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
        fast, notes = assemble(document, stored, whole, target, source.name, spare_bytes=allowed)
    for note in notes:
        warnings.warn(note, SparsifyWarning, stacklevel=2)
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


def assemble(
    document: dict[str, Any],
    stored: dict[str, Tensor],
    whole: SourceModel | None,
    device: torch.device,
    name: str,
    *,
    is_a_copy: bool = False,
    spare_bytes: float = math.inf,
) -> tuple[StandIn, list[str]]:
    """The model, ready to run, and what to warn of. In a copy, `whole` has its state already."""
    with working_on(device), torch.autocast(device.type, enabled=False):
        problems: list[str] = []
        root = _read_model(document, stored, whole, device, is_a_copy, problems)
        assert root.report is not None
        notes = []
        if (here := Target.of(device).name) != root.report.device:
            notes.append(
                f"{name}'s kernels were chosen on {root.report.device}, and this is {here}: it "
                "runs right, but compile it again here for the best speed"
            )
            for part in root.parts:
                part.prefers_source = {}
        if problems:
            notes.append(
                f"{len(problems)} of {name}'s kernel choices give way to dense: {problems[0]}"
            )
            root.report = _with_dense_stand_ins(root, root.report)
        compact_weights(root)
        with root.warming_up(bool(document["cuda_graphs"]), len(root.report.model_times)):
            if root.uses_cuda_graphs and device.type == "cuda":
                _record_graphs(root, spare_bytes)
        root.finish()
    return StandIn(root), notes


def _read_model(
    document: dict[str, Any],
    stored: dict[str, Tensor],
    whole: SourceModel | None,
    device: torch.device,
    is_a_copy: bool,
    problems: list[str],
) -> CompiledModule:
    report = Report.from_dict(document["report"])
    python_paths = [entry["path"] for entry in document["python_parts"]]
    paths, is_traced = [part["path"] for part in document["parts"]], document["root_is_traced"]
    has_root = paths[:1] == [""] if is_traced else "" in python_paths
    is_sound = all(type(path) is str for path in paths) and len(set(paths)) == len(paths)
    require(has_root and is_sound and (python_paths or len(paths) == 1), "its parts make no model")
    tensors = read_tensors(document["tensors"], stored, device)
    model = None if whole is None else whole.model
    if model is not None and not is_a_copy:
        for entry in document["python_parts"]:
            restore_python_part(entry, model, tensors)
        restore_settings(document.get("settings", ()), model, device)
        require_hooks(report, model) if python_paths else None

    def python_module(path: str) -> nn.Module:
        require(python_paths, "a graph calls a Python part that it does not list")
        assert model is not None
        return model.get_submodule(path)

    assumed = frozenset(map(str, document.get("assumed_names", ())))
    taken = assumed if model is None else names_of(model)
    parts = [
        read_part(p, tensors, device, python_module, taken, problems) for p in document["parts"]
    ]
    for part, data in zip(parts, document["parts"], strict=True):
        rows = data["guard"]
        if not isinstance(rows, list):
            rows = rows_before_version_3(rows, model if rows or not python_paths else None)
        part.guard = read_guard(rows, model)
        read_schedules(part, data.get("schedules", []), problems)
    name = free_name("model", lambda _: False, taken)
    root = parts.pop(0) if is_traced else CompiledModule.around(python_module(""), name)
    root.device, root.nested, root.source_digest = device, tuple(parts), document["source_digest"]
    root.report, root.assumed_names = report, assumed
    if whole is not None:
        if is_traced and not is_a_copy:
            # With other weights or settings, it would answer some calls as a different network.
            whole.has_weights = source_digest(whole.model, python_paths) == root.source_digest
            whole.has_weights &= bool(python_paths) or not (root.guard and root.guard.is_unmatched)
        if whole.has_weights or python_paths:
            root.adopt(whole)
        elif root.guard is not None:
            root.guard = Guard(read for read in root.guard.reads if read.how == "mode")
    if document.get("recipe"):
        root.recipe = Recipe.from_dict(document["recipe"])
    root.tuned_inputs = document["tuned_inputs"]
    ranks = [rank for rank, _, _ in root.convention.tensors] if root.convention else None
    for inputs in root.tuned_inputs:
        require(
            [len(shape) for shape, _ in inputs] == ranks, "a tuned input does not fit the model"
        )
    return root


def _record_graphs(root: CompiledModule, spare_bytes: float) -> None:
    """Now, because a server's threads may make it unsafe later."""
    if root.convention is None or not root.is_pure:
        return
    autocast = root.convention.autocast
    for inputs in root.tuned_inputs:
        kinds = list(zip(inputs, root.convention.tensors, strict=True))
        spare_bytes -= sum(math.prod(shape) * dtype.itemsize for (shape, _), (_, dtype, _) in kinds)
        if spare_bytes < 0:
            return
        # Too little memory, say: calls still work, without a graph.
        with contextlib.suppress(RuntimeError, AssumptionFailed):
            tensors = [
                torch.empty_permuted(shape, order, dtype=dtype, device=device).zero_()
                for (shape, order), (_, dtype, device) in kinds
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
    running |= {layer for part in root.parts for layer in fused_layers(part)}
    layers = [
        layer
        if layer.kernel == "dense" or (layer.name, layer.kernel) in running
        else layer.run_by_dense(f"{layer.kernel} was chosen, but cannot run where it was loaded")
        for layer in report.layers
    ]
    return replace(report, layers=layers)
