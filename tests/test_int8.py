"""`compile(dtype=torch.int8)`: what has 8 bits, what it costs, and what the data may be."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sparsify
from sparsify import SparsifyError, SparsifyWarning, pipeline
from sparsify.calibration.measuring import Measurer
from sparsify.quantising import speeds
from sparsify.quantising.ranges import Histogram, best_quantisation, quantised_weight
from tests.cases import block, bn, conv, thin
from tests.helpers import compiled_layer, compiled_layers, layer_named, module_of, only_kernels
from tests.int8_models import (
    WIDTH,
    assert_near,
    conversions,
    images,
    neck,
    precisions,
    quantised,
    residual,
    spare_the_gpu,
)
from tests.random_networks import C, random_network
from tests.test_random_graphs import Program

pytestmark = pytest.mark.usefixtures("strict_fp32", "without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("build", [residual, neck])
def test_values_stay_in_8_bits_between_the_layers(build, device):
    model = build().to(device)
    fast = quantised(model, images(2, device))
    assert set(precisions(fast).values()) == {torch.int8}
    assert conversions(fast) == ["dequantise", "quantise"]
    others = images(5, device, size=8), images(2, device).to(memory_format=torch.channels_last)
    with only_kernels():
        for x in (images(2, device), *others):
            for _ in range(3):  # a tape, or a CUDA graph
                assert_near(fast(x), model(x))


def test_the_report_gives_the_cost_on_samples_that_set_no_range(tmp_path):
    model, data = residual(), images(64)
    with mock.patch.object(Histogram, "add", autospec=True, side_effect=Histogram.add) as add:
        fast = quantised(model, images(2), data=data)
        seen = [call.args[1] for call in add.call_args_list if call.args[1].shape[1] == 3]
    (unseen,) = (x for x in data.split(16) if not any(torch.equal(x, other) for other in seen))
    report = sparsify.report(fast)
    found, ours, theirs = report.quantisation, fast(unseen), model(unseen)
    assert (found.calibrated_samples, found.judged_samples, found.judged_on) == (48, 16, "held out")
    assert found.relative_error == pytest.approx(
        float((ours - theirs).norm() / theirs.norm()), rel=0.1
    )
    assert found.agreement == pytest.approx(
        float((ours.argmax(1) == theirs.argmax(1)).float().mean()), abs=0.07
    )
    assert all(k.precision == "int8" and 0.001 < k.int8_error < 0.04 for k in report.layers)
    for suffix in ("txt", "md", "html"):
        report.save(path := tmp_path / f"report.{suffix}")
        assert "6 of 6 layers run in 8 bits" in path.read_text()
    assert type(report).from_dict(report.to_dict()).quantisation == found


def test_zeros_stay_zero_and_each_filter_has_its_own_scale():
    weight = thin(nn.Conv2d(8, 4, 3)).weight * torch.tensor([1e-6, 1, 1e4, 0]).view(-1, 1, 1, 1)
    steps, scales = quantised_weight(weight, is_on_steps=False)
    assert not steps[weight == 0].any()
    assert steps.flatten(1).abs().amax(1).tolist() == [127, 127, 127, 0]
    assert (
        (steps * scales.view(-1, 1, 1, 1) - weight).abs().amax((1, 2, 3)) <= 0.501 * scales
    ).all()


@pytest.mark.parametrize("may_shift", [False, True])
@pytest.mark.parametrize("shape", [torch.relu, F.silu, torch.clone, lambda x: -x.abs()])
def test_a_range_has_nearly_the_least_error_on_other_samples(shape, may_shift):
    seen, x = map(shape, torch.distributions.Laplace(0, 1).sample((2, 200_000)))
    histogram = Histogram(x.device)
    for piece in seen.chunk(3):
        histogram.add(piece)
    best = best_quantisation([histogram], may_shift)

    def error(factor):
        form = replace(best, scale=best.scale * factor)
        return float((form.dequantise(form.quantise(x), x.dtype) - x).square().sum())

    assert error(1) < 1.25 * min(map(error, torch.linspace(0.4, 2, 17).tolist()))
    is_one_sided = shape is F.silu or x.max() <= 0
    assert (best.zero_point != 0) == (may_shift and bool(is_one_sided))
    assert best.dtype == (torch.uint8 if shape is torch.relu or best.zero_point else torch.int8)


@pytest.mark.parametrize(
    ("x", "least", "most"),
    [
        (torch.cat([torch.rand(2**21), torch.tensor([3.0])]), 1.0, 2.2),  # an outlier is clipped
        (torch.randn(50, generator=torch.Generator().manual_seed(0)).abs(), 2.5, 5.0),
        (F.relu6(10 * torch.randn(1000)), 5.99, 6.01),
    ],
    ids=["many", "few", "bounded"],
)
def test_a_range_leaves_room_only_where_later_samples_need_it(x, least, most):
    histogram = Histogram(x.device)
    histogram.add(x)
    assert least < 255 * best_quantisation([histogram], False).scale < most


def test_removing_dead_channels_keeps_runs_of_four_whole():
    model = nn.Sequential(block(3, 64), conv(64, 8, 1, keep=1)).eval()
    model[0][0].weight[[1, 6, *range(9, 31)]] = 0
    model[1].weight *= (torch.rand(8, 16, 1, 1) < 0.5).repeat_interleave(4, 1)
    fast = quantised(model, x := images(2))
    assert compiled_layer(fast, "1").geometry.in_channels == 48
    runs = compiled_layer(fast, "1").weight.ne(0).view(8, -1, 4).sum(2)
    assert runs[runs > 0].float().mean() > 3.8
    assert_near(fast(x), model(x))


def test_the_bias_makes_up_for_the_mean_that_rounding_moves():
    layer = nn.Linear(64, 4).eval()
    layer.weight.fill_(0.0039)[:, 0] = 1  # all the others round to zero
    data = 1 + 0.01 * torch.randn(48, 64)
    assert_near(quantised(layer, data[:2], data=data)(data), layer(data), 0.01)


def faint(layer):
    """It reads a channel that is far too small for the tensor's steps."""
    layer.weight[:, 1:] = 0
    layer.weight[:, 0] *= 1e3
    layer.bias.zero_()
    return layer


