"""`compile`: capture, passes, calibration, and a check of the whole."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx, nn

from sparsify import options as checks
from sparsify.cache import Cache
from sparsify.calibration.planning import plan_layers
from sparsify.calibration.survey import survey
from sparsify.calibration.whole_model import check_whole_model
from sparsify.capture.chain import capture
from sparsify.capture.copying import baked_copy
from sparsify.example import Example
from sparsify.kernels.layer import Target
from sparsify.options import Options
from sparsify.passes import Context, rewrite
from sparsify.reporting.data import LayerReport, ModelTime, PythonPartReport, Report
from sparsify.runtime.module import CompiledModule, compiled
from sparsify.state import Snapshot, rehearsal, working_on


def compile(
    model: nn.Module,
    example_input: Any,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    batch_sizes: Iterable[int] | None = None,
    dtype: torch.dtype | None = None,
    kernels: Iterable[str] | str | None = None,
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
        kernels: Only these compete, even if slower; a layer that none accepts runs dense.
            "no_sparse" stands for every kernel that treats the weights as dense.
        cuda_graphs: Replay the GPU's work from CUDA graphs.
        cache: Where measurements are kept: True for the user's cache folder, False for nowhere.
        progress: Show a bar. By default, when stderr is a terminal or a notebook.
    """
    example = checks.check_example(example_input, example_kwargs, checks.check_model(model))
    options = Options(
        checks.check_batch_sizes(batch_sizes, example),
        checks.check_dtype(dtype),
        *checks.check_kernels(kernels),
        cuda_graphs=bool(cuda_graphs),
        cache=checks.check_cache(cache),
        progress=progress,
    )
    with working_on(example.device):
        fast = _compile(model, example, options)
        fast.release_spare_memory()
    return fast


def _compile(original: nn.Module, example: Example, options: Options) -> CompiledModule:
    model = baked_copy(original)
    captured = capture(model, example, original)
    fast = captured.root
    cache = Cache(options.cache)
    context = Context.of(model, example.device, options, cache)
    for part in fast.parts:
        rewrite(part, context)

    rehearse = functools.partial(rehearsal, Snapshot(model), example.device)
    examples = {size: example.at_batch_size(size) for size in options.batch_sizes}
    surveys = {}
    for size, resized in examples.items():
        with rehearse():
            surveys[size] = survey(fast, resized)
    with torch.autocast(example.device.type, enabled=False):
        layers = plan_layers(fast, surveys, options, cache)

    with fast.warming_up(options.cuda_graphs, len(examples)):
        times = [check_whole_model(fast, e, rehearse, options.is_forced) for e in examples.values()]
    if fast.convention is not None and fast.is_pure:
        calls = (fast.convention.match(e.args, e.kwargs) for e in examples.values())
        fast.tuned_inputs = [
            [(tuple(t.shape), t.dim_order()) for t in call]
            for call in calls
            if isinstance(call, list)
        ]
    fast.report = Report(
        Target.of(example.device).name,
        str(torch.__version__),
        _as_finally_run(layers, times),
        times,
        [PythonPartReport(*entry) for entry in captured.python_parts.items()],
    )
    return fast


def _as_finally_run(layers: list[LayerReport], times: list[ModelTime]) -> list[LayerReport]:
    notes = {time.batch_size: time.note for time in times}
    return [
        layer.run_by_dense(note) if (note := notes[layer.batch_size]) else layer for layer in layers
    ]


def report(fast: nn.Module) -> Report:
    """What calibration measured and chose for each layer of a compiled model."""
    found = compiled(fast, "report").report
    assert found is not None
    return found
