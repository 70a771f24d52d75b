"""Replays a run of GPU work from a CUDA graph, which spares the host every launch but one."""

import contextlib
import operator
import threading
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.errors import Refusal, SparsifyWarning
from sparsify.ir.layer import tf32_allowed
from sparsify.runtime.arena import arena_for, inputs_in_arena
from sparsify.runtime.cuda_graphs import (
    CaptureFailed,
    Graph,
    Pool,
    is_only_thread,
    may_capture_unnoticed,
)
from sparsify.runtime.direct_replay import DirectGraphs, LastRun, Results, is_lazy, writing_into
from sparsify.support import private
from sparsify.support.log import logger
from sparsify.support.storages import borrowed, laid_over, memory_of
from sparsify.support.structure import Structure, UnknownObject, build, flatten

MOST_GRAPHS = 64  # for each run and lane, besides the calibrated sizes
MOST_LANES = 4
CALLS_TO_EVICT = 16  # a capture costs several calls, so shapes that take turns must not thrash
BYTES_WORTH_A_LAUNCH = 2**27  # the fastest GPUs copy them in more than the host's time for a step
_MOST_REMEMBERED = 256
_SHARE_OF_MEMORY = 1 / 16  # of the device's; a lane's pool stops growing once it is past this


@dataclass(frozen=True)
class _Recording:
    graph: Graph
    inputs: list[Tensor]
    results: Results
    structure: Structure | None  # None if the result is just its tensors, in order
    direct: DirectGraphs = field(default_factory=DirectGraphs)


class _Shelf:
    """One run's recordings in one lane. None stands for a call that cannot be recorded."""

    def __init__(self) -> None:
        self.calibrated: dict[Any, _Recording | None] = {}
        self.others: OrderedDict[Any, _Recording | None] = OrderedDict()  # the stalest first
        self.calls: OrderedDict[Any, int] = OrderedDict()  # of those that have no entry
        self.most_bytes = 0  # of any recording's inputs


class Lane:
    """Graphs that share their memory, and so run one after another."""

    def __init__(self, device: torch.device) -> None:
        self.pool = Pool(device)
        self.lock = threading.RLock()
        self.shelves: dict[object, _Shelf] = defaultdict(_Shelf)
        self.is_full = False
        self.stream: int | None = None  # that it serves
        self._device = device
        self._last: int | None = None  # the stream of the last replay
        self._done: torch.cuda.Event | None = None

    def is_idle(self) -> bool:
        if self._last == 0:
            return torch.cuda.default_stream(self._device).query()
        return self.stream is None if self._done is None else self._done.query()

    def replay(
        self,
        recording: _Recording,
        given: list[Tensor],
        pieces: list[Tensor],
        direct: Graph | None,
        stream: int,
    ) -> Any:
        """Call with the lock held. The result is made in `pieces`."""
        if stream or self._last:
            self._await_last_replay()
        if direct is not None:
            direct.replay()
        else:
            _copy(recording.inputs, given)
            recording.graph.replay()
            _copy(pieces, recording.results.pieces)
        self._last = stream
        if stream:  # the default one is never destroyed, so its event can wait until needed
            self._note_end(torch.cuda.current_stream(self._device))
        outputs = recording.results.held_in(pieces)
        return outputs if recording.structure is None else build(recording.structure, outputs)

    def _await_last_replay(self) -> None:
        if self._last == 0:
            self._note_end(torch.cuda.default_stream(self._device))
        if self._done is not None:
            torch.cuda.current_stream(self._device).wait_event(self._done)

    def _note_end(self, stream: torch.cuda.Stream) -> None:
        self._done = self._done or torch.cuda.Event()
        self._done.record(stream)


