"""What `compile` promises of any model."""

import random
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import torch
import torchvision
from torch import fx, nn
from torch.nn.utils import prune

import sparsify
from sparsify.calibration import whole_model
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import Observer
from tests.cases import block, conv, image
from tests.helpers import assert_same, compile_checked, compiled_layers, module_of

pytestmark = pytest.mark.usefixtures("strict_fp32")


def small(device="cpu"):
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return nn.Sequential(block(), nn.MaxPool2d(2), block(), *head).eval().to(device)


@torch.no_grad()
def test_resnet_is_one_node_for_each_layer_and_right_at_other_sizes(device):
    model = torchvision.models.resnet18().eval().to(device)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            prune.l1_unstructured(layer, "weight", 0.9)
    x = torch.randn(2, 3, 32, 32, device=device)
    fast = compile_checked(model, x, batch_sizes=[1, 4], kernels=["csr"])
    assert isinstance(fast, fx.GraphModule)
    assert len(fast.graph.find_nodes(op="call_module", target="layer1_0_conv2")) == 1
    assert sum(node.op == "call_module" for node in fast.graph.nodes) == 21
    assert not any(word in fast.code for word in ("batch_norm", "relu", "+="))
    for shape in [(1, 3, 32, 32), (4, 3, 32, 32), (3, 3, 45, 70), (0, 3, 32, 32)]:
        x = torch.randn(shape, device=device)
        assert_same(fast(x), model(x))


@pytest.mark.parametrize("shape", [(16, 64), (4, 1, 64), (4, 5, 64)])
@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_a_dense_linear_is_one_product_and_not_one_for_each_row(device, shape, bias):
    """torch 2.11 folds leading axes by their strides, even those of one element."""
    model = nn.Linear(64, 32, bias, device, torch.float64).eval()
    x = torch.randn(shape, device=device, dtype=torch.float64)
    fast = compile_checked(model, x, kernels=["dense"], cuda_graphs=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = fast(x)
    products = [event.name for event in profile.events() if event.name.endswith("mm")]
    assert products == ["aten::addmm" if bias else "aten::mm"]
    assert_same(out, model(x))


def test_each_batch_size_runs_its_own_plan():
    fast = sparsify.compile(block().eval(), image(), batch_sizes=[1, 16], kernels=["csr"])
    (layer,) = compiled_layers(fast)
    used = []
    for size, plan in layer.plans.items():

        def run(*operands, size=size, kernel=plan.kernel):
            used.append(size[0])
            return kernel.run(*operands)

        layer.plans[size] = replace(plan, kernel=replace(plan.kernel, run=run))
    layer._routes.clear()
    for batch in (1, 16, 2, 100):
        fast(torch.randn(batch, 32, 6, 6))
    assert used == [1, 16, 1, 16]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_dtype_computes_narrow_and_returns_the_models_own(device, dtype):
    model, x = small(device), image().to(device)
    fast = compile_checked(model, x, dtype=dtype, kernels=["csr"])
    assert {layer.weight.dtype for layer in compiled_layers(fast)} == {dtype}
    assert_same(fast(x), model(x).detach(), 5e-2)
    assert not torch.equal(fast(x), model(x))


def test_float64_runs_dense_at_full_precision(device):
    model, x = small(device).double(), image().to(device).double()
    fast = compile_checked(model, x, kernels=["csr"])
    assert "got fp64" in sparsify.report(fast).layers[0].reason
    assert_same(fast(x), model(x).detach(), 1e-11)


def test_torchs_global_state_and_the_model_are_untouched(device):
    def state():
        flags = torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32
        modes = torch.is_grad_enabled(), torch.get_num_threads(), isinstance, len, print
        generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        weights = [t.clone() for t in model.state_dict().values()]
        return flags, modes, [t.tolist() for t in generators + weights]

    model = (
        nn.Sequential(small(), module_of(lambda self, x: x + torch.rand_like(x))).eval().to(device)
    )
    x = image().to(device)
    before = state()
    compile_checked(model, x)
    assert state() == before
    assert all(p.requires_grad and p.device == x.device for p in model.parameters())


def test_later_changes_to_the_source_do_not_reach_the_result():
    model, x = small(), image()
    fast = sparsify.compile(model, x)
    expected = model(x).detach()
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(fast(x), expected)


def test_compiles_and_runs_in_inference_mode(device):
    with torch.inference_mode():
        model, x = small(device), image().to(device)
        fast = compile_checked(model, x, kernels=["csr"])
        expected = model(x)
        assert_same(fast(x), expected)
    assert_same(fast(x.clone()), expected)


def test_a_wrong_whole_model_gives_way_to_the_source(monkeypatch, tmp_path):
    forward = FusedLayer.forward
    monkeypatch.setattr(FusedLayer, "forward", lambda *args: forward(*args) * 1.5)
    model, x = small(), image()
    with pytest.warns(sparsify.SparsifyWarning, match="the source model runs"):
        fast = sparsify.compile(model, x, kernels=["csr"])
    assert torch.equal(fast(x), model(x))
    assert "is off by" in str(sparsify.report(fast)).replace("\n", " ")
    sparsify.save(fast, tmp_path / "model")
    assert torch.equal(sparsify.load(tmp_path / "model", model=small())(x), model(x))


@pytest.mark.parametrize(("error", "gives_way"), [(2e-3, False), (2e-2, True)])
def test_a_model_that_magnifies_rounding_gets_some_more_room(monkeypatch, error, gives_way):
    """Its first result moves by 1% when its input moves by the last bit."""
    forward = FusedLayer.forward
    monkeypatch.setattr(FusedLayer, "forward", lambda *args: forward(*args) * (1 + error))
    model = module_of(lambda m, x: ((300 * x).sin(), m.a(x)), a=nn.Conv2d(3, 4, 1))
    with warnings.catch_warnings(action="ignore"):
        fast = sparsify.compile(model, torch.randn(1, 3, 6, 6), kernels=["csr"])
    assert (sparsify.report(fast).model_times[0].note is not None) == gives_way


@pytest.mark.parametrize(("kernels", "gives_way"), [(None, True), (["csr"], False)])
def test_a_slower_model_gives_way_unless_forced(monkeypatch, kernels, gives_way):
    monkeypatch.setattr(whole_model, "_times", lambda *_: [100.0, 200.0])
    model, x = small(), image()
    fast = sparsify.compile(model, x, kernels=kernels)
    calls = []
    compiled_layers(fast)[0].register_forward_hook(Observer(lambda *_: calls.append(1)))
    assert_same(fast(x), model(x).detach())
    assert bool(calls) != gives_way
    assert sparsify.report(fast).model_times[0].compiled_microseconds == (100 if gives_way else 200)


def test_input_gradients_are_right(device):
    def forward(self, x):
        return self.tail(torch.relu_(self.a(x) + x))

    model = module_of(forward, a=conv(), tail=small()).to(device)
    fast = compile_checked(model, image().to(device), kernels=["csr"])
    x = image().to(device).requires_grad_()
    gradients = [torch.autograd.grad(f(x).square().sum(), x)[0] for f in (fast, model)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:this call ran the source")
def test_no_grad_inside_forward_still_stops_gradients():
    def forward(self, x):
        with torch.no_grad():
            gate = self.gate(x)
        return self.body(x) * gate

    model = module_of(forward, gate=block(), body=block())
    fast = compile_checked(model, image(), kernels=["csr"])
    x = image().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (fast, model)))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:this call ran the source")
