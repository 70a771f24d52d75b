"""Dead channels go, and channels change places, without changing any result."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import sparsify
from sparsify import pipeline
from sparsify.kernels.cuda import ordering
from tests.cases import block, bn, conv, image
from tests.helpers import assert_same, compile_checked, compiled_layer, layer_named, module_of
from tests.int8_models import assert_near, quantised
from tests.kernels.harness import HOPPER

pytestmark = pytest.mark.usefixtures("strict_fp32")


def half_dead(*shape, **options):
    """The norm's shift leaves most of the zeroed filters emitting a constant."""
    unit = block(*shape, **options)
    with torch.no_grad():
        unit[0].weight[1::2] = 0
        unit[1].bias.add_(1.0)
    return unit


@torch.no_grad()
def check(model, device, tmp_path, sizes=((2, 10, 8), (1, 4, 4), (3, 7, 13))):
    model = model.eval().to(device)
    fast = compile_checked(model, image().to(device), kernels=["dense", "csr"])
    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    for batch, height, width in sizes:
        x = torch.randn(batch, 32, height, width, device=device)
        expected = model(x)
        assert_same(fast(x), expected)
        assert_same(loaded(x), expected)
    return fast


BETWEEN = {
    "nothing": nn.Identity,
    "max_pool": lambda: nn.MaxPool2d(3, 2, 1),
    "avg_pool": lambda: nn.AvgPool2d(2, ceil_mode=True),
    "upsample": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "norm_and_mish": lambda: nn.Sequential(bn(), nn.Mish()),
    "prelu": lambda: nn.Sequential(bn(), nn.PReLU(32, init=0.3)),
    "unpadded_depthwise": lambda: block(32, 32, 3, groups=32, keep=1.0, padding=0),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_zeroed_filters_go_through(between, device, tmp_path):
    fast = check(nn.Sequential(half_dead(), BETWEEN[between](), block()), device, tmp_path)
    assert layer_named(fast, "0.0").removed_filters == 16
    assert layer_named(fast, "2.0").weight_shape == (32, 16, 3, 3)
    assert "dead filters are removed" in str(sparsify.report(fast))


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"dilation": 2, "padding": 2}, {"padding": (0, 3)}, {"padding": 0}],
    ids=str,
)
def test_borders_stay_exact_at_every_size(options, device, tmp_path):
    sizes = [(2, side, side + 1) for side in range(3, 9)]
    fast = check(nn.Sequential(half_dead(), block(**options)), device, tmp_path, sizes)
    assert layer_named(fast, "1.0").removed_channels == 16


@pytest.mark.parametrize(
    "uneven",
    [
        lambda: nn.AvgPool2d(3, 1, 1),
        lambda: block(groups=32, keep=1.0),
        lambda: nn.ConstantPad2d(1, 2.0),
    ],
)
def test_a_constant_that_padding_has_made_uneven_stays(uneven, device, tmp_path):
    first = half_dead()
    first[1].bias.data.add_(4.0)
    fast = check(nn.Sequential(first, uneven(), block()), device, tmp_path)
    assert layer_named(fast, "0.0").removed_filters == 0


def test_unread_channels_go_through_a_depthwise_layer_and_a_gate(device, tmp_path):
    def forward(self, x):
        x = self.depthwise(self.expand(x))
        return self.project(x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid())

    parts = {"expand": block(), "depthwise": block(groups=32, keep=1.0), "gate": conv(32, 32, 1)}
    model = module_of(forward, **parts, project=conv(32, 8, 1, keep=1.0))
    model.project.weight.data[:, 8:] = model.gate.weight.data[:, 8:] = 0
    fast = check(model, device, tmp_path)
    assert [layer.weight_shape[0] for layer in sparsify.report(fast).layers] == [8, 8, 8, 8]


def test_concatenations_residuals_and_the_classifier(device, tmp_path):
    def forward(self, x):
        a = self.a(x)
        joined = torch.cat([x, F.relu(self.b(a) + a), self.c(x)], 1)
        out = F.relu(self.d(joined) + self.e(x))
        return self.fc(F.adaptive_avg_pool2d(out, 1).flatten(1))

    parts = {name: half_dead() for name in "ace"}
    model = module_of(forward, **parts, b=half_dead()[:2], d=half_dead(96)[:2], fc=nn.Linear(32, 5))
    fast = check(model, device, tmp_path)
    assert layer_named(fast, "d.0").weight_shape == (16, 64, 3, 3)
    assert layer_named(fast, "fc").weight_shape == (5, 16)


