"""Picks each layer's pattern and amount, to reach a speed with the least error."""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from sparsify.calibration.data import Batches
from sparsify.errors import SparsifyError, SparsifyWarning
from sparsify.passes.remove_dead_channels import good_width
from sparsify.pruning.patterns import INPUTS, Sparsity
from sparsify.pruning.plans import Option, Plan, best_plans
from sparsify.pruning.sensitivity import sensitivities
from sparsify.pruning.speeds import Speeds
from sparsify.pruning.weights import Weight
from sparsify.support.log import logger
from sparsify.support.modes import without_autocast

_STEP = 0.01
_LANES = 16  # kernels whose vectors run across filters gain nothing from a smaller step
_WITHOUT_CHANNELS = 0.8  # of all that the other patterns can save; past it, their errors soar
_ROUNDS = 4
_CLOSE, _SHORT = 0.03, 0.1  # of the wanted speed


def levels_for(device: torch.device, dtype: torch.dtype | None) -> list[Sparsity]:
    """Those that are measured. The amounts between them are interpolated."""
    narrower = [Sparsity(INPUTS, amount) for amount in (0.25, 0.5, 0.75)]
    table: dict[tuple[str, object], tuple[float, ...]]
    if device.type != "cpu":
        table = {("2:4", None): (0.5,), ("unstructured", None): (0.9, 0.96)}
        table |= {(pattern, None): (0.5, 0.75, 0.9) for pattern in ("block", "vector")}
    else:
        table = {("unstructured", None): (0.6, 0.8, 0.96)}
        if dtype == torch.int8:  # its dot products take four channels at once
            table["block", (1, 4)] = (0.4, 0.7, 0.92)
    return narrower + [Sparsity.of(a, *kind) for kind, amounts in table.items() for a in amounts]


def budget(
    model: nn.Module,
    weights: Sequence[Weight],
    levels: Sequence[Sparsity],
    speedup: float,
    speeds: Speeds,
    batches: Batches,
    progress: bool | None,
) -> dict[Weight, Sparsity]:
    wanted = 1 - 1 / speedup  # the share of the time to save
    savings: dict[Weight, dict[Sparsity, float]] = {}
    before = after = 1.0
    # Channels come last: they hold rare features, whose loss a few samples do not show.
    for is_narrowing in (False, True):
        tier = [level for level in levels if (level.pattern == INPUTS) == is_narrowing]
        if found := _savings(weights, tier, speeds):
            savings |= {weight: savings.get(weight, {}) | own for weight, own in found.items()}
            fastest = {w: max(own, key=own.__getitem__) for w, own in savings.items()}
            before, after = speeds.race({w: w.largest(level) for w, level in fastest.items()})
        if wanted <= _WITHOUT_CHANNELS * (1 - after / before):
            break
    if before / after < speedup:
        raise SparsifyError(
            f"speedup={speedup:g} is out of reach: with every layer that gains at its fastest, the "
            f"model runs at {before / after:.2f}x; ask for less, skip fewer layers, or time "
            "another batch size or dtype"
        )
    with without_autocast():
        errors, scores = sensitivities(
            model, {weight: list(own) for weight, own in savings.items()}, batches, progress
        )
    if not errors:
        raise SparsifyError("the data reaches no layer that gains from zeros; pass amount instead")
    options = {
        weight: _interpolated(weight, [Option(k, savings[weight][k], own[k]) for k in own])
        for weight, own in errors.items()
    }
    plans = best_plans(options, speeds.feeders)

    # Layers that are timed alone do not add up to the model, so each plan is tried as a whole.
    tried: list[tuple[float, Plan]] = []  # with the speed-up
    for _ in range(_ROUNDS):
        known = [(1 - 1 / reached, plan.saved) for reached, plan in tried]
        aim = _next_aim(known, wanted) if known else wanted * before
        plan = next((plan for plan in plans if plan.saved >= aim), plans[-1])
        if any(plan is old for _, old in tried):
            break
        masks = {w: w.from_filters(k.sparsity.kept(scores[w])) for w, k in plan.options.items()}
        before, after = speeds.race(masks)
        tried.append((before / after, plan))
        logger.info("a plan for %d layers runs at %.2fx", len(masks), before / after)
        if abs(before / after / speedup - 1) <= _CLOSE:
            break
    enough = speedup * (1 - _CLOSE)
    reached, plan = min(tried, key=lambda one: (max(0.0, enough - one[0]), one[1].error))
    if reached < speedup * (1 - _SHORT):
        warnings.warn(
            f"the best plan for speedup={speedup:g} ran at {reached:.2f}x, as times differed "
            "between runs; prune the dense model again on an idle machine",
            SparsifyWarning,
            stacklevel=3,
        )
    for weight, option in plan.options.items():
        choice = option.sparsity.amount * 100, option.sparsity.pattern, option.saved, option.error
        logger.info("%s: %.0f%% %s saves %.1f us, for a squared error of %.2g", weight, *choice)
    return {weight: option.sparsity for weight, option in plan.options.items()}


