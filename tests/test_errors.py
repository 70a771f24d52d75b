"""Bad input gets an error that names the cause and the fix, and leaves the model as it was."""

import threading

import pytest
import torch
from torch import nn

import sparsify
from tests.cases import block, image


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (image().double(), {}, r"torch.float64.*pass example.to\(torch.float32\)"),
        (image(3), {}, r"\(2, 3, 10, 8\).*32 channels.*shape"),
        (image().to("meta"), {}, "meta device"),
        (image().numpy(), {}, "holds no tensor, got a ndarray"),
        (image()[:0], {}, "batch is empty"),
        (image(), {"kernels": ["crs"]}, "no kernel called 'crs'; choose from dense, tiled, csr"),
        (image(), {"kernels": []}, "kernels is empty"),
        (image(), {"batch_sizes": [0]}, "positive whole numbers"),
        (image(), {"batch_sizes": [1.5]}, "positive whole numbers"),
        (image(), {"batch_sizes": []}, "positive whole numbers"),
        (image(), {"dtype": "half"}, "dtype must be"),
        (image(), {"cache": 3}, "cache must be"),
        (image(), {"example_kwargs": [1]}, "must be a dict"),
    ],
)
def test_bad_arguments(example, options, message):
    model, x = block().eval(), image()
    before = model(x)
    with pytest.raises(sparsify.SparsifyError, match=message):
        sparsify.compile(model, example, **options)
    assert torch.equal(model(x), before)


def holding_a_lock():
    model = block().eval()
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (block, r"training mode.*model.eval\(\)"),
        (lambda: block().state_dict(), "must be a torch.nn.Module"),
        (lambda: block().to("meta").eval(), "'0.weight' is on the meta device"),
        (lambda: nn.LazyConv2d(4, 1).eval(), "lazy weight"),
        (lambda: sparsify.compile(block().eval(), image()), "already compiled"),
        (holding_a_lock, "deepcopy failed"),
    ],
)
def test_bad_models(build, message):
    model = build()
    with pytest.raises(sparsify.SparsifyError, match=message):
        sparsify.compile(model, image())


@pytest.mark.gpu
def test_an_example_on_the_wrong_device():
    with pytest.raises(sparsify.SparsifyError, match=r"example.to\('cuda:0'\)"):
        sparsify.compile(block().eval().cuda(), image())


def test_a_batch_size_that_the_model_cannot_take():
    model = nn.Sequential(block(), nn.Flatten(0), nn.Linear(image().numel(), 2)).eval()
    with pytest.raises(sparsify.SparsifyError, match="may not take batch 3"):
        sparsify.compile(model, image(), batch_sizes=[3])


def test_what_a_compiled_model_cannot_do():
    model = block().eval()
    fast = sparsify.compile(model, image())
    assert fast.eval() is fast.to("cpu") is fast.float() is fast and not fast.training
    for action, message in [
        (fast.train, "train the source model"),
        (fast._replicate_for_data_parallel, "its own copy"),
        (lambda: fast.to_folder("unused", "a; b"), "module_name must be"),
        (fast.half, "dtype=torch.float16"),
        (lambda: fast.to("meta"), "compile again"),
        (lambda: fast.load_state_dict(fast.state_dict()), "into the source model"),
        (lambda: sparsify.report(model), "compile the model first"),
        (lambda: sparsify.save(model, "unused"), "compile the model first"),
    ]:
        with pytest.raises(sparsify.SparsifyError, match=message):
            action()


def test_torch_export_is_pointed_to_sparsify_export():
    fast = sparsify.compile(block().eval(), image(), kernels=["csr"])
    with pytest.raises(sparsify.SparsifyError, match=r"use sparsify\.export"):
        torch.export.export(fast, (image(),))
