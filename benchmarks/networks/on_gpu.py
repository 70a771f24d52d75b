"""fp16 and channels-last, beside torch.compile(mode="reduce-overhead") with freezing.
In INT8 the peer is our own fp16.

A compile queues at a gate before its turn, so that a race waits for one compile at most.
"""

import contextlib
import copy
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

import sparsify
from benchmarks.networks import measuring
from benchmarks.networks.building import build
from benchmarks.networks.cases import Case
from benchmarks.networks.measuring import OURS, Result, Settings
from benchmarks.sharing import WARM_CALLS, locked, torch_compiled, turn
from sparsify.errors import one_line
from sparsify.support import private

PEER, IN_FP16 = "torch.compile", f"{OURS} in fp16"
_ERRORS_OF_EAGER = 3  # a side may be this many times as far from fp32 as eager fp16 is


def gate(settings: Settings) -> contextlib.AbstractContextManager[None]:
    return locked(settings.folder / "gate.lock")


@torch.no_grad()
def prepare_peer(case: Case, settings: Settings, result: Result) -> None:
    """Fills Inductor's caches."""
    model, x = build(case)
    model(x)
    with _peer(model, x, case, settings, settings.threads):
        torch.cuda.synchronize()


@torch.no_grad()
def measure(case: Case, settings: Settings, result: Result) -> None:
    measuring.use_caches(settings.folder_of(case) / OURS)
    model, x = build(case)
    source = _reserved()
    with measuring.noting_warnings(result), contextlib.ExitStack() as stack:
        with gate(settings), turn(settings.folder):
            fast = measuring.compile_ours(model, x, case, settings, result)
            result.peak = _peak_running(fast, x)
            if settings.profiles:
                result.profile.append(_memory_at_rest(source))
            expected = _in_fp32(model, x)
            result.allowed_error += _ERRORS_OF_EAGER * measuring.error_of(model(x), expected)
        # The peer's peak is what it adds to the source. It may reuse gaps in what we hold.
        private.clear_cublas_workspaces()
        ours = _reserved() - source
        sides: dict[str, Callable[[], Any]] = {}
        name = IN_FP16 if case.is_int8 else PEER
        try:
            if case.is_int8:
                with gate(settings), turn(settings.folder):
                    peer = sparsify.compile(model, x, progress=False)
            else:
                peer = stack.enter_context(_peer(model, x, case, settings, 1))
            sides[name] = lambda: peer(x)
            result.other_peak = _peak_running(peer, x) - ours
        except Exception as error:
            result.notes.append(f"{name} is left out: {one_line(error)}")
        if counters["inductor"]["cudagraph_skips"]:
            result.notes.append(f"{PEER} runs some of it without a CUDA graph")
        with turn(settings.folder):
            measuring.race({**sides, OURS: lambda: fast(x)}, expected, "cuda", result)
            if settings.profiles:
                result.profile += measuring.profile(lambda: fast(x))
    if case.is_int8:
        result.notes.append(f"{case.batch_size / result.microseconds[OURS] * 1e6:,.0f} images/s")


@torch.no_grad()
def compile_again(case: Case, settings: Settings, result: Result) -> None:
    measuring.use_caches(settings.folder_of(case) / OURS)
    model, x = build(case)
    with gate(settings), turn(settings.folder):
        measuring.compile_ours(model, x, case, settings, result)


def _peer(
    model: nn.Module, x: Tensor, case: Case, settings: Settings, compilers: int
) -> contextlib.AbstractContextManager[Callable[..., Any]]:
    """`model` must have run once, so that it has built what it caches for this shape."""
    measuring.use_caches(settings.folder_of(case) / PEER)
    return torch_compiled(model, x, compilers, settings.folder)


def _in_fp32(model: nn.Module, x: Tensor) -> list[Tensor]:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return measuring.outputs_of(copy.deepcopy(model).float()(x.float()))


def _reserved() -> float:
    """In MiB, once all that is unused has been given back."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


def _memory_at_rest(source: float) -> str:
    """The rest of the peak is results, and whatever runs outside a CUDA graph."""
    ours = _reserved() - source
    segments = private.memory_snapshot()["segments"]
    pools = [s["total_size"] >> 20 for s in segments if s["segment_pool_id"] != (0, 0)]
    return (
        f"MiB between calls: {source:.0f} for the source and input, {ours - sum(pools):.0f} for "
        f"our weights, and graphs' segments of {sorted(pools, reverse=True)}"
    )


def _peak_running(model: Callable[..., Any], x: Tensor) -> float:
    """Reserved memory, because a CUDA graph's pool does not count as allocated during replay."""
    for _ in range(WARM_CALLS):
        model(x)
    _reserved()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_CALLS):
        model(x)
    return torch.cuda.max_memory_reserved() / 2**20
