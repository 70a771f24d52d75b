"""`sparsify report`, `verify` and `bench`: the commands for a saved model."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import nn

import sparsify
from sparsify.checking import verifying
from sparsify.checking.benchmarking import measure
from sparsify.checking.pairing import Pair
from sparsify.checking.ranges import layer_ranges
from sparsify.checking.results import VerificationError
from sparsify.cli import options
from sparsify.cli.inputs import Call, Inputs, calls_for
from sparsify.cli.models import ModelRequest
from sparsify.cli.options import option
from sparsify.cli.output import Output, say
from sparsify.cli.pruning import Movement
from sparsify.errors import SparsifyError, one_line
from sparsify.reporting.report import Report
from sparsify.reporting.text import page, wrapped
from sparsify.runtime.stand_in import StandIn
from sparsify.storage import container
from sparsify.support.modes import working_on

_PROFILED_CALLS = 5
_SAME_SOURCE = "pass the --weights and --prune that compile had, or as --weights its --save-pruned"
File = Annotated[
    Path, typer.Argument(metavar="FILE", help="What compile saved.", show_default=False)
]
Device = Annotated[
    str | None, option("--device", metavar="DEVICE", help="By default, the kind it was saved on.")
]


def report(
    file: File,
    outputs: Annotated[
        list[Path] | None,
        option("--output", "-o", metavar="FILE", help="Write .html, .json, .csv, .md or .txt."),
    ] = None,
    as_json: options.Json = False,
) -> Output:
    """Show or convert the report of a saved model, or a .json report."""
    found = _read_report(file.expanduser())
    for path in outputs or ():
        found.save(options.destination(path, file))
        say("note", f"wrote {path}")
    return Output("" if outputs else str(found), found.to_dict(), as_json)


def verify(
    file: File,
    model: options.Model,
    inputs: options.Inputs = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    arguments: options.Arguments = None,
    prune: options.Prune = None,
    pattern: options.Pattern = None,
    block: options.Block = None,
    skip: options.Skip = None,
    device: Device = None,
    tolerance: Annotated[
        float | None,
        option("--tolerance", metavar="RMS", help="Relative error allowed; by default, by dtype."),
    ] = None,
    as_json: options.Json = False,
) -> Output:
    """Compare a saved model with its source, layer by layer."""
    request = ModelRequest.of(model, arguments, weights, weights_key, (prune, pattern, block), skip)
    source, fast, calls, moved = _open(file, request, Inputs(inputs), device)
    assert source is not None
    results = []
    for args, kwargs in calls:
        try:
            with _as_compiled(fast):
                results.append(
                    verifying.verify(source, fast, args, example_kwargs=kwargs, tolerance=tolerance)
                )
        except VerificationError as error:
            results.append(error.verification)
    failure = next((result.problem for result in results if result.problem), None)
    if failure:
        failure = f"{failure.partition('; ')[0]}; {_SAME_SOURCE}"
        if sparsify.report(fast).quantisation:
            failure += "; an 8-bit model also needs a real sample, as --input FILE"
    data = {"passed": not failure, "results": [result.to_dict() for result in results]}
    data |= {"compared_with": str(request), "pruning": moved and moved.to_dict()}
    notes = wrapped([f"Compared with {request}.", *([str(moved)] if moved else [])])
    return Output(page(*map(str, results), notes), data, as_json, failure)


def bench(
    file: File,
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="The source to compare with.", show_default=False),
    ] = None,
    inputs: options.Inputs = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    arguments: options.Arguments = None,
    prune: options.Prune = None,
    pattern: options.Pattern = None,
    block: options.Block = None,
    skip: options.Skip = None,
    device: Device = None,
    nvtx: Annotated[
        bool, option("--nvtx", help="End with a few calls in named ranges, for Nsight.")
    ] = False,
    trace: Annotated[
        Path | None,
        option("--trace", metavar="FILE", help="Write torch.profiler's trace of such calls."),
    ] = None,
    as_json: options.Json = False,
) -> Output:
    """Time a saved model and each layer, against its source if named."""
    request = None
    if model is not None:
        request = ModelRequest.of(
            model, arguments, weights, weights_key, (prune, pattern, block), skip
        )
    elif any((weights, weights_key, arguments, prune, pattern, block, skip)):
        raise options.misused("MODEL", "--weights, --arg and --prune need it")
    example = Inputs(inputs)
    trace = trace and options.destination(trace, file, weights, *example.files)
    source, fast, calls, moved = _open(file, request, example, device)
    if nvtx and fast._root.device.type != "cuda":
        raise SparsifyError("NVTX needs a CUDA GPU, and the model is not on one; use --trace FILE")
    with working_on(fast._root.device), _as_compiled(fast):
        results = [measure(Pair.of(source, fast, *call)) for call in calls]
        if nvtx or trace:
            _profile(fast, calls, trace)
    data = {"results": [r.to_dict() for r in results], "pruning": moved and moved.to_dict()}
    return Output(page(*map(str, results), wrapped([str(moved or "")])), data, as_json)


def _read_document(path: Path) -> Any:
    try:
        return container.read(path)[0]
    except (container.Damaged, LookupError, ValueError, RecursionError) as error:
        cause = str(error) if isinstance(error, container.Damaged) else one_line(error)
        raise SparsifyError(f"{path} is damaged: {cause}; copy or save it again") from error


def _read_report(path: Path) -> Report:
    try:
        if path.suffix.lower() == ".json":
            return Report.from_dict(json.loads(path.read_bytes()))
        return Report.from_dict(_read_document(path)["report"])
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        cause = str(error).partition("; ")[0]
        raise SparsifyError(f"{path} holds no sound report: {cause}; save it again") from error


def _open(
    file: Path, request: ModelRequest | None, inputs: Inputs, device: str | None
) -> tuple[nn.Module | None, StandIn, list[Call], Movement | None]:
    place = None if device is None else options.device(device)
    parts = _read_report(file.expanduser()).python_parts
    if request is None and parts:
        name = parts[0].name or "the top-level forward"
        raise options.misused("MODEL", f"it is needed, because {name} stayed Python")
    source, dense = (None, None) if request is None else request.build(torch.device("cpu"))
    fast = sparsify.load(file, model=source, device=place)
    assert isinstance(fast, StandIn)
    source = None if source is None else source.to(fast._root.device)
    calls = calls_for(fast._root, inputs, source)
    if source is None or dense is None:
        return source, fast, calls, None
    with _as_compiled(fast):
        return source, fast, calls, Movement.on(source, dense.to(fast._root.device), calls[:1])


def _as_compiled(fast: StandIn) -> torch.autocast:
    dtype = None if fast._root.convention is None else fast._root.convention.autocast
    return torch.autocast(fast._root.device.type, dtype, enabled=dtype is not None)


def _profile(fast: StandIn, calls: list[Call], trace: Path | None) -> None:
    profiler = torch.profiler.profile(acc_events=True) if trace else None
    with profiler or contextlib.nullcontext(), layer_ranges(fast):
        for args, kwargs in calls * _PROFILED_CALLS:
            fast(*args, **kwargs)
        if fast._root.device.type == "cuda":
            torch.cuda.synchronize(fast._root.device)
    if profiler is not None:
        profiler.export_chrome_trace(str(trace))
        say("note", f"wrote {trace}")
