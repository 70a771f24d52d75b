"""Makes a pruned PyTorch network faster, by measuring which kernel suits each layer."""

from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.pipeline import compile, report
from sparsify.pruning import prune
from sparsify.storage.loading import load
from sparsify.storage.saving import save

__all__ = ["SparsifyError", "SparsifyWarning", "compile", "load", "prune", "report", "save"]
