"""ResNet-50 in fp32 on the CPU, beside ONNX Runtime on the dense model with as many threads."""

import gc
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import sparsify
from benchmarks.models import pruned_resnet50
from benchmarks.timing import in_new_process, print_table, wall_times
from sparsify.support.spilling import return_freed_memory

PERCENTS = (0, 80, 90, 95)


@torch.no_grad()
def main(
    masks: dict[int, Path], batch_sizes: list[int], cache: str, percents: Sequence[int] = PERCENTS
) -> None:
    """`cache` is an empty folder."""
    rows = []
    for batch in batch_sizes:
        x = torch.randn(batch, 3, 224, 224)
        peer = _onnx_runtime(pruned_resnet50(None, 0), x)
        for percent in percents:
            model = pruned_resnet50(masks.get(percent), percent / 100)
            start = time.perf_counter()
            fast = sparsify.compile(model, x, cache=cache)
            seconds = time.perf_counter() - start
            torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-3)
            sides = [peer, lambda fast=fast, x=x: fast(x)]
            theirs, ours = wall_times(sides, max(1, 4 // batch), rounds=21 if batch == 1 else 7)
            peaks = [
                in_new_process(_peak, side, batch, masks.get(percent), percent, cache)
                for side in (True, False)
            ]
            rows.append(
                [
                    *(f"{percent}%", str(batch), f"{theirs / 1e3:.1f}", f"{ours / 1e3:.1f}"),
                    *(f"{theirs / ours:.2f}x", f"{seconds:.0f}", "{:.0f} / {:.0f}".format(*peaks)),
                ]
            )
    header = ["Zeros", "Batch", "ONNX Runtime, ms", "sparsify, ms", "Speed-up", "Cold compile, s"]
    print_table([*header, "Peak memory, ours / eager, MiB"], rows)


def _onnx_runtime(model: torch.nn.Module, x: torch.Tensor) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin while it runs, as they do by default, but not through our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), f"{folder}/model.onnx", verbose=False)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, feed)


@torch.no_grad()
def _peak(compiles: bool, batch: int, masks: Path | None, percent: int, cache: str) -> float:
    """The most that the whole process holds while the model runs. Linux only."""
    model, x = pruned_resnet50(masks, percent / 100), torch.randn(batch, 3, 224, 224)
    if compiles:
        model = sparsify.compile(model, x, cache=cache)
    gc.collect()
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(3):
        model(x)
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024
