"""`sparsify compile`."""

from pathlib import Path
from typing import Annotated

import torch

import sparsify
from sparsify.capture.quantisers import is_fake_quantised
from sparsify.cli import options
from sparsify.cli.inputs import Inputs, float_dtype
from sparsify.cli.models import ModelRequest
from sparsify.cli.options import option
from sparsify.cli.output import Output, say
from sparsify.cli.pruning import Data, Movement, write_checkpoint
from sparsify.options import check_kernels
from sparsify.reporting.report import Report, format_of
from sparsify.reporting.text import page, wrapped
from sparsify.support.example import Example


def compile_model(
    model: options.Model,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None, option("--output", "-o", metavar="FILE", help="Save the compiled model.")
    ] = None,
    reports: Annotated[
        list[Path] | None,
        option("--report", metavar="FILE", help="Save the report: .html, .json, .csv, .md, .txt."),
    ] = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    arguments: options.Arguments = None,
    prune: options.Prune = None,
    pattern: options.Pattern = None,
    block: options.Block = None,
    skip: options.Skip = None,
    data: Annotated[
        Path | None,
        option("--data", metavar="PATH", help="Prune or quantise from these: images, or tensors."),
    ] = None,
    speedup: Annotated[
        float | None,
        option(
            "--speedup", metavar="RATIO", help="With --data, prune for this speed, such as 1.5."
        ),
    ] = None,
    save_pruned: Annotated[
        Path | None,
        option("--save-pruned", metavar="FILE", help="Save the pruned weights: .pt, .safetensors."),
    ] = None,
    batch_sizes: Annotated[
        str | None, option("--batch-sizes", metavar="1,32", help="By default, the input's.")
    ] = None,
    dtype: Annotated[
        str | None,
        option(
            "--dtype", metavar="DTYPE", help="Compute in fp16, bf16, fp32 or, with --data, int8."
        ),
    ] = None,
    device: options.Device = None,
    kernels: options.Kernels = None,
    every_branch: Annotated[
        bool, option("--every-branch", help="Leave modules that branch on a shape in Python.")
    ] = False,
    no_cuda_graphs: Annotated[
        bool, option("--no-cuda-graphs", help="Launch each kernel from the host.")
    ] = False,
    cache: Annotated[
        Path | None, option("--cache", metavar="DIR", help="Keep measurements here.")
    ] = None,
    no_cache: Annotated[bool, option("--no-cache", help="Measure everything anew.")] = False,
    as_json: options.Json = False,
) -> Output:
    """Calibrate a model, save it, and print its report."""
    request = ModelRequest.of(
        model, arguments, weights, weights_key, (prune, pattern, block), skip, speedup
    )
    if speedup is not None and data is None:
        raise options.misused("--speedup", "it needs --data")
    compute_dtype = options.dtype(dtype, "--dtype", "int8")
    is_int8 = compute_dtype == torch.int8
    if request.pruning is None and save_pruned:
        raise options.misused("--save-pruned", "it needs --prune or --speedup")
    if request.pruning is None and data and not is_int8:
        raise options.misused("--data", "it needs --prune or --speedup, or --dtype int8")
    example = Inputs(inputs).required()
    sizes = None if batch_sizes is None else options.sizes(batch_sizes, "--batch-sizes", "1,32")
    place = options.device(device)
    check_kernels(options.names(kernels))
    sources = [*request.files, *example.files, data]
    save_pruned = save_pruned and options.destination(save_pruned, *sources)
    sources.append(save_pruned)
    output = output and options.destination(output, *sources)
    reports = [options.destination(path, output, *sources) for path in reports or ()]
    for path in reports:
        format_of(path)

    folder = False if no_cache else cache or True
    batches = None
    if data is None:
        source, dense = request.build(place)
        args, kwargs = example.call(place, float_dtype(source))
        moved = None if dense is None else Movement.on(source, dense, [(args, kwargs)])
        if is_int8 and not is_fake_quantised(source):
            raise options.misused("--dtype", "int8 needs --data, with real samples")
    else:
        samples, source = Data(data), request.load().to(place)
        args, kwargs = example.call(place, float_dtype(source))
        timing = {} if speedup is None else {"dtype": compute_dtype, "cache": folder}
        preprocessing = request.preprocessing(source) if samples.is_of_images else None
        like, wanted = Example(args, kwargs, place), (request.pruning or {}) | timing
        moved = samples.prune(source, like, preprocessing, wanted) if request.pruning else None
        batches = samples.whole(preprocessing) if is_int8 else None
    if save_pruned:
        write_checkpoint(source, save_pruned)
    fast = sparsify.compile(
        source,
        args,
        example_kwargs=kwargs,
        batch_sizes=sizes,
        dtype=compute_dtype,
        data=batches,
        kernels=options.names(kernels),
        every_branch=every_branch,
        cuda_graphs=not no_cuda_graphs,
        cache=folder,
    )
    report = sparsify.report(fast)
    if output:
        sparsify.save(fast, output)
    for path in reports:
        report.save(path)
    written = ", ".join(str(path) for path in (save_pruned, output, *reports) if path)
    if written:
        say("note", f"wrote {written}")
    if not output:
        say("note", "the compiled model is not kept; pass --output FILE")
    if moved is None:
        return Output(str(report), report.to_dict(), as_json)
    text = page(str(report), wrapped([*_speeds(report), str(moved)]))
    return Output(text, report.to_dict() | {"pruning": moved.to_dict()}, as_json)


def _speeds(report: Report) -> list[str]:
    times = (
        (t.batch_size, t.source_microseconds, t.compiled_microseconds) for t in report.model_times
    )
    return [
        f"At batch {size} the compiled model has {before / after:.2f}x the speed of torch."
        for size, before, after in times
        if before and after
    ]
