"""`prune` with data."""

import copy
import random
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune as torch_prune
from torch.utils.data import DataLoader, TensorDataset

import sparsify
from sparsify.pruning import moments, reconstructing, solving
from sparsify.support import shelf

pytestmark = pytest.mark.usefixtures("strict_fp32")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.inner = nn.Conv2d(16, 16, 3, padding="same", padding_mode="reflect")
        self.up, self.head = nn.ConvTranspose2d(16, 8, 3, 2), nn.Linear(8, 8)

    def forward(self, x, scale=1.0):
        x = self.norm(self.conv(x)).relu_()
        y = self.inner(x)
        y[:, :4] += x[:, :4]
        return self.head(self.up(y).movedim(1, -1)) * scale


def samples(count, *shape, device="cpu"):
    """Their channels go together, as in real data."""
    mixing = torch.randn(2, 8, generator=torch.Generator().manual_seed(1))
    x = torch.randn(count, *shape, 2) @ mixing + 0.05 * torch.randn(count, *shape, 8) + 1
    return x.movedim(-1, 1).contiguous().to(device)


@torch.no_grad()
def distance(model, dense, *x):
    expected = dense(*x)
    return float((model(*x) - expected).norm() / (expected - expected.mean(0)).norm())


def state(model):
    hooks = [
        (len(m._forward_pre_hooks), len(m._forward_hooks), m.training) for m in model.modules()
    ]
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}, hooks


