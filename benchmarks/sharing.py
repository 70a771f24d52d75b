"""Many processes share the GPU, and whatever times something on it takes a turn."""

import contextlib
import faulthandler
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch._inductor.runtime.benchmarking import benchmarker

_LONGEST_TURN = 300  # seconds, after which a process is ended so that the others go on
WARM_CALLS = 4


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system releases it if the process dies."""
    import fcntl

    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may have the file open too


@contextlib.contextmanager
def turn(folder: Path) -> Iterator[None]:
    with locked(folder / "device.lock"):
        faulthandler.dump_traceback_later(_LONGEST_TURN, exit=True)
        try:
            yield
            torch.cuda.synchronize()
        finally:
            faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def torch_compiled(
    model: nn.Module, x: Tensor, compilers: int, folder: Path | None
) -> Iterator[Callable[..., Any]]:
    """With freezing and CUDA graphs. Without a `folder`, the caller already has its turn."""
    time_alone = benchmarker.benchmark_gpu
    # Inductor tunes its kernels, and would choose worse ones on a busy GPU.
    time_in_turn = time_alone if folder is None else turn(folder)(time_alone)
    with torch._inductor.config.patch(freezing=True, compile_threads=compilers):
        peer = torch.compile(model, mode="reduce-overhead")
        with mock.patch.object(benchmarker, "benchmark_gpu", time_in_turn):
            peer(x)
        for _ in range(WARM_CALLS):
            peer(x)
        yield peer
