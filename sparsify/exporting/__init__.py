"""`export`. Importing this package registers all that an exported program needs to run."""

from sparsify.exporting.program import export

__all__ = ["export"]
