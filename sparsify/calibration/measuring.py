"""Measures every kernel on a set of regions: list, build, screen, then time the finalists."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from sparsify.calibration.bench import UNFUSED, AsItIs, Bench
from sparsify.calibration.progress import progress_bar
from sparsify.calibration.screening import how_many
from sparsify.calibration.timer import Sampler, Timer
from sparsify.errors import Fault, Refusal, is_out_of_memory, why_failed
from sparsify.ir.layer import Layer
from sparsify.ir.quantisation import without_scales
from sparsify.ir.regions import Constants, Region
from sparsify.kernels import KERNELS, SPARSE_KERNEL_NAMES, kernels_for
from sparsify.kernels.building import Buildable, building
from sparsify.kernels.contract import Choice, Config, Kernel
from sparsify.kernels.layouts import Layout
from sparsify.support.cache import Cache
from sparsify.support.log import logger, warn_of_fault

_CLOSE = 1.08  # a runner-up within this of its kernel's best goes to the final too
_HOPELESS = 2.5  # a kernel this far behind the best keeps its screening time
LEAST_SPARSITY = 0.01  # below this, sparse kernels are timed only if the user names them
_BASELINES = ("dense", UNFUSED.name)  # what runs without sparsify's own kernels
UNAFFORDABLE = 1e12  # microseconds


@dataclass(frozen=True)
class Subject:
    """All that a measurement depends on, and so the cache's key."""

    region: Region
    unfused: str = ""  # what a fused region's own nodes do, by which kernels, and in what layouts

    def __post_init__(self) -> None:
        if self.region.has_int8:
            object.__setattr__(self, "region", without_scales(self.region))

    def without_mask(self) -> "Subject":
        return replace(self, region=self.region.without_mask())


@dataclass(frozen=True)
class Candidate:
    kernel: Kernel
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
    def __init__(
        self, kernels: Sequence[str], timer: Timer, cache: Cache, progress: bool | None
    ) -> None:
        self._kernels = kernels
        self._timer = timer
        self._cache = cache
        self._progress = progress
        self._rankings: dict[tuple[Subject, Choice], float] = {}  # from any mask of that shape
        self._screening_times: dict[tuple[Subject, Choice], float] = {}
        self._conversions: dict[object, float] = {}

    def measure(self, benches: dict[Subject, Bench], title: str) -> dict[Subject, Outcome]:
        outcomes = {subject: Outcome([], {}) for subject in benches}
        missing: dict[Subject, list[Choice]] = {}
        for subject, bench in benches.items():
            outcome = outcomes[subject]
            if not (choices := choices_for(bench.region, bench.constants, self._kernels, outcome)):
                continue
            choices = [Choice(UNFUSED, AsItIs()), *choices] if bench.unfused else choices
            if (entry := self._cache.get(self._key(subject, choices))) is None:
                missing[subject] = choices
            else:
                times, refusals = entry
                outcome.candidates = [
                    Candidate(choices[i].kernel, choices[i].config, t) for i, t in times
                ]
                outcome.refusals.update(refusals)
        logger.info("%s: %d, of which %d are new", title, len(benches), len(missing))
        needs = _programs(missing, benches)
        programs = [program for needed in needs.values() for program in needed]
        bar = progress_bar(self._progress, title, len(missing))
        with bar as advance, building(programs) as wait_for:
            # A replay is timed by the GPU's clock, so compilers may run meanwhile.
            for program in () if self._timer.replayed else programs:
                wait_for(program)
            for position, (subject, choices) in enumerate(missing.items()):
                shape, outcome = subject.without_mask(), outcomes[subject]
                failures = {
                    choice: failure
                    for choice in choices
                    for program in needs.get((shape, choice), ())
                    if (failure := wait_for(program))
                }
                if not position:
                    self._timer.warm_up()
                self._measure(subject, benches[subject].fresh(), choices, failures, outcome)
                self._remember(subject, choices, outcome)
                advance()
        for fault in dict.fromkeys(f for outcome in outcomes.values() for f in outcome.faults):
            warn_of_fault(fault)
        return outcomes

    def _remember(self, subject: Subject, choices: list[Choice], outcome: Outcome) -> None:
        found = outcome.candidates
        logger.debug("%s: %s", subject, list(map(str, found)))
        if not subject.region.has_int8:  # whose baseline may not have run
            outcome.excuse()
        timed = {candidate.kernel.name for candidate in found}
        is_whole = outcome.is_repeatable or timed >= {kernel.name for kernel, _ in choices}
        if is_whole and not outcome.faults:
            times = [(choices.index(Choice(c.kernel, c.config)), c.microseconds) for c in found]
            self._cache.put(self._key(subject, choices), [times, outcome.refusals])

    def conversion(self, layer: Layer, shape: tuple[int, ...], old: Layout, new: Layout) -> float:
        """Microseconds to change the layout of a tensor that `layer` reads or writes."""
        if old == new or (shape[2:] == (1, 1) and (shape[0] == 1 or old.order[0] == new.order[0])):
            return 0.0
        # One image, or one channel, can lie in two layouts at once.
        is_cuda = layer.target.kind == "cuda"
        if is_cuda and new.holds(torch.empty_permuted(shape, old.order, device="meta")):
            return 0.0
        dtype = layer.in_dtype if shape == layer.input_shape else layer.out_dtype
        subject = (shape, dtype, layer.target, old.name, new.name, self._timer.replayed)
        if subject not in self._conversions:
            if self._cache.get(subject) is None:
                with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
                    x = old.convert(torch.ones(shape, dtype=dtype, device=self._timer.device))
                    new.convert(x)
                    sampler = self._timer.sampler(functools.partial(new.convert, x))
                    self._cache.put(subject, self._timer.interleaved([sampler], rounds=3)[0])
            self._conversions[subject] = self._cache.get(subject) or UNAFFORDABLE
        return self._conversions[subject]

    def _key(self, subject: Subject, choices: list[Choice]) -> tuple[object, ...]:
        """With the choices in it, installing Triton or a C compiler measures again."""
        named = [(kernel.name, config) for kernel, config in choices]
        is_blind = SPARSE_KERNEL_NAMES.isdisjoint(self._kernels)
        shown = subject.without_mask() if is_blind else subject
        return shown, self._kernels, named, self._timer.replayed

    def _promising(self, shape: Subject, choices: list[Choice]) -> list[Choice]:
        """Of each kernel's configs, the two that were fastest with another mask."""
        kept = []
        for _, group in itertools.groupby(choices, lambda c: (c.kernel, c.config.layout)):
            own = list(group)
            is_ranked = all((shape, choice) in self._rankings for choice in own)
            kept += sorted(own, key=lambda c: self._rankings[shape, c])[:2] if is_ranked else own
        return kept

    def _measure(
        self,
        subject: Subject,
        bench: Bench,
        choices: list[Choice],
        failures: dict[Choice, str],
        outcome: Outcome,
    ) -> None:
        @functools.cache
        def sampler_of(choice: Choice) -> Sampler | None:
            try:
                if failure := failures.get(choice):
                    raise RuntimeError(failure)
                return self._timer.sampler(bench.checked(*choice))
            except Exception as error:
                outcome.refuse(choice.kernel.name, error)
                return None

        shape, rivals = subject.without_mask(), dict[tuple[str, Layout], list[Candidate]]()
        for choice in self._promising(shape, choices):
            # Kernels that ignore the mask are screened once for all regions of one shape.
            key = subject if choice.kernel.skips_zeros else shape, choice
            if key not in self._screening_times and (sampler := sampler_of(choice)):
                self._screening_times[key] = min(sampler(), sampler())
                self._rankings.setdefault((shape, choice), self._screening_times[key])
            if key in self._screening_times:
                candidate = Candidate(*choice, self._screening_times[key])
                rivals.setdefault((choice.kernel.name, choice.config.layout), []).append(candidate)

        ranked = [sorted(own, key=lambda c: c.microseconds)[:2] for own in rivals.values()]
        best = min((own[0].microseconds for own in ranked), default=0.0)
        finalists: dict[Candidate, Sampler] = {}
        for own in ranked:
            if own[0].microseconds > _HOPELESS * best:
                outcome.candidates.append(own[0])
                continue
            for candidate in own:
                is_close = candidate.microseconds <= _CLOSE * own[0].microseconds
                if is_close and (sampler := sampler_of(Choice(candidate.kernel, candidate.config))):
                    finalists[candidate] = sampler
        times = self._timer.interleaved(list(finalists.values()))
        outcome.candidates += [
            replace(c, microseconds=t) for c, t in zip(finalists, times, strict=True)
        ]
        sampler_of.cache_clear()


