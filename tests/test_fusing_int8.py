"""What fuses in an 8-bit graph on a GPU. The same graph, node by node, gives the right answers."""

import collections
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torchvision.models.resnet import Bottleneck
from torchvision.ops import SqueezeExcitation

import sparsify
from sparsify import quantising
from sparsify.calibration.bench import UNFUSED, Bench
from sparsify.calibration.grouping import MeasuredProposal, on_equal_terms
from sparsify.calibration.measuring import Candidate, Outcome
from sparsify.runtime.flows import FlowGroup
from sparsify.runtime.groups import Group
from sparsify.runtime.operations import operation
from sparsify.support.comparison import errors
from sparsify.support.structure import tensors_in
from tests.fusing import compile_fused, flows, groups, programs
from tests.helpers import module_of
from tests.kernels.harness import HAS_GPU
from tests.test_between_layers import outline
from tests.test_fusing import conv, gpu_or_pretence, images  # noqa: F401
from tests.test_random_graphs import FUSIBLE, OPERATIONS, WIDTH, Program

pytestmark = pytest.mark.usefixtures("strict_fp32", "gpu_or_pretence")


def in_8_bits(model, x, *saving):
    model = model.eval().requires_grad_(False).to(x)
    data = [torch.randn_like(x) for _ in range(4)]
    return compile_fused(model, x, *saving, dtype=torch.int8, data=data, cuda_graphs=False)


def node_by_node(fast, x):
    with (
        mock.patch.object(Group, "forward", lambda g, *values, into=None: g.unfused(*values)),
        mock.patch.object(FlowGroup, "forward", lambda g, *values, into=(): g.unfused(*values)),
    ):
        return fast(x)


def assert_close_to_unfused(fast, x, rms=0.05):
    for given in (x, images(3, x.shape[1], x.shape[2] + 2, x.shape[3] + 4)):
        pairs = zip(
            *(tensors_in(run) for run in (fast(given.clone()), node_by_node(fast, given.clone()))),
            strict=True,
        )
        assert max(errors(ours, theirs)[1] for ours, theirs in pairs) < rms


def lone_conversions(fast):
    """Those that no kernel has taken."""
    (program,) = programs(fast)
    taken = {node for step in program.steps for node in step.nodes}
    return [n for n in fast.graph.nodes if operation(n).endswith("quantise") and n not in taken]


def fused(model, x):
    fast = in_8_bits(model, x)
    assert {layer.precision for layer in sparsify.report(fast).layers} == {"int8"}
    assert not lone_conversions(fast)
    assert_close_to_unfused(fast, x)
    return fast


def test_a_stem_its_pool_and_a_bottleneck(tmp_path):
    def forward(m, x):
        return m.second(m.first(F.max_pool2d(m.stem(x).relu(), 3, 2, 1)))

    first = Bottleneck(16, 8, downsample=nn.Sequential(conv(16, 32), nn.BatchNorm2d(32)))
    model = module_of(forward, stem=conv(3, 16, 3), first=first, second=conv(32))
    fast = fused(model, x := images(channels=3))
    assert groups(fast) == [
        ("ConvEpilogue", "stem"),
        ("ConvChain", "first.conv2", "first.conv3", "first.downsample.0", "second"),
    ]
    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    assert groups(loaded) == groups(fast) and torch.equal(loaded(x), fast(x))


def test_a_stem_is_not_credited_with_more_than_the_same_stem_and_its_pool():
    """Both spare the conversion of the input, which the lone layer's time leaves out."""
    graph = fx.Graph()
    stem, pool = graph.placeholder("stem"), graph.placeholder("pool")

    def measured(nodes, unfused, fused):
        proposal = SimpleNamespace(nodes=frozenset(nodes), layers=[stem] if stem in nodes else [])
        candidates = [Candidate(UNFUSED, None, unfused), Candidate(None, None, fused)]
        return MeasuredProposal(SimpleNamespace(proposal=proposal), Outcome(candidates, {}))

    rivals = (
        measured([stem], 550, 140),
        measured([pool], 116, 120),
        measured([stem, pool], 666, 150),
    )
    alone, _, both = on_equal_terms(rivals, {stem: 250.0})
    assert both.saving > alone.saving > 0


