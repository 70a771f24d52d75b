"""Picks each layer's pattern and amount, to reach a speed with the least error."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from sparsify.calibration.data import Batches
from sparsify.calibration.distance import distance, outputs_of
from sparsify.calibration.progress import progress_bar
from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.pruning.patterns import Sparsity
from sparsify.pruning.reconstructing import Walk
from sparsify.pruning.speeds import Speeds
from sparsify.pruning.weights import Weight
from sparsify.support.log import logger
from sparsify.support.modes import without_autocast
from sparsify.support.shelf import Shelf

# The amounts that are measured. Those between them are interpolated.
_ON_A_CPU = {"unstructured": (0.6, 0.8, 0.9, 0.96)}
_ON_A_GPU = {"2:4": (0.5,), "unstructured": (0.9, 0.96), "block": (0.5, 0.75, 0.9)}
_STEP = 0.01
_FITTING_SAMPLES, _JUDGING_SAMPLES = 128, 32
_EFFORT = 0.35  # of a full solution, which is enough to compare layers
_LARGEST_ERROR = 1e6
_BINS = 4096
_ROUNDS = 4
_CLOSE, _SHORT = 0.03, 0.1  # of the wanted speed


@dataclass(frozen=True)
class Option:
    sparsity: Sparsity
    saved: float  # microseconds
    error: float = 0.0  # what it adds to the outputs' squared relative error


def budget(
    model: nn.Module,
    weights: Sequence[Weight],
    speedup: float,
    speeds: Speeds,
    batches: Batches,
    progress: bool | None,
) -> dict[Weight, Sparsity]:
    measured = _measured(weights, speeds, batches.device.type == "cpu")
    fastest = {w: max(options, key=lambda option: option.saved) for w, options in measured.items()}
    before, after = speeds.race({w: w.largest(option.sparsity) for w, option in fastest.items()})
    if not fastest or before / after < speedup:
        raise SparsifyError(
            f"speedup={speedup:g} is out of reach: with every layer that gains at its fastest, the "
            f"model runs at {before / after if fastest else 1:.2f}x; ask for less, skip fewer "
            "layers, or time another batch size or dtype"
        )
    with without_autocast():
        measured, scores = _with_errors(model, measured, batches, progress)
    options = {weight: _interpolated(own) for weight, own in measured.items()}

    # Layers that are timed alone do not add up to the model, so each plan is tried as a whole.
    wanted, most = 1 - 1 / speedup, sum(option.saved for option in fastest.values())
    known = [(0.0, 0.0), (1 - after / before, most)]  # the share of the time saved, and predicted
    tried = []
    for _ in range(_ROUNDS):
        below = max(point for point in known if point[0] < wanted)
        above = min(point for point in known if point[0] >= wanted - 1e-9)
        shares, predictions = np.array([below, above]).T
        plan = cheapest(options, float(np.interp(wanted, shares, predictions)))
        masks = {w: w.from_filters(option.sparsity.kept(scores[w])) for w, option in plan.items()}
        before, after = speeds.race(masks)
        tried.append((before / after, plan))
        logger.info("a plan for %d layers runs at %.2fx", len(plan), before / after)
        known.append((1 - after / before, sum(option.saved for option in plan.values())))
        if abs(before / after / speedup - 1) <= _CLOSE:
            break
    reached, plan = min(tried, key=lambda one: _rank(one[0], one[1], speedup))
    if reached < speedup * (1 - _SHORT):
        warnings.warn(
            f"the best plan for speedup={speedup:g} ran at {reached:.2f}x, as times differed "
            "between runs; prune the dense model again on an idle machine",
            SparsifyWarning,
            stacklevel=3,
        )
    for weight, option in plan.items():
        choice = option.sparsity.amount * 100, option.sparsity.pattern, option.saved, option.error
        logger.info("%s: %.0f%% %s saves %.1f us, for a squared error of %.2g", weight, *choice)
    return {weight: option.sparsity for weight, option in plan.items()}


def cheapest(options: Mapping[Weight, Sequence[Option]], needed: float) -> dict[Weight, Option]:
    """At most one option for each layer, saving `needed` with the least error: a knapsack."""
    most = sum(max(option.saved for option in own) for own in options.values())
    unit = most / _BINS
    errors = np.full(_BINS + len(options) + 1, np.inf)  # the least, for each saving
    errors[0] = 0
    picks = []
    for own in options.values():
        table = np.full((len(own) + 1, len(errors)), np.inf)
        table[0] = errors
        for row, option in zip(table[1:], own, strict=True):
            bins = round(option.saved / unit)
            row[bins:] = errors[: len(errors) - bins] + option.error
        picks.append(table.argmin(0))
        errors = table.min(0)
    start = min(math.ceil(needed / unit), int(np.isfinite(errors).nonzero()[0][-1]))
    left, plan = start + int(errors[start:].argmin()), {}
    for (weight, own), pick in reversed(list(zip(options.items(), picks, strict=True))):
        if pick[left]:
            plan[weight] = own[pick[left] - 1]
            left -= round(plan[weight].saved / unit)
    return dict(reversed(plan.items()))


def _rank(reached: float, plan: Mapping[Weight, Option], speedup: float) -> tuple[float, float]:
    shortfall = max(0.0, speedup * (1 - _CLOSE) - reached)
    return shortfall, sum(option.error for option in plan.values())


def _measured(
    weights: Sequence[Weight], speeds: Speeds, is_cpu: bool
) -> dict[Weight, list[Option]]:
    """Of the layers that gain at all."""
    found: dict[Weight, list[Option]] = {weight: [] for weight in weights}
    table = _ON_A_CPU if is_cpu else _ON_A_GPU
    levels = [Sparsity.of(amount, pattern) for pattern in table for amount in table[pattern]]
    levels = [level for level in levels if any(weight.takes(level) for weight in weights)]
    probes = ({w: w.largest(level) for w in weights if w.takes(level)} for level in levels)
    for level, savings in zip(levels, speeds.savings(probes), strict=True):
        for weight, saved in savings.items():
            found[weight].append(Option(level, saved))
    return {w: own for w, own in found.items() if any(option.saved > 0 for option in own)}


def _with_errors(
    model: nn.Module,
    measured: Mapping[Weight, list[Option]],
    batches: Batches,
    progress: bool | None,
) -> tuple[dict[Weight, list[Option]], dict[Weight, Tensor]]:
    """And a score for each weight, which gives masks much like the final ones.

    Each layer is pruned alone to each amount. One run of the model then shows how much of the
    layer's own error reaches the outputs.
    """
    fitting, judging = batches.some(_FITTING_SAMPLES, _JUDGING_SAMPLES)
    calls = [batches[index] for index in judging]
    found, scores = {}, {}
    with Shelf() as shelf:
        walk = Walk(model, measured, batches, fitting, shelf, progress)
        expected = outputs_of(walk.twin, calls)
        with progress_bar(progress, "Measuring sensitivity", len(walk.fitted)) as step:
            for weight, fits in walk:
                own = measured[weight]
                solutions = [[f.problem.solve(o.sparsity, _EFFORT)[0] for f in fits] for o in own]
                errors = [
                    sum(fit.problem.error(w) for fit, w in zip(fits, solution, strict=True))
                    for solution in solutions
                ]
                middle = sorted(range(len(own)), key=errors.__getitem__)[(len(own) - 1) // 2]
                with walk.trying(fits, solutions[middle]):
                    moved = distance(outputs_of(walk.twin, calls), expected).relative_error
                reach = min(moved**2, _LARGEST_ERROR) / (errors[middle] or 1)
                found[weight] = [
                    replace(option, error=reach * error)
                    for option, error in zip(own, errors, strict=True)
                ]
                scores[weight] = torch.cat([fit.problem.scores() for fit in fits])
                step()
    if not found:
        raise SparsifyError("the data reaches no layer that gains from zeros; pass amount instead")
    return found, scores


def _interpolated(measured: Sequence[Option]) -> list[Option]:
    """Time follows the weights that remain, and the error a power of the odds of being pruned."""
    options = list(measured)
    for low, high in itertools.pairwise(measured):
        if low.sparsity.pattern != high.sparsity.pattern:
            continue
        ends = np.array([low.sparsity.amount, high.sparsity.amount])
        logs = np.log(np.maximum([low.error, high.error], 1e-30))
        for amount in np.arange(ends[0] + _STEP, ends[1] - _STEP / 2, _STEP).round(2):
            saved = np.interp(amount, ends, [low.saved, high.saved])
            error = np.exp(np.interp(_log_odds(amount), _log_odds(ends), logs))
            sparsity = replace(low.sparsity, amount=float(amount))
            options.append(Option(sparsity, float(saved), float(error)))
    return [option for option in options if option.saved > 0]


def _log_odds(share: np.ndarray) -> np.ndarray:
    return np.log(share / (1 - share))
