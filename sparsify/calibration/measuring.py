"""Measures every kernel on a set of layers: list, build, screen, then time the finalists."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sparsify.calibration.bench import Bench
from sparsify.calibration.progress import progress_bar
from sparsify.calibration.screening import how_many
from sparsify.calibration.timer import Sampler, Timer
from sparsify.errors import Fault, Refusal, is_out_of_memory, why_failed
from sparsify.ir.layer import Layer
from sparsify.kernels import SPARSE_KERNEL_NAMES, find_kernel
from sparsify.kernels.building import Buildable, building
from sparsify.kernels.contract import Config, FusedKernel, Kernel
from sparsify.kernels.layouts import Layout
from sparsify.support.cache import Cache
from sparsify.support.log import logger, warn_of_fault

_CLOSE = 1.08  # a runner-up within this of its kernel's best goes to the final too
_HOPELESS = 2.5  # a kernel this far behind the best keeps its screening time
LEAST_SPARSITY = 0.01  # below this, sparse kernels are timed only if the user names them
_BASELINES = ("dense", "apart")  # what runs without sparsify's own kernels
UNAFFORDABLE = 1e12  # microseconds

Subject = Any  # a `Layer`, or whatever a subclass measures: hashable, and has `without_mask`
Offer = tuple[Kernel | FusedKernel, Config]


@dataclass(frozen=True)
class Candidate:
    kernel: Any  # a `Kernel`, or a `FusedKernel`
    config: Config
    microseconds: float

    def __str__(self) -> str:
        return f"{self.kernel.name} {self.config}: {self.microseconds:.1f} us"


@dataclass
class Outcome:
    """Each kernel's best configs in each layout, and why the kernels without one have none."""

    candidates: list[Candidate]
    refusals: dict[str, str]
    is_repeatable: bool = True  # False after running out of memory
    faults: dict[str, type] = field(default_factory=dict)  # sentences, and what was raised

    def refuse(self, kernel: str, error: Exception) -> None:
        sentence = why_failed(kernel, error)
        self.refusals.setdefault(kernel, sentence)
        if not (isinstance(error, Refusal) or is_out_of_memory(error) or kernel in _BASELINES):
            self.faults[sentence] = type(error)
        logger.debug("%s", sentence, exc_info=error if sentence in self.faults else None)
        self.is_repeatable &= isinstance(error, Refusal | Fault)

    def excuse(self) -> None:
        """Where torch's own result misses the reference too, the weights are to blame."""
        if not any(candidate.kernel.name in _BASELINES for candidate in self.candidates):
            self.faults = {text: kind for text, kind in self.faults.items() if kind is not Fault}


