"""Combines the layers' options into the plans that no other beats in both time and error."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsify.pruning.patterns import INPUTS, Sparsity
from sparsify.pruning.weights import Weight

_MOST_PLANS = 1000


@dataclass(frozen=True)
class Option:
    sparsity: Sparsity
    saved: float  # microseconds, if no other layer is pruned
    error: float  # what it adds to the outputs' squared relative error


class Plan(NamedTuple):
    saved: float
    error: float
    options: dict[Weight, Option]


def best_plans(
    options: Mapping[Weight, Sequence[Option]], feeders: Mapping[str, Collection[str]]
) -> list[Plan]:
    """By rising savings. `options` are in the order in which the layers run."""
    nothing = Plan(0.0, 0.0, {})
    groups: dict[Weight, list[Plan]] = {}  # for a layer, and those that feed only it
    for weight, own in options.items():
        plans = [nothing, *(Plan(option.saved, option.error, {weight: option}) for option in own)]
        for feeder in [w for w in groups if w.path in feeders.get(weight.path, ())]:
            before = groups.pop(feeder)
            # Zeros save nothing in filters that are removed anyway.
            removed = [_removed(plan.options.get(weight)) for plan in plans]
            skipped = [_saved_by_zeros(plan.options.get(feeder)) for plan in before]
            plans = _joined(before, plans, np.outer(skipped, removed))
        groups[weight] = plans
    plans = [nothing]
    for group in groups.values():
        plans = _joined(plans, group, 0.0)
    return plans


def _removed(option: Option | None) -> float:
    return option.sparsity.amount if option and option.sparsity.pattern == INPUTS else 0.0


def _saved_by_zeros(option: Option | None) -> float:
    return option.saved if option and option.sparsity.pattern != INPUTS else 0.0


def _joined(first: list[Plan], second: list[Plan], overlap: np.ndarray | float) -> list[Plan]:
    saved = (np.add.outer([p.saved for p in first], [p.saved for p in second]) - overlap).ravel()
    errors = np.add.outer([p.error for p in first], [p.error for p in second]).ravel()
    order = np.lexsort((errors, -saved))
    least = np.minimum.accumulate(errors[order])
    order = order[np.append(True, least[1:] < least[:-1])][::-1]
    order = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_PLANS)).round().astype(int)]
    return [
        Plan(saved[i], errors[i], first[i // len(second)].options | second[i % len(second)].options)
        for i in order
    ]
