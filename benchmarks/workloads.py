"""Small workloads, in fp32 too, beside torch.compile with freezing and CUDA graphs."""

import functools
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sparsify
from benchmarks.models import pruned_resnet50
from benchmarks.sharing import torch_compiled, turn
from benchmarks.timing import in_new_process, print_header, print_row, wall_times
from examples import matrix_products, threshold_pool, wide_filters

_BURST_MICROSECONDS = 20_000
_MOST_DIFFERENCE = 1e-2
_COMPILERS = 2  # for each peer


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    precision: str = "fp16"  # or "fp32", with torch's default flags, or "autocast"
    channels_last: bool = True

    def build(self) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        form = {"device": "cuda", "dtype": torch.half if self.precision == "fp16" else torch.float}
        if self.channels_last:
            form["memory_format"] = torch.channels_last
        return self.make().to(**form).eval(), torch.randn(self.shape, device="cuda").to(**form)

    def autocast(self) -> torch.autocast:
        return torch.autocast("cuda", enabled=self.precision == "autocast")


class Result(NamedTuple):
    peer: float  # microseconds
    ours: float
    floor: float
    difference: float  # relative, between the sides' results
    source_ran: bool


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


def main() -> bool:
    """Whether the sides agreed on every result."""
    header = ["Model", "Batch", "Precision", "torch.compile, us", "sparsify, us", "Floor, us"]
    print_header([*header, "Speed-up", "Difference"])
    results = []
    with tempfile.TemporaryDirectory() as folder:

        def apart(step: Callable[[Case, Path], Any], case: Case) -> Any:
            return in_new_process(step, case, Path(folder))

        with ThreadPoolExecutor(len(WORKLOADS)) as pool:
            # One that finds no memory beside the others is built in its turn.
            pool.map(functools.partial(apart, _prepare_peer), WORKLOADS)
        with ThreadPoolExecutor(3) as pool:  # the next ones start up meanwhile
            coming = pool.map(functools.partial(apart, _measure), WORKLOADS)
            for case, result in zip(WORKLOADS, coming, strict=True):
                print_row(_cells(case, result))
                results.append(result)
    mean = statistics.geometric_mean(result.peer / result.ours for result in results)
    print(f"\nGeometric mean: {mean:.2f}x\n")
    return all(result.difference <= _MOST_DIFFERENCE for result in results)


def _cells(case: Case, result: Result) -> list[str]:
    return [
        *(case.name, str(case.shape[0]), case.precision),
        *(f"{time:,.0f}" for time in (result.peer, result.ours, result.floor)),
        f"{result.peer / result.ours:.2f}x" + ", by the source model" * result.source_ran,
        f"{result.difference:.1e}",
    ]


@torch.no_grad()
def _prepare_peer(case: Case, folder: Path) -> None:
    """Fills Inductor's caches."""
    with case.autocast(), torch_compiled(*case.build(), _COMPILERS, folder):
        torch.cuda.synchronize()


@torch.no_grad()
def _measure(case: Case, folder: Path) -> Result:
    with turn(folder), case.autocast():
        result = _race(*case.build())
        # The largest cases leave no room for the next.
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return result


def _race(model: nn.Module, x: Tensor) -> Result:
    ours = sparsify.compile(model, x, progress=False)
    with torch_compiled(model, x, 1, None) as peer:
        torch.cuda.synchronize()
        start = time.perf_counter()
        expected = peer(x)[:4].float().cpu()
        calls = max(1, int(_BURST_MICROSECONDS / ((time.perf_counter() - start) * 1e6)))
        peer_time, our_time = wall_times([lambda: peer(x), lambda: ours(x)], calls)
    report = sparsify.report(ours)
    return Result(
        peer_time,
        our_time,
        sum(layer.floor_microseconds or 0 for layer in report.layers),
        float((ours(x)[:4].float().cpu() - expected).norm() / expected.norm()),
        any(entry.note for entry in report.model_times),
    )
