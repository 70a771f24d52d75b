"""Small workloads and fp32, beside torch.compile with freezing and CUDA graphs."""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.config
from torch import nn

import sparsify
from benchmarks.models import pruned_resnet50
from benchmarks.timing import in_new_process, print_table, wall_times
from examples import matrix_products, threshold_pool, wide_filters

_BURST_MICROSECONDS = 20_000
_SOURCE_RAN = ", by the source model"


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    precision: str = "fp16"  # or "fp32", with torch's default flags, or "autocast"
    channels_last: bool = True


WORKLOADS = [
    # Its `view` needs NCHW.
    *(
        Case(
            "Threshold and pool", threshold_pool.ThresholdPool, threshold_pool.INPUT_SHAPE, p, False
        )
        for p in ("fp32", "fp16", "autocast")
    ),
    *(
        Case("Two 5x5 convolutions", wide_filters.wide_filters, (n, *wide_filters.IMAGE_SHAPE), p)
        for n in (32, 4096)
        for p in ("fp32", "fp16")
    ),
    *(
        Case(
            "Two products", matrix_products.MatrixProducts, (4096, matrix_products.WIDTH), p, False
        )
        for p in ("fp32", "fp16")
    ),
    Case("ResNet-50", functools.partial(pruned_resnet50, None, 0), (32, 3, 224, 224), "fp32"),
]


def main(cases: Sequence[Case] = WORKLOADS) -> None:
    results = []
    for case in cases:
        results.append(in_new_process(measure, case))
        print(f"{case.name}, {case.shape}, {case.precision}: {results[-1]}", file=sys.stderr)
    print_results(cases, results)


def print_results(cases: Sequence[Case], results: Sequence[dict[str, Any]]) -> None:
    print_table(
        [
            "Model",
            "Batch",
            "Precision",
            "torch.compile, us",
            "sparsify, us",
            "Floor, us",
            "Speed-up",
        ],
        [
            [
                *(case.name, str(case.shape[0]), case.precision),
                *(f"{result[column]:,.0f}" for column in ("peer", "ours", "floor")),
                f"{result['peer'] / result['ours']:.2f}x" + _SOURCE_RAN * result["source_ran"],
            ]
            for case, result in zip(cases, results, strict=True)
        ],
    )
    mean = statistics.geometric_mean(result["peer"] / result["ours"] for result in results)
    print(f"Geometric mean: {mean:.2f}x\n")


def prepare(case: Case) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    dtype = torch.float16 if case.precision == "fp16" else torch.float32
    model, x = (
        case.make().to("cuda", dtype).eval(),
        torch.randn(case.shape, device="cuda").to(dtype),
    )
    if case.channels_last:
        model, x = (value.to(memory_format=torch.channels_last) for value in (model, x))
    return model, x


@torch.no_grad()
def measure(case: Case) -> dict[str, Any]:
    model, x = prepare(case)
    autocast = torch.autocast("cuda", enabled=case.precision == "autocast")
    with autocast, torch._inductor.config.patch(freezing=True):
        ours, peer = sparsify.compile(model, x), torch.compile(model, mode="reduce-overhead")
        return race(ours, peer, x)


def race(ours: Any, peer: Any, x: torch.Tensor) -> dict[str, Any]:
    for _ in range(4):
        peer(x)
    torch.cuda.synchronize()
    start = time.perf_counter()
    expected = peer(x)[:4].float().cpu()
    calls = max(1, int(_BURST_MICROSECONDS / ((time.perf_counter() - start) * 1e6)))
    peer_time, our_time = wall_times([lambda: peer(x), lambda: ours(x)], calls)
    report = sparsify.report(ours)
    return {
        "peer": peer_time,
        "ours": our_time,
        "floor": sum(layer.floor_microseconds or 0 for layer in report.layers),
        "source_ran": any(entry.note for entry in report.model_times),
        "difference": float((ours(x)[:4].float().cpu() - expected).norm() / expected.norm()),
    }
