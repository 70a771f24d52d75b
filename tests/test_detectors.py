"""Detectors compile to one graph, travel without their code, and survive their predictors."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, prune

import sparsify
from examples.detector import Detector
from sparsify.runtime.partition import CAPTURABLE, between
from tests.helpers import assert_same, compile_checked, module_of, only_kernels, python_parts

pytestmark = pytest.mark.usefixtures("strict_fp32")


class Labelled(Detector):
    def __init__(self):
        super().__init__(classes=2, width=4)
        self.names, self.stride = {0: "cat", 1: "dog"}, torch.tensor(self.strides)

    def fuse(self, forgets_the_norm=False):
        convolution, norm, _ = self.stem
        self.stem[0] = convolution if forgets_the_norm else fuse_conv_bn_eval(convolution, norm)
        self.stem[1] = nn.Identity()
        return self


def as_a_predictor_takes_it(model, device):
    with torch.inference_mode():
        model = copy.deepcopy(model)
        model = (model.fuse() if hasattr(model, "fuse") else model).to(device).float()
        for parameter in model.parameters():
            parameter.requires_grad = False
        return model.to(memory_format=torch.channels_last).eval()


@torch.no_grad()
def test_a_detector_is_one_run_of_kernels_at_any_size(device, tmp_path):
    model = Labelled().to(device).eval()
    model.stem[1].running_var.fill_(0.2)
    fast = compile_checked(model, torch.rand(1, 3, 32, 48, device=device), kernels=["dense"])
    assert not python_parts(fast)
    first = next(node for node in fast.graph.nodes if node.op == "call_module")
    last = fast.graph.output_node().args[0]
    assert all(node.meta[CAPTURABLE] for node in between(first, last) if node.op != "get_attr")

    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    loaded.names = {0: "wolf"}
    sides = [as_a_predictor_takes_it(side, device) for side in (fast, loaded)]
    assert [side.names[0] for side in sides] == ["cat", "wolf"]
    assert [int(side.stride.max()) for side in sides] == [16, 16]
    with only_kernels(), torch.inference_mode():
        for size in [(1, 3, 32, 48), (2, 3, 64, 16), (1, 3, 48, 32)] * 3:
            x = torch.rand(size, device=device)
            assert_same([side(x) for side in sides], [model(x) for _ in sides], 1e-3)

    sparsify.export(fast, tmp_path / "model.pt2")
    x = torch.rand(3, 3, 32, 48, device=device)
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(x), model(x), 1e-3)

    assert fast.fuse(forgets_the_norm=True) is fast
    with pytest.warns(sparsify.SparsifyWarning, match="stem.* has changed"):
        assert_same(fast(x), model.fuse(forgets_the_norm=True)(x), 1e-3)


def test_a_model_that_computes_in_half_is_still_a_float_model(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 4, 1)).eval()
    fast = compile_checked(model, torch.rand(1, 4, 2, 2), dtype=torch.float16, kernels=["dense"])
    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    assert fast.float() is fast and loaded.float() is loaded
    with pytest.raises(sparsify.SparsifyError, match=r"after model\.to\(torch\.float16\)"):
        fast.half()


def test_an_attribute_that_forward_did_not_get_to_may_be_set():
    def forward(self, x):
        is_paired = getattr(self, "twin", None) and getattr(self, "prefers_twin", False)
        return self.twin(x) if is_paired else self.layer(x)

    x = torch.rand(2, 4)
    fast = compile_checked(module_of(forward, layer=nn.Linear(4, 4)), x, kernels=["dense"])
    fast.prefers_twin = True
    with only_kernels():
        fast(x)
    fast.twin = nn.Identity()
    with pytest.warns(sparsify.SparsifyWarning, match="twin has changed"):
        assert fast(x) is x


@pytest.mark.zoo
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_ultralytics_predicts_with_the_kernels(name, device, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    yolo = pytest.importorskip("ultralytics").YOLO(f"{name}.yaml")
    model = yolo.model.to(device)
    sparsify.prune(model.model[1:-1], 0.8)
    for module in model.modules():
        if hasattr(module, "weight_mask"):
            prune.remove(module, "weight")  # or ultralytics could not fuse the source
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.rand(4, 3, 128, 128, device=device))
    fast = compile_checked(model.eval(), torch.rand(1, 3, 96, 96, device=device), kernels=["csr"])
    assert not python_parts(fast)
    sparsify.save(fast, tmp_path / "model")
    sparsify.export(fast, tmp_path / "model.pt2")

    sizes = (96, 96, 3), (50, 96, 3), (96, 30, 3)
    pictures = [np.random.default_rng(0).integers(0, 255, size, np.uint8) for size in sizes]

    def boxes(network):
        yolo.model, yolo.predictor = network, None
        options = {"imgsz": 96, "conf": 1e-4, "max_det": 3, "device": device, "verbose": False}
        return [yolo.predict(picture, **options)[0].boxes.data for picture in pictures]

    with torch.no_grad():
        x = torch.rand(2, 3, 96, 96, device=device)
        assert_same(torch.export.load(tmp_path / "model.pt2").module()(x)[0], model(x)[0], 5e-3)
    expected = boxes(model)
    assert all(len(found) for found in expected)
    with only_kernels():
        for side in (fast, sparsify.load(tmp_path / "model")):
            assert_same(boxes(side), expected, 5e-3)