@pytest.mark.skipif(HAS_GPU, reason="no kernel is at stake, and building them takes long")
def test_a_shortcut_that_saturates_on_the_bench_still_fuses():
    """Its range comes from data whose channels cancel, as made-up ones do not."""
    model = module_of(lambda m, x: m.c((m.a(x) + m.b(x)).relu()), a=conv(16), b=conv(16), c=conv())
    for layer in (model.a, model.b):
        layer.weight.data[:, 8:] = -0.8 * layer.weight.data[:, :8]
    model, x = model.requires_grad_(False).to(images()), images(height=3).repeat(1, 2, 1, 1)
    fast = compile_fused(model, x, dtype=torch.int8, data=[x], cuda_graphs=False)
    assert {"a", "b"} <= set(groups(fast)[0])


def test_a_sum_after_the_activation_is_written_into_its_concatenation():
    def forward(m, x):
        parts = list(F.silu(m.a(x)).chunk(2, 1))
        parts.append(parts[-1] + F.silu(m.b(parts[-1])))
        return m.c(torch.cat(parts, 1))

    model = module_of(forward, a=conv(16, 32), b=conv(16, 16, 3), c=conv(48))
    fast = fused(model, images(channels=16, height=4, width=3))
    (step,) = (step for step in programs(fast)[0].fused if len(step.nodes) == 4)
    assert step.plan.region.epilogue.addend == step.plan.region.epilogue.output is not None
    assert [widths for widths, _, _ in outline(fast)] == [(32, 16)]


@pytest.mark.parametrize(("act", "size"), [(F.relu, 3), (F.silu, 1)][: 1 if HAS_GPU else 2])
def test_a_norm_between_two_layers_is_in_the_second_ones_loads(act, size):
    def forward(m, x):
        y = F.interpolate(m.a(x), scale_factor=2)
        return m.c(m.b(act(m.norm(y))).relu())

    layers = {"a": conv(16, 16), "b": conv(16, 16, size), "c": conv(16)}
    model = module_of(forward, norm=nn.BatchNorm2d(16), **layers)
    fast = fused(model, images(channels=16, height=2, width=3))
    assert "tiled" in [step.choice.kernel.name for step in programs(fast)[0].flows], flows(fast)


def test_squeeze_and_excite_between_8_bit_neighbours():
    """Calibration leaves the two small layers floating, since their conversions cost too much."""
    layers = conv(16, 16), nn.ReLU(), conv(16, 16, 3, groups=16), nn.SiLU()
    model = nn.Sequential(*layers, SqueezeExcitation(16, 4), conv(16))

    def unfit(drafter, node):
        return "it is small" if "fc" in drafter.placer.layer(node).name else None

    with mock.patch.object(quantising, "_unfit", unfit):
        fast = in_8_bits(model, x := images(channels=16, height=3, width=4))
    assert ("SqueezeExcite", "2", "4.fc1", "4.fc2", "5") in groups(fast)
    assert_close_to_unfused(fast, x)


def check_program(seed):
    """Without calibration's own check, which would turn a wrong description down unseen."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    model, x = Program(seed, OPERATIONS + 2 * FUSIBLE), images(2, WIDTH, 5, 6)
    savings = collections.defaultdict(lambda: draw.uniform(-0.2, 1))
    with mock.patch.object(Bench, "checked"):
        fast = in_8_bits(model, x, lambda v: savings[v] if v.best else 0.0)
    assert_close_to_unfused(fast, x)
    return sum(step.plan.region.has_int8 for own in programs(fast) for step in own.fused)


@torch.no_grad()
def test_random_programs_whatever_fuses():
    assert sum(map(check_program, (2, 3))) > 0
