"""What is measured alike on every device."""

import collections
import contextlib
import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import sparsify
from benchmarks.networks.building import calibration_data
from benchmarks.networks.cases import Case
from benchmarks.timing import wall_times
from sparsify.reporting import breakdown

OURS = "sparsify"
_BURST_MICROSECONDS = {"cuda": 20_000, "cpu": 100_000}
_LONG_MICROSECONDS = 300_000
_PROFILED_CALLS = 5
_PROFILED_KERNELS = 15


@dataclass(frozen=True)
class Settings:
    folder: Path  # empty; it takes the caches and the locks
    threads: int
    profiles: bool = False
    reports: Path | None = None

    def folder_of(self, case: Case) -> Path:
        return self.folder / f"{case.network}-{case.batch_size}-{case.zeros}".replace("/", "-")


@dataclass
class Result:
    """Times and errors are by side: `OURS`, or a peer's name."""

    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    allowed_error: float = 1e-3
    allowed_in_8_bits: dict[str, float] = field(default_factory=dict)
    compile_seconds: float | None = None
    cached_seconds: float | None = None  # for the same compile in a new process
    peak: float | None = None  # MiB
    other_peak: float | None = None  # the peer's on a GPU, and eager's on a CPU
    source_ran: bool = False
    python_parts: int = 0
    notes: list[str] = field(default_factory=list)
    profile: list[str] = field(default_factory=list)


def use_caches(folder: Path) -> None:
    os.environ.update(
        XDG_CACHE_HOME=str(folder),
        TRITON_CACHE_DIR=str(folder / "triton"),
        TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"),
    )


@contextlib.contextmanager
def noting_warnings(result: Result) -> Iterator[None]:
    """A warning is how a fault shows, and a call that fell back on the source."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sparsify.SparsifyWarning)
        yield
    own = [str(w.message) for w in caught if w.category is sparsify.SparsifyWarning]
    result.source_ran |= any("this call ran" in message for message in own)
    result.notes += dict.fromkeys(own)


def compile_ours(
    model: nn.Module, x: Tensor, case: Case, settings: Settings, result: Result
) -> nn.Module:
    options = {"dtype": torch.int8, "data": calibration_data(x)} if case.is_int8 else {}
    with _stages(result) if settings.profiles else contextlib.nullcontext():
        start = time.perf_counter()
        fast = sparsify.compile(model, x, progress=False, **options)
        result.compile_seconds = time.perf_counter() - start
    report = sparsify.report(fast)
    causes = [entry.note for entry in report.model_times if entry.note]
    result.source_ran, result.python_parts = bool(causes), len(report.python_parts)
    result.notes += causes
    result.notes += [f"{p.name or 'the root'} stays Python: {p.cause}" for p in report.python_parts]
    if case.is_int8:
        result.allowed_in_8_bits[OURS] = report.quantisation.tolerance
        count = sum(layer.precision == "int8" for layer in report.layers)
        result.notes.append(f"{count} of {len(report.layers)} layers have 8 bits")
    if settings.reports is not None:
        report.save(settings.reports / f"{settings.folder_of(case).name}.json")
    return fast


@contextlib.contextmanager
def _stages(result: Result) -> Iterator[None]:
    messages: list[str] = []
    logger, handler = logging.getLogger("sparsify"), logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    result.profile.append("; ".join(message for message in messages if " took " in message))


def outputs_of(result: Any) -> list[Tensor]:
    """Copies, since a peer's next call overwrites its results."""
    arrays = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor | np.ndarray)]
    return [torch.as_tensor(array).to("cpu", torch.float32, copy=True) for array in arrays]


def error_of(result: Any, expected: list[Tensor]) -> float:
    """The relative RMS error of the worst output."""
    actual = outputs_of(result)
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return math.inf
    pairs = zip(actual, expected, strict=True)
    errors = [float((a - e).norm() / e.norm().clamp_min(1e-30)) for a, e in pairs]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def race(
    sides: dict[str, Callable[[], Any]], expected: list[Tensor], device: str, result: Result
) -> None:
    slowest = max(wall_times(list(sides.values()), calls=1, rounds=1))
    calls = max(5 if device == "cuda" else 1, int(_BURST_MICROSECONDS[device] / slowest))
    times = wall_times(list(sides.values()), calls, 7 if slowest > _LONG_MICROSECONDS else 15)
    result.microseconds = dict(zip(sides, times, strict=True))
    # Last, so that what is checked is the path that was timed.
    result.errors = {name: error_of(side(), expected) for name, side in sides.items()}


def profile(run: Callable[[], Any]) -> list[str]:
    """The GPU's kernels that take longest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_CALLS):
            run()
        torch.cuda.synchronize()
    times: collections.Counter[str] = collections.Counter()
    counts: collections.Counter[str] = collections.Counter()
    for event in profiler.events():
        if event.device_type.name == "CUDA":
            times[event.name] += event.time_range.elapsed_us() / _PROFILED_CALLS
            counts[event.name] += 1 / _PROFILED_CALLS
    rows = [(times.total(), counts.total(), "in all")]
    rows += [(own, counts[name], name) for name, own in times.most_common(_PROFILED_KERNELS)]
    return [f"{own:9,.0f} us {count:4.0f}x  {_shortened(name)}" for own, count, name in rows]


def slowest_steps(fast: nn.Module) -> list[str]:
    """From the report, since torch's profiler cannot see into the CPU's engine."""
    steps = sparsify.report(fast).steps
    rows = [*breakdown.totals(steps), *breakdown.slowest(steps, _PROFILED_KERNELS)]
    return [
        f"{row.microseconds:9,.0f} us {row.share:6.1%}  {row.name} {row.detail}" for row in rows
    ]


def _shortened(kernel: str) -> str:
    for noise in ("void ", "at::native::", "(anonymous namespace)::", "at::", "c10::"):
        kernel = kernel.replace(noise, "")
    return kernel[:110]
