"""Times several sides in turns, and prints Markdown tables."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def wall_times(sides: Sequence[Callable[[], object]], calls: int, rounds: int = 15) -> list[float]:
    """Each side's median microseconds for one call, over bursts that end in a synchronisation."""
    samples: list[list[float]] = [[] for _ in sides]
    for round_number in range(-2, rounds):
        for own, side in zip(samples, sides, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                side()
            torch.cuda.synchronize()
            if round_number >= 0:
                own.append((time.perf_counter() - start) * 1e6 / calls)
    return [statistics.median(own) for own in samples]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
