"""Makes a pruned PyTorch network faster, by measuring which kernel suits each layer."""

from sparsify.checking.benchmarking import benchmark
from sparsify.checking.ranges import layer_ranges
from sparsify.checking.verifying import verify
from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.exporting import export
from sparsify.pipeline import compile
from sparsify.pruning import prune
from sparsify.refitting import refit
from sparsify.reports import report
from sparsify.storage.loading import load
from sparsify.storage.saving import save

__all__ = [
    "SparsifyError",
    "SparsifyWarning",
    "benchmark",
    "compile",
    "export",
    "layer_ranges",
    "load",
    "prune",
    "refit",
    "report",
    "save",
    "verify",
]
