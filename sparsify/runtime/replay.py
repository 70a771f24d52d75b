"""Replays a run of GPU work from a CUDA graph, which spares the host every launch but one."""

import contextlib
import functools
import operator
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.errors import SparsifyWarning
from sparsify.ir.layer import tf32_allowed
from sparsify.runtime import cuda_graphs
from sparsify.runtime.cuda_graphs import CaptureFailed, Graph, own_stream
from sparsify.support import private
from sparsify.support.storages import laid_over, memory_of
from sparsify.support.structure import Structure, UnknownObject, build, flatten

MOST_GRAPHS = 8  # for each run, besides the calibrated sizes; further shapes launch one by one
_MOST_REMEMBERED = 64
_SIDE_STREAMS = 4


class Lane:
    """Orders all replays on one device.

    Graphs share their model's memory pool, so no two may overlap.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.streams = [own_stream(device) for _ in range(1 + _SIDE_STREAMS)]
        self.capture_stream, *self.side_streams = self.streams
        self._done = torch.cuda.Event()
        self._default_stream = torch.cuda.default_stream(device)
        self._default_is_last = False
        self._thread_aside: int | None = None

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Runs on the capture stream, in order with the current one."""
        current = torch.cuda.current_stream(self.device)
        with self.lock, torch.cuda.stream(self.capture_stream):
            self.capture_stream.wait_stream(current)
            self.take_turn()
            outer, self._thread_aside = self._thread_aside, threading.get_ident()
            try:
                yield
            finally:
                self._thread_aside = outer
                current.wait_stream(self.capture_stream)
                self.end_turn()

    def is_aside(self) -> bool:
        return self._thread_aside == threading.get_ident()

    def take_turn(self) -> None:
        """Makes the current stream wait for the last turn. Call with the lock held."""
        if self._default_is_last:
            if self._is_on_default_stream():
                return
            self._done.record(self._default_stream)
        torch.cuda.current_stream(self.device).wait_event(self._done)

    def end_turn(self) -> None:
        """The default stream is never destroyed or captured, so its event can wait until needed."""
        self._default_is_last = self._is_on_default_stream()
        if not self._default_is_last:
            self._done.record(torch.cuda.current_stream(self.device))

    def _is_on_default_stream(self) -> bool:
        return not private.current_raw_stream(self.device.index)


@functools.cache
def _lane(device: torch.device) -> Lane:
    return Lane(device)


_finding_lane = threading.Lock()


@functools.cache
def lane_of(device: torch.device) -> Lane:
    with _finding_lane:
        return _lane(device)


def unpin_cached_blocks(device: torch.device) -> None:
    """Call before making what will last: cut from a large free block, it would hold all of that."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def is_only_thread() -> bool:
    workers = [thread for thread in threading.enumerate() if not thread.daemon]
    return workers == [threading.current_thread()]


class Pool(cuda_graphs.Pool):
    is_warming_up = True  # until `compile` or `load` returns

    def may_grow(self) -> bool:
        """CUDA refuses other threads' waits for the whole device during a capture."""
        return self.is_warming_up or is_only_thread()


@dataclass(frozen=True)
class _Recording:
    graph: Graph
    inputs: list[Tensor]
    outputs: list[Tensor]
    structure: Structure | None  # None if the result is just the outputs, in order
    overlapping: bool  # some output is a view, so cloning it alone would change it


