"""Which nodes fuse, and that nobody can tell."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.resnet import Bottleneck
from torchvision.ops import SqueezeExcitation

import sparsify
from examples.threshold_pool import ThresholdPool
from sparsify.runtime.branches import SideBySide
from sparsify.runtime.flows import FlowGroup
from sparsify.runtime.groups import Group
from sparsify.runtime.joins import Assembly
from sparsify.storage import container
from tests.fusing import as_on_a_gpu, compile_fused, flows, groups, programs
from tests.helpers import assert_same, compiled_layers, module_of
from tests.kernels.harness import GPU_OR_INTERPRETER

pytestmark = pytest.mark.usefixtures("strict_fp32", "gpu_or_pretence")


@pytest.fixture
def gpu_or_pretence():
    with as_on_a_gpu():
        yield


def conv(channels=8, filters=8, size=1, **options):
    return nn.Conv2d(channels, filters, size, padding=size // 2, **options)


def per_channel(channels=8):
    return nn.Parameter(torch.randn(1, channels, 1, 1))


def images(batch=2, channels=8, height=6, width=7, dtype=torch.float32):
    return torch.randn(batch, channels, height, width).to(GPU_OR_INTERPRETER, dtype)


def fused(model, x, **options):
    """Checks that every group's kernel runs, and that other sizes and layouts are right too."""
    model = model.eval().requires_grad_(False).to(x)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.running_mean.normal_(), norm.weight.normal_()
    fast = compile_fused(model, x, cuda_graphs=False, **options)
    tolerance = 1e-4 if x.dtype == torch.float32 else 2e-2
    ran = []

    def watching(kind, forward):
        def watched(group, *values, **destination):
            with mock.patch.object(group, "unfused", side_effect=AssertionError):
                ran.append(group)
                return forward(group, *values, **destination)

        return mock.patch.object(kind, "forward", watched)

    with watching(Group, Group.forward), watching(FlowGroup, FlowGroup.forward):
        assert_same(fast(x), model(x), tolerance)
    assert len(ran) == len(groups(fast) + flows(fast))
    if x.dim() == 4:
        other = images(3, x.shape[1], x.shape[2] + 2, x.shape[3] + 4, x.dtype)
        other = other.contiguous(memory_format=torch.channels_last)
        assert_same(fast(other), model(other), tolerance)
    return fast


CHAINS = {
    "threshold": lambda m, y, x: torch.maximum(y * 0.1, m.vector),
    "reversed": lambda m, y, x: 2 - torch.min(m.vector * y.relu(), m.vector) / 3,
    "clamps": lambda m, y, x: (-y.tanh()).clamp(-0.5, 0.25).clamp_max(m.vector).clamp(min=-0.3),
    "norm after activation": lambda m, y, x: F.silu(m.norm(y.relu())),
    "in place": lambda m, y, x: y.relu_().mul_(m.vector).add_(1).sigmoid_(),
    "prelu": lambda m, y, x: m.prelu(y),
    "scaled residual": lambda m, y, x: (0.2 * y + m.vector * x).relu(),
    "alpha": lambda m, y, x: torch.sub(y.relu(), x, alpha=0.5),
    "residual after activation": lambda m, y, x: (y.relu() + 0.3 * x).tanh(),
    "max-pool": lambda m, y, x: F.max_pool2d(torch.maximum(y, m.vector), 3, 2, 1),
    "average pool": lambda m, y, x: F.avg_pool2d(y.relu(), 2),
}


def chain_model(chain, first=None):
    parts = {"vector": per_channel(), "norm": nn.BatchNorm2d(8), "prelu": nn.PReLU(8)}
    return module_of(lambda m, x: chain(m, m.a(x), x), a=first or conv(size=3), **parts)


