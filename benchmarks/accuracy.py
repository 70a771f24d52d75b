"""How near a trained model stays to itself when it is pruned from a few images."""

import copy
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sparsify
from benchmarks.timing import print_row, wall_times
from sparsify.cli.images import Images, image_files, timm_preprocessing

METHODS: dict[str, dict[str, Any]] = {
    "2:4": {"amount": 0.5, "pattern": "2:4"},
    "unstructured": {"amount": 0.7},
    "speedup": {"speedup": 1.5},
}
_BISECTIONS = 5


class Result(NamedTuple):
    divergence: float
    agreement: float
    zeros: float
    speedup: float | None
    seconds: float
    cpu_seconds: float


@torch.no_grad()
def main(folder: Path, names: Sequence[str], methods: Sequence[str], device: str) -> None:
    files = image_files(folder)
    header = ["Model", "Pruning", "KL", "Each half", "Same class", "Zeros", "Speed-up"]
    print_row(header := [*header, "Seconds", "CPU seconds"])
    print_row(["---"] * len(header))
    for name in names:
        trial = _Trial(name, [files[::2], files[1::2]], device)
        for method in methods:
            results = [trial.run(half, **METHODS[method]) for half in (0, 1)]
            if method != "speedup":
                _print(name, f"{METHODS[method]['amount']:.0%} {method}", results)
                continue
            _print(name, f"`speedup={METHODS[method]['speedup']}`", results)
            amount = trial.amount_for(statistics.mean(r.speedup or 1 for r in results))
            results = [trial.run(half, is_timed=True, amount=amount) for half in (0, 1)]
            _print(name, f"{amount:.0%}, for the same speed", results)
    print(flush=True)


class _Trial:
    """Calibrates on crops of one half of the images, and judges on the other."""

    def __init__(self, name: str, halves: list[list[Path]], device: str) -> None:
        import timm

        self.dense = timm.create_model(name, pretrained=True).to(device).eval()
        self.halves, self.device = halves, device
        self.preprocessing = timm_preprocessing(self.dense)
        self.skip = [self.dense.pretrained_cfg[key] for key in ("first_conv", "classifier")]
        self.expected = [self._predictions(self.dense, half) for half in (0, 1)]
        image = next(iter(Images(halves[0][:1], self.preprocessing))).to(device)
        self.example = image.repeat(32, 1, 1, 1) if device == "cuda" else image
        self.dtype = torch.float16 if device == "cuda" else None
        self._baseline: nn.Module | None = None

    def run(self, half: int, is_timed: bool = False, **options: Any) -> Result:
        if "speedup" in options:
            options |= {"example_input": self.example, "dtype": self.dtype}
        data = Images.for_calibration(self.halves[half], self.preprocessing)
        start, cpu_start = time.perf_counter(), time.process_time()
        model = sparsify.prune(copy.deepcopy(self.dense), data=data, skip=self.skip, **options)
        seconds = time.perf_counter() - start, time.process_time() - cpu_start
        ours, theirs = self._predictions(model, 1 - half), self.expected[1 - half]
        masks = [mask for name, mask in model.named_buffers() if name.endswith("_mask")]
        weights = sum(p.numel() for p in self.dense.parameters() if p.dim() > 1)
        is_timed |= "speedup" in options or self.device == "cuda"
        return Result(
            float((theirs.exp() * (theirs - ours)).sum(1).mean()),
            float((ours.argmax(1) == theirs.argmax(1)).float().mean()),
            sum(int((mask == 0).sum()) for mask in masks) / weights,
            self._speedup(model) if is_timed else None,
            *seconds,
        )

    def amount_for(self, speedup: float) -> float:
        low, high = 0.66, 0.98
        for _ in range(_BISECTIONS):
            middle = round((low + high) / 2, 3)
            model = sparsify.prune(copy.deepcopy(self.dense), middle, skip=self.skip)
            low, high = (middle, high) if self._speedup(model) < speedup else (low, middle)
        return high

    def _predictions(self, model: nn.Module, half: int) -> Tensor:
        images = Images(self.halves[half], self.preprocessing)
        return torch.cat([model(x.to(self.device)).log_softmax(1) for x in images])

    def _speedup(self, model: nn.Module) -> float:
        self._baseline = self._baseline or sparsify.compile(
            self.dense, self.example, dtype=self.dtype
        )
        sides = self._baseline, sparsify.compile(model, self.example, dtype=self.dtype)
        before, after = wall_times([lambda side=side: side(self.example) for side in sides], 4)
        return before / after


def _print(name: str, title: str, results: list[Result]) -> None:
    divergences, agreements, zeros, speedups, seconds, cpu_seconds = zip(*results, strict=True)
    mean = statistics.mean
    print_row(
        [
            *(name, title, f"{mean(divergences):.3f}", ", ".join(f"{d:.3f}" for d in divergences)),
            *(f"{mean(agreements):.0%}", f"{mean(zeros):.0%}"),
            "" if None in speedups else f"{mean(speedups):.2f}x",
            *(f"{max(seconds):.0f}", f"{max(cpu_seconds):.0f}"),
        ]
    )
