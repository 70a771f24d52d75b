"""The `sparsify` logger: INFO for each stage and its time, DEBUG for each graph and trial."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterator

from sparsify.errors import SparsifyWarning

logger = logging.getLogger("sparsify")


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    logger.info("%s ...", name)
    start = time.perf_counter()
    yield
    logger.info("%s took %.2f s", name, time.perf_counter() - start)


def warn_of_fault(sentence: str) -> None:
    """For a wrong result or a crash in sparsify's own code, which the model does without."""
    warnings.warn(
        f"{sentence}; the model runs right without it, but this is a fault in sparsify or its "
        "toolchain, so please report it",
        SparsifyWarning,
        stacklevel=2,
    )