@pytest.mark.parametrize("name", CHAINS)
def test_a_whole_epilogue_joins_its_layer(name):
    fast = fused(chain_model(CHAINS[name]), images())
    assert groups(fast) == [("ConvEpilogue", "a")]
    (step,) = programs(fast)[0].fused
    computing = [node for node in fast.graph.nodes if node.op.startswith("call")]
    assert {n.name for n in set(computing) - step.nodes} <= {
        "restore",
        "is_channels_last",
        "reaches",
    }


def test_a_depthwise_layer_takes_an_epilogue():
    model = chain_model(CHAINS["norm after activation"], conv(size=3, groups=8))
    assert groups(fused(model, images(), kernels=["depthwise"])) == [("ConvEpilogue", "a")]


def test_a_linear_layer_takes_an_epilogue():
    model = nn.Sequential(nn.Linear(8, 5), nn.ReLU(), nn.BatchNorm1d(5), nn.Linear(5, 2))
    model = module_of(lambda m, x: m.b(m.a(x).relu().clamp(max=0.5)), a=model[0], b=model[3])
    assert groups(fused(model, images()[:, :, 0, 0])) == [("ConvEpilogue", "a")]


def test_an_epilogue_follows_a_sparse_kernel_as_one_pass():
    model = chain_model(CHAINS["max-pool"])
    sparsify.prune(model, 0.9)
    fast = fused(model, images(), kernels=["csr"])
    (layer,) = sparsify.report(fast).layers
    assert (layer.kernel, groups(fast), len(flows(fast))) == ("csr", [], 1)
    assert "then one pass runs maximum + max_pool" in layer.fusion


def test_a_value_that_is_pooled_and_read_again_is_kept():
    def forward(m, x):
        y = m.a(x).relu()
        return F.max_pool2d(y, 2), y

    fast = fused(module_of(forward, a=conv(size=3)), images(height=7))
    assert programs(fast)[0].fused[0].plan.region.epilogue.keeps_unpooled


def test_the_stem_reads_the_input_in_its_own_dtype():
    model = nn.Sequential(conv(3, 16, 5, stride=2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)).eval()
    x = images(channels=3, height=12, width=9)
    fast = compile_fused(model.to(x), x, dtype=torch.float16)
    plan = programs(fast)[0].fused[0].plan
    assert (plan.region.inputs[0].dtype, plan.region.out_dtype) == (torch.float32, torch.float16)
    assert_same(fast(x), model(x).detach(), 1e-2)


def test_the_threshold_example_is_one_kernel_under_autocast():
    model, x = ThresholdPool().eval().to(GPU_OR_INTERPRETER), images(1, 8, 32, 32)
    with torch.no_grad(), torch.autocast(x.device.type, torch.float16):
        fast = compile_fused(model, x)
        assert_same(fast(x), model(x), 1e-2)
    (step,) = programs(fast)[0].fused
    assert [node.name for node in sorted(step.nodes)] == ["conv", "maximum", "max_pool2d"]
    assert step.plan.region.out_dtype == torch.float32


def bottlenecks():
    shortcut = nn.Sequential(conv(8, 32, stride=2, bias=False), nn.BatchNorm2d(32))
    return nn.Sequential(Bottleneck(8, 8, 2, shortcut), Bottleneck(32, 8))


def test_bottlenecks_stack_and_the_report_shares_their_time():
    fast = fused(bottlenecks(), images(dtype=torch.float16))
    assert groups(fast) == [
        ("ConvChain", "0.conv2", "0.conv3", "0.downsample.0", "1.conv1"),
        ("ConvChain", "1.conv2", "1.conv3"),
    ]
    last = sparsify.report(fast).layers[-2:]
    assert sum(layer.microseconds for layer in last) == pytest.approx(1)
    assert {"1.conv2", "1.bn2", "1.bn3"} <= set(last[1].fused_with)
    assert last[1].fusion.startswith("tiled runs 1.conv2 + this layer in 1.0 us")


