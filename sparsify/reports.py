"""`report`."""

from torch import nn

from sparsify.dynamo.reports import report_of
from sparsify.reporting.report import Report
from sparsify.runtime.stand_in import StandIn, compiled


def report(fast: nn.Module) -> Report:
    """What calibration measured and chose for each layer of a compiled model.

    It also takes a model that has run under `torch.compile(model, backend="sparsify")`.
    """
    if not isinstance(fast, StandIn) and (merged := report_of(fast)) is not None:
        return merged
    found = compiled(fast, "report").report
    assert found is not None
    return found
