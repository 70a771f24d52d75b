"""`compile`: capture, passes, calibration, and a check of the whole."""

import functools
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from sparsify import options as checks
from sparsify.calibration.accounting import account_for
from sparsify.calibration.advising import advise
from sparsify.calibration.data import Batches
from sparsify.calibration.explaining import with_uncompiled
from sparsify.calibration.identity import Architecture, architecture_of, job_of, mask_names
from sparsify.calibration.planning import audit, plan_layers
from sparsify.calibration.programs import plan_programs
from sparsify.calibration.sharing import shared_among_ranks
from sparsify.calibration.survey import survey
from sparsify.calibration.whole_model import check_whole_model
from sparsify.capture.chain import capture
from sparsify.capture.copying import baked_copy, unwrapped
from sparsify.capture.quantisers import freeze_quantisers
from sparsify.errors import SparsifyWarning
from sparsify.ir.layer import Target
from sparsify.options import Options
from sparsify.passes import Context, rewrite
from sparsify.quantising import Quantiser, TooNarrow
from sparsify.quantising.samples import Samples
from sparsify.reporting.data import LayerReport, ModelTime, PythonPartReport, StepReport
from sparsify.reporting.report import Report
from sparsify.reporting.summary import python_note
from sparsify.runtime.compacting import compact_weights
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.runtime.stand_in import StandIn
from sparsify.storage.copies import CompiledModel
from sparsify.storage.recipe import Recipe
from sparsify.storage.saved_example import SavedExample
from sparsify.support.cache import Cache, Entries
from sparsify.support.example import Example
from sparsify.support.log import stage
from sparsify.support.modes import autocast_dtype, working_on
from sparsify.support.shelf import Shelf
from sparsify.support.storages import axis_order
from sparsify.support.workers import keeping_the_worker

_LAYERS_WORTH_A_WORKER = 10


def compile(
    model: nn.Module,
    example_input: Any,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    batch_sizes: Iterable[int] | None = None,
    dtype: torch.dtype | None = None,
    data: Any = None,
    kernels: Iterable[str] | str | None = None,
    every_branch: bool = False,
    cuda_graphs: bool = True,
    cache: bool | str | os.PathLike[str] = True,
    progress: bool | None = None,
) -> fx.GraphModule:
    """Returns a module, called like `model`, whose layers run the kernels that measured fastest.

    Args:
        model: Any module in eval mode. It is never modified.
        example_input: A tensor, or a tuple of positional arguments.
        example_kwargs: The example's keyword arguments.
        batch_sizes: Each is calibrated. By default, the example's.
        dtype: Layers compute in this; the model still takes and returns its own.
        data: Batches of real samples, each like the example, for `dtype=torch.int8`.
        kernels: Only these compete, even if slower; a layer that none accepts runs dense.
            "no_sparse" stands for every kernel that treats the weights as dense.
        every_branch: Modules that branch on a shape stay Python, so that every shape runs their
            children's kernels. By default they are compiled for the example's path.
        cuda_graphs: Replay the GPU's work from CUDA graphs.
        cache: Where measurements are kept: True for the user's cache folder, False for nowhere.
        progress: Show a bar. By default, when stderr is a terminal or a notebook.
    """
    example = checks.check_example(example_input, example_kwargs, checks.check_model(model))
    options = checks.check_options(
        example,
        batch_sizes=batch_sizes,
        dtype=dtype,
        kernels=kernels,
        every_branch=every_branch,
        cuda_graphs=cuda_graphs,
        cache=cache,
        progress=progress,
    )
    checks.check_data(data, model, options)
    fast = build(model, example, options, data=data)
    if not any(isinstance(r, FusedLayer) for part in fast._root.parts for _, r in part.layers()):
        warnings.warn(_why_no_layer(model, fast._root.report), SparsifyWarning, stacklevel=2)
    return fast


def _why_no_layer(model: nn.Module, found: Report | None) -> str:
    assert found is not None
    start = "no layer was compiled, so the model runs no faster"
    kinds = [type(value) for value in (*model.modules(), *model.parameters())]
    if any("quantiz" in kind.__module__ or "torchao" in kind.__module__ for kind in kinds):
        return f"{start}: its layers are quantised; compile the floating-point model instead"
    if found.layers:
        first = found.layers[0]
        return f"{start}. For {first.name or 'the model'!r}, {first.reason}; see sparsify.report"
    if found.python_parts:
        return f"{start}. {python_note(found.python_parts[-1])} Move its layers into child modules"
    return f"{start}: it calls no convolution or Linear; check the model and the example"


def build(
    model: nn.Module,
    example: Example,
    options: Options,
    known: Entries | None = None,
    is_trusted: bool = True,
    data: Any = None,
    earlier: TracedPart | None = None,
) -> StandIn:
    """Compiles, and measures only what is neither `known` nor in the cache.

    In 8 bits and without `data`, an `earlier` compile of the model lends its ranges.
    """
    with working_on(example.device), keeping_the_worker(), Shelf() as shelf:
        batches = (
            None
            if data is None
            else Batches(data, unwrapped(model), shelf, example, options.progress)
        )
        samples = Samples(batches, example, options.progress, earlier) if options.is_int8 else None
        cache = Cache(options.cache, example.device, known)
        attempt = functools.partial(_compile, model, example, options, cache, is_trusted, samples)
        try:
            fast = attempt(_narrow_dtype(model, example.device) if samples else None)
        except TooNarrow:
            fast = None  # and with the error go the first attempt's tensors
        fast = fast or attempt(None)
        fast.finish()
    return CompiledModel(fast)


