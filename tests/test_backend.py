import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import SqueezeExcitation

import sparsify
from sparsify.backend import backend
from sparsify.calibration import whole_model
from sparsify.dynamo import segments
from sparsify.kernels.cpu.convolution import Convolution
from sparsify.kernels.cpu.tape.player import Tape
from sparsify.runtime.layers import FusedLayer
from tests.fusing import KERNELS, as_on_a_gpu, compile_fused
from tests.helpers import assert_same, module_of
from tests.kernels.harness import GPU_OR_INTERPRETER

pytestmark = pytest.mark.usefixtures("strict_fp32")
NAMES = ["blocks.0.conv", "blocks.1.conv", "heads.a b"]


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
        self.norm.running_mean.normal_()
        self.breaks = breaks

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        y = self.act(y)
        if self.breaks:
            torch._dynamo.graph_break()
        return y


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList([Block(breaks), Block(breaks)])
        self.heads = nn.ModuleDict({"a b": nn.Linear(8, 3)})

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.heads["a b"](x.view(x.shape[0], 8, -1).mean(-1))


def pruned(device="cpu", **arguments):
    return sparsify.prune(Net(**arguments), 0.8).to(device).eval()


def image(batch=2, device="cpu", size=6):
    return torch.randn(batch, 8, size, size, device=device)


def optimised(model, dynamic=None, **options):
    options = {"kernels": ["csr"], "cuda_graphs": False, **options}
    return torch.compile(model, backend=backend, dynamic=dynamic, options=options)


@pytest.fixture(autouse=True)
def fresh_dynamo_and_no_stopwatch(monkeypatch):
    monkeypatch.setattr(whole_model, "_times", lambda *_: [2.0, 1.0])
    torch._dynamo.reset()


@pytest.fixture
def check(monkeypatch):
    """Compares a call with eager's, and returns the number of compiled layers that it ran."""
    calls, forward = [], FusedLayer.forward
    monkeypatch.setattr(FusedLayer, "forward", lambda *a: calls.append(0) or forward(*a))

    def play(tape, inputs, clocks=None, real=Tape.__call__):
        calls.extend(0 for own in tape._pointed_to if isinstance(own, Convolution))
        return real(tape, inputs, clocks)

    monkeypatch.setattr(Tape, "__call__", play)

    @torch.no_grad()
    def check(fast, model, *inputs):
        for _ in range(2):  # the first may calibrate
            calls.clear()
            actual = fast(*copy.deepcopy(inputs))
            count = len(calls)
            assert_same(actual, model(*copy.deepcopy(inputs)))
        return count

    return check


@pytest.fixture
def builds(monkeypatch):
    made, build = [], segments.build
    monkeypatch.setattr(segments, "build", lambda *a, **k: made.append(0) or build(*a, **k))
    return made


def test_the_entry_point_calibrates_and_reports_in_the_models_names(device):
    if "sparsify" not in torch.compiler.list_backends():
        pytest.skip("needs an installed sparsify")
    model, x = pruned(device), image(device=device)
    fast = torch.compile(model, backend="sparsify")
    with pytest.raises(sparsify.SparsifyError, match="call the model"):
        sparsify.report(fast)
    with torch.inference_mode():
        assert_same(fast(x), model(x))
    report = sparsify.report(fast)
    assert [layer.name for layer in report.layers] == NAMES
    assert report.layers[1].fused_with[:2] == ("blocks.1.norm", "blocks.1.act")
    assert report.layers[1].sparsity == pytest.approx(0.8, abs=0.01)
    assert any(trial.kernel == "csr" and trial.microseconds for trial in report.layers[0].trials)
    assert "blocks.1.conv" in str(report)


def test_graph_breaks_give_one_report_although_blocks_share_a_graph(check, device):
    model = pruned(device, breaks=True)
    fast = optimised(model)
    assert check(fast, model, image(device=device)) >= 2
    layers = sparsify.report(fast).layers
    assert [(layer.name, layer.kernel) for layer in layers[:2]] == [(n, "csr") for n in NAMES[:2]]
    assert layers[1].fused_with == ("blocks.1.norm", "blocks.1.act")
    steps, (whole,) = sparsify.report(fast).steps, sparsify.report(fast).model_times
    assert sorted(name for step in steps for name in step.layers) == sorted(k.name for k in layers)
    assert sum(step.microseconds for step in steps) == pytest.approx(whole.compiled_microseconds)
    assert sum(step.share for step in steps) == pytest.approx(1)
    assert [step.kind for step in steps].count("overhead") == 1


def test_fusions_across_layers_are_described_in_the_models_names(monkeypatch):
    layers = nn.Conv2d(8, 8, 3, groups=8), SqueezeExcitation(8, 3), nn.Conv2d(8, 8, 1)
    model = nn.Sequential(*layers).to(GPU_OR_INTERPRETER).eval()
    fast, x = optimised(model, kernels=KERNELS, cache=False), image(device=GPU_OR_INTERPRETER)
    monkeypatch.setattr(sparsify, "compile", lambda *_, **__: fast(x))
    with as_on_a_gpu(), torch.no_grad():
        assert_same(compile_fused(model, x), model(x))
    layers = sparsify.report(fast).layers
    assert [layer.name for layer in layers] == ["0", "1.fc1", "1.fc2", "2"]
    assert "1.fc2" in layers[1].fused_with and "1.fc2" in layers[1].fusion
    (gate,) = (step for step in sparsify.report(fast).steps if "1.fc2" in step.layers)
    assert "1.fc1" in gate.layers and "sigmoid" in gate.operations


