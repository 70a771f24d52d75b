"""Measures every kernel on a set of layers: list, build, screen, then time the finalists."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsify.calibration.bench import Bench
from sparsify.calibration.cache import Cache
from sparsify.calibration.progress import progress_bar
from sparsify.calibration.timer import Sampler, Timer, interleaved
from sparsify.calibration.workers import build_all
from sparsify.errors import Refusal, one_line
from sparsify.kernels import find_kernel
from sparsify.kernels.building import Buildable
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.layer import Layer
from sparsify.kernels.layouts import Layout

_FINALISTS = 2  # for each kernel and layout
_CLOSE = 1.08  # a runner-up within this of its kernel's best goes to the final too
_HOPELESS = 2.5  # a kernel this far behind the best keeps its screening time

Weights = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Measurement:
    """A kernel's best config in one layout, or why it has none."""

    kernel: str
    config: dict[str, Any] | None = None
    microseconds: float | None = None
    rejected: str | None = None
    is_accident: bool = False  # out of memory or a failed build: another day it may work


class Measurer:
    def __init__(
        self, kernels: Sequence[str], timer: Timer, cache: Cache, progress: bool | None
    ) -> None:
        self._kernels = tuple(kernels)
        self._timer = timer
        self._cache = cache
        self._progress = progress
        self._build_failures: dict[tuple[str, Layer, Config], str] = {}
        self._screened: dict[tuple[str, Layer], list[Measurement]] = {}

    def measure(self, layers: dict[Layer, Weights]) -> dict[Layer, list[Measurement]]:
        missing = {k: v for k, v in layers.items() if self._cache.get(self._subject(k)) is None}
        if missing:
            self._build(missing)
            self._timer.warm_up()
        with progress_bar(self._progress, "Measuring layers", len(missing)) as advance:
            for layer, weights in missing.items():
                results = self._measure(Bench(layer, *weights))
                is_sound = not any(result.is_accident for result in results)
                self._cache.put(
                    self._subject(layer), [asdict(r) for r in results], lasting=is_sound
                )
                advance()
        return {
            layer: [Measurement(**entry) for entry in self._cache.get(self._subject(layer))]
            for layer in layers
        }

    def conversion(self, layer: Layer, shape: tuple[int, ...], old: Layout, new: Layout) -> float:
        """Microseconds to change the layout of a tensor that `layer` reads or writes."""
        if old == new or (shape[2:] == (1, 1) and (shape[0] == 1 or old.order[0] == new.order[0])):
            return 0.0
        subject = (shape, layer.dtype, layer.target, old.name, new.name, self._timer.replayed)
        if self._cache.get(subject) is None:
            like = torch.empty(0, dtype=layer.dtype, device=self._timer.device)
            try:
                x = old.convert(like.new_ones(shape))
                new.convert(x)
                self._cache.put(
                    subject, interleaved([self._timer.sampler(lambda: new.convert(x))], 3)[0]
                )
            except torch.OutOfMemoryError:
                self._cache.put(subject, 1e12, lasting=False)
        return float(self._cache.get(subject))

    def _subject(self, layer: Layer) -> tuple[object, ...]:
        return layer, self._kernels, self._timer.replayed

    def _build(self, layers: dict[Layer, Weights]) -> None:
        needs: dict[tuple[str, Layer, Config], list[Buildable]] = {}
        listed = set()
        for layer, weights in layers.items():
            bench = Bench(layer, *weights)
            for name in self._kernels:
                # Whatever goes wrong here goes wrong again, and is reported, when measuring.
                with contextlib.suppress(Exception):
                    kernel = find_kernel(name, layer.target.kind)
                    key = _screening_key(kernel, layer)
                    # A dry run of the vendor's library would be a real one.
                    if key not in listed and name != "dense":
                        listed.add(key)
                        for config in kernel.configs(layer, bench.weight != 0):
                            needs[*key, config] = bench.programs(kernel, config)
        programs = dict.fromkeys(program for needed in needs.values() for program in needed)
        with progress_bar(self._progress, "Building kernels", len(programs)) as advance:
            failures = build_all(programs, advance)
        for candidate, needed in needs.items():
            for program in failures.keys() & set(needed):
                self._build_failures[candidate] = failures[program]

    def _measure(self, bench: Bench) -> list[Measurement]:
        samplers: dict[str, Sampler] = {}
        results = [
            result for name in self._kernels for result in self._screen(bench, name, samplers)
        ]
        best = min((result.microseconds for result in results if result.microseconds), default=0.0)
        finalists = {}
        for index, result in enumerate(results):
            if result.microseconds and result.microseconds < _HOPELESS * best:
                with _refusing(
                    result.kernel, lambda refusal, i=index: results.__setitem__(i, refusal)
                ):
                    kernel, config = resolve(result, bench.layer, bench.weight)
                    finalists[index] = self._sampler(bench, kernel, config, samplers)
        for index, time in zip(finalists, interleaved(list(finalists.values())), strict=True):
            results[index] = replace(results[index], microseconds=time)
        return results

    def _screen(self, bench: Bench, name: str, samplers: dict[str, Sampler]) -> list[Measurement]:
        """Kernels that ignore the mask are screened once for all layers of one shape."""
        layer = bench.layer
        refusals: list[Measurement] = []
        times: dict[Layout, list[tuple[float, Config]]] = {}
        with _refusing(name, refusals.append):
            kernel = find_kernel(name, layer.target.kind)
            key = _screening_key(kernel, layer)
            if key in self._screened:
                return self._screened[key]
            for config in kernel.configs(layer, bench.weight != 0):
                with _refusing(name, refusals.append):
                    if failure := self._build_failures.get((*key, config)):
                        raise RuntimeError(failure)
                    sampler = self._sampler(bench, kernel, config, samplers)
                    times.setdefault(config.layout, []).append((min(sampler(), sampler()), config))
        if not times:
            return refusals[:1]
        ranked = [sorted(own, key=lambda entry: entry[0])[:_FINALISTS] for own in times.values()]
        self._screened[key] = [
            Measurement(name, config.to_dict(), time)
            for own in ranked
            for time, config in own
            if time <= _CLOSE * own[0][0]
        ]
        return self._screened[key]

    def _sampler(
        self, bench: Bench, kernel: Kernel, config: Config, samplers: dict[str, Sampler]
    ) -> Sampler:
        key = f"{kernel.name} {config!r}"
        if key not in samplers:
            samplers[key] = self._timer.sampler(bench.checked(kernel, config))
        return samplers[key]


