"""Measures what zeros gain on this device, by compiling copies of the model that have them."""

import collections
import math
import warnings
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn

from sparsify.calibration.timer import Timer
from sparsify.checking.pairing import WARM_CALLS
from sparsify.errors import SparsifyWarning
from sparsify.kernels import SPARSE_KERNEL_NAMES
from sparsify.options import Options
from sparsify.pipeline import build
from sparsify.pruning.feeders import feeders_of
from sparsify.pruning.patterns import INPUTS, Sparsity
from sparsify.pruning.reconstructing import working_copy
from sparsify.pruning.weights import Weight
from sparsify.reports import report
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.support.example import Example

_SAMPLE_MICROSECONDS = 20_000


class Speeds:
    """Each copy is quantised anew, from `sample`: zeros change which layers gain from 8 bits."""

    def __init__(
        self, model: nn.Module, example: Example, options: Options, sample: Example | None = None
    ) -> None:
        self._model, self._example, self._options = model, example, options
        self._data = [sample.args or sample.kwargs] if sample and options.is_int8 else None
        self._dense = self._compiled({})
        self._times = _times(self._dense, lambda _: True)
        self.feeders = feeders_of(model, example, options)

    def savings(self, probes: Iterable[Mapping[Weight, Sparsity]]) -> list[dict[Weight, float]]:
        """For each set of layers with one pattern, the microseconds that each of them saves."""
        timed = [(probe, self._probed(probe)) for probe in probes]
        return [self._shared_out(probe, times) for probe, times in timed]

    def _probed(self, probe: Mapping[Weight, Sparsity]) -> dict[str, float]:
        fast = self._compiled({weight: weight.largest(own) for weight, own in probe.items()})
        is_narrowing = any(own.pattern == INPUTS for own in probe.values())
        if self._options.is_int8 and not is_narrowing:  # in 8 bits `panel` gains from zeros too
            return _times(fast, lambda _: True)
        dense = _times(fast, lambda kernel: kernel not in SPARSE_KERNEL_NAMES)
        # Every compile times the dense kernels again, and a busy machine only ever adds time.
        narrowed = {k.name for k in report(fast).layers if k.removed_filters or k.removed_channels}
        for name in dense.keys() & self._times.keys() - narrowed:
            self._times[name] = min(dense[name], self._times[name])
        if is_narrowing:
            return {name: time for name, time in dense.items() if name in narrowed}
        return _times(fast, SPARSE_KERNEL_NAMES.__contains__)

    def _shared_out(
        self, probe: Mapping[Weight, Sparsity], times: dict[str, float]
    ) -> dict[Weight, float]:
        found: dict[Weight, float] = collections.defaultdict(float)
        narrowing = [weight for weight, own in probe.items() if own.pattern == INPUTS]
        for name in times.keys() & self._times.keys():
            # The report may give all of an attention's projections its name.
            paths = {name} | {f"{name}.out_proj".lstrip(".")} - times.keys()
            shares = {w: 1 if narrowing else w.stored.numel() for w in probe if w.path in paths}
            shares |= {weight: 1 for weight in narrowing if name in self.feeders[weight.path]}
            for weight, share in shares.items():
                found[weight] += (self._times[name] - times[name]) * share / sum(shares.values())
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
        with warnings.catch_warnings():  # a copy's accuracy is nobody's concern
            warnings.filterwarnings("ignore", ".*in 8 bits", SparsifyWarning)
            return build(twin, self._example, self._options, data=self._data)


def _times(fast: nn.Module, counts: Callable[[str], bool]) -> dict[str, float]:
    """By the best kernel that `counts`, over all calls, for the layers that it always takes."""
    found: dict[str, float] = collections.defaultdict(float)
    for layer in report(fast).layers:
        times = (t.microseconds or math.inf for t in layer.trials if counts(t.kernel))
        found[layer.name] += min(times, default=math.inf)
    return {name: time for name, time in found.items() if time < math.inf}