def _next_aim(known: Sequence[tuple[float, float]], wanted: float) -> float:
    below = max((point for point in known if point[0] < wanted), default=None)
    above = min((point for point in known if point[0] >= wanted), default=None)
    if below and above:
        return float(np.interp(wanted, *np.array([below, above]).T))
    share, predicted = known[-1]
    return predicted * wanted / max(share, wanted / 3)


def _savings(
    weights: Sequence[Weight], levels: Sequence[Sparsity], speeds: Speeds
) -> dict[Weight, dict[Sparsity, float]]:
    """Of the layers and patterns that gain at all. Each pattern's amounts rise."""
    probes = []
    for level in levels:
        takers = (w for w in weights if level.pattern != INPUTS or w.path in speeds.feeders)
        own = {weight: _nearest(weight, level) for weight in takers if weight.takes(level)}
        if probe := {weight: near for weight, near in own.items() if near.amount}:
            probes.append(probe)
    found: dict[Weight, dict[Sparsity, float]] = {weight: {} for weight in weights}
    for probe, savings in zip(probes, speeds.savings(probes), strict=True):
        for weight, saved in savings.items():
            found[weight][probe[weight]] = saved
    for weight, measured in found.items():
        gaining = {level.kind for level, saved in measured.items() if saved > 0}
        found[weight] = {level: saved for level, saved in measured.items() if level.kind in gaining}
    return {weight: measured for weight, measured in found.items() if measured}


def _nearest(weight: Weight, sparsity: Sparsity) -> Sparsity:
    """With a width that runs well, which `compile` need not pad."""
    if sparsity.pattern != INPUTS:
        return sparsity
    channels = weight.as_filters(weight.stored.detach()).shape[1]
    wanted = math.ceil(round(channels * (1 - sparsity.amount)) / _LANES) * _LANES
    width = good_width(wanted, weight.stored.device.type)
    return replace(sparsity, amount=max(0.0, 1 - width / channels))


def _interpolated(weight: Weight, measured: Sequence[Option]) -> list[Option]:
    """Time follows the weights that remain, and the error a power of the odds of being pruned."""
    options = {option.sparsity: option for option in measured}
    for low, high in itertools.pairwise(measured):
        if low.sparsity.kind != high.sparsity.kind:
            continue
        ends = np.array([low.sparsity.amount, high.sparsity.amount])
        logs = np.log(np.maximum([low.error, high.error], 1e-30))
        for amount in np.arange(ends[0] + _STEP, ends[1] - _STEP / 2, _STEP).round(2):
            sparsity = _nearest(weight, replace(low.sparsity, amount=float(amount)))
            saved = np.interp(sparsity.amount, ends, [low.saved, high.saved])
            error = np.exp(np.interp(_log_odds(sparsity.amount), _log_odds(ends), logs))
            options.setdefault(sparsity, Option(sparsity, float(saved), float(error)))
    return [option for option in options.values() if option.saved > 0]


def _log_odds(share: Any) -> Any:
    return np.log(share / (1 - share))
