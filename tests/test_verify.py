"""`verify`, `benchmark` and `layer_ranges`."""

import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsify
from sparsify import SparsifyError, benchmark, layer_ranges, verify
from sparsify.calibration.timer import Timer
from sparsify.checking.ranges import layers_of
from sparsify.ir.layer import Target
from sparsify.passes import Context
from tests.cases import CASES, Net, block, bn, conv, image, thin
from tests.helpers import module_of, on

pytestmark = pytest.mark.usefixtures("strict_fp32")
NAMES = ["stem.0", "inner.0", "last", "head"]


class Residual(Net):
    def forward(self, x):
        x = self.stem(x)
        x = F.relu(self.norm(self.last(self.inner(x))) + x, inplace=True)
        return self.head(x.mean((2, 3)))


def residual(device="cpu"):
    model = Residual(stem=block(), inner=block(), last=conv(), norm=bn(), head=nn.Linear(32, 10))
    return model.to(device).eval()


def compiled(model, example, **options):
    """Forced, so that the graph runs however the clock falls."""
    return sparsify.compile(model, example, kernels=["csr"], **options)


def reloaded(fast, tmp_path, **options):
    sparsify.save(fast, tmp_path / "model")
    return sparsify.load(tmp_path / "model", **options)


def failure(model, fast, example, **options):
    with pytest.raises(SparsifyError) as caught:
        verify(model, fast, example, **options)
    result = caught.value.verification
    assert str(caught.value) == result.problem and not result.passed
    return result


def differing(result):
    return [layer.name for layer in result.layers if layer.problem]


@pytest.mark.parametrize("name", CASES)
def test_every_layer_of_every_case_finds_its_source(name, device):
    model, args, kwargs = CASES[name]()
    model, args, kwargs = model.to(device), on(device, args), on(device, kwargs)
    fast = compiled(model, args, example_kwargs=kwargs)
    result = verify(model, fast, args, example_kwargs=kwargs)
    expected = [(layer.name, layer.call_index) for layer in sparsify.report(fast).layers]
    assert [(layer.name, layer.call_index) for layer in result.layers] == expected


@pytest.mark.parametrize(
    ("dtype", "least", "most"), [(None, 0, 1e-5), (torch.float16, 1e-5, 2e-3)], ids=str
)
def test_errors_are_those_of_the_dtype(dtype, least, most, device):
    model = residual(device)
    fast = compiled(model, image().to(device), dtype=dtype)
    result = verify(model, fast, torch.randn(3, 32, 7, 9, device=device))
    assert [layer.name for layer in result.layers] == NAMES
    assert all(least <= layer.rms_error < most for layer in result.layers)
    assert 0 < result.rms_error <= result.max_error
    assert json.loads(json.dumps(result.to_dict()))["layers"][0]["output_shape"] == [3, 32, 7, 9]
    assert str(result).startswith("Passed.") and "inner.0  csr" in str(result)
    assert differing(failure(model, fast, image().to(device), tolerance=1e-10))


@pytest.mark.parametrize(
    ("changed", "layer"),
    [("inner.0.weight", "inner.0"), ("norm.running_mean", "last"), ("head.bias", "head")],
)
def test_it_names_the_one_layer_that_changed(changed, layer, device, tmp_path):
    model, x = residual(device), image().to(device)
    fast = compiled(model, x)
    model.state_dict()[changed].mul_(1.05)
    for candidate in (fast, reloaded(fast, tmp_path)):
        result = failure(model, candidate, x)
        assert differing(result) == [layer]
        assert result.problem.startswith(f"{layer!r} is the first layer that differs")


def test_a_change_below_the_tolerance_is_noticed(tmp_path):
    model = residual()
    fast = compiled(model, image())
    loaded = reloaded(fast, tmp_path)
    assert not verify(model, loaded, image()).notes
    model.norm.weight.data[0] *= 1.0001
    assert "'last' is the first layer that differs: 'norm.weight' has changed" in str(
        failure(model, fast, image()).problem
    )
    assert "not exactly those" in verify(model, loaded, image()).notes[0]


def test_a_weight_that_became_nan_does_not_pass(tmp_path):
    model = residual()
    loaded = reloaded(compiled(model, image()), tmp_path)
    model.inner[0].weight.data[0] = torch.nan
    assert differing(failure(model, loaded, image()))[0] == "inner.0"


def test_an_input_of_nan_proves_nothing():
    model = residual()
    assert "all NaN" in failure(model, compiled(model, image()), image() * torch.nan).problem


def test_a_model_that_lost_an_activation_differs_there():
    model = residual()
    fast = compiled(model, image())
    model.inner[2] = nn.Identity().eval()
    result = failure(model, fast, image())
    assert differing(result) == ["inner.0", "last"] and result.layers[0].problem is None
    assert result.to_dict()["layers"][1]["rms_error"] is None


def test_removed_channels_are_matched_in_a_loaded_model(device, tmp_path):
    model, x = residual(device), image().to(device)
    model.inner[0].weight.data[torch.randperm(32)[:20]] = 0
    loaded = reloaded(compiled(model, x), tmp_path)
    assert verify(model, loaded, x).layers[1].output_shape == (2, 16, 10, 8)
    model.inner[0].weight.data *= 1.05
    assert differing(failure(model, loaded, x))[0] == "inner.0"


