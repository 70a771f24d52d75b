"""The scratch memory that torch keeps for cuBLAS on each stream.

A CUDA graph bakes its address in, yet torch frees it whenever `torch.compile` records a graph, and
newer versions also when any graph of that stream dies. Only one that was allocated during the
capture, and so in the graph's own pool, is safe to replay.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from sparsify import private

_RELEASE_FOR_STREAM = "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st"


def release_workspaces(streams: Iterable[torch.cuda.Stream]) -> None:
    """The next product on each stream allocates anew. Older versions can only release all."""
    release = _release_for_stream()
    if release is None:
        private.clear_cublas_workspaces()
        return
    for stream in streams:
        release(stream.cuda_stream)


@functools.cache
def _release_for_stream() -> Callable[[int], None] | None:
    """It spares other people's graphs, and torch does not bind it to Python."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)((_RELEASE_FOR_STREAM, library))
    except (OSError, AttributeError):
        return None
