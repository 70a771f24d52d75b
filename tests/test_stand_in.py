"""A compiled model has the source's names, and whatever is done to them takes effect or raises."""

import collections
import copy
import functools
import io
import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import sparsify
from tests.cases import block, conv, image
from tests.helpers import assert_same, compile_checked, only_kernels

pytestmark = pytest.mark.filterwarnings("ignore:this call ran the source")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = block(), conv()
        self.flip, self.gains, self.names = False, [1.0], {0: "cat"}
        self.register_buffer("shift", torch.zeros(()))

    def set_gain(self, gain):
        self.gains[0] = gain

    def forward(self, x):
        y = self.head(self.body(x.flip(-1) if self.flip else x))
        return y * self.gains[0] + self.shift


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.tail = nn.Conv1d(8, 16, 3), None

    def reset(self):
        self.tail = None

    def forward(self, x):
        x = torch.cat([x.new_zeros(len(x), 8, 2) if self.tail is None else self.tail, x], -1)
        self.tail = x[..., -2:]
        return self.conv(x)


@pytest.fixture
def pair():
    model = Net().eval().requires_grad_(False)
    return model, compile_checked(model, image(), kernels=["csr"])


def step(module):
    weight = module.head.weight.requires_grad_()
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.1, fused=True).step()
    weight.requires_grad_(False)


EDITS = {
    "flag": lambda m: setattr(m, "flip", True),
    "method": lambda m: m.set_gain(2.0),
    "buffer in place": lambda m: m.shift.add_(1),
    "buffer replaced": lambda m: setattr(m, "shift", torch.ones(())),
    "weight in place": lambda m: m.head.weight.mul_(2),
    "through data": lambda m: m.head.weight.data.mul_(2),
    "data replaced": lambda m: setattr(m.head.weight, "data", m.head.weight.data * 2),
    "through a view": lambda m: m.head.weight[0].fill_(1),
    "through numpy": lambda m: m.head.weight.numpy().fill(0.01),
    "through state_dict": lambda m: m.state_dict()["head.bias"].add_(1),
    "parameters": lambda m: [p.mul_(1.5) for p in m.parameters()],
    "optimiser": step,
    "norm's setting": lambda m: setattr(m.body[1], "eps", 1.0),
    "stride": lambda m: setattr(m.head, "stride", (2, 2)),
    "child": lambda m: m.body.__setitem__(2, nn.Tanh()),
    "appended": lambda m: m.body.append(nn.Tanh()),
    "hook": lambda m: m.head.register_forward_hook(halve),
    "apply": lambda m: m.apply(lambda c: isinstance(c, nn.Conv2d) and c.weight.data.neg_()),
}


def halve(module, args, out):
    return out / 2


def gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), x)


@pytest.mark.parametrize("name", EDITS)
def test_calls_gradients_copies_and_files_agree_after_an_edit(pair, name, tmp_path):
    (model, fast), x = pair, image()
    before = model(x)
    EDITS[name](fast)
    assert torch.equal(model(x), before)
    EDITS[name](model)
    expected = model(x)
    assert expected.shape != before.shape or not torch.allclose(expected, before)
    for side in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_same((side(x), gradient(side, x)), (expected, gradient(model, x)))
    for write in (sparsify.save, sparsify.export):
        with pytest.raises(sparsify.SparsifyError, match=r"refit|hook"):
            write(fast, tmp_path / "model")
    assert not list(tmp_path.iterdir())
    again = sparsify.refit(fast) if name not in ("child", "appended", "stride") else None
    if again is not None:
        assert_same(again(x), expected)


def test_looking_costs_no_kernels_and_an_undone_edit_brings_them_back(pair):
    (model, fast), x = pair, image()
    assert (fast.names, fast.head.stride) == (model.names, (1, 1))
    assert fast.state_dict().keys() == model.state_dict().keys()
    fast.names[1], fast.flip = "dog", True
    fast.head.bias.neg_()
    fast(x)
    fast.flip = False
    fast.head.bias.neg_()
    with only_kernels():
        assert_same(fast(x), model(x))


