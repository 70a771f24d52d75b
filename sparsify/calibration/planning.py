"""Gives every layer its plan for each batch size, and says why."""

import collections

from torch import fx

from sparsify.calibration.cache import Cache
from sparsify.calibration.choice import Candidate, choose
from sparsify.calibration.explaining import describe_call
from sparsify.calibration.measuring import Measurement, Measurer, resolve
from sparsify.calibration.survey import Call
from sparsify.calibration.timer import Timer
from sparsify.kernels import dense
from sparsify.kernels.layer import Layer, mask_digest
from sparsify.options import Options
from sparsify.reporting.data import LayerReport
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.module import CompiledModule


def plan_layers(
    root: CompiledModule, surveys: dict[int, list[Call]], options: Options
) -> list[LayerReport]:
    regions = {call.region: None for calls in surveys.values() for call in calls if call.size}
    digests = {region: mask_digest(region.weight) for region in regions}
    layers = {
        call: call.region.describe(call.size, digests[call.region])
        for calls in surveys.values()
        for call in calls
        if call.size and isinstance(call.region, FusedLayer)
    }
    # `dense` is always timed: it is the baseline, and runs what no other kernel accepts.
    kernels = tuple(dict.fromkeys(("dense", *options.kernels)))
    timer = Timer(root.device, replayed=options.cuda_graphs)
    measurer = Measurer(kernels, timer, Cache(options.cache), options.progress)
    measured = measurer.measure({l: (c.region.weight, c.region.bias) for c, l in layers.items()})  # noqa: E741
    candidates = {call: _candidates(call, layer, measured[layer]) for call, layer in layers.items()}

    reports = []
    for batch_size, calls in surveys.items():
        runs: dict[tuple[CompiledModule, int], dict[fx.Node, Call]] = collections.defaultdict(dict)
        for call in filter(layers.__contains__, calls):
            runs[call.part, call.repeat][call.node] = call
        for (part, _), run in runs.items():
            field = {
                node: (layers[call], _competing(candidates[call], options))
                for node, call in run.items()
            }
            for node, choice in choose(part.graph, field, measurer.conversion).items():
                region = run[node].region
                if isinstance(region, FusedLayer) and run[node].size not in region.plans:
                    region.adopt(choice.kernel, choice.config, field[node][0])
        seen: collections.Counter[str] = collections.Counter()
        for call in calls:
            results = measured[layers[call]] if call in layers else []
            index = seen[call.region.name]
            seen[call.region.name] += 1
            reports.append(
                describe_call(call, index, batch_size, results, candidates.get(call, []), options)
            )
    return reports


def _candidates(call: Call, layer: Layer, results: list[Measurement]) -> list[Candidate]:
    candidates = [
        Candidate(*resolve(result, layer, call.region.weight), result.microseconds)
        for result in results
        if result.microseconds is not None
    ]
    if any(candidate.kernel.name == "dense" for candidate in candidates):
        return candidates
    # Even the vendor's library could not be measured; torch's own call is what the source makes.
    config = dense.PORTABLE.configs(layer, call.region.weight != 0)[0]
    return [*candidates, Candidate(dense.PORTABLE, config, 1e12)]


def _competing(candidates: list[Candidate], options: Options) -> list[Candidate]:
    return [c for c in candidates if c.kernel.name in options.kernels] or candidates
