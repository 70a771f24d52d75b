"""Measures what zeros gain on this device, by compiling copies of the model that have them."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from sparsify.calibration.timer import Timer
from sparsify.checking.pairing import WARM_CALLS
from sparsify.kernels import SPARSE_KERNEL_NAMES
from sparsify.options import Options
from sparsify.pipeline import build
from sparsify.pruning.reconstructing import working_copy
from sparsify.pruning.weights import Weight
from sparsify.reports import report
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.support.example import Example

_SAMPLE_MICROSECONDS = 20_000


class Speeds:
    def __init__(self, model: nn.Module, example: Example, options: Options) -> None:
        self._model, self._example, self._options = model, example, options
        self._dense_times: dict[str, float] = {}
        self._dense = self._compiled({})

    def savings(self, probes: Iterable[Mapping[Weight, Tensor]]) -> list[dict[Weight, float]]:
        """For each set of masks, the microseconds that each layer's best sparse kernel saves."""
        timed = [(list(masks), _times(self._compiled(masks), is_sparse=True)) for masks in probes]
        return [self._shared_out(weights, times) for weights, times in timed]

    def _shared_out(self, weights: list[Weight], times: dict[str, float]) -> dict[Weight, float]:
        found: dict[Weight, float] = {}
        for name in times.keys() & self._dense_times.keys():
            saved, own = self._dense_times[name] - times[name], _weights_of(name, weights, times)
            total = sum(weight.stored.numel() for weight in own)
            found |= {weight: saved * weight.stored.numel() / total for weight in own}
        return found

    def race(self, masks: Mapping[Weight, Tensor]) -> tuple[float, float]:
        """The compiled model's microseconds without the masks, and with them."""
        timer, sides = Timer(self._example.device), (self._dense, self._compiled(masks))
        timer.warm_up()
        rehearse = Rehearsal(None)
        rehearse.draws = False  # a mode would distort the times
        with rehearse():
            runs = [self._example.repeated(side) for side in sides]
            for run in runs * WARM_CALLS:
                run()
            samplers = [timer.sampler(run, _SAMPLE_MICROSECONDS) for run in runs]
            before, after = timer.interleaved(samplers, rounds=25, seconds=2.0)
        return before, after

    def _compiled(self, masks: Mapping[Weight, Tensor]) -> nn.Module:
        twin = working_copy(self._model)
        for weight, mask in masks.items():
            own = weight.within(twin)
            setattr(own.module, own.name, nn.Parameter(own.stored * mask, requires_grad=False))
        fast = build(twin, self._example, self._options)
        # Every compile times the dense kernels again, and a busy machine only ever adds time.
        narrowed = {k.name for k in report(fast).layers if k.removed_filters or k.removed_channels}
        for name, time in _times(fast, is_sparse=False).items():
            if not (masks and name in narrowed):
                self._dense_times[name] = min(time, self._dense_times.get(name, time))
        return fast


def _times(fast: nn.Module, is_sparse: bool) -> dict[str, float]:
    """By the best kernel of that kind, over all calls, for the layers that it always takes."""
    found: dict[str, float] = collections.defaultdict(float)
    for layer in report(fast).layers:
        trials = (t for t in layer.trials if (t.kernel in SPARSE_KERNEL_NAMES) == is_sparse)
        found[layer.name] += min((t.microseconds or math.inf for t in trials), default=math.inf)
    return {name: time for name, time in found.items() if time < math.inf}


def _weights_of(name: str, weights: Sequence[Weight], names: Mapping[str, float]) -> list[Weight]:
    """The report may give all of an attention's projections its name."""
    inner = f"{name}.out_proj".lstrip(".")
    return [w for w in weights if w.path == name or (w.path == inner and inner not in names)]
