"""A compiled model is a GraphModule, and runs as it has been edited."""

import pytest
import torch
from torch import nn

from tests.cases import conv
from tests.fusing import as_on_a_gpu, compile_fused
from tests.helpers import assert_same, compile_checked, module_of
from tests.kernels.harness import GPU_OR_INTERPRETER


def forward(self, x):
    return torch.maximum(self.last(self.first(x).relu()).relu() * 0.5, self.floor)


@pytest.fixture(params=["tapes", "groups"])
def pair(request):
    torch.manual_seed(0)
    model = module_of(forward, first=conv(16, 16, 3), last=conv(16, 16, 1))
    model.register_buffer("floor", torch.zeros(16, 1, 1))
    x = torch.randn(2, 16, 5, 6)
    with torch.no_grad():
        if request.param == "tapes":
            yield model, compile_checked(model, x, kernels=["csr"]), x
        else:
            with as_on_a_gpu():
                model, x = model.to(GPU_OR_INTERPRETER), x.to(GPU_OR_INTERPRETER)
                yield model, compile_fused(model, x), x


def delete_and_add(module, name, value):
    delattr(module, name)
    module.add_module(name, value)


@pytest.mark.usefixtures("strict_fp32")
@pytest.mark.parametrize("replace", [setattr, nn.Module.set_submodule, delete_and_add])
def test_a_replaced_layer_runs(pair, replace):
    model, fast, x = pair
    assert fast._root.runners
    replace(model, "last", nn.ReLU())
    replace(fast, "last_layer", nn.ReLU())
    assert_same(fast(x), model(x))


@pytest.mark.usefixtures("strict_fp32")
@pytest.mark.parametrize("how", ["__setattr__", "register_buffer"])
def test_a_replaced_constant_is_read(pair, how):
    model, fast, x = pair
    (node,) = fast.graph.find_nodes(op="get_attr")
    model.floor = model.floor + 0.25
    getattr(fast, how)(node.target, model.floor)
    assert_same(fast(x), model(x))


@pytest.mark.usefixtures("strict_fp32")
def test_a_patched_forward_runs_for_as_long_as_it_is_there(pair):
    model, fast, x = pair
    fast.last_layer.forward = lambda x: x.new_ones(x.shape)
    assert all(fast(x).eq(0.5).all() for _ in range(3))
    del fast.last_layer.forward
    assert_same(fast(x), model(x))
    assert not any(fast._root._hooks)


def test_an_unrelated_attribute_costs_no_speed(pair):
    _, fast, _ = pair
    fast.labels, fast.extra = torch.arange(3), nn.Identity()
    assert fast._root.runners
