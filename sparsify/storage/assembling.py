"""A document and its tensors as a model that is ready to run."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.ir.layer import Target
from sparsify.reporting.report import Report
from sparsify.runtime.compacting import compact_weights
from sparsify.runtime.guard import Guard
from sparsify.runtime.naming import free_name, names_of
from sparsify.runtime.part import TracedPart
from sparsify.runtime.source import SourceModel
from sparsify.storage.attributes import read_attributes
from sparsify.storage.caches import cached_names
from sparsify.storage.container import require
from sparsify.storage.graphs import read_part
from sparsify.storage.guards import read_guard, rows_before_version_3
from sparsify.storage.programs import fused_layers, read_programs
from sparsify.storage.python_parts import require_hooks, restore_python_part, source_digest
from sparsify.storage.recipe import Recipe
from sparsify.storage.settings import restore_settings
from sparsify.storage.tensors import held_at, read_tensors
from sparsify.support.modes import working_on


def assemble(
    document: dict[str, Any],
    stored: dict[str, Tensor],
    whole: SourceModel | None,
    device: torch.device,
    name: str,
    *,
    is_a_copy: bool = False,
    spare_bytes: float = math.inf,
) -> tuple[TracedPart, list[str]]:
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
        with root.warming_up(bool(document["cuda_graphs"])):
            if root.uses_cuda_graphs and device.type == "cuda":
                _record_graphs(root, spare_bytes)
        root.finish()
    return root, notes


def _read_model(
    document: dict[str, Any],
    stored: dict[str, Tensor],
    whole: SourceModel | None,
    device: torch.device,
    is_a_copy: bool,
    problems: list[str],
) -> TracedPart:
    report = Report.from_dict(document["report"])
    python_paths = [entry["path"] for entry in document["python_parts"]]
    paths, is_traced = [part["path"] for part in document["parts"]], document["root_is_traced"]
    has_root = paths[:1] == [""] if is_traced else "" in python_paths
    is_sound = all(type(path) is str for path in paths) and len(set(paths)) == len(paths)
    require(has_root and is_sound and (python_paths or len(paths) == 1), "its parts make no model")
    tensors = read_tensors(document["tensors"], stored, device)
    model = None if whole is None else whole.model
    if whole is not None:
        made = document.get("made_by_forward", ())
        whole.made_by_forward = {(path, name): digest for path, name, digest in made}
    if whole is not None and python_paths and not is_a_copy:
        _restore_python(document, whole, tensors, device)
        require_hooks(report, whole.model)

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
        read_programs(part, data.get("schedules", []), problems)
    name = free_name("model", lambda _: False, taken)
    root = parts.pop(0) if is_traced else TracedPart.around(python_module(""), name)
    root.device, root.nested, root.source_digest = device, tuple(parts), document["source_digest"]
    root.report, root.assumed_names, root.quantisation = report, assumed, report.quantisation
    if whole is not None:
        if is_traced and not is_a_copy:
            # With other weights or settings, it would answer some calls as a different network.
            digest = source_digest(whole.model, python_paths, cached_names(root.parts))
            whole.has_weights = digest == root.source_digest
            whole.has_weights &= bool(python_paths) or not (root.guard and root.guard.is_unmatched)
        if whole.has_weights or python_paths:
            root.adopt(whole)
        elif root.guard is not None:
            root.guard = Guard(read for read in root.guard.reads if read.how == "mode")
    if root.source is None:
        attributes = read_attributes(document.get("attributes", {}), tensors, device)
        vars(root)["plain_attributes"] = attributes  # not a child
    if document.get("recipe"):
        root.recipe = Recipe.from_dict(document["recipe"])
    root.tuned_inputs = document["tuned_inputs"]
    ranks = [rank for rank, _, _ in root.convention.tensors] if root.convention else None
    for inputs in root.tuned_inputs:
        require(
            [len(shape) for shape, _ in inputs] == ranks, "a tuned input does not fit the model"
        )
    return root


def _restore_python(
    document: dict[str, Any], whole: SourceModel, tensors: list[Tensor], device: torch.device
) -> None:
    restored: dict[int, Tensor] = {}
    for entry in document["python_parts"]:
        restored |= restore_python_part(entry, whole.model, tensors)

    def tensor(number: Any) -> Tensor:
        if number not in restored:
            restored[number] = held_at(tensors, number).clone()
        return restored[number]

    restore_settings(document.get("settings", ()), whole, tensor, device)


def _record_graphs(root: TracedPart, spare_bytes: float) -> None:
    """Now, so that the first calls are fast too."""
    if root.convention is None or not root.is_pure:
        return
    autocast = root.convention.autocast
    for inputs in root.tuned_inputs:
        kinds = list(zip(inputs, root.convention.tensors, strict=True))
        spare_bytes -= sum(math.prod(shape) * dtype.itemsize for (shape, _), (_, dtype, _) in kinds)
        if spare_bytes < 0:
            return
        # Too little memory, say: calls still work, without a graph.
        with contextlib.suppress(RuntimeError):
            tensors = [
                torch.empty_permuted(shape, order, dtype=dtype, device=device).zero_()
                for (shape, order), (_, dtype, device) in kinds
            ]
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                root.record(tensors)


def _with_dense_stand_ins(root: TracedPart, report: Report) -> Report:
    running = {
        (module.name, plan.kernel.name)
        for part in root.parts
        for _, module in part.layers()
        for plan in getattr(module, "plans", {}).values()
    }
    running |= {layer for part in root.parts for layer in fused_layers(part)}
    layers = [
        layer
        if layer.kernel == "dense" or (layer.name, layer.kernel) in running
        else layer.run_by_dense(f"{layer.kernel} was chosen, but cannot run where it was loaded")
        for layer in report.layers
    ]
    return replace(report, layers=layers)
