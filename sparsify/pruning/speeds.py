"""Measures what zeros gain on this device, by compiling copies of the model that have them."""

import collections
from collections.abc import Mapping, Sequence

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
        self._dense = self._compiled({})

    def savings(self, masks: Mapping[Weight, Tensor]) -> dict[Weight, float]:
        """The microseconds by which each layer's best sparse kernel beats its best dense one."""
        by_name: dict[str, float] = collections.defaultdict(float)
        for layer in report(self._compiled(masks)).layers:
            times = [(t.kernel, t.microseconds) for t in layer.trials if t.microseconds]
            sparse = [time for kernel, time in times if kernel in SPARSE_KERNEL_NAMES]
            dense = [time for kernel, time in times if kernel not in SPARSE_KERNEL_NAMES]
            if sparse and dense:
                by_name[layer.name] += min(dense) - min(sparse)
        found: dict[Weight, float] = {}
        for name, saved in by_name.items():
            weights = _weights_of(name, list(masks), by_name)
            total = sum(weight.stored.numel() for weight in weights)
            found |= {weight: saved * weight.stored.numel() / total for weight in weights}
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
        return build(twin, self._example, self._options)


def _weights_of(name: str, weights: Sequence[Weight], names: Mapping[str, float]) -> list[Weight]:
    """The report may give all of an attention's projections its name."""
    inner = f"{name}.out_proj".lstrip(".")
    return [w for w in weights if w.path == name or (w.path == inner and inner not in names)]
