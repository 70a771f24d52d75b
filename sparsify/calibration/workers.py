"""Builds programs in parallel processes, into the caches that this process then reads."""

import contextlib
import os
import pickle
import selectors
import subprocess
import sys
from collections.abc import Callable, Iterable

from sparsify.kernels.building import Buildable

_MOST_WORKERS = 16
_PROGRAMS_WORTH_A_WORKER = 5  # each has to import torch first
_built: set[Buildable] = set()


def build_all(
    programs: Iterable[Buildable], on_built: Callable[[], None] = lambda: None, always: bool = False
) -> dict[Buildable, str]:
    """Why each program that failed did so.

    Unless `always`, a handful is left to be built on first use, which is quicker.
    """
    waiting = [program for program in programs if program not in _built][::-1]
    count = min(_cores(), _MOST_WORKERS, len(waiting) // _PROGRAMS_WORTH_A_WORKER)
    failures: dict[Buildable, str] = {}
    if os.name != "posix" or (count < 2 and not always):
        return failures
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())

        def start() -> None:
            with contextlib.suppress(OSError):
                worker = stack.enter_context(_Worker())
                selector.register(worker.replies, selectors.EVENT_READ, worker)

        for _ in range(max(1, count)):
            start()
        while selector.get_map():
            for key, _ in selector.select():
                worker = key.data
                failure, is_alive = worker.receive()
                if worker.program is not None:
                    on_built()
                    if failure:
                        failures[worker.program] = failure
                    else:
                        _built.add(worker.program)
                if is_alive and waiting:
                    worker.send(waiting.pop())
                    continue
                selector.unregister(key.fileobj)
                if waiting and worker.program is not None:
                    start()
    return failures


class _Worker:
    def __init__(self) -> None:
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "TRITON_INTERPRET": "0",
        }
        self.program: Buildable | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sparsify.calibration.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            bufsize=0,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self.replies = self._process.stdin, self._process.stdout

    def send(self, program: Buildable) -> None:
        self.program = program
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it
            self._requests.write(pickle.dumps(program))

    def receive(self) -> tuple[str | None, bool]:
        try:
            return pickle.load(self.replies), True
        except (EOFError, pickle.UnpicklingError):
            return "the compiler crashed", False

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        self._requests.close()
        self.replies.close()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
