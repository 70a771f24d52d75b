"""What lies between the layers on a GPU: addresses in shared buffers, or generated kernels."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsify
from sparsify.kernels.triton import generated
from sparsify.runtime import joins
from sparsify.runtime.flows import FlowGroup
from sparsify.runtime.layers import FusedLayer
from sparsify.storage import container
from tests.fusing import compile_fused, flows, programs
from tests.helpers import assert_same, module_of
from tests.test_export_groups import exported  # noqa: F401
from tests.test_fusing import conv, fused, gpu_or_pretence, images  # noqa: F401

pytestmark = pytest.mark.usefixtures("strict_fp32", "gpu_or_pretence")


def act(x):
    """More than a layer's own activation, so that a GPU's kernel runs it in the interpreter too."""
    return x.relu().tanh()


def dense_block():
    def forward(m, x):
        features = [act(m.stem(x))]
        for norm, layer in ((m.n1, m.a), (m.n2, m.b)):
            features.append(act(layer(norm(torch.cat(features, 1)).relu_())))
        return m.n3(torch.cat(features, 1)).relu_()

    norms = {"n1": nn.BatchNorm2d(8), "n2": nn.BatchNorm2d(12), "n3": nn.BatchNorm2d(16)}
    return module_of(forward, stem=conv(), a=conv(8, 4, 3), b=conv(12, 4, 3), **norms)


def split_block():
    def forward(m, x):
        parts = list(act(m.a(x)).chunk(2, 1))
        parts.append(parts[-1] + F.silu(m.b(parts[-1])))
        return m.c(torch.cat(parts, 1))

    return module_of(forward, a=conv(8, 16), b=conv(size=3), c=conv(24))


def decoder():
    def forward(m, x):
        skip = act(m.a(x))
        low = F.interpolate(m.b(skip), size=skip.shape[2:])
        return m.c(torch.cat([low, skip], 1)), m.d(skip)

    return module_of(forward, a=conv(), b=conv(stride=2), c=conv(16), d=conv())


@contextlib.contextmanager
def without_copies():
    with (
        mock.patch.object(torch, "cat", side_effect=AssertionError("concatenated")),
        mock.patch.object(joins, "sweep", side_effect=AssertionError("copied")),
    ):
        yield


def outline(fast):
    (program,) = programs(fast)
    return [(join.widths, join.in_place, len(join.spans)) for join in program.joins]


@pytest.mark.parametrize(
    ("block", "wanted"),
    [
        (dense_block, ((8, 4, 4), (0, 1, 2))),
        (split_block, ((16, 8), (0, 1))),
        (decoder, ((8, 8), (0, 1))),
    ],
)
def test_concatenations_with_several_readers_are_only_addresses(block, wanted, tmp_path):
    fast = fused(model := block(), x := images(height=4, width=3))
    assert [entry[:2] for entry in outline(fast)] == [wanted]
    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    assert (outline(loaded), flows(loaded)) == (outline(fast), flows(fast))
    assert_same(loaded(x), model(x))
    with without_copies():
        loaded._root.runner_for([x])(x)


def test_an_export_keeps_its_buffers_and_generated_kernels(exported):  # noqa: F811
    model, x = decoder().requires_grad_(False).to(images()), images(height=4, width=3)
    program = exported(compile_fused(model, x, cuda_graphs=False))
    expected, _ = model(x), program(x)
    with without_copies(), mock.patch.object(F, "interpolate", side_effect=AssertionError):
        assert_same(program(x), expected)


def normed():
    def forward(m, x):
        y = m.norm(m.a(x).permute(0, 2, 3, 1))
        return m.fc(y * y.sigmoid()).softmax(-1)

    return module_of(forward, a=conv(), norm=nn.LayerNorm(8), fc=nn.Linear(8, 5))


def test_norms_and_what_follows_them_are_one_step():
    steps = flows(fused(normed(), images(height=2, width=3)))
    assert len(steps) == 2 and "layer_norm" in steps[0] and steps[0].endswith("mul")


def test_a_generated_kernel_that_is_wrong_at_a_new_size_is_not_used():
    model, x = normed().requires_grad_(False).to(images()), images(1, height=2, width=2)
    fast, run = compile_fused(model, x, cuda_graphs=False), generated.Schedule

    def forgetful(*arguments):
        schedule = run(*arguments)
        schedule.launches.clear()
        return schedule

    x = images(1, height=2, width=3)
    with (
        mock.patch.object(generated, "Schedule", forgetful),
        pytest.warns(sparsify.SparsifyWarning, match="generated gave a wrong result"),
    ):
        assert_same(fast(x), model(x))


def test_gradients_pass_through_the_nodes_themselves():
    model, x = dense_block().eval().requires_grad_(False).to(images()), images(1, height=2, width=2)
    fast = compile_fused(model, x, cuda_graphs=False)
    x.requires_grad_()
    with mock.patch.object(FlowGroup, "_learn", side_effect=AssertionError):
        gradients = [torch.autograd.grad(run(x).square().sum(), x)[0] for run in (fast, model)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_pass_that_an_earlier_release_saved_becomes_a_generated_kernel(tmp_path):
    model = module_of(lambda m, x: m.b((m.a(x) * x + 1).tanh()), a=conv(), b=conv())
    fast = fused(model, x := images(1, height=2, width=2))
    sparsify.save(fast, path := tmp_path / "model")
    document, stored = container.read(path)
    (entry,) = document["parts"][0]["schedules"]
    old = {"kernel": "tiled", "config": {}, "inputs": [], "dtype": "fp32"}
    entry["groups"] += [{"nodes": flow["nodes"], **old} for flow in entry.pop("flows")]
    container.write(path, document, stored)
    loaded = sparsify.load(path)
    assert flows(loaded) == flows(fast) != []
    assert_same(loaded(x), model(x))


def _gated(m, x):
    return m.a(x * x.flip(1).sigmoid()) + x


AROUND = {
    "norm": (lambda m, x: m.a((x * 2 - 1).relu() * x).relu(), lambda: conv(8, 24)),
    "upsampled": (lambda m, x: m.a(F.interpolate(x, scale_factor=2) + 1), lambda: conv(8, 5, 3)),
    "reflected": (
        lambda m, x: m.a(F.pad(x, (1, 2, 0, 1), "reflect")),
        lambda: nn.Conv2d(8, 8, (2, 3), (1, 2), (1, 0), (2, 1), bias=False),
    ),
    "one channel": (lambda m, x: m.a(x[:, :1] * x[:, 1:2] + 1), lambda: conv(1, 1, 3)),
    "gated": (_gated, conv),
    "rows": (lambda m, x: m.a(x.permute(0, 2, 3, 1).abs()), lambda: nn.Linear(8, 7)),
    "shuffled": (lambda m, x: F.pixel_shuffle(m.a(x), 2) * x[:, :1, :1, :1], lambda: conv(8, 12)),
    "transposed": (lambda m, x: m.a(x).relu(), lambda: nn.ConvTranspose2d(8, 8, 2, 2)),
}


@pytest.mark.parametrize("name", AROUND)
def test_movement_and_arithmetic_fold_into_a_layers_loads_and_stores(name, tmp_path):
    """Exactly, on small integers."""
    forward, layer = AROUND[name]
    model, x = module_of(forward, a=layer()).requires_grad_(False), images(height=3, width=4)
    for parameter in model.parameters():
        parameter.copy_(torch.randint_like(parameter, -2, 3))
    model, x = model.to(x).half(), x.round().half()
    fast = compile_fused(model, x, cuda_graphs=False)
    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    assert "tiled" in [step.choice.kernel.name for step in programs(loaded)[0].flows]
    assert [layer.kernel for layer in sparsify.report(loaded).layers] == ["tiled"]
    for given in (
        x,
        images(1, height=5, width=3).round().half().to(memory_format=torch.channels_last),
    ):
        assert_same(loaded(given), model(given), 1e-3 if name == "gated" else 0)
        with mock.patch.object(FusedLayer, "forward", side_effect=AssertionError):
            loaded(given)
