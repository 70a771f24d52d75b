"""How near a trained model stays to itself when it is pruned from a few images."""

import copy
import functools
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sparsify
from benchmarks.timing import print_header, print_row, wall_times
from sparsify.cli.checkpoints import load_checkpoint
from sparsify.cli.images import Images, image_files, timm_preprocessing

METHODS: dict[str, dict[str, Any]] = {
    "2:4": {"amount": 0.5, "pattern": "2:4"},
    "unstructured": {},  # the caller gives its amount
    "speedup": {"speedup": 1.5},
    "2:4+int8": {"amount": 0.5, "pattern": "2:4", "is_int8": True},
}
_BISECTIONS = 4


class Result(NamedTuple):
    divergence: float
    agreement: float
    zeros: float
    speedup: float | None
    seconds: float
    cpu_seconds: float


@torch.no_grad()
def main(
    folder: Path,
    names: Sequence[str],
    methods: Sequence[str],
    device: str,
    weights: Path | None,
    amount: float,
    skip: Sequence[str],
) -> None:
    files = image_files(folder)
    header = ["Model", "Pruning", "KL", "Each half", "Same class", "Zeros", "Speed-up"]
    print_header([*header, "Seconds", "CPU seconds"])
    for name in names:
        trial = _Trial(name, [files[::2], files[1::2]], device, weights, skip)
        for method in methods:
            options = METHODS[method] or {"amount": amount}
            results = [trial.run(half, **options) for half in (0, 1)]
            if method != "speedup":
                _print(name, f"{options['amount']:.0%} {method}", results)
                continue
            _print(name, f"`speedup={options['speedup']}`", results)
            even = trial.amount_for(statistics.mean(r.speedup or 1 for r in results))
            results = [trial.run(half, is_timed=True, amount=even) for half in (0, 1)]
            _print(name, f"{even:.1%} unstructured, for the same speed", results)
    print(flush=True)


class _Trial:
    """Calibrates on crops of one half of the images, and judges on the other."""

    def __init__(
        self,
        name: str,
        halves: list[list[Path]],
        device: str,
        weights: Path | None,
        skip: Sequence[str],
    ) -> None:
        import timm

        self.dense = timm.create_model(name, pretrained=weights is None)
        if weights is not None:
            load_checkpoint(self.dense, weights, None)
        self.dense.to(device).eval()
        self.halves, self.device = halves, device
        self.preprocessing = timm_preprocessing(self.dense)
        ends = [self.dense.pretrained_cfg[key] for key in ("first_conv", "classifier")]
        self.skip = [*ends, *skip]
        self.judged = [list(Images(half, self.preprocessing)) for half in halves]
        self.expected = [self._predictions(self.dense, half) for half in (0, 1)]
        image = self.judged[0][0][:1].to(device)
        self.example = image.repeat(32, 1, 1, 1) if device == "cuda" else image
        self.dtype = torch.float16 if device == "cuda" else None

    def run(
        self, half: int, is_timed: bool = False, is_int8: bool = False, **options: Any
    ) -> Result:
        if "speedup" in options:
            options |= {"example_input": self.example, "dtype": self.dtype}
        data = list(Images.for_calibration(self.halves[half], self.preprocessing))
        start, cpu_start = time.perf_counter(), time.process_time()
        model = sparsify.prune(copy.deepcopy(self.dense), data=data, skip=self.skip, **options)
        seconds = time.perf_counter() - start, time.process_time() - cpu_start
        fast = None
        if is_int8:
            fast = sparsify.compile(model, self.example, dtype=torch.int8, data=data)
        elif is_timed or "speedup" in options or self.device == "cuda":
            fast = self._compiled(model)
        ours = self._predictions(fast if is_int8 else model, 1 - half)
        theirs = self.expected[1 - half]
        masks = [mask for name, mask in model.named_buffers() if name.endswith("_mask")]
        weights = sum(p.numel() for p in self.dense.parameters() if p.dim() > 1)
        return Result(
            float((theirs.exp() * (theirs - ours)).sum(1).mean()),
            float((ours.argmax(1) == theirs.argmax(1)).float().mean()),
            sum(int((mask == 0).sum()) for mask in masks) / weights,
            None if fast is None else self._speedup(fast),
            *seconds,
        )

    def amount_for(self, speedup: float) -> float:
        """One for all layers: by bisection, and then between the two nearest."""
        low, high = (0.34, 1.0), (0.98, math.inf)  # amounts, and their speeds
        for _ in range(_BISECTIONS):
            middle = (low[0] + high[0]) / 2
            model = sparsify.prune(copy.deepcopy(self.dense), middle, skip=self.skip)
            point = middle, self._speedup(self._compiled(model))
            low, high = (point, high) if point[1] < speedup else (low, point)
        return low[0] + (high[0] - low[0]) * max(0.0, speedup - low[1]) / (high[1] - low[1])

    def _predictions(self, model: nn.Module, half: int) -> Tensor:
        return torch.cat([model(x.to(self.device)).log_softmax(1) for x in self.judged[half]])

    def _compiled(self, model: nn.Module) -> nn.Module:
        return sparsify.compile(model, self.example, dtype=self.dtype)

    @functools.cached_property
    def _baseline(self) -> nn.Module:
        return self._compiled(self.dense)

    def _speedup(self, fast: nn.Module) -> float:
        sides = [functools.partial(side, self.example) for side in (self._baseline, fast)]
        before, after = wall_times(sides, 20 if self.device == "cuda" else 3, rounds=25)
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