def test_a_layer_that_loses_too_much_stays_floating_and_gets_all_its_bits(device):
    first = conv(3, WIDTH, keep=1)
    first.weight[0] *= 1e-3
    first.bias[0] = 0
    model = module_of(
        lambda m, x: (m.coarse(y := m.first(x)), m.fine(y)),
        first=first,
        coarse=conv(WIDTH, 8),
        fine=faint(conv(WIDTH, 8, keep=1)),
    ).to(device)
    fast = quantised(model, x := images(2, device))
    floating = torch.float16 if x.is_cuda else torch.float32
    assert precisions(fast) == {"first": torch.int8, "coarse": torch.int8, "fine": floating}
    assert "would change its result by 100%" in layer_named(fast, "fine").why_floating
    assert "fine: stays in fp" in str(sparsify.report(fast))
    assert_near(fast(x), model(x))


def test_a_layer_whose_small_error_the_model_magnifies_stays_floating():
    model = module_of(
        lambda m, x: m.c(F.instance_norm(m.b(m.a(x)), eps=1e-12)),
        a=conv(3, WIDTH, keep=1),
        b=conv(WIDTH, 4, 1, keep=1),
        c=conv(4, 4, keep=1),
    )
    model.a.weight[0] *= 1e-3
    model.a.bias[0] = model.b.bias[0] = model.b.weight[0, 1:] = 0  # b's first channel is as faint
    fast = quantised(model, x := images(2))
    assert precisions(fast) == {"a": torch.int8, "b": torch.float32, "c": torch.int8}
    assert "in it alone" in layer_named(fast, "b").why_floating
    assert layer_named(fast, "b").int8_error < 0.03
    assert_near(fast(x), model(x))


