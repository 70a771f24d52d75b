"""Measures how far pruning each layer alone moves the model's outputs."""

import bisect
import contextlib
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from sparsify.calibration.data import Batches
from sparsify.calibration.distance import distance, outputs_of
from sparsify.calibration.progress import progress_bar
from sparsify.pruning.patterns import INPUTS, Sparsity
from sparsify.pruning.reconstructing import Fit, Walk
from sparsify.pruning.weights import Weight
from sparsify.support.example import Example
from sparsify.support.shelf import Shelf

_FITTING_SAMPLES = 64
_JUDGING_SAMPLES = 12, 28  # for each trial, at least and at most
_ALL_JUDGING_SAMPLES = 800
_LARGEST_BATCH = 16
_FEWEST_CLASSES = 10  # of other outputs, the mean is then too small a part to miss
_EFFORT = 0.35  # of a full solution, which is enough to compare layers
_FINAL_SHARE = 0.7  # of this error that the full solution leaves, unless whole channels go
_FILTERS = 128  # enough to show how a layer's error grows with the amount
_TELLING = 0.05  # of the largest error; a smaller one would drown in rounding
_LARGEST_ERROR = 1e6


def sensitivities(
    model: nn.Module,
    levels: Mapping[Weight, Sequence[Sparsity]],
    batches: Batches,
    progress: bool | None,
) -> tuple[dict[Weight, dict[Sparsity, float]], dict[Weight, Tensor]]:
    """What each level adds to the outputs' squared relative error, for the layers that data fits.

    Also a score for each weight, which gives masks much like the final ones.
    """
    trials = sum(len({level.kind for level in own}) for own in levels.values())
    fewest, most = _JUDGING_SAMPLES
    fitting, judging = _split(batches.sizes, min(max(_ALL_JUDGING_SAMPLES // trials, fewest), most))
    errors: dict[Weight, dict[Sparsity, float]] = {}
    scores = {}
    with Shelf() as shelf:
        walk = Walk(model, levels, batches, fitting, shelf, progress, _EFFORT)
        calls, expected = [], []
        for index in judging:
            with batches.blaming(index) as call:
                calls.append(_shortened(call, walk.twin))
                expected += _outputs(walk.twin, calls[-1:])
        with progress_bar(progress, "Measuring sensitivity", len(walk.fitted)) as step:
            for weight, fits in walk:
                errors[weight] = {}
                for _, alike in itertools.groupby(levels[weight], lambda level: level.kind):
                    # One run shows how much of the layer's own error reaches the outputs.
                    own = {level: _own_error(fits, level) for level in alike}
                    tried = next(k for k in own if own[k] >= _TELLING * max(own.values()))
                    with walk.trying(fits, [fit.problem.solve(tried, _EFFORT)[0] for fit in fits]):
                        moved = distance(_outputs(walk.twin, calls), expected).relative_error
                    reach = min(moved**2, _LARGEST_ERROR) / (own[tried] or 1)
                    reach *= 1 if tried.pattern == INPUTS else _FINAL_SHARE
                    errors[weight] |= {level: reach * error for level, error in own.items()}
                scores[weight] = torch.cat([fit.problem.scores() for fit in fits])
                step()
    return errors, scores


def _split(sizes: Sequence[int], judged: int) -> tuple[range, range]:
    """The batches to fit and those to judge by, which overlap only if there is just one.

    Late layers learn their samples, and look ten times as robust on other crops of them. So the
    batches are taken in order: data that repeats its images gives them all before it starts again.
    """

    def end(start: int, samples: int) -> int:
        sums = list(itertools.accumulate(sizes[start:]))
        return start + min(bisect.bisect_left(sums, samples) + 1, len(sums))

    middle = min(end(0, _FITTING_SAMPLES), len(sizes) - 1)
    return range(max(1, middle)), range(middle, end(middle, judged))


def _outputs(model: nn.Module, calls: Sequence[Example]) -> list[list[Tensor]]:
    """What all of a classifier's scores share changes no answer, and varies most."""
    found = outputs_of(model, calls)
    for own in found:
        if len(own) == 1 and own[0].dim() == 2 and own[0].shape[1] >= _FEWEST_CLASSES:
            own[0] -= own[0].nan_to_num(0, 0, 0).mean(1, keepdim=True)
    return found


def _own_error(fits: Sequence[Fit], level: Sparsity) -> float:
    problems = [fit.problem.first(_FILTERS) for fit in fits]
    return sum(problem.error(problem.solve(level, _EFFORT)[0]) for problem in problems)


def _shortened(call: Example, model: nn.Module) -> Example:
    """The model runs once for every layer, so a large batch is cut, if the model takes that."""
    if call.batch_size > _LARGEST_BATCH:
        with contextlib.suppress(Exception):
            outputs_of(model, [short := call.at_batch_size(_LARGEST_BATCH)])
            return short
    return call
