"""A process that runs the lists of jobs that it is sent, and ends when its input closes.

It imports torch and Triton once and then forks, because importing takes longer than most builds.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import pickle
import select
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from sparsify.errors import one_line
from sparsify.support.workers import Job


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # compilers print
    os.nice(5)  # the parent times kernels meanwhile
    chores: list[Job] = [_hash_triton, functools.partial(importlib.import_module, "scipy.optimize")]
    while True:
        # What each child would otherwise do for itself.
        while chores and not select.select([sys.stdin], [], [], 0)[0]:
            chores.pop()()
        try:
            jobs, processes = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        for reply in _run(jobs, processes):
            pickle.dump(reply, replies)


def _hash_triton() -> None:
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("triton.runtime.cache").triton_key()


def _run(jobs: Sequence[Job], processes: int) -> Iterator[tuple[int, Any, str | None]]:
    """Each job's position, its result, and why it failed if it did, as they finish."""
    waiting = list(range(len(jobs)))[::-1]
    busy: dict[Any, int] = {}

    def hand_out(child: Connection) -> None:
        busy[child] = waiting.pop()
        child.send(busy[child])

    while waiting or busy:
        while waiting and len(busy) < processes:
            hand_out(_fork(jobs))
        ready: Any = wait(list(busy))
        for child in ready:
            position = busy.pop(child)
            try:
                result, failure = child.recv()
                yield position, result, failure
            except (EOFError, ConnectionError):
                yield position, None, "the compiler crashed"
                continue
            if waiting:
                hand_out(child)
            else:
                child.send(None)


def _fork(jobs: Sequence[Job]) -> Connection:
    ours, theirs = multiprocessing.Pipe()

    def work() -> None:
        ours.close()
        for position in iter(theirs.recv, None):
            try:
                result = jobs[position]()
            except Exception as error:
                theirs.send((None, one_line(error)))
            else:
                theirs.send((result, None))

    multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
    theirs.close()
    return ours


if __name__ == "__main__":
    serve()