class Replayed(nn.Module):
    """Records `body` when it sees a signature for the second time, and replays it from then on."""

    def __init__(self, body: Callable[..., Any], device: torch.device, pool: Pool) -> None:
        super().__init__()
        self.body = body
        self.limit = MOST_GRAPHS
        self._device = device
        self._pool = pool
        self._recordings: dict[Any, _Recording | None] = {}
        self._seen: OrderedDict[Any, None] = OrderedDict()

    def forward(self, *values: Any) -> Any:
        key = self._signature(values)
        if key is None:
            return self.body(*values)
        lane = lane_of(self._device)
        with lane.lock:
            recording = self._recordings.get(key) or self._consider(key, values, lane)
            if recording is not None:
                return _replay(recording, values, lane)
        return self.body(*values)

    # Nobody can hook this module, and the host's time counts at small batches.
    __call__ = forward

    def _signature(self, values: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """All that a recording depends on, or None if this call cannot be replayed."""
        if torch.cuda.is_current_stream_capturing():
            return None
        key: list[Any] = [tf32_allowed(False), tf32_allowed(True)]
        for value in values:
            if isinstance(value, Tensor):
                needs_grad = value.requires_grad and torch.is_grad_enabled()
                if needs_grad or value.device != self._device or value.layout != torch.strided:
                    return None
                key.append((value.shape, value.stride(), value.dtype))
            elif value is None or isinstance(value, int | float | torch.Size):
                key.append((type(value), value))
            else:
                return None
        return tuple(key)

    def _consider(self, key: Any, values: tuple[Any, ...], lane: Lane) -> _Recording | None:
        if key in self._recordings or len(self._recordings) >= self.limit:
            return None
        if key not in self._seen:
            self._seen[key] = None
            if len(self._seen) > _MOST_REMEMBERED:
                self._seen.popitem(last=False)
            return None
        if not self._pool.may_grow():
            return None
        if self._pool.is_warming_up:
            unpin_cached_blocks(self._device)
        # Autocast's cache would hold casts made during capture, and drop them while still in use.
        uncached = torch.autocast(
            "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), False
        )
        here = torch.cuda.device(self._device)
        try:
            with torch.inference_mode(False), torch.no_grad(), uncached, here, lane.aside():
                self._recordings[key] = self._record(values, lane)
        except CaptureFailed as error:
            self._recordings[key] = None
            warnings.warn(
                f"a CUDA graph could not be recorded ({error}), so calls like this one launch "
                "their kernels one by one; compile while no other thread waits for the whole GPU",
                SparsifyWarning,
                stacklevel=2,
            )
        except (RuntimeError, UnknownObject):  # the call itself raises it again, if it lasts
            self._recordings[key] = None
        return self._recordings[key]

    def _record(self, values: tuple[Any, ...], lane: Lane) -> _Recording | None:
        stand_ins = [v.detach().clone() if isinstance(v, Tensor) else v for v in values]
        pairs = [(v, s) for v, s in zip(values, stand_ins, strict=True) if isinstance(v, Tensor)]
        inputs = [stand_in for _, stand_in in pairs]
        versions = [tensor._version for tensor in inputs]
        _, trial = flatten(self.body(*stand_ins))
        # A copy cannot stand in for an input that is written to, returned, or not dense.
        given = {memory_of(tensor) for tensor in inputs}
        if (
            versions != [tensor._version for tensor in inputs]
            or any(
                memory_of(t) in given or t.device != self._device or not t.numel() for t in trial
            )
            or any(value.stride() != stand_in.stride() for value, stand_in in pairs)
        ):
            return None
        del trial
        graph, result = self._pool.capture(lambda: self.body(*stand_ins), lane.streams)
        structure, outputs = flatten(result)
        overlapping = len({memory_of(tensor) for tensor in outputs}) < len(outputs) or any(
            tensor.untyped_storage().nbytes() != tensor.nbytes for tensor in outputs
        )
        is_flat = len(result) == len(outputs) and all(map(operator.is_, result, outputs))
        return _Recording(graph, inputs, outputs, None if is_flat else structure, overlapping)


def _replay(recording: _Recording, values: tuple[Any, ...], lane: Lane) -> Any:
    lane.take_turn()
    given = [value for value in values if isinstance(value, Tensor)]
    for stand_in, tensor in zip(recording.inputs, given, strict=True):
        stand_in.copy_(tensor)
    recording.graph.replay()
    if recording.overlapping:
        outputs = _clone_together(recording.outputs)
    else:
        outputs = [tensor.clone() for tensor in recording.outputs]
    lane.end_turn()
    return outputs if recording.structure is None else build(recording.structure, outputs)


def _clone_together(tensors: list[Tensor]) -> list[Tensor]:
    """Clones whose strides and shared memory are those of `tensors`."""
    storages = {memory_of(tensor): tensor.untyped_storage() for tensor in tensors}
    copies = {address: storage.clone() for address, storage in storages.items()}
    return [laid_over(copies[memory_of(tensor)], tensor) for tensor in tensors]
