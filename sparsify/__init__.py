"""Makes a pruned PyTorch network faster, by measuring which kernel suits each layer."""

from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.pipeline import compile, report

__all__ = ["SparsifyError", "SparsifyWarning", "compile", "report"]
