"""CUDA graphs, captured so that nothing else in the process notices.

torch's own capture takes over the device's random generator, for every thread, and leaves it
broken if the capture fails. It also fails if Python's collector frees another graph meanwhile. And
while any stream of a context is being captured, no thread may wait for the whole device. So these
captures are relaxed, on streams of a green context: a second context over the same multiprocessors.
"""

import collections
import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import is_out_of_memory, one_line
from sparsify.support import private
from sparsify.support.cuda_driver import Context, bindings, call
from sparsify.support.log import logger
from sparsify.support.storages import borrowed, laid_over, memory_of

_ATTEMPTS = 3  # without a green context, another thread's wait for the device spoils a capture
_STREAMS = 4  # one to capture on, and the others for branches
_RELEASE_FOR_STREAM = "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st"

Streams = list[torch.cuda.Stream]
capturing: ContextVar[Streams | None] = ContextVar("capturing", default=None)
_spare_streams: dict[int, collections.deque[Streams]] = collections.defaultdict(collections.deque)
_aside = threading.RLock()


class CaptureFailed(RuntimeError):
    pass


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None


def is_only_thread() -> bool:
    workers = [thread for thread in threading.enumerate() if not thread.daemon]
    return workers == [threading.current_thread()]


def may_capture_unnoticed(device: torch.device) -> bool:
    return _green_context(device.index) is not None or is_only_thread()


@functools.cache
def _green_context(index: int) -> Any:
    """None before CUDA 12.4."""
    try:
        driver, device = bindings(), call("cuDeviceGet", index)
        with Context(index):
            kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            everything = call("cuDeviceGetDevResource", device, kind)
            flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
            wanted = call("cuDevResourceGenerateDesc", [everything], 1)
            return call("cuGreenCtxCreate", wanted, device, flags)
    except RuntimeError as error:
        logger.info("new shapes get CUDA graphs only while no other thread runs: %s", error)
        return None


def _new_stream(index: int, green_context: Any = None) -> torch.cuda.Stream:
    """`torch.cuda.Stream` hands the same few to everyone, whose work a capture would swallow."""
    flags = bindings().CUstream_flags.CU_STREAM_NON_BLOCKING
    with Context(index):
        if green_context is None:
            stream = call("cuStreamCreate", flags)
        else:
            stream = call("cuGreenCtxStreamCreate", green_context, flags, 0)
    return torch.cuda.ExternalStream(int(stream), index)


_own_stream = functools.cache(_new_stream)


@contextlib.contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """Runs on a stream that no other thread's work is on, in order with the current one."""
    current, own = torch.cuda.current_stream(device), _own_stream(device.index)
    with _aside, torch.cuda.stream(own):
        own.wait_stream(current)
        try:
            yield
        finally:
            current.wait_stream(own)


class Graph:
    def __init__(self, executable: Any, pool: "Pool") -> None:
        self._executable, self._pool = executable, pool
        self._index, self._context = pool.index, Context(pool.index)
        weakref.finalize(self, _destroy, executable).atexit = False

    def replay(self) -> None:
        """On the current stream."""
        with self._context:
            call("cuGraphLaunch", self._executable, private.current_raw_stream(self._index))


def _destroy(executable: Any) -> None:
    """In relaxed mode, as the collector may run this in the middle of someone else's capture."""
    driver = bindings()
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    status, mode = driver.cuThreadExchangeStreamCaptureMode(relaxed)
    if not status:  # a forked child has no driver
        driver.cuGraphExecDestroy(executable)
        driver.cuThreadExchangeStreamCaptureMode(mode)


class Pool:
    """Memory that some graphs share, so no two of them may run at once.

    It has streams of its own, since cuBLAS keeps a workspace for each stream, and a graph may bake
    in only one that lies in its own pool: torch frees the others whenever `torch.compile` records.
    """

    def __init__(self, device: torch.device) -> None:
        self.index = device.index
        self._handle: Any = None
        self._streams: Streams = []
        self._reusable: list[Streams] = []  # its streams, unless they hold a workspace
        self._lock = threading.Lock()

    def reserved_bytes(self) -> int:
        return sum(map(len, self._segments()))

    def disowned(self, tensors: list[Tensor]) -> list[Tensor]:
        """The same addresses, which later graphs may then use too. They last as the pool does."""
        segments, storages = self._segments(), {memory_of(t): t.untyped_storage() for t in tensors}
        for address, storage in storages.items():
            if any(address in segment for segment in segments):
                storages[address] = borrowed(storage, storage.device)
        return [laid_over(storages[memory_of(tensor)], tensor) for tensor in tensors]

    def _segments(self) -> list[range]:
        every = private.memory_snapshot()["segments"] if self._handle else ()
        found = (segment for segment in every if segment["segment_pool_id"] == self._handle)
        return [range(s["address"], s["address"] + s["total_size"]) for s in found]

    def capture(self, work: Callable[[], Any], is_alone: bool = True) -> tuple[Graph, Any]:
        """`work` must have run before. Unless `is_alone`, other threads may be using cuBLAS."""
        for _ in range(_ATTEMPTS):
            try:
                with self._lock, self._allocating(is_alone):
                    return self._capture(work)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                reason = one_line(error)
        raise CaptureFailed(reason)

    def _capture(self, work: Callable[[], Any]) -> tuple[Graph, Any]:
        driver, stream = bindings(), self._streams[0].cuda_stream
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        flags = driver.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.cuda.stream(self._streams[0]))
            stack.enter_context(Context(self.index))
            stack.callback(capturing.reset, capturing.set(self._streams))
            call("cuStreamBeginCapture", stream, relaxed)
            try:
                result = work()
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
                if not status:
                    stack.callback(driver.cuGraphDestroy, graph)
            if status:
                raise CaptureFailed(status.name)
            return Graph(call("cuGraphInstantiate", graph, flags), self), result

    @contextlib.contextmanager
    def _allocating(self, is_alone: bool) -> Iterator[None]:
        index, is_first = self.index, self._handle is None
        if is_first:
            self._streams, self._handle = _unused_streams(index), torch.cuda.graph_pool_handle()
        private.begin_allocating_to_pool(index, self._handle)  # which counts a user of the pool
        if is_first:
            weakref.finalize(self, _release, index, self._handle, self._reusable).atexit = False
        self._reusable.clear()
        try:
            yield
        finally:
            private.end_allocating_to_pool(index, self._handle)
            if is_alone or _release_for_stream():
                release_workspaces(self._streams)  # so that later graphs can use the memory
                self._reusable.append(self._streams)
            if not is_first:
                private.release_pool(index, self._handle)


def _unused_streams(index: int) -> Streams:
    try:
        return _spare_streams[index].pop()
    except IndexError:
        return [_new_stream(index, _green_context(index)) for _ in range(_STREAMS)]


def _release(index: int, handle: Any, reusable: list[Streams]) -> None:
    private.release_pool(index, handle)
    _spare_streams[index].extend(reusable)


def release_idle_workspaces(device: torch.device) -> None:
    """Those that running the source and timing left. No graph is captured on these streams."""
    release_workspaces([torch.cuda.default_stream(device), _own_stream(device.index)])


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