def test_a_shortcut_merges_into_any_layer():
    model = module_of(
        lambda m, x: (m.a(x) + m.b(x)).relu(), a=conv(size=3, stride=2), b=conv(stride=2)
    )
    assert groups(fused(model, images())) == [("ConvChain", "a", "b")]


def test_calibration_may_turn_every_fusion_down():
    fast = fused(bottlenecks(), images(dtype=torch.float16), saving=lambda verdict: 0.0)
    assert not groups(fast)
    assert sparsify.report(fast).layers[-1].fusion.startswith("not fused, because it does not pay")


def linear_gates(m, y):
    gates = m.expand(m.reduce(F.adaptive_avg_pool2d(y, 1).flatten(1)).relu()).sigmoid()
    return y * gates[:, :, None, None]


def sized_gates(m, y):
    batch, channels, _, _ = y.size()
    gates = m.expand(m.reduce(F.adaptive_avg_pool2d(y, 1).view(batch, channels)).relu()).sigmoid()
    return y * gates.view(batch, channels, 1, 1).expand_as(y)


@pytest.mark.parametrize(
    ("gate", "names"),
    [
        (lambda m, y: m.se(y), ("a", "se.fc1", "se.fc2", "b")),
        (linear_gates, ("a", "reduce", "expand", "b")),
        (sized_gates, ("reduce", "expand", "b")),
    ],
)
def test_squeeze_and_excite_fuses_with_its_neighbours(gate, names):
    model = module_of(
        lambda m, x: m.b(gate(m, m.a(x))) + x,
        a=conv(size=3, groups=8),
        se=SqueezeExcitation(8, 3),
        reduce=nn.Linear(8, 3),
        expand=nn.Linear(3, 8),
        b=conv(),
    )
    assert groups(fused(model, images())) == [("SqueezeExcite", *names)]


@pytest.mark.parametrize(
    "pool",
    [
        lambda y: torch.flatten(F.adaptive_avg_pool2d(y, (1, 1)), 1),
        lambda y: y.mean([-1, -2]),
        lambda y: y.mean((2, 3), keepdim=True).view(-1, 8),
        lambda y: F.adaptive_avg_pool2d(y, 1).squeeze(-1).squeeze(2),
    ],
)
def test_the_global_pool_goes_into_the_classifier(pool):
    model = module_of(lambda m, x: m.fc(pool(m.a(x))), a=conv(), fc=nn.Linear(8, 5))
    assert groups(fused(model, images())) == [("GlobalPool", "fc")]


def test_branches_write_into_their_concatenation_side_by_side():
    def forward(m, x):
        skip = m.a(x).relu()
        pooled = F.interpolate(F.max_pool2d(skip, 2), scale_factor=2.0)
        return m.d(torch.cat([torch.maximum(m.b(x), m.vector), pooled, skip, m.c(x).relu() * 2], 1))

    layers = {"a": conv(), "b": conv(size=3), "c": conv(filters=4), "d": conv(28, 8, 3)}
    model, x = module_of(forward, vector=per_channel(), **layers), images(width=8)
    fast = fused(model, x)
    (program,) = programs(fast)
    assert [(join.widths, join.in_place) for join in program.joins] == [
        ((8, 8, 8, 4), (0, 1, 2, 3))
    ]
    with mock.patch.object(torch, "cat", side_effect=AssertionError):
        fast._root.runner_for([x])(x)
    (program,) = programs(fast := compile_fused(model, x))
    assert any(
        isinstance(child, SideBySide) for child in program.module(fast._root, x.device).children()
    )
    for x in [images(width=8) for _ in range(4)]:
        assert_same(fast(x), model(x))


def test_a_concatenation_of_other_shapes_is_left_to_torch():
    assembly, x = Assembly((8, 8), GPU_OR_INTERPRETER), images()
    first = assembly.slot(0)(x.shape, x.dtype, x).copy_(x)
    assert assembly.slot(1)((2, 8, 6, 8), x.dtype, x) is None
    assert_same(assembly.join(0, [first, x.double()]), torch.cat([first, x.double()], 1))
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        assembly.join(0, [first, images(width=8)])


