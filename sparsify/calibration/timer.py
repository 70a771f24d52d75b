"""The only timer."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparsify.runtime.replay import Pool, lane_of

Sampler = Callable[[], float]  # microseconds for one call
_SAMPLE_MICROSECONDS = 1000
_MOST_REPEATS = 16


class Timer:
    """With `replayed`, times GPU work as a CUDA graph will run it; otherwise the host counts."""

    def __init__(self, device: torch.device, replayed: bool = False) -> None:
        self.device = device
        self.replayed = replayed and device.type == "cuda"
        self._pool = Pool()

    def sampler(self, work: Callable[[], Any]) -> Sampler:
        """`work` must have run once already, so that nothing is left to build."""
        if not self.replayed:
            repeats = _repeats(self._wall(work, 1))
            return lambda: self._wall(work, repeats)

        def repeated() -> None:
            for _ in range(repeats):
                work()

        with lane_of(self.device).aside():
            work()
            repeats = _repeats(self._wall(work, 1))
            graph, _ = self._pool.capture(repeated)
        return lambda: self._replay(graph, work) / repeats

    def warm_up(self) -> None:
        """An idle GPU takes a moment to raise its clocks."""
        if self.device.type == "cuda":
            scratch = torch.ones(2**22, device=self.device)
            deadline = time.perf_counter() + 0.1
            while time.perf_counter() < deadline:
                self._wall(scratch.sqrt_, 100)

    def _wall(self, work: Callable[[], Any], repeats: int) -> float:
        self._synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self._synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats

    def _replay(self, graph: torch.cuda.CUDAGraph, owner_of_its_memory: object) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with lane_of(self.device).aside():
            graph.replay()  # keeps the GPU busy while the timed one is launched
            start.record()
            graph.replay()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        elif self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def _repeats(microseconds: float) -> int:
    return max(1, min(_MOST_REPEATS, int(_SAMPLE_MICROSECONDS / microseconds)))


def interleaved(samplers: Sequence[Sampler], rounds: int = 7, seconds: float = 0.1) -> list[float]:
    """Medians over rounds that take turns, so that drift touches all alike. At least three."""
    samples: list[list[float]] = [[] for _ in samplers]
    deadline = time.perf_counter() + seconds
    for finished in range(rounds):
        if finished >= 3 and time.perf_counter() > deadline:
            break
        for own, sampler in zip(samples, samplers, strict=True):
            own.append(sampler())
    return [statistics.median(own) for own in samples]
