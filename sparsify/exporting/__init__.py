"""`export`. Importing this package registers all that an exported program needs to run."""

from sparsify.exporting.program import export
from sparsify.exporting.released import group_op

__all__ = ["export", "group_op"]