def written_between(m, x):
    y = m.a(x)
    x.mul_(2)
    return torch.maximum(y, m.vector)


def read_between(m, x):
    y = m.a(x).relu()
    return (y * m.vector).tanh() + y.flip(3)


def overwrites_the_addend(m, x):
    x = x.clone()
    view = x[:, :4]
    x += m.a(x).relu()
    return x.tanh(), view


def writes_to_the_concatenation(m, x):
    y = torch.maximum(m.a(x), m.vector)
    return torch.cat([y, y.tanh()], 1).relu_(), F.max_pool2d(y, 2)


def writes_to_its_operand(m, x):
    y = torch.maximum(m.a(x), m.vector)
    return torch.cat([y, x], 1), y.neg_()


@pytest.mark.parametrize(
    "forward",
    [
        written_between,
        read_between,
        overwrites_the_addend,
        writes_to_the_concatenation,
        writes_to_its_operand,
        lambda m, x: m.a(x).relu() * m.vector + x[:, :, :1],
        lambda m, x: torch.maximum(m.a(x), m.vector[0, :7, 0, 0]),
        lambda m, x: torch.max(m.a(x).relu() * 2, 1).values,
        lambda m, x: m.a(x).relu() * 1e-20 / (m.vector.sign() * 1e-39),
        lambda m, x: F.pixel_shuffle(F.adaptive_avg_pool2d(m.a(x), 1), 2),
        lambda m, x: m.vector / m.a(x).sigmoid(),
        lambda m, x: (m.a(x).relu() * 2).double().mean((2, 3)),
    ],
)
def test_what_must_not_fuse_stays_right(forward):
    model = module_of(forward, a=conv(), vector=per_channel()).requires_grad_(False)
    x = images()
    fast = compile_fused(model.to(x), x.clone())
    for _ in range(3):
        ours, theirs = x.clone(), x.clone()
        assert_same((fast(ours), ours), (model(theirs), theirs))


def test_one_pixel_comes_back_with_the_sources_very_strides():
    model, x = module_of(lambda m, x: F.adaptive_avg_pool2d(m.a(x), 1), a=conv()), images()
    fast = compile_fused(model.to(x), x)
    assert groups(fast) == [("GlobalPool",)] and fast(x).stride() == model(x).stride()


def test_a_view_by_some_other_size_raises_as_in_the_source():
    def forward(m, x):
        return m.fc(m.a(x.flatten(0, 1)).mean((2, 3), keepdim=True).view(x.size(0), -1))

    model, x = module_of(forward, a=conv(), fc=nn.Linear(8, 3)), images()[:, None]
    fast = compile_fused(model.to(x), x)
    assert groups(fast) == [("GlobalPool", "fc")]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.cat([x, x], 1))


def test_python_code_may_change_what_an_epilogue_reads():
    def forward(m, x):
        if float(x.sum()) > 100:
            m.child.vector.data.fill_(3)
        return m.child(x)

    child = chain_model(lambda m, y, x: (y.relu() * m.vector).tanh())
    model, x = module_of(forward, child=child).to(images()).requires_grad_(False), images()
    fast = compile_fused(model, x)
    with pytest.warns(sparsify.SparsifyWarning, match="child.vector has changed"):
        assert_same(fast(x + 1), model(x + 1))


def test_a_sum_in_place_after_any_node_is_one_pass():
    def forward(m, x):
        y = m.a(x) * m.b(x)
        y += x
        return y.relu_()

    assert flows(fused(module_of(forward, a=conv(), b=conv()), images())) == ["mul add relu"]