@pytest.mark.parametrize(
    ("slow", "conversion", "expected"),
    [(None, 0.0, set()), (10, 0.0, {"fc"}), (WIDTH, 0.0, None), (None, 1e4, "all")],
)
def test_layers_that_gain_nothing_stay_floating(slow, conversion, expected, monkeypatch):
    measure = Measurer.measure

    def with_fixed_times(self, benches, title):
        outcomes = measure(self, benches, title)
        for subject, outcome in outcomes.items():
            (layer,) = subject.region.layers
            time = (
                100.0
                if not layer.formats
                else 500.0
                if layer.geometry.out_channels == slow
                else 50.0
            )
            outcome.candidates = [replace(c, microseconds=time) for c in outcome.candidates]
        return outcomes

    monkeypatch.setattr(Measurer, "measure", with_fixed_times)
    monkeypatch.setattr(speeds.Speeds, "_pass", lambda *_: conversion)
    model, x = residual(), images(2)
    if expected == "all":
        model = nn.Sequential(block(3, WIDTH), conv(WIDTH, 8)).eval()
        with pytest.warns(SparsifyWarning, match="no layer runs in 8 bits"):
            fast = quantised(model, x, kernels=None)
    else:
        fast = quantised(model, x, kernels=None)
    floating = {name for name, dtype in precisions(fast).items() if dtype != torch.int8}
    named = {None: {"stem.0", "a.0", "b.0"}, "all": set(precisions(fast))}
    assert floating == (expected if isinstance(expected, set) else named[expected])
    assert all("us at batch 2" in layer_named(fast, name).why_floating for name in floating)
    assert_near(fast(x), model(x))


@pytest.mark.parametrize(
    ("gain", "dtype"), [(1, torch.float16), (1e5, torch.float32), (1e-6, torch.float32)]
)
def test_the_floating_parts_have_fp16_where_the_data_allows(gain, dtype, device, monkeypatch):
    spare_the_gpu(device, gain < 1)
    if device.type == "cpu":
        monkeypatch.setattr(pipeline, "_narrow_dtype", lambda *_: torch.float16)
    model = nn.Sequential(conv(3, 8, bias=False), nn.Tanh(), conv(8, 8, bias=False)).eval()
    model[2].weight *= gain
    fast = quantised(model.to(device), x := images(2, device), kernels="dense")
    assert compiled_layer(fast, "2").out_dtype == dtype
    assert_near(fast(x), model(x))


def test_a_large_output_does_not_hide_the_error_of_a_small_one():
    class Detector(nn.Sequential):
        def forward(self, x):
            return super().forward(x), 1000 * x

    model, x = Detector(block(3, WIDTH), conv(WIDTH, 8)).eval(), images(2)
    fast = quantised(model, x)
    error = float((fast(x)[0] - model(x)[0]).norm() / model(x)[0].norm())
    assert sparsify.report(fast).quantisation.relative_error == pytest.approx(error, rel=0.5)


def with_dead_channels():
    model = nn.Sequential(block(3, 64), block(64, WIDTH), conv(WIDTH, 8, 1))
    model[0][0].weight[::2] = 0
    model[0][1].bias.add_(1.0)
    return model


