"""Runs jobs in parallel processes: compilers, and searches that would hold the GIL."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

_MOST_PROCESSES = 16
_JOBS_WORTH_A_START = 10  # the worker has to import torch first

Job = Callable[[], Any]  # picklable, as is its result


class Reply(NamedTuple):
    position: int
    result: Any
    failure: str | None


@contextlib.contextmanager
def running(jobs: Sequence[Job], always: bool = False) -> Iterator[Iterator[Reply]]:
    """The replies as they come, roughly in order. The caller does any job that gets none.

    Unless `always`, that is all of a handful, which is quicker.
    """
    processes = min(_cores(), _MOST_PROCESSES, len(jobs))
    with keeping_the_worker() as worker:
        pays = processes > 1 and (worker.is_running or len(jobs) >= _JOBS_WORTH_A_START)
        is_used = os.name == "posix" and jobs and (pays or always)
        with contextlib.closing(worker.run(jobs if is_used else (), processes)) as replies:
            yield replies


class _Worker:
    """Starts when it is first needed. If it dies, the remaining jobs get no reply."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start_early(self) -> None:
        """So that it imports torch while this process does something else."""
        if os.name == "posix" and _cores() > 1:
            with contextlib.suppress(OSError):
                self._process = self._process or self._start()

    def run(self, jobs: Sequence[Job], processes: int) -> Generator[Reply, None, None]:
        if not (awaited := len(jobs)):
            return
        try:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            pickle.dump((jobs, processes), process.stdin)
            process.stdin.flush()
            while awaited:
                reply = Reply(*pickle.load(process.stdout))
                awaited -= 1
                yield reply
        except (OSError, EOFError, pickle.UnpicklingError):
            pass
        finally:
            if awaited:  # their replies would be taken for those of the next list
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
            [sys.executable, "-P", "-m", "sparsify.support.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C is ours to handle, and one signal ends its children
        )


_kept: ContextVar[_Worker | None] = ContextVar("kept", default=None)


@contextlib.contextmanager
def keeping_the_worker() -> Iterator[_Worker]:
    """All jobs inside share one worker."""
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
