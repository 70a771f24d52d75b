"""`prune` for a speed."""

import itertools
import random
import re
from types import MappingProxyType

import pytest
import torch
from torch import nn

import sparsify
from sparsify.pruning import budgeting, sensitivity
from sparsify.pruning.feeders import feeders_of
from sparsify.pruning.patterns import INPUTS, Sparsity
from sparsify.pruning.plans import Option, best_plans
from sparsify.pruning.speeds import Speeds
from sparsify.reporting.patterns import pattern_of


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.free = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        return self.loud(x) + 0.01 * self.quiet(x) + 0.001 * self.free(x)


class MadeUpSpeeds:
    """100 us for each layer, and a sparse kernel that draws level at 70%. `free` never gains."""

    feeders = MappingProxyType({})

    def __init__(self, *_):
        pass

    def savings(self, probes):
        return [self._savings({w: w.largest(own) for w, own in p.items()}) for p in probes]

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
    draw, kinds = random.Random(seed), [Sparsity("unstructured", 0.5), Sparsity(INPUTS, 0.25)]
    weights = sparsify.pruning.prunable(nn.Sequential(*(nn.Linear(1, 1) for _ in range(4))), None)
    options = {w: [Option(k, draw.randint(1, 20), draw.random()) for k in kinds] for w in weights}

    def saved(plan):  # layer 0 feeds layer 2, which may leave it a quarter fewer filters
        overlaps = plan[0] is options[weights[0]][0] and plan[2] is options[weights[2]][1]
        return sum(o.saved for o in plan if o) - (plan[0].saved / 4 if overlaps else 0)

    every = list(itertools.product(*([*own, None] for own in options.values())))
    plans = best_plans(options, {"2": {"0"}})
    assert plans[-1].saved == max(map(saved, every))
    for plan in plans:
        assert plan.saved == saved([plan.options.get(weight) for weight in weights])
        rivals = (sum(o.error for o in one if o) for one in every if saved(one) >= plan.saved)
        assert plan.error == pytest.approx(min(rivals))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.attention = nn.Conv2d(64, 64, 1), nn.MultiheadAttention(64, 2)

    def forward(self, x):
        x = self.conv(x).flatten(2).permute(2, 0, 1)
        return self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_calibration_times_every_kind_of_weight(dtype):
    model, x = Mixed(), torch.randn(1, 64, 8, 8)
    example = sparsify.options.check_example(x, None, None)
    weights = sparsify.pruning.prunable(model, None)
    probe = dict.fromkeys(weights, Sparsity("unstructured", 0.9))
    with torch.no_grad():
        speeds = Speeds(
            model, example, sparsify.options.check_options(example, dtype=dtype), example
        )
        assert set(speeds.savings([probe])[0]) == set(weights)
        assert min(speeds.race({w: w.largest(own) for w, own in probe.items()})) > 0
    assert model.training and model.conv.weight.all()


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.widen = nn.Conv2d(4, 16, 1), nn.Conv2d(16, 64, 1)
        self.mix, self.norm = nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.BatchNorm2d(64)
        self.narrow, self.head = nn.Conv2d(64, 16, 1), nn.Conv2d(16, 16, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.narrow(self.norm(self.mix(self.widen(x).relu())).relu()))


def test_only_a_layer_that_alone_reads_its_channels_may_drop_them():
    model, example = Bottleneck(), sparsify.options.check_example(torch.randn(1, 4, 8, 8), {}, None)
    options = sparsify.options.check_options(example)
    assert feeders_of(model, example, options) == {"narrow": {"widen", "mix"}}
    (weight,) = sparsify.pruning.prunable(model, ["stem", "widen", "mix", "head"])
    speeds = Speeds(model, example, options)
    speeds._times = dict.fromkeys(speeds._times, 1e6)
    (saved,) = speeds.savings([{weight: Sparsity(INPUTS, 0.5)}])
    assert saved == {weight: pytest.approx(3e6, rel=0.01)}  # its own time, and its feeders'


