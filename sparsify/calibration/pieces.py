"""Measures whether a batch runs faster on a CPU in pieces that fit the cache, or whole."""

import functools
import math

from torch import Tensor

from sparsify.cache import Cache
from sparsify.calibration.survey import Call
from sparsify.calibration.timer import Timer
from sparsify.example import Example
from sparsify.kernels.csr.cpu import host
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.module import CompiledModule
from sparsify.runtime.pieces import may_run_in_pieces, piece_size, run_in_pieces

_LEAST_GAIN = 1.03
_LIVE_TENSORS = 3  # a layer's input, residual and output
_SAMPLE_MICROSECONDS = 10_000


def choose_pieces(
    root: CompiledModule, examples: dict[int, Example], surveys: dict[int, list[Call]], cache: Cache
) -> dict[tuple[int], int]:
    """For each batch size, the samples in a piece, or 0 where the whole batch is as fast."""
    sizes: dict[tuple[int], int] = {}
    if root.convention is None or not may_run_in_pieces(root):
        return sizes
    for key, example in examples.items():
        tensors = root.convention.match(example.args, example.kwargs)
        if isinstance(tensors, str) or not (batch := len(tensors[0])):
            continue
        plans = [
            call.region.plans[call.size]
            for call in surveys[key]
            if call.size and isinstance(call.region, FusedLayer)
        ]
        shapes = [shape for p in plans for shape in (p.layer.input_shape, p.layer.output_shape)]
        size = _cache_sized(batch, max(map(math.prod, shapes), default=0))
        sizes[batch,] = 0
        if not piece_size(root, {(batch,): size}, tensors):
            continue
        layers = [(plan.layer, plan.kernel.name, plan.config) for plan in plans]
        subject = ("pieces", size, root.code, layers, [(t.shape, t.stride()) for t in tensors])
        if cache.get(subject) is None:
            cache.put(subject, _times(root, size, tensors))
        whole, in_pieces = cache.get(subject)
        sizes[batch,] = size if whole > _LEAST_GAIN * in_pieces else 0
    return sizes


def _times(root: CompiledModule, size: int, tensors: list[Tensor]) -> list[float]:
    """Whole, and in pieces. Each sample is a whole model's run, so losers get only one."""
    timer = Timer(root.device)
    sides = (root.run_graph, functools.partial(run_in_pieces, root.run_graph, size))
    calls = (functools.partial(side, *tensors) for side in sides)
    samplers = [timer.sampler(call, _SAMPLE_MICROSECONDS) for call in calls]
    whole, in_pieces = times = [sampler() for sampler in samplers]
    return timer.interleaved(samplers, seconds=0.3) if in_pieces < whole else times


def _cache_sized(batch: int, largest_floats: int) -> int:
    """About the most samples whose live tensors fit in the last cache."""
    pieces = math.ceil(_LIVE_TENSORS * 4 * largest_floats / host.last_cache_bytes())
    return max(1, batch // max(1, pieces))
