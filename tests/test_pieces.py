"""Batches that go through a graph in pieces: the proof, the choice and the result."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import sparsify
from sparsify.calibration.timer import Timer
from sparsify.kernels.csr.cpu import host
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.pieces import may_run_in_pieces, read_piece_sizes, run_in_pieces

BATCH = 5  # and as many channels and rows, so that mixing up the axes raises no error
EACH_SAMPLE = torch.arange(BATCH).view(-1, 1, 1, 1).float()
EACH_CHANNEL = torch.arange(BATCH).float()


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(5, 5, 3, padding=1), nn.Linear(5, 5)
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(self, x, self.conv(x))


APART = {
    "residual": lambda m, x, y: F.relu(y + x),
    "gate": lambda m, x, y: y * y.mean((2, 3), keepdim=True).sigmoid(),
    "pool": lambda m, x, y: m.linear(F.adaptive_avg_pool2d(F.max_pool2d(y, 2), 1).flatten(1)),
    "view": lambda m, x, y: y.reshape(y.size(0), -1).softmax(-1),
    "unpacked shape": lambda m, x, y: y.reshape(y.shape[0], y.shape[1] * 5, 5).sum(1),
    "join": lambda m, x, y: torch.cat([x, y], 1),
    "resize": lambda m, x, y: F.pad(F.interpolate(y, size=x.shape[2:]), (1, 2)),
    "permute": lambda m, x, y: F.layer_norm(y.permute(0, 2, 3, 1), (5,)).transpose(1, 3),
    "constant": lambda m, x, y: y.tanh() * EACH_CHANNEL,
    "two outputs": lambda m, x, y: {"map": y, "peak": y.amax((1, 2, 3))},
}
TOGETHER = {
    "mean of the batch": lambda m, x, y: y - y.mean(0, keepdim=True),
    "negative axis": lambda m, x, y: y.softmax(-4),
    "mean of everything": lambda m, x, y: y - y.mean(),
    "batch statistics": lambda m, x, y: F.batch_norm(y, None, None, training=True),
    "batch size": lambda m, x, y: y / y.size(0),
    "batch size in a shape": lambda m, x, y: F.interpolate(y, size=y.shape[:2]),
    "joined batches": lambda m, x, y: torch.cat([x, y]),
    "flattened batch": lambda m, x, y: y.flatten(),
    "reshaped batch": lambda m, x, y: y.reshape(25, -1),
    "transposed": lambda m, x, y: y.transpose(0, 1) + 1,
    "permuted": lambda m, x, y: y.permute(1, 0, 2, 3) + 1,
    "padded batch": lambda m, x, y: F.pad(y, (0, 0, 0, 0, 0, 0, 1, -1)),
    "normalised batch": lambda m, x, y: F.layer_norm(y, (5, 5, 5, 5)),
    "constant for each sample": lambda m, x, y: y.tanh() + EACH_SAMPLE,
    "misaligned ranks": lambda m, x, y: y + y.mean(3),
    "samples as channels": lambda m, x, y: m.conv(y.mean(1)),
    "samples as features": lambda m, x, y: m.linear(y.mean((1, 2, 3))),
    "unknown operation": lambda m, x, y: y.roll(1, 0),
    "random": lambda m, x, y: F.dropout(y, 0.5, True),
    "returns its input": lambda m, x, y: (x.flatten(1), y),
    "outputs share memory": lambda m, x, y: (y, y.flatten(1)),
    "writes to its input": lambda m, x, y: y + x.mul_(2),
}


def images(batch=BATCH):
    return torch.randn(batch, 5, 5, 5)


def compile_with(model, x, **options):
    return sparsify.compile(model, x, kernels=["dense"], **{"cache": False, **options})


@pytest.fixture
def clock(monkeypatch):
    """A cache that holds two images, and a verdict of the test's choosing for whole and pieces."""
    times = [2.0, 1.0]
    monkeypatch.setattr(host, "last_cache_bytes", lambda: 3 * 4 * 125 * 5 // 2 + 1)

    class Rigged(Timer):
        def sampler(self, work, microseconds):
            work()
            return lambda: times[work.func is run_in_pieces]

    monkeypatch.setattr("sparsify.calibration.pieces.Timer", Rigged)
    return times


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that reaches a convolution. A hook would turn pieces off."""
    seen, forward = [], FusedLayer.forward

    def noted(layer, x, *residual):
        seen.extend([len(x)] * (layer.form == "conv2d"))
        return forward(layer, x, *residual)

    monkeypatch.setattr(FusedLayer, "forward", noted)
    return seen


@pytest.mark.parametrize("name", APART)
@torch.no_grad()
def test_pieces_give_the_values_and_strides_of_the_whole(name, clock, batches):
    model = Then(APART[name])
    fast = compile_with(model, images())
    for x in (images(), images(7).contiguous(memory_format=torch.channels_last)):
        batches.clear()
        torch.testing.assert_close(fast(x), model(x), check_stride=True)
        assert len(batches) > 1 and sum(batches) == len(x)


@pytest.mark.parametrize("name", TOGETHER)
def test_a_graph_that_could_tell_is_never_cut(name, clock):
    fast = compile_with(Then(TOGETHER[name]), images())
    assert fast.convention is not None and not fast.calls_python
    assert not fast.piece_sizes
    assert not read_piece_sizes(fast, [[BATCH, 2]])


def test_a_resnet_is_proved():
    block = torchvision.models.resnet.Bottleneck(8, 2)
    stem = [nn.Conv2d(5, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    model = nn.Sequential(*stem, block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    assert may_run_in_pieces(compile_with(model.eval(), images(1)))


def test_calibration_turns_down_pieces_that_are_no_faster_and_remembers(clock, batches, tmp_path):
    model, x = Then(APART["residual"]), images()
    for clock[:] in ([1.0, 0.99], [2.0, 1.0]):
        fast = compile_with(model, x, cache=tmp_path)
        batches.clear()
        fast(x)
        assert batches == [BATCH]


def test_calls_that_could_tell_run_whole(clock, batches):
    fast = compile_with(Then(APART["residual"]), images())
    batches.clear()
    fast(images().transpose(0, 1))
    fast(images().requires_grad_())
    fast(images(0))
    with next(fast.regions())[1].register_forward_hook(lambda *_: None):
        fast(images())
    assert batches == [BATCH, BATCH, 0, BATCH]


@torch.no_grad()
def test_inputs_that_broadcast_run_whole(clock):
    class Sum(Then):
        def forward(self, x, shift):
            return self.conv(x).tanh() + shift

    model = Sum(None)
    fast = compile_with(model, (images(), images()))
    assert any(fast.piece_sizes.values())
    for inputs in [(images(), images()), (images(), images(1)), (images(1), images())]:
        torch.testing.assert_close(fast(*inputs), model(*inputs))


def test_the_choice_is_saved(clock, batches, tmp_path):
    fast, x = compile_with(Then(APART["gate"]), images()), images()
    sparsify.save(fast, tmp_path / "model.sparsify")
    loaded = sparsify.load(tmp_path / "model.sparsify")
    batches.clear()
    out = loaded(x)
    assert batches == [2, 2, 1] and torch.equal(out, fast(x))