FORMS = {
    "border": with_dead_channels,
    "transposed": lambda: nn.Sequential(
        block(3, WIDTH), nn.ConvTranspose2d(WIDTH, 8, 3, 2, 1), bn(8), nn.ReLU(), conv(8, 8)
    ),
    "grouped": lambda: nn.Sequential(
        block(3, WIDTH),
        conv(WIDTH, WIDTH, groups=WIDTH, keep=1),
        nn.ReLU6(),
        conv(WIDTH, 8, groups=2),
    ),
    "sequence": lambda: nn.Sequential(
        nn.Flatten(2), nn.Conv1d(3, 12, 3, padding=2), nn.GELU(), nn.Linear(146, 8), nn.Linear(8, 4)
    ),
    "padded": lambda: nn.Sequential(
        block(3, WIDTH),
        nn.PixelShuffle(2),
        nn.ConstantPad2d((0, 1, 2, 0), 0.0),
        nn.ChannelShuffle(2),
        nn.MaxPool2d(2),
        conv(4, 8),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_layer_has_8_bits(name, device, tmp_path):
    spare_the_gpu(device, name in ("grouped", "sequence"))
    model = FORMS[name]().eval().to(device)
    fast = quantised(model, images(2, device), kernels="csr")  # dead channels go only for such
    layers = compiled_layers(fast)
    assert all(layer.dtype == torch.int8 for layer in layers)
    assert any(layer.border is not None for layer in layers) == (name == "border")
    assert "dequantise" not in conversions(fast)
    x = images(3, device)
    assert_near(fast(x), model(x))
    sparsify.verify(model, fast, x)
    sparsify.save(fast, tmp_path / "model")
    assert_near(sparsify.load(tmp_path / "model")(x), fast(x), 0.01)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_keep_their_results_strides_and_effects(seed, device):
    spare_the_gpu(device, seed > 0)
    torch.manual_seed(seed)
    model, channels = (Program(seed).eval(), 16) if seed % 2 else (random_network(seed), C)
    x = images(2, device, channels, 6)
    fast = quantised(model.to(device), x)
    for call in (x, x, images(3, device, channels, 6).to(memory_format=torch.channels_last)):
        ours, theirs = call.clone(), call.clone()
        assert_near((fast(ours), ours), (model(theirs), theirs), 0.1)


@pytest.mark.parametrize("build", [residual, neck])
def test_a_nan_fills_that_samples_results_and_no_others(build, device):
    spare_the_gpu(device, build is neck)
    fast = quantised(build().to(device), x := images(3, device))
    clean = fast(x)
    for poison in (torch.nan, torch.inf, -torch.inf, torch.nan):
        x[1, 2, -1, 0] = poison
        result = fast(x)
        assert result[1].isnan().all() and torch.equal(result[::2], clean[::2])


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: m.a(x.nan_to_num()), [False, False]),
        (lambda m, x: m.a(x).flip(0), [True, True]),
        (lambda m, x: m.a(x)[:, 1:3].sigmoid_(), [True, False]),
        (lambda m, x: torch.zeros_like(m.a(x)).copy_(m.a(x)), [True, False]),
        (lambda m, x: m.hooked(m.a(x)), [True, False]),
        (lambda m, x: m.mixing(x) if x.isfinite().any() else x, [True, True]),
    ],
    ids=["removed", "mixed", "view", "written", "python", "mixed in python"],
)
def test_a_nan_goes_where_the_source_takes_it(forward, expected):
    hooked, mixing = nn.Identity(), module_of(lambda m, x: m.a(x).flip(0), a=conv(3, 8))
    hooked.register_forward_hook(lambda *_: None)
    model = module_of(forward, a=conv(3, 8), hooked=hooked, mixing=mixing)
    fast = quantised(model, x := images(2))
    x[0, 0, 0, 0] = torch.nan
    assert fast(x).isnan().flatten(1).all(1).tolist() == expected
    assert fast(x).isnan().any() == any(expected)


def test_minus_infinity_in_a_mask_is_no_nan():
    model = module_of(
        lambda m, x, mask: m.b((m.a(x) + mask).softmax(1)), a=nn.Linear(8, 8), b=nn.Linear(8, 4)
    )
    mask = torch.zeros(16, 8).index_fill(1, torch.tensor([3]), -torch.inf)
    data = [(torch.randn(16, 8), mask) for _ in range(3)]
    fast = sparsify.compile(model, data[0], dtype=torch.int8, data=data, kernels="dense")
    assert_near(fast(*data[1]), model(*data[1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, None])
def test_the_model_keeps_its_own_dtype_or_autocasts(dtype, device):
    spare_the_gpu(device, dtype is not None)
    model, x = neck().to(device, dtype), images(2, device).to(dtype)
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype is None):
        fast = quantised(model, x)
        assert set(precisions(fast).values()) == {torch.int8}
        assert_near(fast(x), model(x))