@pytest.mark.parametrize("compiled_under_autocast", [False, True])
def test_autocast_may_change_between_calls(device, compiled_under_autocast):
    model, x = small(device), image().to(device)
    with torch.autocast(device.type, torch.bfloat16, compiled_under_autocast):
        fast = compile_checked(model, x, kernels=["csr"])
    wanted = torch.bfloat16 if compiled_under_autocast else torch.float32
    assert {layer.weight.dtype for layer in compiled_layers(fast)} == {wanted}
    for enabled in (True, True, True, False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled):
            assert_same(fast(x), model(x), 8e-2 if enabled else 2e-4)


@torch.no_grad()
def test_autocast_takes_fp16_input_to_an_fp32_model(device):
    model, x = small(device), image().to(device).half()
    with torch.autocast(device.type, torch.float16):
        assert_same(compile_checked(model, x)(x), model(x), 2e-2)


def test_progress_is_shown_only_when_asked_or_on_a_terminal(capsys):
    sparsify.compile(small(), image(), cache=False)
    assert capsys.readouterr().err == ""
    sparsify.compile(small(), image(), cache=False, progress=True)
    assert "Measuring layers" in capsys.readouterr().err


def test_nothing_warns():
    with warnings.catch_warnings(action="error"):
        print(sparsify.report(sparsify.compile(small(), image(), kernels=["csr"])))


def test_imports_and_compiles_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch, sparsify\n"
        "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "model = torch.nn.Conv2d(3, 4, 1, device=device).eval()\n"
        "fast = sparsify.compile(model, torch.ones(2, 3, 4, 4, device=device), kernels='tiled')\n"
        "print({t.kernel: t.rejected for t in sparsify.report(fast).layers[0].trials}['tiled'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.startswith("tiled needs"), result.stderr


@pytest.mark.parametrize("seed", range(25))
@torch.no_grad()
def test_strides_are_the_sources_past_one_channel_or_one_pixel(seed, device):
    """torch's operations differ in whether they keep channels-last for such a tensor."""
    choose = random.Random(seed).choice
    layers, width = [nn.Conv2d(8, 8, 1)], 8
    for _ in range(5):
        filters = choose([1, 8])
        others = [nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.BatchNorm2d(filters), nn.Identity()]
        others += [nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1), nn.MaxPool2d(1, 2)]
        layers += [nn.Conv2d(width, filters, 3, choose([1, 2]), 1), choose(others)]
        width = filters
    model = nn.Sequential(*layers[: choose([3, 5, 11])]).eval()
    ending = nn.Conv2d(model(torch.ones(2, 8, 4, 4)).shape[1], 8, 1), nn.Upsample(scale_factor=2)
    model = model.extend(ending).eval().to(device)

    def images(side, is_last):
        x = torch.randn(2, side, side, 8, device=device).permute(0, 3, 1, 2)
        return x if is_last else x.contiguous()

    example = images(choose([2, 16]), choose([False, True]))
    fast = compile_checked(model, example, kernels=["dense"])
    for x in (images(side, is_last) for side in (2, 4, 16) for is_last in (False, True)):
        assert_same(fast(x), model(x), 2e-2)