class NarrowingPays:
    """Time follows the channels that layer 2 reads, and no other zeros gain."""

    feeders = MappingProxyType({"2": {"0"}})

    def __init__(self, *_):
        pass

    def savings(self, probes):
        return [{w: 100 * k.amount * (k.pattern == INPUTS) for w, k in p.items()} for p in probes]

    def race(self, masks):
        return 100, 100 * min(float(mask.any(0).float().mean()) for mask in masks.values())


def test_channels_stay_where_other_zeros_reach_the_speed(monkeypatch):
    class BothPay(MadeUpSpeeds):
        feeders = MappingProxyType({"quiet": set()})

        def savings(self, probes):
            patterns.update(level.pattern for probe in probes for level in probe.values())
            return super().savings(probes)

    monkeypatch.setattr(sparsify.pruning, "Speeds", BothPay)
    for speedup, expected in ((1.2, {"unstructured"}), (1.9, {"unstructured", INPUTS})):
        patterns = set()
        sparsify.prune(Branches(), speedup=speedup, data=torch.randn(64, 64))
        assert patterns == expected


def test_channels_that_repeat_others_go_and_the_report_shows_it(monkeypatch):
    monkeypatch.setattr(sparsify.pruning, "Speeds", NarrowingPays)
    model, x = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8)), torch.randn(512, 16)
    with torch.no_grad():
        for tensor in model[0].parameters():
            tensor[16:] = tensor[:16].repeat_interleave(3, 0)
        expected = model.eval()(x)
        fast = sparsify.compile(sparsify.prune(model, speedup=2, data=x), x, kernels=["csr"])
        assert (fast(x) - expected).norm() < 0.1 * expected.norm()
    first, last = (report := sparsify.report(fast)).layers
    assert (first.pattern, first.removed_filters) == ("dense", 32)
    assert (last.pattern, last.sparsity, last.removed_channels) == ("channel", 0.5, 32)
    assert re.search(r"^2 .* channel", str(report), re.MULTILINE)


@pytest.mark.parametrize(
    ("device", "dtype", "names"),
    [
        ("cpu", None, {"unstructured"}),
        ("cpu", torch.int8, {"unstructured", "block 1x4"}),
        ("cuda", torch.float16, {"unstructured", "2:4", "block 64x64", "vector 64"}),
    ],
)
def test_the_patterns_on_offer(device, dtype, names):
    (weight,) = sparsify.pruning.prunable(nn.Linear(256, 256), None)
    levels = budgeting.levels_for(torch.device(device), dtype)
    assert {pattern_of(weight.largest(level)) for level in levels} == {"channel", *names}


@pytest.mark.parametrize(
    ("sizes", "fitting", "judging"),
    [([16] * 9, 4, [4]), ([4] * 30, 16, [16, 17, 18]), ([16] * 3, 2, [2]), ([500], 1, [0])],
)
def test_sensitivity_is_judged_on_samples_that_were_not_fitted(sizes, fitting, judging):
    assert tuple(map(list, sensitivity._split(sizes, 12))) == ([*range(fitting)], judging)


def test_a_plan_is_measured_and_carried_out_on_the_models_device(device, monkeypatch):
    class Steady(Speeds):
        """It compiles and times, and then answers what an idle machine might."""

        def savings(self, probes):
            assert list(map(set, super().savings(probes))) == list(map(set, probes))
            return NarrowingPays().savings(probes)

        def race(self, masks):
            assert min(super().race(masks)) > 0
            return NarrowingPays().race(masks)

    levels = [Sparsity(INPUTS, 0.75), Sparsity("2:4", 0.5)]  # each costs a compile
    monkeypatch.setattr(sparsify.pruning, "levels_for", lambda *_: levels)
    monkeypatch.setattr(sparsify.pruning, "Speeds", Steady)
    width, dtype = (2048, torch.float16) if device.type == "cuda" else (64, torch.float32)
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    model, x = model.to(device, dtype).eval(), torch.randn(8 * width, width, device=device)
    sparsify.prune(model, speedup=4, data=[x])
    assert pattern_of(model[2].weight) == "channel"
    assert model(x.to(dtype)).isfinite().all()
