"""Transposed convolutions, as layers for their phases."""

import random

import pytest
import torch
from torch import nn

import sparsify
from sparsify.runtime.layers import FusedLayer
from tests.cases import bn, conv
from tests.helpers import assert_same, compile_checked, compiled_layers, module_of, only_kernels
from tests.test_layouts import assert_matches, images, operations, rewritten

pytestmark = pytest.mark.usefixtures("strict_fp32")


def random_layer(draw):
    rank = draw.choice([1, 2, 2, 2])
    stride = [draw.choice([1, 2, 2, 3]) for _ in range(rank)]
    size = [draw.randint(s, 5) for s in stride]
    padding = [draw.randrange(k) for k in size]
    extra = [draw.randrange(s) for s in stride]
    dilation = [draw.choice([1, 1, s + 1]) for s in stride]
    kind = nn.ConvTranspose1d if rank == 1 else nn.ConvTranspose2d
    groups, has_bias = draw.choice([1, 1, 2, 4]), draw.random() < 0.7
    layer = kind(4, draw.choice([4, 8]), size, stride, padding, extra, groups, has_bias, dilation)
    for weight in layer.parameters():
        weight.data = torch.randint_like(weight, 1, 4)
    return layer, rank


@torch.no_grad()
def test_any_geometry_is_exact_and_keeps_nan_in_its_window():
    draw = random.Random(0)
    for _ in range(40):
        layer, rank = random_layer(draw)
        model = nn.Sequential(layer).eval()
        inputs = [torch.randint(-3, 4, (2, 4, *size[:rank])).float() for size in ((5, 6), (7, 5))]
        inputs[1][0, 1, 3] = torch.nan
        part = rewritten(model, inputs[0])
        assert all(isinstance(own, FusedLayer) for _, own in part.layers()), layer
        assert sum(own.weight.numel() for _, own in part.layers()) == layer.weight.numel()
        assert_matches(part, model, inputs, tolerance=0)


@pytest.mark.parametrize(
    ("settings", "count"), [((2, 2), 1), ((4, 2, 1), 1), ((3, 1, 1), 1), ((3, 2, 1, 1), 4)], ids=str
)
def test_the_norm_and_activation_fuse_and_layouts_stay_hidden(settings, count, device):
    model = nn.Sequential(conv(8, 8), nn.ConvTranspose2d(8, 8, *settings), bn(8), nn.ReLU())
    model, inputs = model.append(conv(8, 8)).eval().to(device), images(device)
    part = rewritten(model, inputs[0])
    fused = [own.fused_operations for _, own in part.layers() if own.name == "1"]
    assert fused == [["batch_norm", "relu"]] * count and operations(part).count("restore") == 1
    assert_matches(part, model, inputs)
    pixel = torch.randn(2, 1, 1, 8, device=device).permute(0, 3, 1, 2)
    for example in (inputs[2], pixel):
        assert_matches(rewritten(model[1:4], example), model[1:4], inputs)


def test_an_output_size_is_followed_at_any_size(device):
    up = nn.ConvTranspose2d(8, 8, 3, 2, 1)
    model = module_of(lambda m, x: m.up(m.down(x), x.shape), down=nn.Conv2d(8, 8, 3, 2, 1), up=up)
    inputs = images(device, ((2, 4, 7), (1, 5, 6), (2, 1, 1)))
    fast = compile_checked(model.to(device), inputs[0], kernels="dense")
    assert [layer.name for layer in compiled_layers(fast)] == ["down", *["up"] * 4]
    with torch.no_grad(), only_kernels():
        assert_same([fast(x) for x in inputs], [model(x) for x in inputs])


def decoder():
    return nn.Sequential(
        *(nn.Conv2d(8, 32, 3, padding=1), nn.Sigmoid()),
        *(nn.ConvTranspose2d(32, 32, 2, 2), bn(32), nn.Sigmoid()),
        *(nn.ConvTranspose2d(32, 32, 3, 2, 1, 1), nn.ReLU()),
        nn.Conv2d(32, 4, 1),
    ).eval()


@torch.no_grad()
def test_they_are_pruned_narrowed_reported_verified_saved_and_exported(device, tmp_path):
    model = sparsify.prune(decoder(), 0.5, pattern="channel")
    model = sparsify.prune(model, 0.8).to(device)
    assert model[2].weight.transpose(0, 1).flatten(1).any(1).sum() == 16
    x, other = torch.randn(2, 8, 4, 3, device=device), torch.randn(1, 8, 2, 5, device=device)
    fast = compile_checked(model, x, kernels="csr")
    rows = [row for row in sparsify.report(fast).layers if row.name in "25"]
    assert {(row.operation, row.kernel) for row in rows} == {("conv_transpose2d", "csr")}
    assert min(min(row.removed_channels, row.removed_filters) for row in rows) == 16
    assert any(layer.border is not None for layer in compiled_layers(fast))
    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    with only_kernels():
        for runner in (fast, loaded):
            assert_same([runner(x), runner(x), runner(other)], [model(x), model(x), model(other)])
    sparsify.export(fast, tmp_path / "model.pt2")
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))
    assert all(layer.rms_error < 1e-4 for layer in sparsify.verify(model, loaded, x).layers)
    model[5].weight_orig[:, :, 0, 0] *= 2
    with pytest.raises(sparsify.SparsifyError, match=r"'5.* is the first layer that differs"):
        sparsify.verify(model, loaded, x)
    assert_same(sparsify.refit(fast, model)(x), model(x))
