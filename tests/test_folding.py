"""Pads, shuffles, parallel branches and steps after a concatenation, folded into layers."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import nn

import sparsify
from sparsify.runtime.operations import operation
from tests.cases import bn, conv
from tests.helpers import assert_same, compile_checked, module_of, only_kernels
from tests.random_networks import shuffled
from tests.test_layouts import C, assert_matches, images, rewritten

pytestmark = pytest.mark.usefixtures("strict_fp32")
ORDER = [3, 0, 7, 1, 6, 2, 5, 4]


def parts():
    def normed(size, **options):
        return nn.Sequential(nn.Conv2d(C, C, size, bias=False, **options), bn(C))

    return {
        **{name: conv(C, C) for name in "abc"},
        **{name: conv(C, width) for name, width in (("narrow", 3), ("rest", C - 3))},
        "unpadded": nn.Conv2d(C, C, 3, 2),
        "same": Conv2dSame(C, C, 3, 2),
        "depthwise": nn.Conv2d(C, C, 3, padding=1, groups=C),
        "grouped": nn.Conv2d(C, C, 1, groups=2),
        "norm": bn(C),
        "square": normed(3, padding=2, dilation=2),
        "row": normed((1, 3), padding=(0, 2), dilation=2),
        "point": normed(1),
        "skewed": normed(3, padding=1),
        "head": nn.Linear(C, 3),
    }


def computing(part):
    nodes = (node for node in part.graph.nodes if not node.meta.get("from_shapes"))
    return [name for name in map(operation, nodes) if name not in ("", "restore")]


def two_readers(m, x):
    padded = F.pad(x, (0, 1, 2, 0))
    return m.unpadded(padded) + m.unpadded(padded).relu()


# What goes between a layer and a classifier, and the operations that are left of it.
CASES = {
    "pad": (lambda m, x: m.unpadded(F.pad(x, (0, 1, 2, 0))), []),
    "pad with two readers": (two_readers, []),
    "pad with ones": (lambda m, x: m.unpadded(F.pad(x, (1, 1, 1, 1), value=1)), ["pad"]),
    "same": (lambda m, x: m.same(x), ["pad_beyond"]),
    "shuffle": (lambda m, x: m.b(m.depthwise(shuffled(x)).relu()) + x, []),
    "shuffle before groups": (lambda m, x: m.grouped(F.channel_shuffle(x, 4)), []),
    "shuffle between groups": (
        lambda m, x: m.grouped(shuffled(m.grouped(x))),
        ["channel_shuffle"],
    ),
    "shuffle beside its input": (lambda m, x: shuffled(x) + x, ["channel_shuffle", "add"]),
    "swapped pieces": (lambda m, x: m.b(torch.cat([*x.split([3, 5], 1)][::-1], 1)), []),
    "swapped halves": (lambda m, x: m.b(torch.cat([*x.chunk(2, 1)][::-1], 1)), []),
    "index": (lambda m, x: m.b(x[:, ORDER]) + m.c(x.flip(1)), []),
    "repeating index": (lambda m, x: m.b(x[:, [0, *ORDER[1:]]]), ["getitem"]),
    "whole slice": (
        lambda m, x: m.b(torch.cat([m.narrow(x), m.rest(x).relu()], 1)[:, :C]),
        ["cat"],
    ),
    "joined": (lambda m, x: m.norm(torch.cat([m.narrow(x), m.rest(x)], 1)).relu_(), ["cat"]),
    "branches": (lambda m, x: (m.norm(x) + m.point(x) + m.square(x) + m.row(x) + 0).relu(), []),
    "unlike branches": (lambda m, x: m.square(x) + m.skewed(x), []),
}


def classifier(name, device):
    torch.manual_seed(0)
    middle = CASES[name][0]
    return module_of(lambda m, x: m.head(middle(m, m.a(x)).mean((2, 3))), **parts()).to(device)


@pytest.mark.parametrize("name", CASES)
def test_what_can_fold_does_and_other_sizes_stay_right(name, device):
    model, inputs = classifier(name, device), images(device, ((2, 4, 6), (1, 5, 3)))
    part = rewritten(model, inputs[0])
    assert computing(part) == [*CASES[name][1], "mean"]
    assert_matches(part, model, inputs)


@torch.no_grad()
def test_folded_layers_are_verified_and_saved(device, tmp_path):
    def forward(m, x):
        for name in ("joined", "branches", "same"):
            x = CASES[name][0](m, x)
        return m.head(m.b(shuffled(x)).mean((2, 3)))

    model, inputs = module_of(forward, **parts()).to(device), images(device, ((2, 4, 6), (1, 5, 3)))
    fast = compile_checked(model, inputs[0], kernels="dense")
    rows = {row.name: row for row in sparsify.report(fast).layers}
    assert list(rows) == ["narrow", "rest", "square.0", "same", "b", "head"]
    assert {"norm", "point.0", "point.1", "row.0"} <= set(rows["square.0"].fused_with)
    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    with only_kernels():
        assert_same([loaded(x) for x in inputs], [model(x) for x in inputs])
    assert all(row.rms_error < 1e-4 for row in sparsify.verify(model, fast, inputs[0]).layers)
    model.point[0].weight *= 2
    with pytest.raises(sparsify.SparsifyError, match=r"'square\.0' is the first layer that"):
        sparsify.verify(model, loaded, inputs[0])


def test_attention_runs_in_the_dtype_of_its_layers(device):
    model = nn.TransformerEncoderLayer(C, 2, 16, batch_first=True).eval().to(device)
    x = torch.randn(2, 5, C, device=device)
    part = rewritten(model, x, dtype=torch.float16)
    (projected,) = (node for node, layer in part.layers() if layer.name == "self_attn")
    assert [user.args[2] for user in projected.users] == [None]
    assert_matches(part, model, [x], 2e-2)


def test_dead_channels_go_through_splits_and_slices(device):
    def forward(m, x):
        kept, passed = m.a(x).sigmoid().chunk(2, 1)
        inner = passed + m.b(passed)
        return m.c(torch.cat([kept, passed, inner], 1)[:, 16:])

    model = module_of(forward, a=conv(C, 64), b=conv(32, 32), c=conv(80, C)).to(device)
    model.a.weight.data[1::2] = model.b.weight.data[1::2] = 0
    inputs = images(device)
    part = rewritten(model, inputs[0])
    assert [layer.weight.shape[:2] for _, layer in part.layers()] == [(32, C), (16, 16), (C, 40)]
    assert_matches(part, model, inputs)