@pytest.mark.parametrize(
    "peek",
    [lambda y: y, lambda y: y[:, 1], lambda y: y.new_ones(y.shape[1]), lambda y: y.mean(1)],
)
def test_channels_that_anything_else_sees_stay(peek, device, tmp_path):
    model = module_of(lambda self, x: (self.b(y := self.a(x)), peek(y)), a=half_dead(), b=block())
    assert layer_named(check(model, device, tmp_path), "a.0").removed_filters == 0


def test_a_constant_channel_is_not_followed_through_complex_numbers(device, tmp_path):
    turn = nn.Parameter(torch.full((32, 1, 1), 1 + 2j))
    model = module_of(
        lambda self, x: self.b((self.a(x) * self.turn).abs()), a=half_dead(), b=block(), turn=turn
    )
    check(model, device, tmp_path)


def test_widths_are_rounded_and_no_sparse_removes_nothing():
    model = nn.Sequential(block(), block(keep=1.0)).eval()
    model[0][0].weight.data[11:] = 0
    assert layer_named(sparsify.compile(model, image()), "0.0").weight_shape[0] == 16
    assert (
        layer_named(sparsify.compile(model, image(), kernels="no_sparse"), "0.0").removed_filters
        == 0
    )


def test_gradients_pass_a_narrowed_layer():
    model = nn.Sequential(half_dead(), block()).eval()
    fast = compile_checked(model, image(), kernels=["csr"])
    x = image().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (fast, model)))


def small_integer_resnet(density):
    model = torchvision.models.resnet.BasicBlock(64, 64, norm_layer=lambda width: nn.Identity())
    model = nn.Sequential(nn.Conv2d(16, 64, 1), nn.ReLU(), model, nn.Conv2d(64, 8, 1, bias=False))
    for parameter in model.parameters():
        signs = torch.randint(0, 2, parameter.shape) * 2.0 - 1
        parameter.data = signs * (torch.rand(parameter.shape) < density)
    return model.half().eval()


@pytest.fixture
def pretend_hopper(monkeypatch):
    real = pipeline.Context.of
    monkeypatch.setattr(pipeline.Context, "of", lambda *args: replace(real(*args), target=HOPPER))


@torch.no_grad()
def test_reordering_loses_no_weight_and_lessens_the_work(pretend_hopper, device, monkeypatch):
    model = small_integer_resnet(0.06).to(device)
    x = torch.randint(-1, 2, (2, 16, 6, 5), device=device).half()
    fast = compile_checked(model, x, kernels=["two_four"])
    assert torch.equal(fast(x), model(x))
    for name in ("conv1", "conv2"):
        assert layer_named(fast, f"2.{name}").is_reordered
        before, after = getattr(model[2], name).weight, getattr(fast, f"layer_2_{name}").weight
        assert ordering.relative_work(after != 0) < 0.8 * ordering.relative_work(before != 0)
    monkeypatch.setattr(ordering, "channel_order", None)  # the second time, the cache has it
    assert layer_named(sparsify.compile(model, x, kernels=["two_four"]), "2.conv2").is_reordered


@torch.no_grad()
def test_an_8_bit_model_is_reordered_too(pretend_hopper):
    model = nn.Sequential(conv(32, 64, keep=1.0), nn.ReLU(), conv(64, 64, keep=0.06)).eval()
    fast = quantised(model, x := image(), kernels=["two_four"])
    before, after = model[2].weight, compiled_layer(fast, "2").weight
    assert after.dtype == torch.int8
    assert ordering.relative_work(after != 0) < 0.9 * ordering.relative_work(before != 0)
    assert_near(fast(x), model(x))
    sparsify.verify(model, fast, x)


def test_reordering_spares_a_producer_pruned_in_vectors(pretend_hopper):
    model = (
        nn.Sequential(conv(32, 128, keep=1.0), nn.ReLU(), conv(128, 64, keep=0.08)).half().eval()
    )
    sparsify.prune(model[0], 0.8, pattern="vector", block=16)
    assert not layer_named(sparsify.compile(model, image().half()), "2").is_reordered