class Measurer:
    title = "Measuring layers"

    def __init__(
        self, kernels: Sequence[str], timer: Timer, cache: Cache, progress: bool | None
    ) -> None:
        self._kernels = kernels
        self._timer = timer
        self._cache = cache
        self._progress = progress
        self._rankings: dict[tuple[Layer, Offer], float] = {}  # from any mask of that shape
        self._screening_times: dict[tuple[Layer, Offer], float] = {}
        self._conversions: dict[object, float] = {}

    def measure(self, layers: dict[Subject, Any]) -> dict[Subject, Outcome]:
        """Each comes with its tensors: for a layer, the weight and the bias."""
        outcomes = {layer: Outcome([], {}) for layer in layers}
        missing: dict[Layer, list[Offer]] = {}
        for layer, tensors in layers.items():
            if not (offers := self._offers(layer, tensors, outcomes[layer])):
                continue
            if (entry := self._cache.get(self._subject(layer, offers))) is None:
                missing[layer] = offers
            else:
                times, refusals = entry
                outcomes[layer].candidates = [
                    Candidate(offers[i][0], offers[i][1], t) for i, t in times
                ]
                outcomes[layer].refusals.update(refusals)
        logger.info("%s: %d, of which %d are new", self.title, len(layers), len(missing))
        needs = self._programs(missing, layers)
        programs = [program for needed in needs.values() for program in needed]
        bar = progress_bar(self._progress, self.title, len(missing))
        with bar as advance, building(programs) as wait_for:
            # A replay is timed by the GPU's clock, so compilers may run meanwhile.
            for program in () if self._timer.replayed else programs:
                wait_for(program)
            for position, (layer, offers) in enumerate(missing.items()):
                failures = {
                    offer: failure
                    for offer in offers
                    for program in needs.get((layer.without_mask(), offer), ())
                    if (failure := wait_for(program))
                }
                if not position:
                    self._timer.warm_up()
                outcome = outcomes[layer]
                self._measure(self._bench(layer, layers[layer]), offers, failures, outcome)
                times = [
                    (offers.index((c.kernel, c.config)), c.microseconds) for c in outcome.candidates
                ]
                timed = {candidate.kernel.name for candidate in outcome.candidates}
                logger.debug("%s: %s", layer, list(map(str, outcome.candidates)))
                outcome.excuse()
                is_whole = outcome.is_repeatable or timed >= {kernel.name for kernel, _ in offers}
                if is_whole and not outcome.faults:
                    self._cache.put(self._subject(layer, offers), [times, outcome.refusals])
                advance()
        for fault in dict.fromkeys(f for outcome in outcomes.values() for f in outcome.faults):
            warn_of_fault(fault)
        return outcomes

    def conversion(self, layer: Layer, shape: tuple[int, ...], old: Layout, new: Layout) -> float:
        """Microseconds to change the layout of a tensor that `layer` reads or writes."""
        if old == new or (shape[2:] == (1, 1) and (shape[0] == 1 or old.order[0] == new.order[0])):
            return 0.0
        # One image, or one channel, can lie in two layouts at once.
        is_cuda = layer.target.kind == "cuda"
        if is_cuda and new.holds(torch.empty_permuted(shape, old.order, device="meta")):
            return 0.0
        subject = (shape, layer.dtype, layer.target, old.name, new.name, self._timer.replayed)
        if subject not in self._conversions:
            if self._cache.get(subject) is None:
                with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
                    x = old.convert(torch.ones(shape, dtype=layer.dtype, device=self._timer.device))
                    new.convert(x)
                    sampler = self._timer.sampler(functools.partial(new.convert, x))
                    self._cache.put(subject, self._timer.interleaved([sampler], rounds=3)[0])
            self._conversions[subject] = self._cache.get(subject) or UNAFFORDABLE
        return self._conversions[subject]

    def _bench(self, layer: Subject, tensors: Any) -> Any:
        return Bench(layer, *tensors)

    def _offers(self, layer: Subject, tensors: Any, outcome: Outcome) -> list[Offer]:
        offers: list[Offer] = []
        mask = tensors[0] != 0
        for name in self._kernels:
            try:
                kernel = find_kernel(name, layer.target.kind)
                configs = kernel.configs(layer, mask)
                if kernel.skips_zeros and not layer.mask_digest:
                    raise Refusal(
                        f"{name} needs {LEAST_SPARSITY:.0%} zeros or more; prune the layer"
                    )
                offers += [(kernel, config) for config in configs]
            except Exception as error:
                outcome.refuse(name, error)
        return screened(offers, [layer], [mask], outcome, is_fused=False)

    def _subject(self, layer: Layer, offers: list[Offer]) -> tuple[object, ...]:
        """With the offers in it, installing Triton or a C compiler measures again."""
        named = [(kernel.name, config) for kernel, config in offers]
        is_blind = SPARSE_KERNEL_NAMES.isdisjoint(self._kernels)
        return (
            layer.without_mask() if is_blind else layer,
            self._kernels,
            named,
            self._timer.replayed,
        )

    def _programs(
        self, missing: dict[Layer, list[Offer]], weights: dict[Layer, Any]
    ) -> dict[tuple[Layer, Offer], list[Buildable]]:
        """What each offer compiles, which depends on the layer's shape and not on its mask."""
        needs: dict[tuple[Layer, Offer], list[Buildable]] = {}
        for layer, offers in missing.items():
            # A dry run of a library's kernel, or of any on a CPU, would be a real run.
            for offer in (o for o in offers if o[0].name != "dense" and o[0].device != "cpu"):
                if (key := (layer.without_mask(), offer)) not in needs:
                    # What goes wrong here goes wrong again, and is reported, when measuring.
                    with contextlib.suppress(Exception):
                        needs[key] = self._bench(layer, weights[layer]).programs(*offer)
        return needs

    def _promising(self, layer: Layer, offers: list[Offer]) -> list[Offer]:
        """Of each kernel's configs, the two that were fastest with another mask."""
        shape, kept = layer.without_mask(), []
        for _, group in itertools.groupby(offers, lambda offer: (offer[0], offer[1].layout)):
            own = list(group)
            is_ranked = all((shape, offer) in self._rankings for offer in own)
            kept += sorted(own, key=lambda o: self._rankings[shape, o])[:2] if is_ranked else own
        return kept

    def _measure(
        self, bench: Any, offers: list[Offer], failures: dict[Offer, str], outcome: Outcome
    ) -> None:
        @functools.cache
        def sampler_of(offer: Offer) -> Sampler | None:
            try:
                if failure := failures.get(offer):
                    raise RuntimeError(failure)
                return self._timer.sampler(bench.checked(*offer))
            except Exception as error:
                outcome.refuse(offer[0].name, error)
                return None

        rivals: dict[tuple[str, Layout], list[Candidate]] = {}
        for kernel, config in self._promising(bench.layer, offers):
            key = _screening_key(bench.layer, (kernel, config))
            if key not in self._screening_times and (sampler := sampler_of((kernel, config))):
                self._screening_times[key] = min(sampler(), sampler())
                shape = bench.layer.without_mask()
                self._rankings.setdefault((shape, (kernel, config)), self._screening_times[key])
            if key in self._screening_times:
                candidate = Candidate(kernel, config, self._screening_times[key])
                rivals.setdefault((kernel.name, config.layout), []).append(candidate)

        ranked = [sorted(own, key=lambda c: c.microseconds)[:2] for own in rivals.values()]
        best = min((own[0].microseconds for own in ranked), default=0.0)
        finalists: dict[Candidate, Sampler] = {}
        for own in ranked:
            if own[0].microseconds > _HOPELESS * best:
                outcome.candidates.append(own[0])
                continue
            for candidate in own:
                is_close = candidate.microseconds <= _CLOSE * own[0].microseconds
                if is_close and (sampler := sampler_of((candidate.kernel, candidate.config))):
                    finalists[candidate] = sampler
        times = self._timer.interleaved(list(finalists.values()))
        outcome.candidates += [
            replace(c, microseconds=t) for c, t in zip(finalists, times, strict=True)
        ]
        sampler_of.cache_clear()


def screened(
    offers: list[Offer],
    layers: Sequence[Layer],
    masks: Sequence[torch.Tensor],
    outcome: Outcome,
    is_fused: bool,
) -> list[Offer]:
    kept, rivals = [], {kernel.name for kernel, _ in offers}
    for name, own in itertools.groupby(offers, lambda offer: offer[0].name):
        try:
            kept += list(own)[: how_many(name, rivals, layers, masks, is_fused)]
        except Refusal as refusal:
            outcome.refuse(name, refusal)
    return kept


def _screening_key(layer: Layer, offer: Offer) -> tuple[Layer, Offer]:
    """Kernels that ignore the mask are screened once for all layers of one shape."""
    return layer if offer[0].skips_zeros else layer.without_mask(), offer
