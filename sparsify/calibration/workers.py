"""Builds programs in parallel processes, into the caches that this process then reads."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

from sparsify.kernels.building import Buildable

_MOST_WORKERS = 16
_PROGRAMS_WORTH_A_START = 10  # the worker has to import torch first
_built: set[Buildable] = set()


def build_all(
    programs: Iterable[Buildable], on_built: Callable[[], None] = lambda: None, always: bool = False
) -> dict[Buildable, str]:
    """Why each program that failed did so.

    Unless `always`, a handful is left to be built on first use, which is quicker.
    """
    waiting = [program for program in programs if program not in _built]
    processes = min(_cores(), _MOST_WORKERS, len(waiting))
    failures: dict[Buildable, str] = {}
    with keeping_the_worker() as worker:
        pays = processes > 1 and (worker.is_running or len(waiting) >= _PROGRAMS_WORTH_A_START)
        if os.name != "posix" or not waiting or not (pays or always):
            return failures
        for position, failure in worker.build(waiting, processes):
            on_built()
            if failure:
                failures[waiting[position]] = failure
            else:
                _built.add(waiting[position])
    return failures


class _Worker:
    """Starts when it is first needed. If it dies, the rest is built on first use."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def build(
        self, programs: Sequence[Buildable], processes: int
    ) -> Iterator[tuple[int, str | None]]:
        try:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            pickle.dump((programs, processes), process.stdin)
            process.stdin.flush()
            for _ in programs:
                yield pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.stop()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                os.killpg(process.pid, signal.SIGKILL)

    @staticmethod
    def _start() -> subprocess.Popen[bytes]:
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "TRITON_INTERPRET": "0",
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "sparsify.calibration.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C is ours to handle, and one signal ends its children
        )


_kept: ContextVar[_Worker | None] = ContextVar("kept", default=None)


@contextlib.contextmanager
def keeping_the_worker() -> Iterator[_Worker]:
    """Every `build_all` inside shares one worker."""
    if (worker := _kept.get()) is not None:
        yield worker
        return
    token = _kept.set(worker := _Worker())
    try:
        yield worker
    finally:
        _kept.reset(token)
        worker.stop()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
