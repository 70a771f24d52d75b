"""fp16 and channels-last, beside torch.compile(mode="reduce-overhead") with freezing.
In INT8 the peer is our own fp16.

Many processes share the GPU, and whatever times something on it holds the device's lock. A compile
queues at a gate first, so that a race, which is short, waits for one compile at most.
"""

import contextlib
import copy
import faulthandler
import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor.runtime.benchmarking import benchmarker

import sparsify
from benchmarks.networks import measuring
from benchmarks.networks.building import build
from benchmarks.networks.cases import Case
from benchmarks.networks.measuring import OURS, Result, Settings
from sparsify.calibration import programs
from sparsify.calibration.measuring import Measurer
from sparsify.errors import one_line
from sparsify.support import private

PEER, IN_FP16 = "torch.compile", f"{OURS} in fp16"
_LONGEST_TURN = 300  # seconds, after which a process is ended so that the others go on
_WARM_CALLS = 4
_ERRORS_OF_EAGER = 3  # a side may be this many times as far from fp32 as eager fp16 is


@contextlib.contextmanager
def locked(path: Path, is_shared: bool = False) -> Iterator[None]:
    """The system releases it if the process dies."""
    import fcntl

    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may have the file open too


def gate(settings: Settings, is_shared: bool = False) -> contextlib.AbstractContextManager[None]:
    return locked(settings.folder / "gate.lock", is_shared)


@contextlib.contextmanager
def _turn(settings: Settings) -> Iterator[None]:
    with locked(settings.folder / "device.lock"):
        faulthandler.dump_traceback_later(_LONGEST_TURN, exit=True)
        try:
            yield
            torch.cuda.synchronize()
        finally:
            faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def _compiling(settings: Settings) -> Iterator[None]:
    """Alone, a compile holds the device throughout. Beside others, only while it times."""
    if not settings.together:
        with _turn(settings):
            yield
        return
    with (
        mock.patch.object(Measurer, "_measure", _turn(settings)(Measurer._measure)),
        mock.patch.object(programs, "_race", _turn(settings)(programs._race)),
    ):
        yield


@torch.no_grad()
def prepare_peer(case: Case, settings: Settings, result: Result) -> None:
    """Fills Inductor's caches."""
    model, x = build(case)
    model(x)
    with _peer(model, x, case, settings, settings.threads):
        torch.cuda.synchronize()


@torch.no_grad()
def measure(case: Case, settings: Settings, result: Result) -> None:
    measuring.use_caches(
        (settings.folder if settings.together else settings.folder_of(case)) / OURS
    )
    model, x = build(case)
    source = _reserved()
    with measuring.noting_warnings(result), contextlib.ExitStack() as stack:
        with gate(settings, settings.together), _compiling(settings):
            fast = measuring.compile_ours(model, x, case, settings, result)
            result.peak = _peak_running(fast, x)
            expected = _in_fp32(model, x)
            result.allowed_error += _ERRORS_OF_EAGER * measuring.error_of(model(x), expected)
        # The peer's peak is what it adds to the source. It may reuse gaps in what we hold.
        private.clear_cublas_workspaces()
        ours = _reserved() - source
        sides: dict[str, Callable[[], Any]] = {}
        name = IN_FP16 if case.is_int8 else PEER
        try:
            if case.is_int8:
                with gate(settings, settings.together), _compiling(settings):
                    peer = sparsify.compile(model, x, progress=False)
            else:
                peer = stack.enter_context(_peer(model, x, case, settings, 1))
            sides[name] = lambda: peer(x)
            result.other_peak = _peak_running(peer, x) - ours
        except Exception as error:
            result.notes.append(f"{name} is left out: {one_line(error)}")
        if counters["inductor"]["cudagraph_skips"]:
            result.notes.append(f"{PEER} runs some of it without a CUDA graph")
        with _turn(settings):
            measuring.race({**sides, OURS: lambda: fast(x)}, expected, "cuda", result)
            if settings.profiles:
                result.profile += measuring.profile(lambda: fast(x))
    if case.is_int8:
        result.notes.append(f"{case.batch_size / result.microseconds[OURS] * 1e6:,.0f} images/s")


@contextlib.contextmanager
def _peer(
    model: nn.Module, x: Tensor, case: Case, settings: Settings, compilers: int
) -> Iterator[Callable[..., Any]]:
    """`model` must have run once, so that it has built what it caches for this shape."""
    measuring.use_caches(settings.folder_of(case) / PEER)
    time_alone = benchmarker.benchmark_gpu

    def time_in_turn(*args: Any, **kwargs: Any) -> Any:
        """Inductor tunes its kernels, and would choose worse ones on a busy GPU."""
        with _turn(settings):
            return time_alone(*args, **kwargs)

    with torch._inductor.config.patch(freezing=True, compile_threads=compilers):
        peer = torch.compile(model, mode="reduce-overhead")
        with mock.patch.object(benchmarker, "benchmark_gpu", time_in_turn):
            peer(x)
        for _ in range(_WARM_CALLS):
            peer(x)
        yield peer


def _in_fp32(model: nn.Module, x: Tensor) -> list[Tensor]:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return measuring.outputs_of(copy.deepcopy(model).float()(x.float()))


def _reserved() -> float:
    """In MiB, once all that is unused has been given back."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


def _peak_running(model: Callable[..., Any], x: Tensor) -> float:
    """Reserved memory, because a CUDA graph's pool does not count as allocated during replay."""
    for _ in range(_WARM_CALLS):
        model(x)
    _reserved()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(_WARM_CALLS):
        model(x)
    return torch.cuda.max_memory_reserved() / 2**20
