"""ResNet-50 in fp16, beside torch.compile(mode="reduce-overhead") with freezing.

Each batch size takes three new processes: one compiles with empty caches, one compiles from those
caches and then races the peer, and one has the peer alone, which would otherwise reuse our memory.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config

import sparsify
from benchmarks.models import pruned_resnet50
from benchmarks.timing import in_new_process, print_table, wall_times


def main(masks: Path | None, batch_sizes: list[int], sparsity: float = 0.9) -> None:
    columns: list[dict[str, Any]] = []
    for batch in batch_sizes:
        with tempfile.TemporaryDirectory() as caches:
            columns.append({})
            for step in ("cold", "race", "peer"):
                columns[-1] |= in_new_process(_measure, step, batch, masks, sparsity, caches)
        print(f"batch {batch}: {columns[-1]}", file=sys.stderr)
    cells: dict[str, Callable[[dict[str, Any]], str]] = {
        "Eager, us": lambda c: f"{c['eager']:,.0f}",
        "torch.compile, us": lambda c: f"{c['peer']:,.0f}",
        "sparsify, us": lambda c: f"{c['ours']:,.0f}",
        "Speed-up over torch.compile": lambda c: f"{c['peer'] / c['ours']:.2f}x",
        "Layers by kernel": lambda c: ", ".join(f"{n} {k}" for k, n in c["kernels"].items()),
        "Compile, cold / cached, s": lambda c: f"{c['cold']:.0f} / {c['cached']:.1f}",
        "Peak memory, ours / peer's, MiB": lambda c: f"{c['our_peak']:.0f} / {c['peer_peak']:.0f}",
        "RMS error from fp32, ours / peer's": lambda c: "{:.1e} / {:.1e}".format(*c["errors"]),
    }
    print_table(
        ["", *(f"Batch {batch}" for batch in batch_sizes)],
        [[name, *map(cell, columns)] for name, cell in cells.items()],
    )


@torch.no_grad()
def _measure(
    step: str, batch: int, masks: Path | None, sparsity: float, caches: str
) -> dict[str, Any]:
    os.environ.update(XDG_CACHE_HOME=caches, TRITON_CACHE_DIR=f"{caches}/triton")
    model = pruned_resnet50(masks, sparsity).to(
        "cuda", torch.float16, memory_format=torch.channels_last
    )
    x = torch.randn(batch, 3, 224, 224).to("cuda", torch.float16, memory_format=torch.channels_last)
    if step == "peer":
        with torch._inductor.config.patch(freezing=True):
            return {"peer_peak": _peak_running(torch.compile(model, mode="reduce-overhead"), x)}
    start = time.perf_counter()
    ours = sparsify.compile(model, x)
    seconds = time.perf_counter() - start
    if step == "cold":
        return {"cold": seconds}
    our_peak = _peak_running(ours, x)

    with torch._inductor.config.patch(freezing=True):
        peer = torch.compile(model, mode="reduce-overhead")
        for _ in range(4):
            peer(x)
        sides = [lambda: peer(x), lambda: ours(x)]
        peer_time, our_time = wall_times(sides, calls=max(5, int(100 / batch**0.5)))
        outputs = [ours(x)[:4].float().cpu(), peer(x)[:4].float().cpu()]
    (eager_time,) = wall_times([lambda: model(x)], calls=3, rounds=5)
    exact = model.cpu().float()(x[:4].float().cpu())
    kernels = [layer.kernel for layer in sparsify.report(ours).layers]
    return {
        "cached": seconds,
        "eager": eager_time,
        "peer": peer_time,
        "ours": our_time,
        "our_peak": our_peak,
        "kernels": {name: kernels.count(name) for name in sorted(set(kernels))},
        "errors": [float((out - exact).norm() / exact.norm()) for out in outputs],
    }


def _peak_running(model: Callable[..., Any], x: torch.Tensor) -> float:
    """Reserved memory, because a CUDA graph's pool does not count as allocated during replay."""
    for _ in range(4):
        model(x)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(4):
        model(x)
    return torch.cuda.max_memory_reserved() / 2**20
