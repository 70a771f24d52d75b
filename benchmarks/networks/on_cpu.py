"""Beside ONNX Runtime and OpenVINO on the same weights with as many threads.

In INT8, both run one dense file that ONNX Runtime quantised on the same data.
"""

import contextlib
import gc
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.exporting import quantised, to_onnx
from benchmarks.networks import measuring
from benchmarks.networks.building import build, calibration_data
from benchmarks.networks.cases import Case
from benchmarks.networks.measuring import OURS, Result, Settings
from sparsify.errors import one_line
from sparsify.support.spilling import return_freed_memory

_ERROR_OF_ZEROS = 1.0  # the peers state no tolerance, and without VNNI their sums may saturate


@torch.no_grad()
def measure(case: Case, settings: Settings, result: Result) -> None:
    folder = settings.folder_of(case)
    measuring.use_caches(folder)
    model, x = build(case)
    result.other_peak = _peak_running(model, x)
    expected = measuring.outputs_of(model(x))
    with measuring.noting_warnings(result):
        fast = measuring.compile_ours(model, x, case, settings, result)
        del model
        result.peak = _peak_running(fast, x)

        folder.mkdir(exist_ok=True)
        path = _peers_file(case, folder)
        sides: dict[str, Callable[[], Any]] = {}
        for name, load in (("ONNX Runtime", _onnx_runtime), ("OpenVINO", _openvino)):
            if case.is_int8:
                result.allowed_in_8_bits[name] = _ERROR_OF_ZEROS
            try:
                sides[name] = load(path, x.numpy(), settings.threads)
            except Exception as error:
                result.notes.append(f"{name} is left out: {one_line(error)}")
        measuring.race({**sides, OURS: lambda: fast(x)}, expected, "cpu", result)
    if settings.profiles:
        result.profile += measuring.slowest_steps(fast)


@torch.no_grad()
def compile_again(case: Case, settings: Settings, result: Result) -> None:
    measuring.use_caches(settings.folder_of(case))
    measuring.compile_ours(*build(case), case, settings, result)


def _peers_file(case: Case, folder: Path) -> Path:
    model, x = build(case)
    path = to_onnx(model, x, folder / "model.onnx")
    if not case.is_int8:
        return path
    samples = torch.cat(calibration_data(x))
    whole = samples[torch.arange(math.ceil(len(samples) / len(x)) * len(x)) % len(samples)]
    return quantised(path, whole.split(len(x)))


def _onnx_runtime(path: Path, x: np.ndarray, threads: int) -> Callable[[], Any]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin while it runs, as they do by default, but not through the others' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)


def _openvino(path: Path, x: np.ndarray, threads: int) -> Callable[[], Any]:
    import openvino

    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # or it picks bf16
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than the others
    }
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True).to_tuple()


def _peak_running(model: Callable[..., Any], x: torch.Tensor) -> float | None:
    """The most that the whole process holds while the model runs. Only Linux tells."""
    gc.collect()
    return_freed_memory()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        for _ in range(3):
            model(x)
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) / 1024
    return None