def step(model, **options):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(model.parameters(), 0.1, **options).step()


def set_data(conv):
    conv.weight_orig.data = conv.weight_orig.data * 2


CHANGES = {
    "in place": lambda model, conv: conv.weight_orig.detach().mul_(2),
    "one element through .data": lambda model, conv: conv.bias.data[3].add_(5),
    "new .data": lambda model, conv: set_data(conv),
    "mask": lambda model, conv: conv.weight_mask.data.fill_(1),
    "statistics": lambda model, conv: model.blocks[0].norm.running_var.data.mul_(9),
    "state dict": lambda model, conv: model.load_state_dict(pruned().state_dict()),
    "step": lambda model, conv: step(model),
    "fused step": lambda model, conv: step(model, fused=True),
    "foreach on .data": lambda model, conv: torch._foreach_mul_([conv.bias.data], 3),
    "parameter": lambda model, conv: setattr(conv, "bias", nn.Parameter(conv.bias + 1)),
    "pruned further": lambda model, conv: sparsify.prune(conv, 0.95),
}


def test_it_follows_every_change_of_weights(check, device, builds, monkeypatch):
    monkeypatch.setattr(segments, "_FREE_REFITS", 99)
    model, x = pruned(device), image(device=device)
    fast = optimised(model)
    check(fast, model, x)
    for name, change in CHANGES.items():
        builds.clear()
        change(model, model.blocks[1].conv)
        assert check(fast, model, x) == 3 and len(builds) == 1, name
    assert sparsify.report(fast).layers[1].sparsity == pytest.approx(0.95, abs=0.01)
    builds.clear()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert check(fast, model, x) == 3 and not builds


def test_the_hooks_weight_is_as_eager_leaves_it():
    model, x = pruned(), image()
    fast, conv = optimised(model, compare_weights=False), model.blocks[0].conv
    with torch.no_grad():
        for spoil in (lambda: None, lambda: conv.weight.zero_(), lambda: conv.weight_orig.neg_()):
            spoil()
            fast(x)
            assert torch.equal(conv.weight, conv.weight_orig * conv.weight_mask)
        kept = conv.weight
        fast(x)
    assert conv.weight is kept


@pytest.mark.parametrize("how", ["numpy", "shared", "dlpack"])
def test_writes_through_an_older_pointer_are_seen(check, how):
    options = {} if how == "dlpack" else {"compare_weights": False}
    model, x = nn.Sequential(nn.Conv2d(8, 8, 1)).eval(), image()
    weight = model[0].weight.detach()
    if how == "shared":
        model.share_memory()
    alias = torch.from_numpy(weight.numpy()) if how != "dlpack" else torch.from_dlpack(weight)
    fast = optimised(model, **options)
    check(fast, model, x)
    alias[0, 0] = 7
    assert model[0].weight[0, 0] == 7 and check(fast, model, x) == 1


def test_weights_that_never_rest_are_not_compiled_again_and_again(builds):
    model, x = nn.Sequential(nn.Conv2d(8, 8, 1)).eval(), image()
    fast = optimised(model)
    with torch.no_grad():
        for _ in range(10):
            model[0].weight.data.add_(1)
            assert_same(fast(x), model(x))
        assert len(builds) == segments._FREE_REFITS
        fast(x)
    assert len(builds) == segments._FREE_REFITS + 1


def test_instances_that_share_a_graph_keep_their_own_weights_and_reports(check, builds):
    models, x = [sparsify.prune(Net(), amount).eval() for amount in (0.5, 0.75)], image()
    fasts = [optimised(model) for model in models]
    for _ in range(2):
        assert [check(*pair, x) for pair in zip(fasts, models, strict=True)] == [3, 3]
    assert len(builds) == 2
    assert [sparsify.report(fast).layers[0].sparsity for fast in fasts] == [0.5, 0.75]
    weight = weakref.ref(models[1].blocks[0].conv.weight_orig)
    del models[1], fasts[1]
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("dynamic", [None, True])
def test_other_sizes_run_compiled_without_a_calibration_each(check, builds, dynamic):
    model = pruned()
    fast = optimised(model, dynamic, batch_sizes=[2, 4])
    assert [check(fast, model, image(batch)) for batch in (2, 3, 5, 9)] == [3] * 4
    assert len(builds) == (1 if dynamic else 2)
    report = sparsify.report(fast)
    assert [(layer.batch_size, layer.name) for layer in report.layers] == [
        (batch, name) for batch in (2, 4) for name in NAMES
    ]
    assert "batch_norm" in report.layers[-2].fused_operations
    assert check(fast, model, image(3, size=7)) == 3