def test_gradients_come_from_the_source():
    model = residual()
    fast, x = quantised(model, images(2)), images(2).requires_grad_()
    with torch.enable_grad(), pytest.warns(SparsifyWarning, match="8 bits"):
        gradients = [torch.autograd.grad(side(x).sum(), x)[0] for side in (fast, model)]
    torch.testing.assert_close(*gradients)


def scaled(m, x, gain=1.0, *, shift):
    return m.a(x * gain + shift)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, s: DataLoader(TensorDataset(x, s, torch.arange(len(x))), 8, shuffle=True),
        lambda x, s: ((a.double(), b) for a, b in zip(x.split(7), s.split(7), strict=True)),
        lambda x, s: [{"x": x, "gain": 2.0, "shift": s, "label": None}],
    ],
    ids=["loader", "generator", "one dict"],
)
def test_data_comes_in_many_forms(form):
    model, x, shift = module_of(scaled, a=nn.Linear(8, 4)), torch.randn(64, 8), torch.randn(64, 8)
    state = torch.get_rng_state()
    fast = sparsify.compile(
        model,
        (x[:2], 2.0),
        example_kwargs={"shift": shift[:2]},
        dtype=torch.int8,
        data=form(x, shift),
        kernels="dense",
    )
    assert torch.equal(state, torch.get_rng_state())
    assert sparsify.report(fast).quantisation.judged_on == "held out"
    assert_near(fast(x, 2.0, shift=shift), model(x, 2.0, shift=shift))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs samples.*pass data="),
        ({"data": images(4), "dtype": None}, "only for quantising"),
        ({"data": []}, "data is empty"),
        ({"data": 3}, "must give batches"),
        ({"data": [images(2), images(2) / 0]}, "batch 1 of data holds NaN"),
        ({"data": [images(1)[0]]}, "must have the example's axes"),
        ({"data": [images(2, channels=4)]}, r"fails on batch 0 of data \(\(2, 4"),
        ({"data": [images(2).byte()]}, "batch 0 of data is not like the example: an input is 4-D"),
    ],
)
def test_bad_data_is_explained(options, message):
    with pytest.raises(SparsifyError, match=message):
        sparsify.compile(conv(3, 8).eval(), images(2), **{"dtype": torch.int8, **options})


def test_batches_that_the_source_answers_do_not_judge():
    model = module_of(lambda m, x: m.a(x) if x.shape[-1] > 10 else m.a(x.relu()), a=conv(3, 8))
    others = list(images(48, size=8).split(8))
    fast = quantised(model, images(2), data=[*others, images(8), images(8)])
    assert sparsify.report(fast).quantisation.relative_error > 0.003
    with pytest.raises(SparsifyError, match=r"every batch of data runs the source.*another path"):
        quantised(model, images(2), data=others)


def test_data_of_zeros_gives_no_range():
    with pytest.warns(SparsifyWarning, match="no layer runs in 8 bits.*all zero"):
        quantised(conv(3, 8).eval(), images(2), data=torch.zeros(32, 3, 12, 12))


def test_a_wrong_kernel_is_not_taken_for_rounding():
    model, x = residual(), images(2)
    source = copy.deepcopy(model)
    with (
        mock.patch("sparsify.runtime.taping._Recording.__call__", lambda *_: (torch.ones(2, 10),)),
        pytest.warns(SparsifyWarning, match="the source model runs"),
    ):
        fast = sparsify.compile(model, x, dtype=torch.int8, data=images(32), kernels="csr")
    assert torch.equal(fast(x), source(x))