def resolve(measurement: Measurement, layer: Layer, weight: Tensor) -> tuple[Kernel, Config]:
    """The kernel and config that a measurement names, or raises `Refusal` if not on offer."""
    kernel = find_kernel(measurement.kernel, layer.target.kind)
    for config in kernel.configs(layer, weight != 0):
        if config.to_dict() == measurement.config:
            return kernel, config
    raise Refusal(f"{kernel.name} does not offer the config {measurement.config} here")


def _screening_key(kernel: Kernel, layer: Layer) -> tuple[str, Layer]:
    return kernel.name, layer if kernel.skips_zeros else layer.without_mask()


@contextlib.contextmanager
def _refusing(kernel: str, report: Any) -> Iterator[None]:
    """Turns any failure of a candidate into a sentence for the report."""
    try:
        yield
    except Refusal as refusal:
        report(Measurement(kernel, rejected=str(refusal)))
    except (torch.OutOfMemoryError, MemoryError):
        sentence = f"{kernel} ran out of memory; free some, or calibrate a smaller batch"
        report(Measurement(kernel, rejected=sentence, is_accident=True))
    except Exception as error:
        sentence = f"{kernel} failed to build or run ({one_line(error)})"
        report(Measurement(kernel, rejected=sentence, is_accident=True))
