import pytest
import torch
from torch import nn

import sparsify
from sparsify.ir.layer import Geometry, Layer
from sparsify.kernels.cuda import ordering
from sparsify.kernels.triton import block_sparse
from tests.kernels.harness import HOPPER


def network():
    layers = nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 3), nn.Conv2d(128, 128, 3, groups=128)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))


def sparsities(model):
    return [round((model[i].weight == 0).float().mean().item(), 2) for i in (0, 1, 2, 4)]


@pytest.mark.parametrize(
    ("pattern", "amount", "expected"),
    [
        ("unstructured", 0.9, [0.9, 0.9, 0.9, 0.9]),
        ("2:4", 0.5, [0, 0.5, 0, 0.5]),
        ("2:4", 0.8, [0, 0.8, 0, 0.8]),
        ("block", 0.75, [0, 0.75, 0, 0]),
        ("vector", 0.75, [0.74, 0.75, 0, 0]),
        ("channel", 0.25, [0.25, 0.25, 0, 0]),
    ],
)
def test_layers_that_can_take_the_pattern_reach_the_amount(pattern, amount, expected):
    assert sparsities(sparsify.prune(network(), amount, pattern=pattern)) == expected


def test_patterns_line_up_with_the_kernels():
    layer = Layer(Geometry(128, 128, (3, 3)), (32, 30, 30), torch.float16, HOPPER)

    def mask(pattern, amount):
        return sparsify.prune(network(), amount, pattern=pattern)[1].weight != 0

    assert ordering.relative_work(mask("2:4", 0.5)) == 1
    assert not block_sparse.configs(layer, mask("block", 0.75))[0].gathers
    assert block_sparse.configs(layer, mask("vector", 0.75))[0].gathers
    assert mask("channel", 0.5).flatten(1).any(1).sum() == 64


def test_a_model_with_only_bare_weights_is_not_pruned_in_silence():
    with pytest.warns(sparsify.SparsifyWarning, match="nothing was pruned.*torch.nn.utils.prune"):
        sparsify.prune(nn.ParameterList([torch.randn(8, 8)]), 0.5)


def test_the_smallest_go():
    layer = nn.Linear(8, 1)
    layer.weight.data = torch.tensor([[1.0, -9, 2, 3, -0.1, 0.4, -0.3, 0.2]])
    sparsify.prune(layer, 0.5, pattern="2:4")
    assert layer.weight_mask.tolist() == [[0, 1, 0, 1, 0, 1, 1, 0]]


def test_masks_hold_in_fine_tuning_and_amounts_are_totals():
    model = sparsify.prune(network(), 0.5)
    first = model[1].weight_mask.clone()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(2, 3, 7, 7)).sum().backward()
    optimizer.step()
    assert sparsities(sparsify.prune(model, 0.7)) == [0.7] * 4
    assert (model[1].weight_mask <= first).all()


@pytest.mark.parametrize(
    ("amount", "options", "message"),
    [
        (90, {}, "90% is 0.9"),
        (0.5, {"pattern": "random"}, "choose from"),
        (0.3, {"pattern": "2:4"}, "at least half"),
        (0.5, {"block": 16}, "goes with"),
        (0.5, {"pattern": "block", "block": (0, 4)}, "no shape"),
    ],
)
def test_bad_arguments(amount, options, message):
    with pytest.raises(sparsify.SparsifyError, match=message):
        sparsify.prune(network(), amount, **options)


def test_a_computed_weight_is_refused_before_anything_changes():
    model = network()
    nn.utils.parametrizations.weight_norm(model[4])
    with pytest.raises(sparsify.SparsifyError, match="'4' computes its weight"):
        sparsify.prune(model, 0.5)
    assert sparsities(model) == [0] * 4


@pytest.mark.parametrize("amount", [0, 0.01, 0.3, 0.5, 0.99, 1])
def test_of_equal_weights_the_first_go(amount, device):
    layer = nn.Linear(20, 5).requires_grad_(False)
    layer.weight.random_(1, 5)[1, 3] = torch.nan
    order = layer.weight.flatten().argsort(stable=True)
    mask = sparsify.prune(layer.to(device), amount).weight_mask.flatten().cpu()
    assert torch.equal(mask[order], (torch.arange(100) >= round(100 * amount)).float())


def masked(model):
    return [name.removesuffix(".weight_mask") for name, _ in model.named_buffers()]


def named():
    head = nn.ModuleDict({"box": nn.Linear(8, 4), "kind": nn.Linear(8, 4)})
    return nn.ModuleDict({"stem": nn.Conv2d(3, 8, 3), "stem2": nn.Conv2d(8, 8, 3), "head": head})


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("stem", ["stem2", "head.box", "head.kind"]),
        (["head", "stem2.weight"], ["stem"]),
        (("stem*", "*.kind"), ["head.box"]),
    ],
)
def test_skip_takes_names_parents_and_patterns(skip, expected):
    assert masked(sparsify.prune(named(), 0.5, skip=skip)) == expected


@pytest.mark.parametrize(
    ("skip", "message"),
    [(["stem", "haed"], "'haed'.*did you mean head"), ("box", "no layer"), (nn.ReLU(), "names")],
)
def test_a_skip_that_matches_nothing_is_an_error(skip, message):
    model = named()
    with pytest.raises(sparsify.SparsifyError, match=message):
        sparsify.prune(model, 0.5, skip=skip)
    assert not masked(model)


def test_skip_knows_every_name_of_a_shared_layer():
    model = named()
    model["again"] = model.stem
    assert "stem" not in masked(sparsify.prune(model, 0.5, skip="again"))


def test_frozen_layers_are_spared_only_while_others_train():
    model = named()
    model.head.requires_grad_(False)
    assert masked(sparsify.prune(model, 0.5)) == ["stem", "stem2"]
    assert len(masked(sparsify.prune(named().requires_grad_(False), 0.5))) == 4


@pytest.mark.parametrize("trains", [True, False])
def test_fixed_filters_are_spared_however_they_were_loaded(trains):
    decoder, blur = nn.Conv2d(16, 1, 1, bias=False), nn.Conv2d(16, 16, 3, groups=16, bias=False)
    decoder.weight.data = torch.arange(16.0).view(1, 16, 1, 1)
    blur.weight.data = torch.rand(3, 3).repeat(16, 1, 1, 1)
    model = nn.Sequential(nn.Conv2d(8, 16, 3), blur, nn.Conv2d(16, 16, 1), decoder)
    assert masked(sparsify.prune(model.requires_grad_(trains), 0.5, pattern="channel")) == ["0"]
    assert masked(sparsify.prune(model, 0.5)) == ["0", "2"]
    assert masked(sparsify.prune(decoder, 0.5)) == ["weight_mask"]
