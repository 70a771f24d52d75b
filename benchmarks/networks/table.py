"""Runs each row in a process of its own, and prints it as soon as it is done."""

import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, as_completed
from dataclasses import replace

import torch

from benchmarks.networks import on_cpu, on_gpu
from benchmarks.networks.cases import Case
from benchmarks.networks.measuring import OURS, Result, Settings
from benchmarks.timing import in_new_process, print_header, print_row
from sparsify.errors import one_line

# One compiles, one loads its peer or races, and the others get ready.
_ROWS_AT_ONCE = 4
_LEAST_COMPILERS = 3  # for each peer

Step = Callable[[Case, Settings, Result], None]


def main(cases: Sequence[Case], settings: Settings) -> bool:
    """Whether every row was measured, and every side's result was right."""
    # Without these, OpenVINO and ultralytics send telemetry.
    os.environ.update(CI="true", YOLO_OFFLINE="true", YOLO_CONFIG_DIR=str(settings.folder))
    is_gpu = cases[0].device == "cuda"
    unit = "us" if is_gpu else "ms"
    header = [
        *("Network", "Batch", "Zeros"),
        f"{' / '.join(_peers(cases[0]))}, {unit}",
        *(
            f"{OURS}{' in INT8' if cases[0].is_int8 else ''}, {unit}",
            "Speed-up",
            "Target",
            "RMS error, ours / peer's",
        ),
        "Compile, cold / cached, s",
        f"Peak memory, ours / {'peer' if is_gpu else 'eager'}'s, MiB",
        "Runs as",
    ]
    print_header(header)
    is_sound = True
    for case, result in (_on_gpu if is_gpu else _on_cpu)(cases, settings):
        print_row(_cells(case, result))
        for line in (*result.notes, *result.profile):
            print(f"    {line}", file=sys.stderr, flush=True)
        is_sound &= len(result.errors) > 1 and all(_is_right(result, s) for s in result.errors)
    print()
    return is_sound


def _peers(case: Case) -> list[str]:
    if case.device == "cpu":
        return ["ONNX Runtime", "OpenVINO"]
    return [on_gpu.IN_FP16 if case.is_int8 else on_gpu.PEER]


def _on_cpu(cases: Sequence[Case], settings: Settings) -> Iterator[tuple[Case, Result]]:
    return ((case, _row(case, settings)) for case in cases)


def _on_gpu(cases: Sequence[Case], settings: Settings) -> Iterator[tuple[Case, Result]]:
    start, cores = time.perf_counter(), os.cpu_count() or 1
    at_once = min(len(cases), max(1, cores * 3 // 4))
    of_peers = replace(settings, threads=max(_LEAST_COMPILERS, cores // at_once))
    of_rows = replace(settings, threads=max(1, cores // _ROWS_AT_ONCE))
    rows = ThreadPoolExecutor(_ROWS_AT_ONCE)
    try:
        # The first rows build their models meanwhile, and then wait.
        with on_gpu.gate(settings), ThreadPoolExecutor(at_once) as pool:
            for case in (case for case in cases if not case.is_int8):
                pool.submit(_apart, on_gpu.prepare_peer, case, of_peers)
            running = {rows.submit(_row, case, of_rows): case for case in cases}
        print(f"    The peers took {time.perf_counter() - start:.0f} s", file=sys.stderr)
        for done in as_completed(running):
            yield running[done], done.result()
    finally:
        rows.shutdown(cancel_futures=True)


def _row(case: Case, settings: Settings) -> Result:
    steps = on_gpu if case.device == "cuda" else on_cpu
    result = _apart(steps.measure, case, settings)
    if result.errors:
        again = _apart(steps.compile_again, case, replace(settings, profiles=False, reports=None))
        result.cached_seconds = again.compile_seconds
    return result


def _apart(step: Step, case: Case, settings: Settings) -> Result:
    try:
        return in_new_process(_attempt, step, case, settings)
    except BrokenExecutor:
        return Result(notes=["failed: its process died"])


def _attempt(step: Step, case: Case, settings: Settings) -> Result:
    """Keeps whatever was measured before a failure."""
    os.dup2(2, 1)  # libraries print
    torch.set_num_threads(settings.threads)
    result = Result()
    try:
        step(case, settings, result)
    except Exception as error:
        traceback.print_exc(limit=-6)
        result.notes.append(f"failed: {one_line(error)}")
    return result


def _is_right(result: Result, side: str) -> bool:
    allowed = result.allowed_in_8_bits.get(side, result.allowed_error)
    return result.errors.get(side, math.inf) <= allowed < math.inf


def _cells(case: Case, result: Result) -> list[str]:
    def duration(side: str) -> str:
        if (time := result.microseconds.get(side)) is None:
            return "-"
        return f"{time:,.0f}" if case.device == "cuda" else f"{time / 1e3:,.1f}"

    def error(side: str | None) -> str:
        if side not in result.errors:
            return "-"
        return f"{result.errors[side]:.1e}" + ("" if _is_right(result, side) else " **wrong**")

    times = result.microseconds
    fastest = min(times.keys() - {OURS}, key=times.__getitem__, default=None)
    ratios = {side: time / times[OURS] for side, time in times.items()}
    target = "-"
    if case.target is not None:
        wanted, rival = case.target
        target = f"{wanted:g}x" + (f" over {rival}" if rival else "")
        if (reached := ratios.get(rival or fastest)) is not None:
            target += ", met" if reached >= wanted else ", missed"
    return [
        *(case.network, str(case.batch_size), f"{case.zeros}%"),
        *(" / ".join(map(duration, _peers(case))), duration(OURS)),
        "-" if fastest is None else f"**{ratios[fastest]:.2f}x**",
        target,
        f"{error(OURS)} / {error(fastest)}",
        f"{_rounded(result.compile_seconds)} / {_rounded(result.cached_seconds, 1)}",
        f"{_rounded(result.peak)} / {_rounded(result.other_peak)}",
        _how_it_runs(result),
    ]


def _rounded(value: float | None, digits: int = 0) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def _how_it_runs(result: Result) -> str:
    if not result.errors:
        return "**failed**"
    if result.source_ran:
        return "**the source model**"
    count = result.python_parts
    return f"graphs and {count} Python part{'s' if count > 1 else ''}" if count else "one graph"