class Lanes:
    """A model's. A stream that finds them all busy gets another, so that streams overlap."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_warming_up = True  # until `compile` or `load` returns
        self._lanes: list[Lane] = []
        self._lock = threading.Lock()

    def serving(self, stream: int) -> Lane:
        for lane in self._lanes:
            if lane.stream == stream:
                return lane
        with self._lock:
            found = next(filter(Lane.is_idle, self._lanes), None)
            may_record = self.is_warming_up or may_capture_unnoticed(self.device)
            if found is None and len(self._lanes) < (MOST_LANES if may_record else 1):
                self._lanes.append(found := Lane(self.device))
            found = found or self._lanes[hash((stream,)) % len(self._lanes)]
            found.stream = stream
            return found


def unpin_cached_blocks(device: torch.device) -> None:
    """Call before making what will last: cut from a large free block, it would hold all of that."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


class Replayed(nn.Module):
    """Records `body` when it sees a signature for the second time, and replays it from then on."""

    def __init__(
        self,
        body: Callable[..., Any],
        lanes: Lanes,
        boxed: Callable[[list[Any]], Any] | None = None,
        steps: int = 1,
    ) -> None:
        super().__init__()
        self.body = body
        self._most_copied = steps * BYTES_WORTH_A_LAUNCH
        self._boxed = boxed or (lambda values: body(*values))
        self._lanes, self._device = lanes, lanes.device
        self._name = object()  # a lane that held the run itself would make a cycle
        self._last_run = LastRun()

    def forward(self, *values: Any) -> Any:
        key = self._signature(values)
        if key is None:
            return self._run(values)
        stream = private.current_raw_stream(self._device.index)
        lane = self._lanes.serving(stream)
        with lane.lock:
            shelf = lane.shelves[self._name]
            recording = shelf.calibrated.get(key)
            if key in shelf.others:
                shelf.others.move_to_end(key)
                recording = shelf.others[key]
            is_due = recording is None and self._is_due(key, values, lane, shelf)
        # Without the lock, so that other threads go on replaying meanwhile.
        if is_due and (recording := self._try_to_record(values, lane)):
            with lane.lock:
                table = shelf.calibrated if key in shelf.calibrated else shelf.others
                if key in table:  # and not evicted by now
                    table[key] = recording
        if recording is None:
            return self._run(values)
        return self._replay(recording, values, lane, stream)

    def _run(self, values: tuple[Any, ...]) -> Any:
        self._last_run.forget()
        return self.body(*values)

    def _replay(
        self, recording: _Recording, values: tuple[Any, ...], lane: Lane, stream: int
    ) -> Any:
        given = [value for value in values if isinstance(value, Tensor)]
        pieces, lanes = recording.results.new_pieces(), self._lanes
        addresses = tuple(map(Tensor.data_ptr, given + pieces))
        with lane.lock:
            direct = recording.direct.find(addresses)
            is_due = direct is None and recording.direct.is_due(addresses) and not lane.is_full
            if not (is_due and (lanes.is_warming_up or may_capture_unnoticed(self._device))):
                return lane.replay(recording, given, pieces, direct, stream)
        try:
            with _as_for_recording():
                owners = self._last_run.prepare(self._signature(values), self.body, values)
                work = writing_into(pieces, recording.results, owners, self.body, values)
                direct = self._capture(work, lane)[0]
        except (Refusal, RuntimeError) as error:
            logger.debug("a CUDA graph goes on copying its tensors: %s", error)
        with lane.lock:
            recording.direct.add(addresses, direct, lanes.is_warming_up)
            return lane.replay(recording, given, pieces, direct, stream)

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
                if is_lazy(value):
                    return None
                key.append((value.shape, value.stride(), value.dtype))
            elif value is None or isinstance(value, int | float | torch.Size):
                key.append((type(value), value))
            else:
                return None
        return tuple(key)

    def _is_due(self, key: Any, values: tuple[Any, ...], lane: Lane, shelf: _Shelf) -> bool:
        """Counts the call. If it is time to record it, keeps a place for that."""
        if key in shelf.calibrated or key in shelf.others:
            return False
        calls = shelf.calls[key] = shelf.calls.pop(key, 0) + 1
        if len(shelf.calls) > _MOST_REMEMBERED:
            shelf.calls.popitem(last=False)
        if calls < 2:
            return False
        size = sum(value.nbytes for value in values if isinstance(value, Tensor))
        if self._lanes.is_warming_up:
            shelf.calibrated[key] = None
        else:
            must_evict = len(shelf.others) >= (1 if lane.is_full else MOST_GRAPHS)
            would_grow = lane.is_full and size > shelf.most_bytes
            if would_grow or (must_evict and calls < CALLS_TO_EVICT):
                return False
            if not may_capture_unnoticed(self._device):
                return False
            if must_evict:
                shelf.others.popitem(last=False)
            shelf.others[key] = None
        shelf.most_bytes = max(shelf.most_bytes, size)
        del shelf.calls[key]
        return True

    def _try_to_record(self, values: tuple[Any, ...], lane: Lane) -> _Recording | None:
        try:
            with _as_for_recording():
                return self._record(values, lane) if self._takes_copies(values) else None
        except CaptureFailed as error:
            warnings.warn(
                f"a CUDA graph could not be recorded ({error}), so calls like this one launch "
                "their kernels one by one; compile while no other thread waits for the whole GPU",
                SparsifyWarning,
                stacklevel=2,
            )
        except (RuntimeError, UnknownObject):  # the call itself raises it again, if it lasts
            pass
        return None

    def _takes_copies(self, values: tuple[Any, ...]) -> bool:
        """A copy cannot stand in for an input that is written to, returned, or not dense.

        Nor is it worth making where it takes longer than the launches that a graph would save.
        """
        copies = _copies(values)
        pairs = [(v, c) for v, c in zip(values, copies, strict=True) if isinstance(v, Tensor)]
        versions = [copy._version for _, copy in pairs]
        _, results = flatten(self.body(*copies))
        given = {memory_of(copy) for _, copy in pairs}
        return (
            versions == [copy._version for _, copy in pairs]
            and all(value.stride() == copy.stride() for value, copy in pairs)
            and sum(t.nbytes for t in (*results, *(c for _, c in pairs))) <= self._most_copied
            and all(
                memory_of(t) not in given and t.device == self._device and t.numel()
                for t in results
            )
        )

    def _record(self, values: tuple[Any, ...], lane: Lane) -> _Recording:
        arena = arena_for(self._boxed, _copies(values))
        self._last_run.prepare(self._signature(values), self.body, _copies(values))

        def work() -> tuple[list[Tensor], Any]:
            # In the pool, whose memory only this lane's later graphs can get.
            own = inputs_in_arena(arena, values, self._device)
            given = (x for x in own if isinstance(x, Tensor))
            inputs = [laid_over(borrowed(x.untyped_storage(), x.device), x) for x in given]
            return inputs, self._boxed(own)

        if self._lanes.is_warming_up:
            unpin_cached_blocks(self._device)
        graph, (inputs, result) = self._capture(work, lane)
        structure, outputs = flatten(result)
        is_flat = len(result) == len(outputs) and all(map(operator.is_, result, outputs))
        # They hold nothing from one replay to the next, so they need no memory of their own.
        results = Results(lane.pool.disowned(outputs))
        return _Recording(graph, inputs, results, None if is_flat else structure)

    def _capture(self, work: Callable[[], Any], lane: Lane) -> tuple[Graph, Any]:
        is_warming_up = self._lanes.is_warming_up
        captured = lane.pool.capture(work, is_warming_up or is_only_thread())
        if not is_warming_up:
            room = _SHARE_OF_MEMORY * torch.cuda.get_device_properties(self._device).total_memory
            lane.is_full = lane.pool.reserved_bytes() > room
        return captured


def _copies(values: tuple[Any, ...]) -> list[Any]:
    return [value.detach().clone() if isinstance(value, Tensor) else value for value in values]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Several of one dtype take one launch."""
    if len(targets) > 1 and len({target.dtype for target in targets}) == 1:
        return private.copy_each(targets, sources)
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@contextlib.contextmanager
def _as_for_recording() -> Iterator[None]:
    # Autocast's cache would hold casts made during capture, and drop them while still in use.
    uncached = torch.autocast(
        "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), False
    )
    with torch.inference_mode(False), torch.no_grad(), uncached:
        yield