def test_its_state_dict_is_an_ordinary_checkpoint(pair):
    model, fast = pair
    torch.save(fast.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert_same(dict(torch.load(file, weights_only=True)), dict(model.state_dict()), 0)


@pytest.mark.parametrize("name", sorted(EDITS.keys() - {"parameters"}))  # it has none
def test_without_the_source_an_edit_raises(pair, name, tmp_path):
    (model, fast), x = pair, image()
    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    with pytest.raises((sparsify.SparsifyError, KeyError)):
        EDITS[name](loaded)
    assert_same(loaded(x), model(x))


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("reset", [lambda m: m.reset(), lambda m: setattr(m, "tail", None)])
def test_a_stream_can_be_reset(is_nested, reset):
    model, x = (nn.Sequential(Causal()) if is_nested else Causal()).eval(), torch.randn(1, 8, 10)
    fast = sparsify.compile(model.requires_grad_(False), x, kernels=["csr"])
    first, second = model(x), model(x)
    assert_same([fast(x), fast(x)], [first, second])
    reset(fast[0] if is_nested else fast)
    assert_same(fast(x), first)


def test_it_drops_into_a_transformers_pipeline():
    import transformers
    from PIL import Image

    config = transformers.ResNetConfig(
        depths=[1], hidden_sizes=[16], embedding_size=16, num_labels=5
    )
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=1.0)
    pipe = transformers.pipeline(
        "image-classification", model=model, image_processor=processor, device="cpu"
    )
    expected = pipe(picture := Image.new("RGB", (32, 32), "red"))
    example = {"pixel_values": torch.randn(1, 3, 32, 32)}
    pipe.model = compile_checked(model, (), example_kwargs=example, kernels=["csr"])
    assert (pipe.model.dtype, pipe.model.config.num_labels) == (torch.float32, 5)
    with only_kernels():
        actual = pipe(picture)
    assert [row["score"] for row in actual] == pytest.approx([r["score"] for r in expected], 1e-4)


def test_a_tracer_sees_the_whole_computation(pair):
    (model, fast), x = pair, image()
    assert_same(make_fx(fast)(image())(x), model(x))


class Head(nn.Module):
    """Stays Python, since it branches on values."""

    def __init__(self):
        super().__init__()
        self.conv, self.gains, self.classes = conv(), [1.0], None
        self.config = types.SimpleNamespace(shift=0.0, limits={"top": 9.0}, steps=[abs])

    def forward(self, x):
        y = self.conv(x) * sum(self.gains) + self.config.shift
        y = self.config.steps[-1](y.clamp(max=self.config.limits["top"]) if y.any() else y)
        return y if self.classes is None else y[:, self.classes]


@pytest.mark.parametrize(
    "edit",
    [
        lambda head: head.gains.append(2.0),
        lambda head: setattr(head, "gains", [3.0]),
        lambda head: setattr(head, "classes", [0, 2]),
        lambda head: setattr(head.config, "shift", 1.0),
        lambda head: head.config.limits.update(top=0.1),
    ],
)
def test_a_file_keeps_what_was_set_inside_a_python_part(edit, tmp_path):
    model, x = nn.Sequential(Head()).eval().requires_grad_(False), image()
    fast, edited, before = compile_checked(model, x), copy.deepcopy(model), model(x)
    edit(fast[0]), edit(edited[0])
    for side in (fast, copy.deepcopy(fast)):
        sparsify.save(side, tmp_path / "model")
        assert_same(sparsify.load(tmp_path / "model", model=model)(x), edited(x))
    assert torch.equal(model(x), before)


def test_code_that_was_put_in_a_python_parts_container_is_not_left_out_of_a_file(tmp_path):
    fast = compile_checked(nn.Sequential(Head()).eval(), image())
    fast[0].config.steps.append(torch.neg)
    with pytest.raises(sparsify.SparsifyError, match=r"0\.config\.steps has changed"):
        sparsify.save(fast, tmp_path / "model")


