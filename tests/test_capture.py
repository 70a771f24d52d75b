"""Models that a tracer gets silently wrong, and the many ways of holding a weight."""

import functools
import math
import random
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune

import sparsify
from sparsify.support.structure import cloned
from tests.cases import block, bn, conv, image, thin
from tests.helpers import assert_same, compile_checked, layer_named, module_of, python_parts

OTHER_SIZES = ((3, 32, 8, 10), (1, 32, 7, 7))


@pytest.fixture
def agrees(tmp_path):
    """Builds the model twice, and compares eager with the compiled model and its saved copy."""

    @torch.no_grad()
    def check(build, example=None, later=None, **options):
        def fresh():
            torch.manual_seed(1)
            return build().eval()

        example = image() if example is None else example
        later = [torch.randn(size) for size in OTHER_SIZES] if later is None else later
        fast = compile_checked(fresh(), example, kernels=["csr"], **options)
        sparsify.save(fast, tmp_path / "model")
        loaded = sparsify.load(tmp_path / "model", model=fresh() if python_parts(fast) else None)
        for side in (fast, loaded):
            reference = fresh()
            for x in (example, *later):
                results = []
                for model in (side, reference):
                    torch.manual_seed(2)
                    random.seed(2)
                    results.append(model(cloned(x)))
                assert_same(*results)
        return fast

    return check


def with_ao_pruning():
    from torch.ao.pruning import WeightNormSparsifier

    model = nn.Sequential(nn.Linear(8, 8))
    sparsifier = WeightNormSparsifier(0.8, sparse_block_shape=(1, 1), zeros_per_block=1)
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    return nn.Sequential(nn.AdaptiveAvgPool2d(8), model)


def with_tied_weights():
    model = nn.Sequential(block(), block())
    model[1][0].weight = model[0][0].weight
    return model


def with_pruned_weight_norm():
    model = block(keep=1.0)
    prune.l1_unstructured(nn.utils.weight_norm(model[0]), "weight_v", 0.8)
    model(image())
    return model


def with_functional_layers():
    def forward(self, x):
        out = F.conv2d(x, self.weight * self.mask, padding=1).mean((2, 3))
        return torch.addmm(self.bias, F.linear(out, self.table), self.table) @ self.table

    weights = {"weight": conv().weight, "table": thin(nn.Linear(32, 32)).weight}
    return module_of(forward, **weights, mask=torch.rand(32, 32, 3, 3) < 0.5, bias=torch.ones(32))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "build",
    [
        with_ao_pruning,
        with_tied_weights,
        with_pruned_weight_norm,
        with_functional_layers,
        lambda: nn.Sequential(parametrizations.weight_norm(conv()), bn()),
        lambda: nn.Sequential(parametrizations.spectral_norm(conv()), bn()),
        lambda: nn.Sequential(nn.utils.spectral_norm(conv()), bn()),
        lambda: nn.Sequential(block(), torch.compile(block(), backend="eager")),
    ],
)
def test_every_way_of_holding_a_weight_reaches_a_sparse_kernel(build, agrees):
    fast = agrees(build)
    assert not python_parts(fast)
    assert {layer.kernel for layer in sparsify.report(fast).layers} == {"csr"}


@pytest.mark.parametrize(
    ("layer", "norm", "shape", "kernel"),
    [
        (lambda: nn.Conv1d(8, 6, 4, stride=2, padding=3, dilation=2), nn.BatchNorm1d, (20,), "csr"),
        (lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm2d, (5, 4), "csr"),
        (lambda: nn.ConvTranspose2d(8, 6, 1, 2, groups=2), nn.BatchNorm2d, (5, 4), "dense"),
        (lambda: nn.Conv3d(8, 6, 3, padding=1), nn.BatchNorm3d, (3, 5, 4), "dense"),
        (lambda: nn.Linear(8, 6), nn.BatchNorm1d, (), "csr"),
    ],
)
@pytest.mark.filterwarnings("ignore:no layer was compiled.*has none for conv")
def test_norms_fold_into_every_kind_of_layer(layer, norm, shape, kernel, agrees):
    inputs = [torch.randn(batch, 8, *(n + batch for n in shape)) for batch in (2, 3)]
    fast = agrees(lambda: nn.Sequential(thin(layer()), bn(6, norm)), inputs[0], inputs[1:])
    assert (layer_named(fast, "0").kernel, layer_named(fast, "0").fused_with) == (kernel, ("1",))


