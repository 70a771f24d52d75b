"""`sparsify inspect`."""

import collections
import math
from dataclasses import asdict, dataclass, replace
from typing import Annotated

import torch
from torch import nn

from sparsify import options as checks
from sparsify.calibration.survey import Call, survey
from sparsify.capture.chain import capture
from sparsify.capture.copying import baked_copy
from sparsify.cli import options
from sparsify.cli.inputs import Inputs, float_dtype
from sparsify.cli.models import ModelRequest
from sparsify.cli.output import Output, say
from sparsify.cli.pruning import Movement
from sparsify.cli.targets import HOPPER, offers
from sparsify.ir.layer import Target
from sparsify.kernels import KERNEL_NAMES
from sparsify.passes import Context, rewrite
from sparsify.reporting import summary
from sparsify.reporting.data import PythonPartReport, percent, plain
from sparsify.reporting.text import call_name, page, shape, table, wrapped
from sparsify.runtime.layers import FusedLayer
from sparsify.support.cache import Cache
from sparsify.support.example import Example
from sparsify.support.modes import working_on


@dataclass(frozen=True)
class Entry:
    name: str
    call_index: int
    operation: str
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]  # in the source
    sparsity: float
    pattern: str
    removed_filters: int
    removed_channels: int
    kernels: list[str]
    refusals: dict[str, str]


def inspect(
    model: options.Model,
    inputs: options.Inputs = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    arguments: options.Arguments = None,
    prune: options.Prune = None,
    pattern: options.Pattern = None,
    block: options.Block = None,
    skip: options.Skip = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    hopper: Annotated[
        bool, options.option("--hopper", help="Answer for an H100, with or without one.")
    ] = False,
    why: Annotated[bool, options.option("--why", help="List why kernels refuse layers.")] = False,
    as_json: options.Json = False,
) -> Output:
    """List each layer's zeros, pattern and possible kernels."""
    request = ModelRequest.of(model, arguments, weights, weights_key, (prune, pattern, block), skip)
    given, compute_dtype = Inputs(inputs).required(), options.dtype(dtype)
    place = options.device(device)
    source, dense = request.build(place)
    example = checks.check_example(*given.call(place, float_dtype(source)), place)
    if dense is not None:
        say("note", str(Movement.on(source, dense, [(example.args, example.kwargs)])))
    target = HOPPER if hopper else Target.of(place)
    with working_on(place):
        entries, python_parts = _entries(source, example, compute_dtype, target)
    weights_by_name = {entry.name: entry for entry in entries}.values()
    total = sum(math.prod(entry.weight_shape) for entry in weights_by_name)
    zeros = sum(math.prod(e.weight_shape) * e.sparsity for e in weights_by_name) / max(1, total)
    data = {
        "device": target.name,
        "weights": total,
        "sparsity": zeros,
        "layers": [asdict(entry) for entry in entries],
        "python_parts": [asdict(part) for part in python_parts],
    }
    heading = (
        f"{len(entries)} layers with {total:,} weights, {percent(zeros)} of them zero. "
        f"Kernels are those that would compete on {target.name}."
    )
    refusals = [(call_name(e.name, e.call_index), r) for e in entries for r in e.refusals.values()]
    notes = summary.grouped(refusals, len(entries)) if why else []
    notes += map(summary.python_note, python_parts)
    return Output(page(wrapped([heading]), _table(entries), wrapped(notes)), plain(data), as_json)


def _entries(
    source: nn.Module, example: Example, dtype: torch.dtype | None, target: Target
) -> tuple[list[Entry], list[PythonPartReport]]:
    """`compile`'s first steps, so that kernels see each layer as they would in calibration."""
    twin = baked_copy(source)
    captured = capture(twin, example, source)
    wishes = checks.Options((example.batch_size,), dtype, KERNEL_NAMES, False, False, None, False)
    context = replace(
        Context.of(twin, example.device, wishes, Cache(None, example.device)), target=target
    )
    for part in captured.root.parts:
        rewrite(part, context)
    modules = dict(twin.named_modules())
    entries, seen = [], collections.Counter[str]()
    for call in survey(captured.root, example)[0]:
        name = call.layer.name
        entries.append(_entry(call, seen[name], modules.get(name), target))
        seen[name] += 1
    return entries, [PythonPartReport(*part) for part in captured.python_parts.items()]


def _entry(call: Call, call_index: int, module: nn.Module | None, target: Target) -> Entry:
    called = call.layer
    kernels = ["dense"]
    refusals: dict[str, str] = {}
    if isinstance(called, FusedLayer) and call.size:
        layer = replace(called.describe(call.size), target=target)
        found, refusals = offers(layer, called.weight, KERNEL_NAMES)
        kernels = [kernel.name for kernel in found]
    # The called's own weight may be narrowed and reordered by now.
    is_standard = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear)
    weight = getattr(module, "weight", None) if is_standard else None
    if weight is None or not math.isclose(float((weight == 0).double().mean()), called.sparsity):
        weight = called.weight
    return Entry(
        called.name,
        call_index,
        called.operation,
        call.input_shape,
        tuple(weight.shape),
        called.sparsity,
        called.pattern,
        called.removed_filters,
        called.removed_channels,
        kernels,
        refusals,
    )


def _table(entries: list[Entry]) -> str:
    header = ["layer", "input", "weight", "zeros", "pattern", "dead filters", "kernels"]
    rows = [
        [
            call_name(entry.name, entry.call_index),
            shape(entry.input_shape),
            shape(entry.weight_shape),
            percent(entry.sparsity),
            entry.pattern,
            str(entry.removed_filters or "-"),
            " ".join(entry.kernels),
        ]
        for entry in entries
    ]
    return table(header, rows, set(header) - {"zeros", "dead filters"})
