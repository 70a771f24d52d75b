"""Common ways to prune reach the kernels, and what does not is named."""

import copy
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsify
from sparsify.backend import backend
from tests.cases import block, conv, image
from tests.helpers import assert_same, compile_checked, layer_named, module_of, only_kernels


class Masked(nn.Conv2d):
    def __init__(self):
        super().__init__(32, 32, 3, padding=1)
        self.register_buffer("mask", (torch.rand_like(self.weight) > 0.9).float())


class InPlace(Masked):
    def forward(self, x):
        self.weight.data *= self.mask
        return super().forward(x)


class Reassigned(Masked):
    def forward(self, x):
        self.weight.data = self.weight.data * self.mask
        return super().forward(x)


class KeepsProduct(Masked):
    def forward(self, x):
        self.masked = self.weight * self.mask
        return F.conv2d(x, self.masked, self.bias, padding=1)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = Masked()
        self.weight = self.conv.weight
        del self.conv.weight

    def forward(self, x):
        self.conv.weight = self.weight * self.conv.mask
        return self.conv(x)


class PlainAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = conv().weight.detach()

    def forward(self, x):
        return F.conv2d(x, self.weight, padding=1)


class CachesBySize(Masked):
    size = None

    def forward(self, x):
        if self.size != x.shape[2:]:
            self.size, self.ramp = x.shape[2:], torch.linspace(0, 1, x.shape[3])
        return F.conv2d(x, self.weight * self.mask, padding=1) + self.ramp


def apply_mask(module, _):
    module.weight.data.mul_(module.mask)


def hooked():
    layer = Masked()
    layer.register_forward_pre_hook(apply_mask)
    return layer


LAYERS = [InPlace, Reassigned, KeepsProduct, Wrapper, PlainAttribute, CachesBySize, hooked]


def through_the_backend(model, x):
    torch.compiler.reset()
    fast = torch.compile(model, backend=backend, options={"kernels": ["csr"]})
    for _ in range(3):
        fast(x)
    return fast


@pytest.mark.filterwarnings("ignore:this call ran the source")
@pytest.mark.parametrize(
    "build", [lambda m, x: compile_checked(m, x, kernels=["csr"]), through_the_backend]
)
@pytest.mark.parametrize("layer", LAYERS)
@torch.no_grad()
def test_masks_and_caches_in_forward_reach_a_sparse_kernel(layer, build):
    model, x = nn.Sequential(layer(), nn.ReLU(), layer()).eval(), image()
    twin, fast = copy.deepcopy(model), build(model, x)
    layers = sparsify.report(fast).layers
    assert [(entry.kernel, entry.sparsity > 0.7) for entry in layers] == [("csr", True)] * 2
    with only_kernels():
        assert_same(fast(x), twin(x))
    assert_same(fast(x[..., :5]), twin(x[..., :5]))


def test_an_exported_module_compiles():
    model, x = block().eval().requires_grad_(False), image()
    fast = compile_checked(torch.export.export(model, (x,)).module(), x, kernels=["csr"])
    assert [layer.kernel for layer in sparsify.report(fast).layers] == ["csr"]
    with only_kernels():
        assert_same(fast(x), model(x))


def test_a_convolution_that_torch_runs_is_listed_with_the_reason():
    def modulated(self, x):
        return F.conv2d(x, self.weight * x.mean(), padding=1)

    styled = module_of(modulated, weight=conv().weight)
    fast = compile_checked(nn.Sequential(conv(), styled, conv()).eval(), image(), kernels=["csr"])
    assert [layer.name for layer in sparsify.report(fast).layers] == ["0", "1", "2"]
    assert "torch's own kernel runs it, because" in layer_named(fast, "1").reason


def test_compiling_no_layer_says_what_to_do():
    with pytest.warns(sparsify.SparsifyWarning, match="calls no convolution or Linear"):
        sparsify.compile(nn.ReLU().eval(), image())
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)).eval())
    with pytest.warns(sparsify.SparsifyWarning, match="compile the floating-point model"):
        sparsify.compile(quantised, torch.randn(2, 8))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_are_never_evaluated():
    def forward(self, x: OnlyForTypeCheckers):  # noqa: F821
        return self.body(x)

    model, x = module_of(forward, body=block()), image()
    assert_same(compile_checked(model, x, kernels=["csr"])(x=x), model(x).detach())
