"""CUDA graphs, captured so that nothing else in the process notices.

torch's own capture takes over the device's random generator, for every thread, and leaves it
broken if the capture fails. It also fails if Python's collector frees another graph meanwhile.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from sparsify.errors import is_out_of_memory, one_line
from sparsify.support import private
from sparsify.support.cuda_driver import bindings, call, in_context, primary_context

_ATTEMPTS = 3  # another thread's wait for the whole device spoils a capture


class CaptureFailed(RuntimeError):
    pass


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None


def own_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.Stream` hands the same few to everyone, whose work a capture would swallow."""
    with in_context(device.index):
        stream = call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING)
    return torch.cuda.ExternalStream(int(stream), device)


class Graph:
    def __init__(self, executable: Any, pool: "Pool", device_index: int) -> None:
        self._executable, self._pool, self._device_index = executable, pool, device_index
        self._context = primary_context(device_index)
        weakref.finalize(self, _destroy, executable).atexit = False

    def replay(self) -> None:
        """On the current stream."""
        driver = bindings()
        driver.cuCtxPushCurrent(self._context)
        try:
            call("cuGraphLaunch", self._executable, private.current_raw_stream(self._device_index))
        finally:
            driver.cuCtxPopCurrent()


def _destroy(executable: Any) -> None:
    """In relaxed mode, as the collector may run this in the middle of someone else's capture."""
    driver = bindings()
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    status, mode = driver.cuThreadExchangeStreamCaptureMode(relaxed)
    if not status:  # a forked child has no driver
        driver.cuGraphExecDestroy(executable)
        driver.cuThreadExchangeStreamCaptureMode(mode)


class Pool:
    """Memory that some graphs share, so no two of them may run at once."""

    def __init__(self) -> None:
        self._handle: Any = None

    def capture(
        self, work: Callable[[], Any], streams: Sequence[torch.cuda.Stream]
    ) -> tuple[Graph, Any]:
        """The first of `streams` must be the current one, and `work` must have run there before."""
        for _ in range(_ATTEMPTS):
            try:
                return self._capture(work, streams)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                reason = one_line(error)
        raise CaptureFailed(reason)

    def _capture(
        self, work: Callable[[], Any], streams: Sequence[torch.cuda.Stream]
    ) -> tuple[Graph, Any]:
        driver, stream, index = bindings(), streams[0].cuda_stream, streams[0].device_index
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        flags = driver.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
        with in_context(index), self._allocating(index, streams), contextlib.ExitStack() as stack:
            call("cuStreamBeginCapture", stream, relaxed)
            try:
                result = work()
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
                if not status:
                    stack.callback(driver.cuGraphDestroy, graph)
            if status:
                raise CaptureFailed(status.name)
            return Graph(call("cuGraphInstantiate", graph, flags), self, index), result

    @contextlib.contextmanager
    def _allocating(self, index: int, streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
        is_first = self._handle is None
        handle = self._handle = self._handle or torch.cuda.graph_pool_handle()
        release_workspaces(streams)
        private.begin_allocating_to_pool(index, handle)  # which also counts a user of the pool
        if is_first:
            weakref.finalize(self, private.release_pool, index, handle).atexit = False
        try:
            yield
        finally:
            private.end_allocating_to_pool(index, handle)
            release_workspaces(streams)  # back into this pool, before anything else uses them
            if not is_first:
                private.release_pool(index, handle)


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
