import copy
import json
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import sparsify
from sparsify import kernels, refit
from sparsify.calibration.measuring import Measurer
from sparsify.calibration.timer import Timer
from sparsify.kernels.cpu import csr as cpu_csr
from sparsify.runtime.layers import FusedLayer
from sparsify.storage import container
from sparsify.storage.recipe import Recipe
from sparsify.support import cache
from tests.fusing import as_on_a_gpu, compile_fused, groups
from tests.helpers import assert_same, compile_checked, layer_named, module_of
from tests.kernels.harness import GPU_OR_INTERPRETER

pytestmark = pytest.mark.usefixtures("strict_fp32")


def network(device="cpu", width=16, stride=1):
    model = nn.Sequential(
        *(nn.Conv2d(4, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.Conv2d(width, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
        nn.Linear(32, 5),
    )
    return sparsify.prune(model, 0.6).to(device).eval()


def image(device="cpu"):
    return torch.randn(2, 4, 6, 6, device=device)


def compiled(model, x, **options):
    return compile_checked(model, x, **{"cache": False, "kernels": ["csr"], **options})


def train(model, x):
    kind = x.device.type
    optimiser, scaler = torch.optim.SGD(model.parameters(), 0.3), torch.amp.GradScaler(kind, 64.0)
    model.train()
    for _ in range(3):
        with torch.autocast(kind):
            loss = (model(x) - 1).square().mean()
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    return model.eval()


def through_a_file(fast, tmp_path, change=lambda data: None):
    sparsify.save(fast, tmp_path / "model.sparsify")
    document, stored = container.read(tmp_path / "model.sparsify")
    change(document["recipe"])
    container.write(tmp_path / "model.sparsify", document, stored)
    return sparsify.load(tmp_path / "model.sparsify")


@pytest.fixture(autouse=True)
def quick_stopwatch(monkeypatch):
    interleaved = Timer.interleaved
    monkeypatch.setattr(Timer, "interleaved", lambda self, own, **_: interleaved(self, own, 1))


@pytest.fixture
def measured(monkeypatch):
    """The number of filters of each layer that gets measured."""
    filters, measure = [], Measurer._measure

    def spy(self, subject, *rest):
        if not subject.unfused:
            filters.append(subject.region.layer.geometry.out_channels)
        measure(self, subject, *rest)

    monkeypatch.setattr(Measurer, "_measure", spy)
    return filters


def test_training_goes_on_and_refit_brings_in_the_weights_without_timing(device, monkeypatch):
    model, x = network(device), image(device)
    fast = compiled(model, x, batch_sizes=[1, 2], kernels=None)
    before, mask = fast(x), model[0].weight_mask != 0
    train(model, x)
    state = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(Timer, "sampler", None)
    with torch.autocast(device.type), torch.inference_mode():
        new = refit(fast, model)
    assert_same(new(x), model(x).detach())
    assert torch.equal(model[0].weight != 0, mask) and (new(x) - before).abs().max() > 0.05
    assert_same(fast(x), before)
    assert_same(dict(model.state_dict()), dict(state))
    assert sparsify.report(new).to_dict() == sparsify.report(fast).to_dict()


def test_only_a_layer_whose_mask_changed_is_measured(device, measured):
    model, x = network(device), image(device)
    fast = compiled(model, x)
    sparsify.prune(train(model, x)[7], 0.7)
    prune.remove(model[0], "weight")
    for expected in ([5], []):
        measured.clear()
        fast = refit(fast, model)
        assert measured == expected and layer_named(fast, "7").sparsity == pytest.approx(0.7)
        assert_same(fast(x), model(x).detach())


def test_a_mask_that_moved_is_measured_but_a_weight_that_rounds_to_zero_is_not(measured):
    model, x = network(), image()
    fast = compiled(model, x, dtype=torch.float16, kernels=["csr", "dense"])
    model[0].weight_orig.data[tuple(model[0].weight_mask.nonzero()[0])] = 1e-12
    model[3].weight_mask.copy_(model[3].weight_mask.roll(1, 0))
    measured.clear()
    assert_same(refit(fast, model)(x), model(x).detach(), 1e-2)
    assert measured == [8]


def test_channels_may_die_and_come_back_and_norms_stop_folding(device):
    model, x = network(device), image(device)
    fast = compiled(model, x)
    for gamma, removed in ((0.0, 8), (0.5, 0)):
        model[1].weight.data[:8] = gamma
        fast = refit(fast, model)
        assert layer_named(fast, "0").removed_filters == removed
        assert_same(fast(x), model(x).detach())
    model[1].weight.data.fill_(1e-39)
    fast = refit(fast, model)
    assert "batch_norm" not in layer_named(fast, "0").fused_operations
    assert_same(fast(x), model(x).detach())


def test_fusions_are_taken_over_with_the_new_weights(monkeypatch):
    layers = nn.Conv2d(8, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers).to(GPU_OR_INTERPRETER).eval().requires_grad_(False)
    x = torch.randn(2, 8, 4, 4, device=GPU_OR_INTERPRETER)
    with as_on_a_gpu():
        fast = compile_fused(model, x, cuda_graphs=False)
        model[0].weight.neg_()
        monkeypatch.setattr(Measurer, "_measure", None)
        monkeypatch.setattr(sparsify, "compile", lambda *_, **__: refit(fast, model))
        new = compile_fused(model, x)  # with the same bias towards fusing
        assert_same(new(x), model(x))
    assert len(groups(new)) == len(groups(fast)) > 0


def test_python_parts_keywords_and_autocast_carry_over(tmp_path):
    def forward(self, ids, *, scale):
        x = self.table(ids) * scale
        return self.head(x if ids.sum() >= 0 else -x)

    model = module_of(forward, table=nn.Embedding(7, 8), head=nn.Linear(8, 8))
    ids = torch.tensor([[3, 6, 1]])
    with torch.autocast("cpu"):
        fast = compiled(model, ids, example_kwargs={"scale": 2.0})
    model.head.weight.data.neg_()
    for recipe in (fast._root.recipe, pickle.loads(pickle.dumps(fast._root.recipe))):
        fast._root.recipe = recipe
        new = refit(fast, model)
        with torch.autocast("cpu"), torch.no_grad():
            assert_same(new(ids, scale=2.0), model(ids, scale=2.0), 3e-2)
        assert new._root.parts[0].convention.autocast == torch.bfloat16


def test_the_example_is_a_copy_on_the_host_and_no_value_or_path_reaches_a_file(device, tmp_path):
    x = image(device).contiguous(memory_format=torch.channels_last)
    recipe = compiled(network(device), x, cache=tmp_path)._root.recipe
    (kept,) = recipe.example.tensors
    assert kept.is_cpu and kept.data_ptr() != x.data_ptr()
    text = json.dumps(recipe.to_dict())
    assert str(x.median().item()) not in text and tmp_path.name not in text
    read = Recipe.from_dict(json.loads(text))
    (made,) = read.example.example(x.device).tensors
    assert (made.stride(), made.device, read.options.cache) == (x.stride(), x.device, None)


def test_a_loaded_model_refits_without_measuring(device, measured, tmp_path):
    model, x = network(device), image(device)
    fast = compiled(model, x, batch_sizes=[2, 3])
    measured.clear()
    for _ in range(2):
        fast = refit(through_a_file(fast, tmp_path), train(model, x))
        assert_same(fast(x), model(x).detach())
    assert not measured and len(sparsify.report(fast).model_times) == 2


def test_a_loaded_model_asks_for_an_example_when_it_cannot_make_one(tmp_path):
    def forward(self, x):
        torch._assert(x.shape[1] == 4, "four channels")
        return self.body(x)

    model, x = module_of(forward, body=network()), image()
    fast = compiled(model, x)
    for change in (
        lambda data: data.update(example=None),
        lambda data: data["example"]["tensors"][0].__setitem__(0, [2, 5, 6, 6]),
        lambda data: data["example"]["tensors"][0].__setitem__(0, [10**6] * 4),
    ):
        loaded = through_a_file(fast, tmp_path, change)
        with pytest.raises(sparsify.SparsifyError, match=r"refit\(fast, model, example_input\)"):
            refit(loaded, model)
    assert_same(refit(loaded, model, x)(x), model(x).detach())


def places(value):
    for key in value.keys() if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("field", [None, "measurements"])
def test_a_damaged_recipe_gives_the_right_answer_or_a_clear_error(field):
    model, x = nn.Sequential(nn.Linear(8, 8)).eval(), torch.randn(2, 8)
    fast, choose = compiled(model, x), random.Random(0).choice
    text = json.dumps(fast._root.recipe.to_dict())
    junk = [
        None,
        -1,
        0,
        0.0,
        3,
        10**30,
        float("nan"),
        "x",
        True,
        [],
        {},
        [[]],
        [[0, "x"]],
        {"a": []},
    ]
    answered = 0
    for _ in range(25):
        data = json.loads(text)
        holder, key = choose(list(places(data[field] if field else data)))
        holder[key] = choose(junk)
        try:
            fast._root.recipe = Recipe.from_dict(data)
            new = refit(fast, model)
        except sparsify.SparsifyError:
            assert field is None
            continue
        assert_same(new(x), model(x).detach())
        assert "Batch" in str(sparsify.report(new))
        answered += 1
    assert answered >= 5


def test_a_file_cannot_vouch_for_a_kernel_that_fails_its_check(monkeypatch, tmp_path):
    model, x = network(), image()
    loaded = through_a_file(compiled(model, x), tmp_path)
    run = cpu_csr.KERNEL.run
    spoiled = copy.copy(cpu_csr.KERNEL)
    object.__setattr__(spoiled, "run", lambda *operands: [run(*operands)[0].nan_to_num()])
    monkeypatch.setattr(kernels, "KERNELS", (spoiled, *kernels.KERNELS))
    with pytest.warns(sparsify.SparsifyWarning, match="drops NaN"):
        assert layer_named(refit(loaded, model), "0").kernel == "dense"


@pytest.mark.parametrize("order", [[0, 0, 1, 2], [0, 1, 2], [0.0, 1, 2, 3], "0123", [3, 1, 0, 2]])
def test_only_a_permutation_passes_for_an_order_of_channels(order):
    subject = ("order", [((8, 4, 1, 1), "digest")])
    cpu = torch.device("cpu")
    found = cache.Cache(None, cpu, {cache.Cache(None, cpu).key(subject): order}).get(subject)
    assert found == (order if order == [3, 1, 0, 2] else None)


def test_what_refit_cannot_take_is_named():
    fast = compiled(network(), image())
    for model, message in [
        (network().train(), r"model\.eval\(\)"),
        (network(width=8), r"'0' was Conv2d\(bias \(16,\).* and is Conv2d\(bias \(8,\)"),
        (network(stride=2), r"stride=\(2, 2\)"),
        (network().double(), "float64"),
        (network().append(nn.ReLU()), "'8' was absent"),
        (network().state_dict(), "must be a torch.nn.Module"),
        (fast, "already compiled"),
    ]:
        with pytest.raises(sparsify.SparsifyError, match=message):
            refit(fast, model)
    with pytest.raises(sparsify.SparsifyError, match="compile the model first"):
        refit(network(), network())
    fast._root.recipe = None
    with pytest.raises(sparsify.SparsifyError, match="without a record"):
        refit(fast, network())


@pytest.mark.gpu
def test_a_model_on_another_device_is_named():
    with pytest.raises(sparsify.SparsifyError, match=r"call model\.to\('cpu'\)"):
        refit(compiled(network(), image()), network("cuda"))


def test_a_graph_that_raises_does_not_pass_the_check_by_falling_back(monkeypatch):
    def broken(*_):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(FusedLayer, "forward", broken)
    model, x = network(), image()
    with pytest.warns(sparsify.SparsifyWarning, match="could not be computed.*launch failed"):
        fast = sparsify.compile(model, x, kernels=["csr"])
    assert fast._root.forgives_errors
    assert_same(fast(x), model(x).detach())


def test_a_changed_cuda_header_changes_every_key(monkeypatch, tmp_path):
    (tmp_path / "kernels").mkdir()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "support" / "cache.py"))
    monkeypatch.setattr(cache, "code_digest", cache.code_digest.__wrapped__)
    hashes = set()
    for text in ("a", "b"):
        (tmp_path / "kernels" / "shared.cuh").write_text(text)
        hashes.add(cache._software.__wrapped__(False))
    assert len(hashes) == 2