def gradients(run, model, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    out = run(x).relu_()
    (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    (out.sum() + slope.square().sum() + model.blocks[0].conv.weight.abs().sum()).backward()
    return out.detach(), x.grad, [weight.grad for weight in model.parameters()]


def test_with_gradients_enabled_it_calibrates_and_backward_is_right(device):
    model, x = pruned(device), image(device=device)
    fast, expected = optimised(model), gradients(model, model, x)
    assert_same(gradients(fast, model, x), expected)
    assert sparsify.report(fast).layers[0].kernel == "csr"
    assert_same(gradients(fast, model, x), expected)


@pytest.mark.parametrize("make", [Net, lambda: nn.Sequential(nn.Conv2d(8, 8, 1))])
def test_training_mode_trains_as_eager_does_and_calibrates_nothing(check, builds, make):
    models, x = [make()], image()
    models.append(copy.deepcopy(models[0]))
    fast = optimised(models[0])
    for run, model in zip((fast, models[1]), models, strict=True):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimiser.zero_grad()
            run(x).square().mean().backward()
            optimiser.step()
    assert_same(*(list(model.state_dict().values()) for model in models))
    assert not builds
    assert check(fast.eval(), models[1].eval(), x)


def counting(self, x):
    self.count.add_(1)
    return self.a(x) * self.count


def around_an_unknown_operation(self, x):
    return self.b(torch.special.i0e(self.a(x)))


def writing_to_a_derived_weight(self, x):
    weight = self.a.weight * 2
    weight[0].zero_()
    return self.b(F.conv2d(x, weight))


def filling_zeros(self, x):
    out = torch.zeros(2, 8, 6, 6)
    out[0] = self.a(x)[1]
    return out, self.a.bias * 2, x.mul_(2), x.shape[0]


def in_a_block(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        scale = self.b.weight.flatten(1) @ self.b.weight.flatten(1)
    return self.a(x) * scale.float().sum()


def masked_by_hand(self, x):
    return F.conv2d(x, self.a.weight * self.mask)


def noisy(self, x):
    return self.b(self.a(x) + torch.randn_like(x))


@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        (counting, ["a"]),
        (around_an_unknown_operation, ["a", "b"]),
        (writing_to_a_derived_weight, ["", "b"]),
        (filling_zeros, ["a"]),
        (in_a_block, ["a"]),
        (masked_by_hand, ["a"]),
        (noisy, ["a", "b"]),
    ],
)
def test_what_is_not_a_layer_keeps_its_effects(forward, layers):
    convs = {"a": nn.Conv2d(8, 8, 1), "b": nn.Conv2d(8, 8, 1)}
    model = module_of(forward, **convs, mask=torch.rand(8, 8, 1, 1).round())
    model.register_buffer("count", torch.zeros(()))
    twin, fast, x = copy.deepcopy(model), optimised(model), image()

    @torch.no_grad()
    def outcome(run, owner):
        torch.manual_seed(1)
        given = x.clone()
        return [copy.deepcopy(run(given)) for _ in range(3)], given, owner.count

    assert_same(outcome(fast, model), outcome(twin, twin))
    assert [layer.name for layer in sparsify.report(fast).layers] == layers


def test_a_table_sliced_to_a_dynamic_length_leaves_the_layers_compiled(check):
    model = module_of(
        lambda self, x: self.head(x + self.table[: x.shape[1]]),
        table=nn.Parameter(torch.randn(9, 8)),
        head=nn.Linear(8, 8),
    )
    fast = optimised(model, dynamic=True)
    assert [check(fast, model, torch.randn(2, length, 8)) for length in (3, 5)] == [1, 1]


def test_a_bad_first_input_raises_as_in_eager_and_does_not_spoil_later_calls(check):
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8)).eval()
    fast = optimised(model)
    with pytest.raises(IndexError), torch.no_grad():
        fast(torch.tensor([1, 9]))
    assert check(fast, model, torch.tensor([1, 2])) == 1


def test_a_weight_made_without_gradients_gets_none():
    def forward(self, x):
        with torch.no_grad():
            weight = self.a.weight * 2
        return F.conv2d(self.b(x), weight)

    model = module_of(forward, a=nn.Conv2d(8, 8, 1), b=nn.Conv2d(8, 8, 1))
    optimised(model)(image()).sum().backward()
    assert model.a.weight.grad is None and model.b.weight.grad is not None


def test_each_wrapper_reports_its_own_options(check):
    model, x = sparsify.prune(nn.Sequential(nn.Conv2d(8, 8, 1)), 0.8).eval(), image()
    fasts = [optimised(model, kernels=[kernel]) for kernel in ("csr", "dense")]
    assert [check(fast, model, x) for fast in fasts] == [1, 1]
    assert [sparsify.report(fast).layers[0].kernel for fast in fasts] == ["csr", "dense"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"kernel": "csr"}}, "no option 'kernel'"),
        ({"options": {"kernels": ["fast"]}}, "no kernel called 'fast'"),
        ({"mode": "max-autotune"}, "Inductor's"),
    ],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(nn.Linear(2, 2).eval(), backend=backend, **arguments)(torch.ones(1, 2))
