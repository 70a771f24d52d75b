"""`sparsify inspect`."""

import collections
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Annotated

import torch
from torch import nn

from sparsify import options as checks
from sparsify.calibration.bench import Bench
from sparsify.calibration.survey import Call, survey
from sparsify.capture.chain import capture
from sparsify.capture.copying import baked_copy
from sparsify.cli import options
from sparsify.cli.inputs import Inputs, float_dtype
from sparsify.cli.models import ModelRequest
from sparsify.cli.output import Output, say
from sparsify.cli.pruning import Movement
from sparsify.cli.ptx import as_assembly, listings_of
from sparsify.cli.targets import in_8_bits, offers, target_for
from sparsify.ir.layer import Target
from sparsify.passes import Context, rewrite
from sparsify.reporting import summary
from sparsify.reporting.data import PythonPartReport, percent, plain
from sparsify.reporting.text import call_name, page, shape, table, wrapped
from sparsify.runtime.layers import FusedLayer
from sparsify.support.cache import Cache
from sparsify.support.example import Example
from sparsify.support.modes import working_on

Names = tuple[str, ...]  # of kernels
Benches = list[tuple[Call, Bench | None]]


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
    dtype: Annotated[
        str | None, options.option("--dtype", metavar="DTYPE", help="fp16, bf16, fp32 or int8.")
    ] = None,
    device: options.Device = None,
    capability: options.Capability = None,
    hopper: Annotated[bool, options.option("--hopper", help="Means --capability 90.")] = False,
    kernels: options.Kernels = None,
    ptx: Annotated[
        bool, options.option("--ptx", help="Print the PTX of each kernel's first config too.")
    ] = False,
    why: Annotated[bool, options.option("--why", help="List why kernels refuse layers.")] = False,
    as_json: options.Json = False,
) -> Output:
    """List each layer's zeros, pattern and possible kernels."""
    request = ModelRequest.of(model, arguments, weights, weights_key, (prune, pattern, block), skip)
    given, compute_dtype = Inputs(inputs).required(), options.dtype(dtype, "--dtype", "int8")
    place = options.device(device)
    card, names = options.capability(capability), checks.check_kernels(options.names(kernels))[0]
    if hopper and card not in (None, 90):
        raise options.misused("--hopper", f"it means --capability 90, and that is {card}")
    target = target_for(place, 90 if hopper else card)
    if ptx and target.kind != "cuda":
        raise options.misused("--ptx", "there is no GPU here, so name one, as in --capability 80")
    source, dense = request.build(place)
    example = checks.check_example(*given.call(place, float_dtype(source)), place)
    if dense is not None:
        say("note", str(Movement.on(source, dense, [(example.args, example.kwargs)])))
    with working_on(place):
        calls, modules, python_parts = _calls(source, example, compute_dtype, target, names)
        benches = [(call, _bench(call, target, compute_dtype)) for call in calls]
        entries = list(_entries(benches, modules, names))
        listings = _listings(benches, names) if ptx else {}
    weights_by_name = {entry.name: entry for entry in entries}.values()
    total = sum(math.prod(entry.weight_shape) for entry in weights_by_name)
    zeros = sum(math.prod(e.weight_shape) * e.sparsity for e in weights_by_name) / max(1, total)
    data = {
        "device": target.name,
        "weights": total,
        "sparsity": zeros,
        "layers": [asdict(entry) for entry in entries],
        "python_parts": [asdict(part) for part in python_parts],
        **({"ptx": listings} if ptx else {}),
    }
    heading = (
        f"{len(entries)} layers with {total:,} weights, {percent(zeros)} of them zero. "
        f"Kernels are those that would compete on {target.name}."
    )
    refusals = [(call_name(e.name, e.call_index), r) for e in entries for r in e.refusals.values()]
    notes = summary.grouped(refusals, len(entries)) if why else []
    notes += map(summary.python_note, python_parts)
    text = page(wrapped([heading]), _table(entries), wrapped(notes), *as_assembly(listings))
    return Output(text, plain(data), as_json)


def _calls(
    source: nn.Module, example: Example, dtype: torch.dtype | None, target: Target, names: Names
) -> tuple[list[Call], dict[str, nn.Module], list[PythonPartReport]]:
    """`compile`'s first steps, so that kernels see each layer as they would in calibration."""
    twin = baked_copy(source)
    captured = capture(twin, example, source)
    wishes = checks.Options((example.batch_size,), dtype, names, False, False, None, False)
    context = replace(
        Context.of(twin, example.device, wishes, Cache(None, example.device)), target=target
    )
    for part in captured.root.parts:
        rewrite(part, context)
    python_parts = [PythonPartReport(*part) for part in captured.python_parts.items()]
    return list(survey(captured.root, example)[0]), dict(twin.named_modules()), python_parts


def _entries(benches: Benches, modules: dict[str, nn.Module], names: Names) -> Iterator[Entry]:
    seen = collections.Counter[str]()
    for call, bench in benches:
        name = call.layer.name
        yield _entry(call, seen[name], modules.get(name), bench, names)
        seen[name] += 1


def _bench(call: Call, target: Target, dtype: torch.dtype | None) -> Bench | None:
    """None for a layer that only torch runs."""
    if not (isinstance(called := call.layer, FusedLayer) and call.size):
        return None
    layer = replace(called.describe(call.size), target=target)
    bench = Bench.of(layer, *called.constants.weights[0])
    return in_8_bits(bench) if dtype == torch.int8 else bench


def _listings(benches: Benches, names: Names) -> dict[str, str]:
    """Code that several layers share is listed once, under the first of them."""
    titles: dict[str, str] = {}
    for call, bench in benches:
        if bench is not None:
            listings, _ = listings_of(bench, offers(bench, names)[0], bench.region.out_dtype)
            for title, text in listings.items():
                titles.setdefault(text, f"{call.layer.name}: {title}")
    return {title: text for text, title in titles.items()}


def _entry(
    call: Call, call_index: int, module: nn.Module | None, bench: Bench | None, names: Names
) -> Entry:
    called = call.layer
    kernels = ["dense"]
    refusals: dict[str, str] = {}
    if bench is not None:
        found, refusals = offers(bench, names)
        kernels = [kernel.name for kernel in found]
    # The layer's own weight may be narrowed and reordered by now.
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
