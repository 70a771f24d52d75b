"""`benchmark`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sparsify.calibration.timer import Timer
from sparsify.checking.pairing import WARM_CALLS, LayerCall, Pair, check_models
from sparsify.checking.results import Benchmark, LayerTime
from sparsify.ir.layer import Target
from sparsify.support.modes import working_on

_CLOSE_ENOUGH = 0.01  # to take a call of the source as a layer's own without looking further
_SAMPLE_MICROSECONDS = 20_000
_GPU_NOTE = (
    "Layers are timed alone. The whole model also counts the host's time and the operations "
    "between layers, and may run several layers as one kernel."
)
_CPU_NOTE = "Layers are timed alone. The whole model also counts the operations between them."


def benchmark(
    model: nn.Module,
    fast: nn.Module,
    example_input: Any,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
) -> Benchmark:
    """Times `model` and `fast` in turns, as a whole and layer by layer.

    Args:
        model: The source model, in eval mode. It is never modified.
        fast: What `compile` or `load` returned. Its state is left as it was.
        example_input: A tensor, or a tuple of positional arguments.
        example_kwargs: The example's keyword arguments.
    """
    root = check_models(model, fast, "benchmark")
    with working_on(root.device):
        return measure(Pair.of(model, fast, example_input, example_kwargs))


def measure(pair: Pair) -> Benchmark:
    root = pair.root
    calls: list[LayerCall] = []
    pair.visit_layers(calls.append, _CLOSE_ENOUGH)
    timer = Timer(root.device, replayed=root.uses_cuda_graphs)
    timer.warm_up()
    layers = [_layer_time(call, timer) for call in calls]
    calls.clear()

    with contextlib.ExitStack() as stack:
        runs = []
        for side in filter(None, (pair.fast, pair.source)):
            stack.enter_context(side.rehearsing())
            runs.append(pair.example.repeated(side.model))
        after, before = _times(Timer(root.device), runs, _SAMPLE_MICROSECONDS, 25, seconds=1.0)
    note = _GPU_NOTE if root.device.type == "cuda" else _CPU_NOTE
    device = Target.of(root.device).name
    notes = [note] * bool(layers) + pair.note_on(layers)
    return Benchmark(device, pair.example.batch_size, before, after, layers, notes)


def _layer_time(call: LayerCall, timer: Timer) -> LayerTime:
    runs: list[Callable[[], Any]] = [functools.partial(call.layer.forward, *call.args)]
    if call.counterpart is not None:
        runs.append(call.counterpart.value.compute_again)
    with torch.autocast(timer.device.type, call.autocast, enabled=call.autocast is not None):
        after, before = _times(timer, runs, 500, 7, seconds=0.05)
    shape = tuple(call.args[0].shape)
    return LayerTime(call.layer.name, call.call_index, call.kernel, shape, before, after)


def _times(
    timer: Timer, runs: Sequence[Callable[[], Any]], sample: float, rounds: int, seconds: float
) -> tuple[float, float | None]:
    """The compiled model's time, and the source's if there is one."""
    for run in runs:
        for _ in range(WARM_CALLS):
            run()
    after, *before = timer.interleaved([timer.sampler(r, sample) for r in runs], rounds, seconds)
    return after, next(iter(before), None)