def test_calls_that_a_kernel_was_not_made_for_run_apart():
    model = module_of(lambda m, x, z: (m.a(x).relu() + z).tanh(), a=conv()).requires_grad_(False)
    x = images()
    fast = compile_fused(model.to(x), (x, images()))
    assert groups(fast) == [("ConvEpilogue", "a")]
    z = images(1, 8, 1, 7)
    assert_same(fast(x, z), model(x, z))
    z = images().requires_grad_()
    gradients = [torch.autograd.grad(run(x, z).sum(), z) for run in (fast, model)]
    torch.testing.assert_close(*gradients)


def test_each_batch_size_has_its_own_program():
    model = module_of(lambda m, x: m.fc(m.a(x).mean((2, 3))), a=conv(), fc=nn.Linear(8, 5))
    fast = compile_fused(model.to(images()), images(), batch_sizes=[1, 16])
    assert groups(fast) == [("GlobalPool", "fc"), ("GlobalPool",)]
    for x in map(images, (1, 3, 9, 16)):
        assert_same(fast(x), model(x).detach())


def everything(m, x):
    y = m.blocks(F.max_pool2d(m.stem(x).relu(), 2))
    y = torch.cat([m.se(m.a(y)), F.prelu(m.b(y), m.slopes) + 0.5 * y[:, :8]], 1)
    return m.fc(F.adaptive_avg_pool2d(y, 1).view(y.size(0), -1))


@pytest.fixture
def saved(tmp_path):
    layers = {"stem": conv(3, 8, 3), "blocks": bottlenecks(), "a": conv(32), "b": conv(32)}
    layers |= {"se": SqueezeExcitation(8, 2), "fc": nn.Linear(16, 3)}
    model = module_of(everything, slopes=nn.Parameter(torch.rand(8)), **layers)
    x = images(2, 3, 8, 8, torch.float16)
    fast = compile_fused(model.to(x), x)
    sparsify.save(fast, tmp_path / "model")
    return fast, x, tmp_path / "model"


def outline(fast):
    return [(s.side_by_side, [(j.widths, j.in_place) for j in s.joins]) for s in programs(fast)]


def test_files_and_copies_keep_their_programs(saved):
    fast, x, path = saved
    assert {kind for kind, *_ in groups(fast)} == {
        "ConvEpilogue",
        "ConvChain",
        "SqueezeExcite",
        "GlobalPool",
    }
    assert outline(fast) == [(True, [((8, 8), (0, 1))])]
    for twin in (sparsify.load(path), copy.deepcopy(fast)):
        assert (groups(twin), outline(twin)) == (groups(fast), outline(fast))
        assert torch.equal(twin(x), fast(x))


def test_a_group_that_cannot_run_gives_way_to_its_nodes(saved):
    fast, x, path = saved
    document, stored = container.read(path)
    for group in document["parts"][0]["schedules"][0]["groups"][1:]:
        group["kernel"] = "of_the_future"
    container.write(path, document, stored)
    with pytest.warns(sparsify.SparsifyWarning, match="no kernel called 'of_the_future'"):
        loaded = sparsify.load(path)
    assert groups(loaded) == groups(fast)[:1]
    assert_same(loaded(x), fast(x), 2e-2)

    document["parts"][0]["schedules"][0]["joins"][0]["widths"].pop()
    container.write(path, document, stored)
    with pytest.raises(sparsify.SparsifyError, match="a join does not fit"):
        sparsify.load(path)


def test_a_hook_on_a_fused_layer_fires():
    fast, seen = fused(chain_model(CHAINS["threshold"]), images()), []
    compiled_layers(fast)[0].register_forward_hook(lambda *_: seen.append(1))
    fast(images())
    assert seen == [1]


def test_editing_the_graph_drops_its_programs():
    fast = fused(chain_model(CHAINS["threshold"]), images())
    assert programs(fast)[0].fused
    (node,) = fast.graph.find_nodes(op="call_function", target=torch.maximum)
    before, node.target = fast(x := images()), torch.minimum
    fast.recompile()
    assert (fast(x) <= before).all() and (fast(x) < before).any()
