"""Times several sides in turns, and prints Markdown tables."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch


def wall_times(sides: Sequence[Callable[[], object]], calls: int, rounds: int = 15) -> list[float]:
    """Each side's median microseconds for one call, over bursts of `calls` that take turns."""
    on_gpu = torch.cuda.is_initialized()
    synchronize = torch.cuda.synchronize if on_gpu else lambda: None
    samples: list[list[float]] = [[] for _ in sides]
    for round_number in range(-1, rounds):
        for own, side in zip(samples, sides, strict=True):
            if not on_gpu:
                time.sleep(0.03)  # the other side's idle threads stop spinning
            side()
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                side()
            synchronize()
            if round_number >= 0:
                own.append((time.perf_counter() - start) * 1e6 / calls)
    return [statistics.median(own) for own in samples]


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print_header(header)
    for row in rows:
        print_row(row)
    print(flush=True)


def print_header(header: Sequence[str]) -> None:
    print_row(header)
    print_row(["---"] * len(header))


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
