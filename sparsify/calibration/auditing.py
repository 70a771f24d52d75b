"""Checks a plan that rests on measurements from a file, which may claim anything."""

from sparsify.calibration.bench import Bench
from sparsify.errors import Refusal
from sparsify.reporting.data import LayerReport
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.module import CompiledModule


def audit(root: CompiledModule, layers: list[LayerReport]) -> None:
    """Raises, unless each chosen kernel passes the check that comes before timing."""
    for trial in (trial for layer in layers for trial in layer.trials):
        is_timed = isinstance(trial.microseconds, float) and trial.microseconds > 0
        if not (is_timed or (trial.microseconds is None and isinstance(trial.rejected, str))):
            raise Refusal(f"{trial.kernel} has neither a time nor a refusal")
    for region in (region for part in root.parts for _, region in part.regions()):
        for plan in region.plans.values() if isinstance(region, FusedLayer) else ():
            Bench(plan.layer, region.weight, region.bias).checked(plan.kernel, plan.config)