def test_frozen_and_activation_carrying_norms_fold(agrees):
    from timm.layers import BatchNormAct2d
    from torchvision.ops import FrozenBatchNorm2d

    fast = agrees(
        lambda: nn.Sequential(conv(), FrozenBatchNorm2d(32), conv(), bn(cls=BatchNormAct2d))
    )
    fused = [layer.fused_operations for layer in sparsify.report(fast).layers]
    assert fused == [("affine",), ("batch_norm", "relu")]


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.features = nn.Sequential(block(), block()), {}
        self.body[0].register_forward_hook(lambda m, a, out: self.features.update(first=out))

    def forward(self, x):
        return self.body(x), self.features["first"]


class InstallsItsHook(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.installed = block(), False

    def forward(self, x):
        if not self.installed:
            self.body.register_forward_hook(lambda m, a, out: out * 2)
            self.installed = True
        return self.body(x)


class OwnCall(nn.Sequential):
    def __call__(self, x):
        return super().__call__(x) + 1


class SamePadding(nn.Conv2d):
    def forward(self, x):
        extra = max((math.ceil(x.shape[2] / 2) - 1) * 2 + 3 - x.shape[2], 0)
        if extra > 1:
            x = F.pad(x, [1, 1, 1, 1])
        return F.conv2d(x, self.weight, self.bias, 2)


def warmed(model):
    model.eval()(image())
    return model


def parent_sets_size():
    def parent(self, x):
        self.child.size = tuple(x.shape[2:])
        return self.child(x.flatten(2))

    child = module_of(lambda self, x: self.body(x.unflatten(2, self.size)), body=block())
    return warmed(module_of(parent, child=child))


def parent_sets_option_later():
    def parent(self, x):
        if x.isfinite().all() and len(x) == 3:
            self.child.gain = 5.0
        return self.child(x)

    return module_of(
        parent, child=module_of(lambda s, x: s.body(x) * s.gain, body=block(), gain=1.0)
    )


def parent_reads_size():
    def child(self, x):
        self.size = x.shape[2:]
        return x.flatten(2)

    def parent(self, x):
        return self.body(self.child(x).unflatten(2, self.child.size))

    return warmed(module_of(parent, child=module_of(child), body=block()))


def hooked_wrapper():
    model = torch.compile(block().eval(), backend="eager")
    model.register_forward_hook(lambda m, a, out: out * 2)
    return model


def counts_through_data(self, x):
    self.level.data += 1
    return self.body(x) + self.level


def branches_on_type(self, x):
    out = self.body(x)
    return out[..., :10, :10] if type(out) is torch.Tensor else out


def around_a_block(forward, **attributes):
    return lambda: module_of(forward, body=block(), **{k: v() for k, v in attributes.items()})


TRAPS = {
    "closure_hook": Extractor,
    "hook_installed_by_forward": InstallsItsHook,
    "own_call": lambda: OwnCall(block()),
    "hook_on_torch_compile": hooked_wrapper,
    "write_through_data": around_a_block(
        counts_through_data, level=lambda: nn.Parameter(torch.ones(1))
    ),
    "own_generator": around_a_block(
        lambda self, x: self.body(x) + torch.rand(1, generator=self.source),
        source=lambda: torch.Generator().manual_seed(3),
    ),
    "torch_random": around_a_block(lambda s, x: s.body(x) * (2 if torch.rand(()) < 2 else 1)),
    "python_random": around_a_block(lambda s, x: s.body(x) * random.random()),
    "shape_as_key": around_a_block(lambda s, x: s.body(x) * {"7": 2}.get(f"{x.shape[2]}", 1)),
    "batch_loop": around_a_block(lambda s, x: [s.body(part) for part in x.chunk(2)]),
    "plain_tensor": around_a_block(
        lambda s, x: s.body(x) * s.gain * len(range(len(x))), gain=lambda: torch.rand(1)
    ),
    "unlisted_operation": around_a_block(lambda self, x: torch.special.i0(self.body(x))),
}


@pytest.mark.parametrize("name", TRAPS)
def test_what_a_graph_cannot_express_stays_python_around_compiled_layers(name, agrees):
    fast = agrees(TRAPS[name])
    assert python_parts(fast)
    assert sparsify.report(fast).layers


def test_a_test_for_a_tensor_is_traced(agrees):
    assert not python_parts(agrees(around_a_block(branches_on_type)))


def test_a_child_follows_an_option_that_its_parent_sets_later(agrees):
    with pytest.warns(sparsify.SparsifyWarning, match="child.gain has changed"):
        agrees(parent_sets_option_later)


def test_a_layer_that_branches_on_a_size_is_compiled_for_the_examples_path(agrees):
    build = functools.partial(conv, cls=SamePadding)
    assert (
        sparsify.report(agrees(build, later=[torch.randn(3, 32, 8, 10)])).layers[0].kernel == "csr"
    )
    fast, x = compile_checked(model := build().eval(), image()), torch.randn(1, 32, 7, 7)
    with pytest.warns(sparsify.SparsifyWarning, match="takes another path"):
        assert_same(fast(x), model(x))


def squeezed(self, x):
    return self.head(F.adaptive_avg_pool2d(x, 1).squeeze()) * self.scale


def asserts_on_shape(self, x):
    batch, channels, _, _ = x.shape
    if channels != 32:
        raise ValueError("wrong channels")
    tokens = self.token.expand(batch, -1) + torch.zeros(x.size(0), 32)
    return self.body(x) / math.sqrt(x.size(1)), tokens


TRACED = {
    "parent_sets_size": parent_sets_size,
    "parent_reads_size": parent_reads_size,
    "squeeze": lambda: module_of(squeezed, head=thin(nn.Linear(32, 3)), scale=torch.rand(1, 3)),
    "shape_checks": around_a_block(asserts_on_shape, token=lambda: torch.rand(1, 32)),
    "named_self": lambda: nn.Sequential(OrderedDict(self=conv(), graph=conv())),
}


@pytest.mark.parametrize("name", TRACED)
def test_these_need_no_python(name, agrees):
    assert not python_parts(agrees(TRACED[name]))


def test_strides_follow_the_callers_whatever_the_example_had(agrees):
    photo = torch.randn(10, 8, 32).permute(2, 0, 1)[None]
    build = around_a_block(lambda self, x: (x + self.body(x), self.body(x) + x))
    agrees(build, photo, [image(), image().transpose(2, 3)])
    agrees(build, image(), [photo])


def test_the_report_names_a_python_part_and_its_neighbours_stay_fused():
    odd = module_of(lambda self, x: self.body(x) if x.sum() > -1e9 else x, body=block())
    fast = compile_checked(nn.Sequential(conv(), bn(), odd, block()).eval(), image())
    assert list(python_parts(fast)) == ["2"]
    assert "branches on a tensor's value at test_capture.py" in str(sparsify.report(fast))
    fused = {layer.name: layer.fused_with for layer in sparsify.report(fast).layers}
    assert fused == {"0": ("1",), "2.body.0": ("2.body.1", "2.body.2"), "3.0": ("3.1", "3.2")}


def test_hooks_keep_firing_into_their_owners():
    class Recorder:
        def __init__(self):
            self.seen = []

        def hook(self, module, args, out):
            module.last = out
            self.seen.append(out.shape)

    recorder, other, model = Recorder(), [], block().eval()
    model[0].register_forward_hook(recorder.hook)
    model[1].register_forward_pre_hook(functools.partial(lambda log, *_: log.append(1), other))
    fast = compile_checked(model, image(), kernels=["csr"])
    recorder.seen.clear(), other.clear()
    fast(image())
    assert (recorder.seen, other) == ([(2, 32, 10, 8)], [1])
    assert layer_named(fast, "0").kernel == "csr"


def test_a_changed_argument_gets_the_right_answer_and_one_warning():
    def forward(self, x, gain=1.0, **extras):
        return torch.cat([self.body(x) * gain, *extras.values()], 1)

    model, x, a, b = (
        module_of(forward, body=block()).requires_grad_(False),
        image(),
        image(),
        image(),
    )
    fast = compile_checked(model, (x, 2.0), example_kwargs={"a": a, "b": b}, kernels=["csr"])
    assert_same(fast(gain=2.0, x=x, a=b, b=a), model(x, 2.0, a=b, b=a))
    with pytest.warns(sparsify.SparsifyWarning, match="ran the source model"):
        assert_same(fast(x, 3.0, a=a, b=b), model(x, 3.0, a=a, b=b))
    assert_same(fast(x, 2.0, b=b, a=a), model(x, 2.0, b=b, a=a))


def test_forward_mode_derivatives_come_from_the_source():
    model, x = block().eval(), image()
    fast = compile_checked(model, x, kernels=["csr"])
    with forward_ad.dual_level(), pytest.warns(sparsify.SparsifyWarning):
        dual = forward_ad.make_dual(x, image())
        tangents = [forward_ad.unpack_dual(f(dual)).tangent for f in (fast, model)]
    torch.testing.assert_close(*tangents)


def test_a_narrow_dtype_stops_before_arithmetic_that_needs_range():
    def forward(self, x):
        out = self.body(x)
        return out / (out.square().mean((2, 3), keepdim=True) + 1e-8).sqrt()

    model = module_of(forward, body=conv(bias=False))
    assert not compile_checked(model, image(), dtype=torch.float16, kernels=["csr"])(
        image() * 0
    ).any()


def test_a_pruned_weight_that_the_source_never_refreshes_is_pointed_out():
    model = module_of(lambda self, x: self.body.forward(x), body=conv())
    prune.identity(model.body, "weight").weight_orig.data.mul_(2)
    with pytest.raises(sparsify.SparsifyError, match="never refreshes"):
        sparsify.compile(model, image())
