"""ResNet-50 as it is deployed, each way beside the compiled model."""

import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import sparsify
from benchmarks.models import pruned_resnet50
from benchmarks.timing import in_new_process, print_table, wall_times
from sparsify.backend import backend


def main(masks: Path | None, batch_sizes: list[int], device: str) -> None:
    columns = []
    for batch in batch_sizes:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(in_new_process(measure, masks, batch, device, folder))
        print(f"batch {batch}: {columns[-1]}", file=sys.stderr)
    print_table(
        ["", *(f"Batch {batch}" for batch in batch_sizes)],
        [[name, *(column[name] for column in columns)] for name in columns[0]],
    )


@torch.no_grad()
def measure(masks: Path | None, batch: int, device: str, folder: str) -> dict[str, str]:
    """`folder` is empty, and takes every cache."""
    os.environ.update(XDG_CACHE_HOME=folder, TRITON_CACHE_DIR=f"{folder}/triton")
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    form = {"device": device, "dtype": torch.float32}
    if device == "cuda":
        form |= {"dtype": torch.float16, "memory_format": torch.channels_last}
    model, x = pruned_resnet50(masks).to(**form), torch.randn(batch, 3, 224, 224).to(**form)
    calls = max(5, int(100 / batch**0.5)) if device == "cuda" else max(1, 4 // batch)

    def cell(baseline: float, own: float) -> str:
        return f"{own:,.0f} against {baseline:,.0f} us: **{baseline / own:.2f}**"

    def beside_compiled(other: Callable[..., torch.Tensor]) -> str:
        for _ in range(4):
            torch.testing.assert_close(other(x), fast(x), atol=2e-2, rtol=2e-2)
        return cell(*wall_times([lambda: fast(x), lambda: other(x)], calls))

    start = time.perf_counter()
    fast = sparsify.compile(model, x)
    row = {"Cold compile": f"{time.perf_counter() - start:.0f} s"}
    sparsify.export(fast, f"{folder}/model.pt2")
    row["The `.pt2`"] = beside_compiled(torch.export.load(f"{folder}/model.pt2").module())
    row["The `torch.compile` backend"] = beside_compiled(torch.compile(model, backend=backend))

    # Each side has its own loaded model, so that the worker is the first to see the batch.
    sparsify.save(fast, f"{folder}/model")
    ours, workers = (sparsify.load(f"{folder}/model") for _ in range(2))
    other = torch.randn(max(2, batch * 5 // 8), 3, 224, 224).to(**form)
    (in_main,) = wall_times([lambda: ours(other)], calls)
    with ThreadPoolExecutor(1) as worker:
        (in_worker,) = worker.submit(wall_times, [lambda: workers(other)], calls).result()
    row["A worker thread at another batch"] = f"batch {len(other)}: {cell(in_main, in_worker)}"
    return row