def _narrow_dtype(model: nn.Module, device: torch.device) -> torch.dtype | None:
    """For what an 8-bit model leaves floating."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    is_wide = dtypes <= {torch.float32} and autocast_dtype(device) is None
    return torch.float16 if is_wide and device.type == "cuda" else None


def _compile(
    original: nn.Module,
    example: Example,
    options: Options,
    cache: Cache,
    is_trusted: bool,
    samples: Samples | None,
    narrow: torch.dtype | None,
) -> TracedPart:
    with stage("Capture"):
        model = baked_copy(original)
        if options.is_int8:
            freeze_quantisers(model)
        architecture = architecture_of(model)
        _start_worker_if_new(model, architecture, options, cache, example.device)
        captured = capture(model, example, original, options.batch_sizes, options.every_branch)
    fast = captured.root
    context = Context.of(model, example.device, options, cache)
    context = replace(context, dtype=narrow or context.dtype)
    with stage("Passes"):
        for part in fast.parts:
            rewrite(part, context)

    rehearse = Rehearsal(model)
    examples = {size: example.at_batch_size(size) for size in options.batch_sizes}
    surveys, uncompiled = {}, {}
    for size, resized in examples.items():
        with rehearse():
            surveys[size], uncompiled[size] = survey(fast, resized)

    with stage("Finding ranges"):
        quantiser = samples and Quantiser.of(fast, example, samples, rehearse, narrow is not None)

    cache.mask_names = mask_names(fast, model)
    job = job_of(architecture, examples[options.batch_sizes[0]], surveys, options, cache)
    with shared_among_ranks(job, cache) as agree_on:
        if quantiser:
            with stage("Quantising"):
                quantiser.choose(surveys, example, options, cache)
                quantiser.rewrite()
                fast.quantisation = quantiser.judge()
        with stage("Layers"), torch.autocast(example.device.type, enabled=False):
            layers = plan_layers(fast, surveys, options, cache)
            if not is_trusted:
                audit(fast, layers)
        if quantiser:
            layers = quantiser.explained(layers, [c for own in surveys.values() for c in own])
            quantiser = None  # it holds the statistics
        with stage("Fusion"):
            layers = plan_programs(fast, examples, surveys, layers, rehearse, options, cache)
        plan = [(layer.kernel, layer.config, layer.fusion, layer.microseconds) for layer in layers]
        compact_weights(fast)
        with stage("The whole model's check"), fast.warming_up(options.cuda_graphs):
            times = [
                check_whole_model(fast, resized, rehearse, options.is_forced, cache, (job, plan))
                for resized in examples.values()
            ]
        with stage("Timing each step"):
            steps = [
                account_for(fast, resized, time, layers, rehearse, cache, (job, plan))
                for resized, time in zip(examples.values(), times, strict=True)
            ]
        advice = [
            one
            for own, time in zip(steps, times, strict=True)
            for one in advise(fast, model, layers, own, time, captured.python_parts, options)
        ]
        layers = _as_finally_run(layers, times)
        agree_on([(layer.kernel, layer.config, layer.fusion) for layer in layers])

    if fast.convention is not None and fast.is_pure:
        calls = (fast.convention.match(e.args, e.kwargs) for e in examples.values())
        fast.tuned_inputs = [
            [(tuple(t.shape), axis_order(t)) for t in call]
            for call in calls
            if isinstance(call, list)
        ]
    fast.report = Report(
        Target.of(example.device).name,
        str(torch.__version__),
        with_uncompiled(layers, uncompiled, captured.python_parts, example.device, options),
        times,
        [PythonPartReport(*entry) for entry in captured.python_parts.items()],
        [step for own in map(_steps_finally_run, steps, times) for step in own],
        advice,
        fast.quantisation,
    )
    autocast = autocast_dtype(example.device)
    fast.recipe = Recipe(options, autocast, architecture, SavedExample.of(example), cache.used)
    return fast


def _start_worker_if_new(
    model: nn.Module,
    architecture: Architecture,
    options: Options,
    cache: Cache,
    device: torch.device,
) -> None:
    """A large model's first compile on a GPU is sure to need it, and it takes seconds to start."""
    subject = "compiled", architecture, options.batch_sizes, options.dtype, options.kernels
    is_large = sum(weight.dim() > 1 for weight in model.parameters()) >= _LAYERS_WORTH_A_WORKER
    if device.type == "cuda" and is_large and cache.get(subject) is None:
        cache.put(subject, True)
        with keeping_the_worker() as worker:
            worker.start_early()


def _as_finally_run(layers: list[LayerReport], times: list[ModelTime]) -> list[LayerReport]:
    notes = {time.batch_size: time.note for time in times}
    return [
        layer.run_by_dense(note) if (note := notes[layer.batch_size]) else layer for layer in layers
    ]


def _steps_finally_run(steps: list[StepReport], time: ModelTime) -> list[StepReport]:
    if time.note and time.source_microseconds:
        return [StepReport(time.batch_size, "source", time.source_microseconds, share=1.0)]
    return steps