def test_a_file_holds_no_index_of_a_cache_without_the_cache(tmp_path):
    class Cached(Head):
        def __init__(self):
            super().__init__()
            self.sizes, self.ramps = [], []

        def forward(self, x):
            if (size := x.shape[-1]) not in self.sizes:
                self.sizes.append(size), self.ramps.append(torch.arange(size))
            return super().forward(x) + self.ramps[self.sizes.index(size)]

    model, x = nn.Sequential(Cached()).eval().requires_grad_(False), image()
    fast = compile_checked(model, x)
    expected = fast(x)
    sparsify.save(fast, tmp_path / "model")
    assert_same(sparsify.load(tmp_path / "model", model=model)(x), expected)


def test_a_helper_that_forward_builds_for_itself_does_not_stop_a_save(tmp_path):
    class Lazy(Head):
        def __init__(self):
            super().__init__()
            self.scale, self.sizes = None, None

        def forward(self, x):
            if self.sizes is None:
                self.scale, self.sizes = functools.partial(torch.mul, other=2), [1]
            return self.scale(super().forward(x))

    model, x = nn.Sequential(Lazy()).eval().requires_grad_(False), image()
    fresh = copy.deepcopy(model)
    fast, expected = compile_checked(model, x), model(x)
    for _ in range(2):
        assert_same(fast(x), expected)
        sparsify.save(copy.deepcopy(fast), tmp_path / "model")
        fast = sparsify.load(tmp_path / "model", model=fresh)
    fast[0].scale = functools.partial(torch.mul, other=3)
    with pytest.raises(sparsify.SparsifyError, match=r"0\.scale has changed"):
        sparsify.save(fast, tmp_path / "model")


class Holder(nn.Module):
    """Stays Python, and has a tensor or a number in every kind of container."""

    def __init__(self):
        super().__init__()
        self.layer, self.skipped, self.array = nn.Linear(4, 4), {1}, np.ones(4, np.float32)
        self.gains, self.table = [torch.ones(4)], {"shift": (torch.zeros(4),)}
        self.config = types.SimpleNamespace(scale=torch.ones(()))
        self.history, self.calls = collections.deque(maxlen=2), collections.defaultdict(int)
        self.steps, self.squash = [(torch.add, torch.zeros(4))], nn.Tanh()
        self.register_buffer("mask", torch.ones(4))

    def forward(self, x):
        y = self.layer(x) * self.gains[-1] * self.config.scale + self.table["shift"][0]
        y = y * torch.from_numpy(self.array) + sum(self.skipped) + sum(self.history)
        y = y if self.squash is None else self.squash(y / 9)
        self.history.append(x), self.calls.update(all=self.calls["all"] + 1)
        return self.steps[0][0](y, self.steps[0][1]) * self.calls["all"] + (self.mask is None)


def test_a_file_keeps_edits_of_tensors_inside_containers_or_save_raises(tmp_path):
    model, x = Holder().eval().requires_grad_(False), torch.randn(2, 4)
    fast, edited, path = compile_checked(model, x), copy.deepcopy(model), tmp_path / "model"
    edits = [
        lambda m: m.gains[0].mul_(2),
        lambda m: m.gains.append(m.layer.bias),
        lambda m: m.layer.bias.data.add_(1),  # which is in the list too
        lambda m: m.table["shift"][0].numpy().fill(3),
        lambda m: m.config.scale.neg_(),
        lambda m: m.skipped.add(4),
        lambda m: m.history.appendleft(torch.ones(4)),
        lambda m: m.array.fill(0.5),
        lambda m: setattr(m, "mask", None),
        lambda m: setattr(m, "squash", None),
    ]
    for edit in edits:
        edit(fast), edit(edited)
        with pytest.warns(sparsify.SparsifyWarning, match="model needs the model's code, because"):
            sparsify.save(copy.deepcopy(fast), path)
        fast = sparsify.load(path, model=model)
        assert_same(fast(x), edited(x))
    fast.steps[0][1].add_(1)
    with pytest.raises(sparsify.SparsifyError, match="steps has changed"):
        sparsify.save(fast, path)