def choices_for(
    region: Region, constants: Constants, names: Sequence[str], outcome: Outcome
) -> list[Choice]:
    """Those worth timing. Notes in `outcome` why the other kernels have none."""
    masks = [weight != 0 for weight, _ in constants.weights]
    if not masks:  # a pass that takes over no layer is nobody's kernel, so `names` do not bind it
        names = list(dict.fromkeys(kernel.name for kernel in KERNELS))
    offered: dict[str, list[Choice]] = collections.defaultdict(list)
    for name in names:
        with _noting(outcome, name):
            for kernel in kernels_for(region, name):
                with _noting(outcome, name):
                    configs = kernel.configs(region, masks)
                    if kernel.skips_zeros and not any(k.mask_digest for k in region.layers):
                        raise Refusal(
                            f"{name} needs {LEAST_SPARSITY:.0%} zeros or more; prune the layer"
                        )
                    offered[name] += [Choice(kernel, config) for config in configs]
    choices = []
    for name, own in offered.items():
        with _noting(outcome, name):
            choices += own[: how_many(name, set(offered), region, masks)]
    return choices


@contextlib.contextmanager
def _noting(outcome: Outcome, kernel: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        outcome.refuse(kernel, error)


def _programs(
    missing: dict[Subject, list[Choice]], benches: dict[Subject, Bench]
) -> dict[tuple[Subject, Choice], list[Buildable]]:
    """What each choice compiles, which depends on the region's shape and not on its masks."""
    needs: dict[tuple[Subject, Choice], list[Buildable]] = {}
    for subject, choices in missing.items():
        # For other kernels, a dry run would be a real run.
        for choice in (c for c in choices if c.kernel.device == "cuda"):
            if (key := (subject.without_mask(), choice)) not in needs:
                # What goes wrong here goes wrong again, and is reported, when measuring.
                with contextlib.suppress(Exception):
                    needs[key] = benches[subject].programs(*choice)
    return needs
