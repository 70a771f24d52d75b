"""A model that was trained with fake quantisers brings its own scales."""

import copy

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import prepare_qat_fx

import sparsify
from tests.cases import Net, block, bn, conv
from tests.helpers import compiled_layer, compiled_layers, module_of, python_parts
from tests.int8_models import assert_near, images, precisions, quantised, residual, spare_the_gpu

pytestmark = [
    pytest.mark.usefixtures("strict_fp32"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range"),
]
OPS = torch.ops.quantized_decomposed


class Stubbed(Net):
    def forward(self, x):
        x = F.max_pool2d(self.stem(self.stub(x)), 2)
        x = self.sum.add_relu(self.b(self.a(x)), x)
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def eager(is_fused, version=1):
    parts = {"stem": block(3, 16), "a": block(16, 16), "b": nn.Sequential(conv(16, 16, 1), bn(16))}
    adder = torch.ao.nn.quantized.FloatFunctional()
    model = Stubbed(stub=ao.QuantStub(), sum=adder, fc=nn.Linear(16, 10), **parts)
    model.qconfig = ao.get_default_qat_qconfig("onednn", version)
    if is_fused:
        names = [[f"{name}.{i}" for i in range(len(own))] for name, own in parts.items()]
        model = ao.fuse_modules_qat(model, names)
    return ao.prepare_qat(model)


def by_fx():
    mapping = ao.get_default_qat_qconfig_mapping("onednn")
    return prepare_qat_fx(residual().train(), mapping, (images(2),))


def trained(model):
    for _ in range(3):
        model(images(16))
    return model.eval()


@torch.no_grad()
@pytest.mark.parametrize(
    "build", [lambda: eager(True), lambda: eager(False, 0), by_fx], ids=["eager", "unfused", "fx"]
)
def test_it_needs_no_data_and_keeps_its_scales(build, device, tmp_path):
    spare_the_gpu(device, build is not by_fx)
    model, x = trained(build()).to(device), images(4, device)
    state = copy.deepcopy(model.state_dict())
    fast = quantised(model, x, data=None)
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert not python_parts(fast) and set(precisions(fast).values()) == {torch.int8}
    assert any(layer.has_residual for layer in compiled_layers(fast))
    scales = {
        value.item()
        for name, value in state.items()
        if name.endswith("scale") and value.numel() == 1
    }
    assert {layer.formats.input.scale for layer in compiled_layers(fast)} <= scales
    model.apply(ao.disable_observer)
    own = model.fc.weight_fake_quant(model.fc.weight)
    fc = compiled_layer(fast, "fc")
    torch.testing.assert_close(fc.weight.flatten(1) * fc.scales[:, None], own, rtol=2e-3, atol=0)
    assert_near(fast(x), model(x))
    sparsify.verify(model, fast, x)
    sparsify.save(fast, tmp_path / "model")
    for other in (
        sparsify.load(tmp_path / "model"),
        copy.deepcopy(fast),
        sparsify.refit(fast, model),
    ):
        assert_near(other(x), fast(x), 0.01)


def rounded(x, scale, zero_point):
    numbers = scale, zero_point, -128, 127, torch.int8
    return OPS.dequantize_per_tensor.default(OPS.quantize_per_tensor.default(x, *numbers), *numbers)


def converted(m, x):
    """What converting a PT2E model leaves. The second range clips a good part of its values."""
    a, b = (
        OPS.dequantize_per_channel.default(w, m.scales, None, 0, -127, 127, torch.int8)
        for w in (m.a, m.b)
    )
    x = rounded(F.relu(F.conv2d(rounded(x, 2**-5, 9), a, padding=1)), 2**-8, -128)
    return rounded(F.conv2d(x, b), 2**-6, -3)


@torch.no_grad()
def test_a_converted_pt2e_model_gives_the_same_bytes():
    model, x = module_of(converted), images(2)
    model.register_buffer("a", torch.randint(-100, 101, (8, 3, 3, 3), dtype=torch.int8))
    model.register_buffer("b", torch.randint(-127, 128, (8, 8, 1, 1), dtype=torch.int8))
    model.register_buffer("scales", torch.full((8,), 2.0**-8))
    exported = torch.export.export(model, (x,)).module()
    fast = quantised(exported, x, data=None)
    assert [layer.dtype for layer in compiled_layers(fast)] == [torch.int8] * 2
    assert_near(fast(x), model(x), 1e-3)


@torch.no_grad()
def test_a_prepared_pt2e_model_stops_counting_its_batches():
    model = torch.export.export(block(3, 8).eval(), (x := images(2),)).module()
    model.quantiser = ao.FakeQuantize(quant_min=-128, quant_max=127, dtype=torch.qint8)
    model.quantiser(images(16))
    graph, (layer,) = model.graph, (n for n in model.graph.nodes if "conv2d" in str(n.target))
    with graph.inserting_before(layer):
        graph.call_function(
            torch.ops.aten.add_.Tensor, (graph.get_attr("1.num_batches_tracked"), 1)
        )
        layer.update_arg(0, graph.call_module("quantiser", (layer.args[0],)))
    model.recompile()
    fast = quantised(model, x, data=None)
    assert not python_parts(fast) and set(precisions(fast).values()) == {torch.int8}
    assert_near(fast(x), model(x))


def test_a_quantiser_that_has_seen_nothing_is_explained():
    with pytest.raises(sparsify.SparsifyError, match="has seen no data"):
        sparsify.compile(eager(True).eval(), images(2), dtype=torch.int8)
