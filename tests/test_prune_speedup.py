"""`prune` for a speed."""

import itertools
import random

import pytest
import torch
from torch import nn

import sparsify
from sparsify.pruning import budgeting
from sparsify.pruning.patterns import Sparsity
from sparsify.pruning.speeds import Speeds


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.free = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        return self.loud(x) + 0.01 * self.quiet(x) + 0.001 * self.free(x)


class MadeUpSpeeds:
    """100 us for each layer, and a sparse kernel that draws level at 70%. `free` never gains."""

    def __init__(self, *_):
        pass

    def savings(self, probes):
        return [self._savings(masks) for masks in probes]

    def _savings(self, masks):
        gains = {w: 100 - 100 * float(mask.float().mean()) / 0.3 for w, mask in masks.items()}
        return {w: -1.0 if w.path == "free" else gain for w, gain in gains.items()}

    def race(self, masks):
        saved = sum(max(0, gain) for gain in self._savings(masks).values())
        return 300, 300 - saved**2 / 200  # layers alone promise more than the whole gives


@pytest.fixture
def made_up_speeds(monkeypatch):
    monkeypatch.setattr(sparsify.pruning, "Speeds", MadeUpSpeeds)


def test_the_layers_that_matter_least_pay_for_the_speed(made_up_speeds):
    model = sparsify.prune(Branches(), speedup=1.4, data=torch.randn(256, 64))
    masks = {w: w.module.weight_mask for w in sparsify.pruning.prunable(model, "free")}
    before, after = MadeUpSpeeds().race(masks)
    assert before / after == pytest.approx(1.4, rel=0.03)
    assert model.quiet.weight_mask.mean() < 0.05 < 0.15 < model.loud.weight_mask.mean()
    assert not hasattr(model.free, "weight_mask")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speedup": 3}, r"out of reach.* 2\.00x"),
        ({"speedup": 1.1, "skip": ["loud", "quiet"]}, r"out of reach.* 1\.00x"),
        ({"speedup": 0.5}, "over 1"),
        ({"speedup": 2, "amount": 0.5}, "either"),
        ({"speedup": 2, "data": None}, "needs data"),
        ({"speedup": 2, "dtype": torch.int32}, "dtype must be"),
        ({"amount": 0.5, "dtype": torch.float16}, "pass it to compile"),
        ({}, "how much"),
        ({"speedup": 2, "example_input": torch.ones(1, 2, 64)}, "the example's axes"),
    ],
)
def test_what_cannot_be_done_is_said(options, message, made_up_speeds):
    model = Branches()
    with pytest.raises(sparsify.SparsifyError, match=message):
        sparsify.prune(model, **{"data": torch.randn(4, 64), **options})
    assert not list(model.buffers())


@pytest.mark.parametrize("seed", range(10))
def test_no_plan_saves_as_much_with_less_error(seed):
    draw, any_one = random.Random(seed), Sparsity("unstructured", 0.5)
    options = {
        layer: [budgeting.Option(any_one, draw.randint(1, 20), draw.random()) for _ in range(3)]
        for layer in "abcd"
    }
    plans = itertools.product(*([*own, budgeting.Option(any_one, 0)] for own in options.values()))
    best = min(sum(o.error for o in plan) for plan in plans if sum(o.saved for o in plan) > 15.5)
    plan = budgeting.cheapest(options, 15.5).values()
    assert sum(o.saved for o in plan) > 15.5 and sum(o.error for o in plan) == pytest.approx(best)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.attention = nn.Conv2d(64, 64, 1), nn.MultiheadAttention(64, 2)

    def forward(self, x):
        x = self.conv(x).flatten(2).permute(2, 0, 1)
        return self.attention(x, x, x, need_weights=False)[0]


def test_calibration_times_every_kind_of_weight():
    model, x = Mixed(), torch.randn(1, 64, 8, 8)
    example = sparsify.options.check_example(x, None, None)
    weights = sparsify.pruning.prunable(model, None)
    masks = {weight: weight.largest(Sparsity("unstructured", 0.9)) for weight in weights}
    with torch.no_grad():
        speeds = Speeds(model, example, sparsify.options.check_options(example))
        assert set(speeds.savings([masks])[0]) == set(weights)
        assert min(speeds.race(masks)) > 0
    assert model.training and model.conv.weight.all()