def test_reordered_channels_are_matched(monkeypatch):

    def as_on_hopper(*args, original=Context.of):
        context = original(*args)
        vars(context).update(target=Target("cpu", "", 90), kernels=("csr", "two_four"))
        return context

    monkeypatch.setattr(Context, "of", as_on_hopper)
    model = nn.Sequential(block(), conv(kernel=1)).eval()
    fast = compiled(model, image(), dtype=torch.float16)
    assert sparsify.report(fast).layers[1].is_reordered
    assert all(layer.rms_error < 2e-3 for layer in verify(model, fast, image()).layers)


def test_functional_layers_and_calls_that_fusion_reorders():
    def forward(self, x):
        first, second = self.shared(x), self.shared(x.flip(2))
        x = F.conv2d(first + second, self.kernel, padding=1).relu_()
        return x.mean((2, 3)) @ self.matrix * 2

    weights = {"kernel": conv().weight, "matrix": thin(nn.Linear(8, 32)).weight}
    model = module_of(forward, shared=conv(), **weights)
    layers = verify(model, compiled(model, image()), image()).layers
    assert [layer.name for layer in layers] == ["shared", "shared", "", ""]
    assert all(layer.rms_error < 2e-6 for layer in layers)


def test_the_whole_model_is_compared_without_hooks():
    model = residual()
    fast = compiled(model, image())
    layer = layers_of(fast._root)[1]
    layer.forward = lambda x, run=layer.forward: run(x) * (1 if layer._forward_hooks else 2)
    result = failure(model, fast, image())
    assert not differing(result) and "although each layer agrees" in result.problem
    assert result.rms_error > 0.01


class Counting(Net):
    def forward(self, x):
        self.calls += 1
        self.total.add_(1)
        return self.body(x.mul_(2)) * self.calls + self.total + torch.rand(1, device=x.device)


@pytest.mark.parametrize("function", [verify, benchmark])
def test_nothing_is_changed(function, device, tmp_path):
    model = sparsify.prune(Counting(body=block(), calls=0), 0.8)
    model.register_buffer("total", torch.zeros(()))
    model, x = model.to(device).eval(), image().to(device)
    fast = compiled(model, x)
    for candidate in (fast, reloaded(fast, tmp_path, model=model)):
        before = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
        assert [layer.name for layer in function(model, candidate, x).layers] == ["body.0"]
        after = model.state_dict(), x, torch.get_rng_state()
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert model.calls == candidate._root.python_model.calls == 0
        assert not any(
            module._forward_hooks for module in (*model.modules(), *layers_of(fast._root))
        )


def test_it_says_when_the_source_model_answers():
    model = residual()
    fast = compiled(model, image())
    fast._root.prefers_source = {(2,): True}
    assert "source model answers" in verify(model, fast, image()).notes[0]


def test_bad_arguments_name_the_fix():
    model = residual()
    fast = compiled(model, image())
    for function in (verify, benchmark):
        for arguments, message in [
            ((fast, model, image()), "source model comes first"),
            ((model, model, image()), "compile the model first"),
            ((residual().train(), fast, image()), r"model\.eval\(\)"),
            ((model, fast, image(3)), "the model itself fails"),
        ]:
            with pytest.raises(SparsifyError, match=message):
                function(*arguments)
    with pytest.raises(SparsifyError, match="tolerance must be"):
        verify(model, fast, image(), tolerance=float("nan"))
    with pytest.raises(SparsifyError) as caught:
        verify(residual(), fast, image())
    assert pickle.loads(pickle.dumps(caught.value)).verification == caught.value.verification


def test_benchmark_times_each_layer_and_the_whole(device):
    model, x = residual(device), image().to(device)
    result = benchmark(model, compiled(model, x), x)
    assert [(layer.name, layer.kernel) for layer in result.layers] == list(
        zip(NAMES, ["csr", "csr", "csr", "dense"], strict=True)
    )
    assert all(t.source_microseconds > 0 and t.compiled_microseconds > 0 for t in result.layers)
    data = json.loads(json.dumps(result.to_dict()))
    assert data["speedup"] == result.source_microseconds / result.compiled_microseconds
    assert f"{result.speedup:.2f}x the speed" in str(result)


@pytest.mark.filterwarnings("ignore:this call ran the source")
def test_a_source_layer_is_timed_with_what_was_fused(monkeypatch):
    class Counter(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    def count_operations(self, work, microseconds):
        with Counter() as counter:
            work()
        return lambda: counter.count

    model = residual()
    fast = compiled(model, image())
    monkeypatch.setattr(Timer, "sampler", count_operations)
    layers = benchmark(model, fast, image()).layers
    assert [layer.source_microseconds for layer in layers] == [3, 3, 4, 1]


def test_benchmark_follows_autocast_inside_the_model(device):
    model, args, _ = CASES["autocast_region"]()
    model, args = model.to(device), on(device, args)
    layers = benchmark(model, compiled(model, args), args).layers
    assert layers and all(layer.source_microseconds for layer in layers)


def test_ranges_carry_the_names_only_while_they_are_on(device):
    x = image().to(device)
    fast = compiled(residual(device), x)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        with layer_ranges(fast):
            fast(x)
        fast(x)
    assert [event.name for event in profile.events() if event.name in NAMES] == NAMES


def test_nvtx_ranges_close_after_an_error(monkeypatch):
    fast, seen = compiled(residual(), image()), []
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", seen.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: seen.append(None))
    monkeypatch.setattr(fast._root, "device", torch.device("cuda"))
    with layer_ranges(fast), pytest.raises(RuntimeError):
        layers_of(fast._root)[0](image(3))
    assert seen == ["stem.0", None]
