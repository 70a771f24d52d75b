"""A process that builds the lists that it is sent, and ends when its input closes.

It imports torch and Triton once and then forks, because importing takes longer than most builds.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from sparsify.errors import one_line
from sparsify.kernels.building import Buildable


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # compilers print
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("triton.runtime.cache").triton_key()  # hashes the whole compiler
    while True:
        try:
            programs, processes = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        for reply in _build(programs, processes):
            pickle.dump(reply, replies)


def _build(programs: Sequence[Buildable], processes: int) -> Iterator[tuple[int, str | None]]:
    """Each program's position, and why it failed if it did, as they finish."""
    waiting = list(range(len(programs)))[::-1]
    busy: dict[Any, int] = {}

    def hand_out(child: Connection) -> None:
        busy[child] = waiting.pop()
        child.send(busy[child])

    while waiting or busy:
        while waiting and len(busy) < processes:
            hand_out(_fork(programs))
        ready: Any = wait(list(busy))
        for child in ready:
            position = busy.pop(child)
            try:
                yield position, child.recv()
            except (EOFError, ConnectionError):
                yield position, "the compiler crashed"
                continue
            if waiting:
                hand_out(child)
            else:
                child.send(None)


def _fork(programs: Sequence[Buildable]) -> Connection:
    ours, theirs = multiprocessing.Pipe()

    def work() -> None:
        ours.close()
        for position in iter(theirs.recv, None):
            try:
                programs[position].build()
            except Exception as error:
                theirs.send(one_line(error))
            else:
                theirs.send(None)

    multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
    theirs.close()
    return ours


if __name__ == "__main__":
    serve()
