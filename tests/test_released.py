"""What release 0.1.0 stored, on a CPU and on an H100, keeps its answers and its choices."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import sparsify
from sparsify import kernels
from sparsify.ir.layer import Layer
from sparsify.ir.regions import LoneLayer
from sparsify.storage import container
from sparsify.storage.layers import read_geometry
from tests.helpers import assert_same
from tests.kernels.harness import HAS_HOPPER, HOPPER

RELEASED = Path(__file__).with_name("fixtures") / "released"
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*kernels were chosen on", "ignore:The given buffer is not writable"
)
hopper = [pytest.mark.gpu, pytest.mark.skipif(not HAS_HOPPER, reason="it was tuned on Hopper")]
HOMES = ["cpu", pytest.param("cuda", marks=hopper)]


def opened(name, device):
    if name.endswith(".sparsify"):
        return sparsify.load(RELEASED / name, device=device)
    if name.endswith(".pt"):
        return torch.load(RELEASED / name, device, weights_only=False)
    return torch.export.load(RELEASED / name).module()


@torch.no_grad()
def assert_answers(model, home, device):
    call = safetensors.torch.load_file(RELEASED / f"{home}.safetensors", device)
    assert_same(model(call["x"]), call["y"], 2e-4 if home == "cpu" else 2e-2)


def choices(document):
    (part,) = document["parts"]
    plans = [plan for node in part["nodes"] for plan in node.get("plans", ())]
    programs = [
        (own["size"], own["groups"], own["side_by_side"])
        + tuple((join["node"], join["widths"], join["in_place"]) for join in own["joins"])
        for own in part["schedules"]
    ]
    return json.loads(json.dumps([plans, programs]))


@pytest.fixture
def retuned(monkeypatch):
    """No kernel offers any config any more."""

    def blind(listed):
        return tuple(replace(kernel, configs=lambda *_: []) for kernel in listed)

    monkeypatch.setattr(kernels, "KERNELS", blind(kernels.KERNELS))


@pytest.mark.usefixtures("retuned")
@pytest.mark.parametrize("suffix", [".sparsify", ".pt", ".pt2"])
@pytest.mark.parametrize("home", HOMES)
def test_answers_and_choices_outlive_tuning(home, suffix, tmp_path):
    model = opened(home + suffix, home)
    assert_answers(model, home, home)  # a choice that gave way would warn, and so fail
    if suffix != ".pt2":
        sparsify.save(model, tmp_path / "again")
        then, now = (
            container.read(p)[0] for p in (RELEASED / f"{home}.sparsify", tmp_path / "again")
        )
        assert choices(now) == choices(then)
        assert sparsify.report(model).layers


@pytest.mark.parametrize("suffix", [".sparsify", ".pt"])
def test_a_gpus_model_answers_on_a_cpu(suffix):
    with pytest.warns(sparsify.SparsifyWarning, match="give way"):
        model = opened("cuda" + suffix, "cpu")
    assert_answers(model, "cuda", "cpu")


def test_the_gpus_layers_choices_are_valid_without_a_gpu():
    (part,) = container.read(RELEASED / "cuda.sparsify")[0]["parts"]
    plans = [(node, plan) for node in part["nodes"] for plan in node.get("plans", ())]
    own = [(node, plan) for node, plan in plans if plan["kernel"] != "dense"]
    assert {plan["kernel"] for _, plan in own} >= {"two_four", "depthwise"}
    for node, plan in own:
        geometry = read_geometry(node["geometry"], node["name"])
        layer = Layer(
            geometry, plan["size"], torch.float16, HOPPER, has_residual=node["has_residual"]
        )
        config = kernels.find_kernel(plan["kernel"], "cuda").validate(
            LoneLayer.of(layer), plan["config"]
        )
        assert config.to_dict() == plan["config"]