@pytest.mark.parametrize(
    ("pattern", "amount", "block"),
    [
        ("unstructured", 0.7, None),
        ("2:4", 0.5, None),
        ("2:4", 0.7, None),
        ("block", 0.5, 4),
        ("vector", 0.5, 4),
        ("channel", 0.25, None),
    ],
)
def test_every_pattern_stays_nearer_than_by_magnitude(pattern, amount, block, device):
    dense, x = Net().to(device).eval(), samples(64, 6, 6, device=device)
    plain, fitted = (
        sparsify.prune(copy.deepcopy(dense), amount, pattern=pattern, block=block, data=data)
        for data in (None, x[:48].cpu())
    )
    assert distance(fitted, dense, x[48:]) < 0.8 * distance(plain, dense, x[48:])
    for name in ("conv", "inner", "up"):
        ours, theirs = (getattr(model, name).weight_mask for model in (fitted, plain))
        assert ours.sum() == theirs.sum()
    mask = fitted.inner.weight_mask
    if pattern == "2:4":
        assert mask.unflatten(1, (-1, 4)).sum(2).max() == 2
    elif pattern != "unstructured":
        cells = {"block": (4, 4, 1), "vector": (4, 1, 1), "channel": (1, 16, 9)}[pattern]
        assert set(F.avg_pool3d(mask.view(1, 16, 16, 9), cells).unique().tolist()) == {0, 1}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_patches_times_filters_are_the_convolution(seed, is_transposed, device):
    pick = random.Random(seed).choice
    rank, groups = pick([1, 2]), pick([1, 2])
    kernel, stride, padding, dilation = ([pick([1, 2, 3]) for _ in range(rank)] for _ in range(4))
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    layer = kind(4, 6, kernel, stride, padding, dilation=dilation, groups=groups).to(device)
    x = torch.randn(2, 4, *[9] * rank, device=device)
    args = x, layer.weight, layer.bias, stride, padding, dilation, is_transposed, [0] * rank, groups
    places, targets = moments.sample_outputs(args, layer(x), 0.001, torch.Generator())
    filters = sparsify.pruning.weights.Weight("", layer, "weight").as_filters(layer.weight)
    rows = moments.patches(args, x, places).unflatten(1, (groups, -1))
    products = torch.einsum("ngt,gft->ngf", rows, filters.reshape(groups, 6 // groups, -1))
    torch.testing.assert_close(products.flatten(1), targets, atol=1e-4, rtol=1e-4)


def test_each_channels_statistics_are_restored(device):
    dense = nn.Sequential(nn.Conv2d(8, 8, 3, groups=2, bias=False), nn.BatchNorm2d(8))
    dense, x = dense.to(device).eval(), samples(32, 6, 6, device=device)
    model = sparsify.prune(copy.deepcopy(dense), 0.7, data=x)
    ours, theirs = (torch.std_mean(m(x), (0, 2, 3)) for m in (model, dense))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.cross = nn.MultiheadAttention(8, 2, batch_first=True)
        self.shared = nn.Linear(8, 8)

    def forward(self, x, memory):
        x = self.cross(self.encoder(x), memory, memory)[0] + x
        return self.shared(self.shared(x).tanh())


def test_attention_and_layers_that_run_twice(device):
    dense = Attending().to(device).eval()
    x, memory = (samples(64, length, device=device).mT for length in (5, 7))
    data = [(x[:48], memory[:48], torch.zeros(48))]
    plain, fitted = (sparsify.prune(copy.deepcopy(dense), 0.5, data=d) for d in (None, data))
    held = x[48:], memory[48:]
    assert distance(fitted, dense, *held) < 0.8 * distance(plain, dense, *held)
    assert [float(mask.mean()) for mask in fitted.buffers()] == [0.5] * 7


class Choosy(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.small, self.large, self.unused = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        x = self.score(x)
        chosen = x[x[:, 0] > x[:, 0].median()] + torch.tensor([1.0]).mul_(2)
        return self.small(chosen) if len(x) < 50 else self.large(chosen)


def test_batches_may_take_their_own_paths_and_what_none_reaches_is_named():
    dense, data = Choosy(), [samples(40), samples(80)]
    with pytest.warns(sparsify.SparsifyWarning, match="^unused: pruned by magnitude"):
        model = sparsify.prune(copy.deepcopy(dense), 0.5, data=data, skip="score")
    assert max(distance(model, dense, x) for x in data) < 0.15
    assert torch.equal(model.unused.weight_orig, dense.unused.weight)
    sparsify.prune(dense, 0.8, data=data, skip="unused")  # which rows are chosen now differs


def test_a_tied_weight_keeps_its_values():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    before = model[0].weight.clone()
    with pytest.warns(sparsify.SparsifyWarning, match="^2: .*tied"):
        sparsify.prune(model, 0.5, data=torch.arange(8))
    assert torch.equal(model[0].weight, before)


def test_every_form_of_data_gives_the_same_and_so_does_spilling(monkeypatch, tmp_path):
    dense, x, labels = Net(), samples(32, 4, 4), torch.zeros(32)
    expected = state(sparsify.prune(copy.deepcopy(dense), 0.5, data=x))
    monkeypatch.setattr(shelf, "_IN_MEMORY", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for data in (
        DataLoader(TensorDataset(x, labels), 16),
        (batch.double() for batch in x.split(16)),
        [{"x": batch, "labels": labels, "id": 3} for batch in x.split(16)],
    ):
        assert state(sparsify.prune(copy.deepcopy(dense), 0.5, data=data)) == expected
    assert not list(tmp_path.glob("sparsify-*"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        ("images/", "must give batches"),
        (TensorDataset(torch.ones(2)), "wrap it in a DataLoader"),
        ([["a.jpg"]], "holds no tensor"),
        ([{"image": torch.ones(1)}], "has the keys"),
        ([torch.ones(1, 8, 4, 4), torch.full((1, 8, 4, 4), torch.nan)], "batch 1 .* NaN"),
        ([torch.ones(1, 8, 4, 4), torch.ones(1, 4, 4, 3)], r"fails on batch 1 .*\(1, 4, 4, 3\)"),
        ([torch.full((2, 8, 4, 4), 3e38)], "gives NaN or infinity at 'conv'"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(data, message):
    model = Net()
    before = state(model)
    with pytest.raises(sparsify.SparsifyError, match=message):
        sparsify.prune(model, 0.5, data=data)
    assert state(model) == before


@pytest.mark.parametrize("place", [(solving.Problem, "solve"), (torch_prune, "custom_from_mask")])
def test_an_interrupt_leaves_the_model_as_it_was(place, monkeypatch):
    model, x = Net().eval(), samples(8, 4, 4)
    sparsify.prune(model.conv, 0.2)
    before, output, real, calls = state(model), model(x), getattr(*place), []

    def interrupted(*args):
        calls.append(real(*args))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(*place, interrupted)
    with pytest.raises(KeyboardInterrupt):
        sparsify.prune(model, 0.5, data=x)
    assert state(model) == before and torch.equal(model(x), output)


def test_nothing_else_changes_and_training_goes_on(device):
    model, x = sparsify.prune(Net().to(device), 0.3), samples(16, 4, 4)
    optimizer, first = torch.optim.SGD(model.parameters(), 0.1), model.conv.weight_mask.clone()
    generator, hooks = torch.get_rng_state(), state(model)[1]
    sparsify.prune(model, 0.75, data=DataLoader(x, 8, shuffle=True))
    assert torch.equal(torch.get_rng_state(), generator) and state(model)[1] == hooks
    assert model.norm.num_batches_tracked == 0 and (model.conv.weight_mask <= first).all()
    before = model.conv.weight.clone()
    model(x.to(device)).square().mean().backward()
    optimizer.step()
    model(x.to(device))
    assert (model.conv.weight != before).any() and (model.conv.weight == 0).float().mean() == 0.75


def test_half_precision_and_inputs_that_never_vary(device):
    dense, x = Net().to(device, torch.bfloat16).eval(), samples(16, 4, 4, device=device)
    x[:, :2], x[:, 2] = 0, 5
    plain, model = (sparsify.prune(copy.deepcopy(dense), 0.5, data=d) for d in (None, x))
    assert distance(model, dense, x.bfloat16()) < 0.8 * distance(plain, dense, x.bfloat16())


@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
@pytest.mark.parametrize("has_bias", [True, False])
def test_weights_on_inputs_that_repeat_others_go_almost_for_free(pattern, has_bias, device):
    dense = nn.Linear(16, 8, has_bias).to(device)
    x = (torch.randn(1024, 4, device=device) + 0.5).repeat_interleave(4, 1)
    model = sparsify.prune(copy.deepcopy(dense), 0.5, pattern=pattern, data=[x])
    assert distance(model, dense, x) < 0.1


def test_a_layer_after_work_that_torch_cannot_see_is_not_fitted_to_garbage():
    class Foreign(nn.Module):
        def forward(self, x):
            y = torch.zeros_like(x)
            y.numpy()[:] = abs(x.numpy())
            return y

    model = nn.Sequential(nn.Linear(8, 8), Foreign(), nn.Linear(8, 8))
    before = [model[index].weight.clone() for index in (0, 2)]
    with pytest.warns(sparsify.SparsifyWarning, match="^2: pruned by magnitude"):
        sparsify.prune(model, 0.5, data=samples(32))
    assert not torch.equal(model[0].weight_orig, before[0])
    assert torch.equal(model[2].weight_orig, before[1])


def test_of_very_many_batches_only_so_many_are_recorded(monkeypatch):
    monkeypatch.setattr(reconstructing, "_MOST_OPERATIONS", 8)
    model, seen = nn.Linear(8, 8), []
    model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    sparsify.prune(model, 0.5, data=[samples(size) for size in range(1, 13)])
    assert seen[1:] == [1, 4, 7, 10]


def test_a_model_that_was_pruned_in_inference_mode_still_trains():
    model, x = Net(), samples(8, 4, 4)
    with torch.inference_mode():
        sparsify.prune(model, 0.5, data=x)
        sparsify.prune(Net(), 0.5, data=x)
    model(x).sum().backward()
    assert model.conv.weight_orig.grad.any()


def test_a_block_must_divide_each_projection_of_an_attention():
    data = [(samples(4, 5).mT, samples(4, 7).mT)]
    with pytest.warns(sparsify.SparsifyWarning, match="no layer's shape fits 'vector'"):
        model = sparsify.prune(Attending(), 0.5, pattern="vector", block=12, data=data)
    assert not list(model.buffers())
