"""`sparsify compile`."""

from pathlib import Path
from typing import Annotated

import sparsify
from sparsify.cli import options
from sparsify.cli.inputs import Inputs, float_dtype
from sparsify.cli.models import ModelRequest
from sparsify.cli.options import option
from sparsify.cli.output import Output, say
from sparsify.options import check_kernels
from sparsify.reporting.report import format_of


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
    batch_sizes: Annotated[
        str | None, option("--batch-sizes", metavar="1,32", help="By default, the input's.")
    ] = None,
    dtype: options.Dtype = None,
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
    request = ModelRequest.of(model, arguments, weights, weights_key, prune, pattern, block)
    example = Inputs(inputs).required()
    sizes = None if batch_sizes is None else options.sizes(batch_sizes, "--batch-sizes", "1,32")
    compute_dtype, place = options.dtype(dtype), options.device(device)
    check_kernels(options.names(kernels))
    sources = [*request.files, *example.files]
    output = output and options.destination(output, *sources)
    reports = [options.destination(path, output, *sources) for path in reports or ()]
    for path in reports:
        format_of(path)

    source = request.build(place)
    args, kwargs = example.call(place, float_dtype(source))
    fast = sparsify.compile(
        source,
        args,
        example_kwargs=kwargs,
        batch_sizes=sizes,
        dtype=compute_dtype,
        kernels=options.names(kernels),
        every_branch=every_branch,
        cuda_graphs=not no_cuda_graphs,
        cache=False if no_cache else cache or True,
    )
    report = sparsify.report(fast)
    if output:
        sparsify.save(fast, output)
    for path in reports:
        report.save(path)
    written = ", ".join(str(path) for path in (output, *reports) if path)
    if written:
        say("note", f"wrote {written}")
    if not output:
        say("note", "the compiled model is not kept; pass --output FILE")
    return Output(str(report), report.to_dict(), as_json)
