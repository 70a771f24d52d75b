"""The only timer."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparsify.runtime.cuda_graphs import Graph, Pool, aside, has_graphs
from sparsify.support import private

Sampler = Callable[[], float]  # microseconds for one call
_HEAD_START_CYCLES = 300_000
_LONGEST_HEAD_START = 10_000_000
_CYCLES_A_SECOND = 2e9
_MOST_REPEATS = 16
_DEAR_MICROSECONDS = 5000
_LONG_SECONDS = 1.5  # two rounds that take this long have averaged the noise out


class Timer:
    """With `replayed`, times GPU work as a CUDA graph will run it; otherwise the host counts."""

    def __init__(self, device: torch.device, replayed: bool = False) -> None:
        self.device = device
        self.replayed = replayed and has_graphs(device)
        self._pool = Pool(device)
        self._head_starts: dict[object, int] = {}

    def sampler(self, work: Callable[[], Any], microseconds: float = 500) -> Sampler:
        """Each sample lasts about `microseconds`. `work` must have nothing left to build."""
        if not self.replayed:
            first = self._wall(work, 1)
            repeats = _repeats(microseconds / first)
            # A long run on a CPU is too dear to throw away, and a cold one cannot be the minimum.
            unused = [first] if self.device.type == "cpu" and first > _DEAR_MICROSECONDS else []
            return lambda: unused.pop() if unused else self._wall(work, repeats)

        def repeated() -> None:
            for _ in range(repeats):
                work()

        with aside(self.device):
            work()
            repeats = max(2, _repeats(microseconds / _device_time(work)))
            graph, _ = self._pool.capture(repeated)
            graph.replay()  # the first replay also uploads the graph
        # The graph reads memory that `work` owns.
        return functools.partial(self._replay, graph, repeats, keep_alive=work)

    def warm_up(self) -> None:
        """An idle GPU takes a moment to raise its clocks."""
        if self.device.type == "cuda":
            scratch = torch.ones(2**22, device=self.device)
            deadline = time.perf_counter() + 0.1
            while time.perf_counter() < deadline:
                self._wall(scratch.sqrt_, 100)

    def wall_time_of(self, work: Callable[[], Any]) -> tuple[Any, float]:
        """The result of one run, and how long the host and the device took over it."""
        self._synchronize()
        start = time.perf_counter()
        result = work()
        self._synchronize()
        return result, (time.perf_counter() - start) * 1e6

    def time_of(self, work: Callable[[], Any], key: object) -> tuple[Any, float]:
        """The same, but on a GPU only what the work would add to a CUDA graph.

        The first run of a `key` may take too long, and shows what head start its launches need.
        """
        if not has_graphs(self.device):
            return self.wall_time_of(work)
        overhead, results = self._overhead, []

        def launch() -> None:
            start = time.perf_counter()
            results.append(work())
            needed = int((time.perf_counter() - start) * _CYCLES_A_SECOND)
            self._head_starts[key] = min(_HEAD_START_CYCLES + 2 * needed, _LONGEST_HEAD_START)

        microseconds = _device_time(launch, self._head_starts.get(key, _HEAD_START_CYCLES))
        return results.pop(), max(0.0, microseconds - overhead)

    @functools.cached_property
    def _overhead(self) -> float:
        """What `_device_time` adds: the part that does not grow with the number of kernels."""

        def time_for(kernels: int) -> float:
            def work() -> None:
                for _ in range(kernels):
                    private.cuda_sleep(1)

            return min(_device_time(work) for _ in range(5))

        none, one, five = map(time_for, (0, 1, 5))
        return max(none, one - (five - one) / 4)

    def _wall(self, work: Callable[[], Any], repeats: int) -> float:
        self._synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self._synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats

    def _replay(self, graph: Graph, repeats: int, keep_alive: object) -> float:
        with aside(self.device):
            return _device_time(graph.replay) / repeats

    def interleaved(
        self, samplers: Sequence[Sampler], rounds: int = 7, seconds: float = 0.1
    ) -> list[float]:
        """Times from several rounds that take turns, so that drift touches all alike.

        A GPU's are medians. A CPU's are minima: other processes only ever add time.
        """
        samples: list[list[float]] = [[] for _ in samplers]
        start = time.perf_counter()
        for finished in range(rounds):
            spent = time.perf_counter() - start
            is_long = self.device.type == "cpu" and spent > _LONG_SECONDS
            if finished >= (2 if is_long else 3) and spent > seconds:
                break
            for own, sampler in zip(samples, samplers, strict=True):
                own.append(sampler())
        return [
            min(own) if self.device.type == "cpu" else statistics.median(own) for own in samples
        ]

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        elif self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def _device_time(work: Callable[[], Any], head_start: int = _HEAD_START_CYCLES) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    private.cuda_sleep(head_start)  # so that the GPU never waits for the host's launch
    start.record()
    work()
    end.record()
    end.synchronize()
    return max(1.0, start.elapsed_time(end) * 1000)


def _repeats(that_fit: float) -> int:
    return max(1, min(_MOST_REPEATS, int(that_fit)))
