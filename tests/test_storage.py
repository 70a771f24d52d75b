import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

import sparsify
from sparsify.calibration.timer import Timer
from sparsify.storage import container
from tests.cases import block, conv, image
from tests.helpers import assert_same, compile_checked, module_of

FIXTURES = Path(__file__).with_name("fixtures")
pytestmark = pytest.mark.usefixtures("strict_fp32")


def small():
    return (
        nn.Sequential(block(), nn.MaxPool2d(2), block(), nn.Softmax(1)).eval().requires_grad_(False)
    )


@pytest.fixture
def saved(tmp_path):
    model = small()
    sparsify.save(compile_checked(model, image(), kernels=["csr"]), tmp_path / "model")
    return model, tmp_path / "model"


def rewrite(path, change):
    """Edits the document and renews the checksum, as someone else's tool would."""
    document, tensors = container.read(path)
    change(document)
    container.write(path, document, tensors)


def nodes(document, op):
    return [node for node in document["parts"][0]["nodes"] if node["op"] == op]


def test_loading_needs_no_calibration_and_keeps_the_choices(saved, monkeypatch):
    model, path = saved
    monkeypatch.setattr(Timer, "sampler", None)
    loaded, x = sparsify.load(path), image()
    assert_same(loaded(x), model(x))
    assert [p.kernel.name for layer in loaded.children() for p in layer.plans.values()] == [
        "csr"
    ] * 2
    sparsify.save(loaded, path)
    assert sparsify.report(sparsify.load(path)) == sparsify.report(loaded)


def test_another_process_needs_no_source(saved):
    call = f"sparsify.load({str(saved[1])!r})(torch.ones(1, 32, 4, 4))"
    script = f"import sparsify, torch; print({call}.sum().round())"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout.startswith("tensor(4.")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_at_90_percent_the_file_is_under_a_fifth_of_the_checkpoint(tmp_path, dtype):
    model = torchvision.models.resnet18().eval().to(dtype)
    torch.save(model.state_dict(), tmp_path / "dense")
    fast = sparsify.compile(sparsify.prune(model, 0.9), torch.randn(1, 3, 32, 32).to(dtype))
    sparsify.save(fast, tmp_path / "sparse")
    assert (tmp_path / "sparse").stat().st_size < (tmp_path / "dense").stat().st_size / 5


@pytest.mark.filterwarnings("ignore::sparsify.SparsifyWarning")
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("version_*.sparsify")), ids=lambda p: p.stem)
def test_every_format_version_still_opens(path, device):
    expected = safetensors.torch.load_file(path.with_suffix(".safetensors"), str(device))
    assert_same(sparsify.load(path, device=device)(expected["input"])["scores"], expected["scores"])


@pytest.mark.filterwarnings("ignore::sparsify.SparsifyWarning")
def test_version_1_keeps_its_report_when_it_is_saved_anew(tmp_path):
    path = FIXTURES / "version_1.sparsify"
    sparsify.save(sparsify.load(path), tmp_path / "model")
    written = container.read(path)[0]["report"]
    read = sparsify.report(sparsify.load(tmp_path / "model")).to_dict()
    for now, then in zip(read["model_times"], written["model_times"], strict=True):
        assert now.items() >= then.items()
    for now, then in zip(read["layers"], written["layers"], strict=True):
        assert all(now[key] == then[key] for key in ("name", "sparsity", "fused_with", "trials"))


def test_this_format_version_has_a_fixture():
    assert (FIXTURES / f"version_{container.VERSION}.sparsify").exists()


def test_choices_from_elsewhere_warn_and_give_way(saved):
    def from_a_gpu(document):
        document["report"]["device"] = "NVIDIA H200"
        for node, kernel in zip(nodes(document, "layer"), ("tiled", "of_the_future"), strict=True):
            node["plans"][0]["kernel"] = kernel

    model, path = saved
    rewrite(path, from_a_gpu)
    with pytest.warns(sparsify.SparsifyWarning) as warned:
        loaded = sparsify.load(path)
    assert "chosen on NVIDIA H200" in str(warned[0].message)
    assert "give way to dense: tiled needs a CUDA GPU" in str(warned[1].message)
    assert {layer.kernel for layer in sparsify.report(loaded).layers} == {"dense"}
    x = image()
    assert_same(loaded(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("here", "there"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_file_moves_between_cpu_and_gpu(tmp_path, here, there):
    model, x = small(), image().to(there)
    sparsify.save(compile_checked(model.to(here), x.to(here), kernels=["csr"]), tmp_path / "model")
    with pytest.warns(sparsify.SparsifyWarning):
        loaded = sparsify.load(tmp_path / "model", device=there)
    assert_same([loaded(x) for _ in range(3)], [model.to(there)(x) for _ in range(3)])


@pytest.mark.parametrize(
    "change",
    [
        {"name": "builtins.eval"},
        {"name": "torch.load"},
        {"op": "method", "name": "__reduce__"},
        {"kwargs": {"dim=print('ran'), dtype": None}},
        {"name": "builtins.getattr", "args": [{"node": 0}, "__class__"], "kwargs": {}},
        {"op": "method", "name": "type", "args": [{"node": 0}, "os.system"], "kwargs": {}},
    ],
    ids=str,
)
def test_operations_outside_the_allow_list_are_refused(saved, change):
    rewrite(saved[1], lambda document: nodes(document, "function")[-1].update(change))
    with pytest.raises(sparsify.SparsifyError, match="allow-list"):
        sparsify.load(saved[1])


def test_names_stay_text_in_generated_code(tmp_path):
    name = 'a"); raise SystemExit #\n'
    model = nn.Sequential()
    model.add_module(name, conv())
    sparsify.save(sparsify.compile(model.eval(), image()), tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model")
    assert sparsify.report(loaded).layers[0].name == name
    assert '"' not in loaded.code and loaded(image()).shape == image().shape


def test_truncated_damaged_foreign_and_newer_files(saved, monkeypatch):
    model, path = saved
    whole = path.read_bytes()

    def refused(message):
        with pytest.raises(sparsify.SparsifyError, match=message):
            sparsify.load(path)

    for length in (0, 5, 200, len(whole) - 1):
        path.write_bytes(whole[:length])
        refused("truncated")
    path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    refused("checksum")
    torch.save(model.state_dict(), path)
    refused("not a sparsify file")
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)
    refused("not a sparsify file")
    safetensors.torch.save_file({}, path, {"sparsify": str(container.VERSION + 1)})
    refused("upgrade sparsify")
    path.unlink()
    refused("cannot read")


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    path = saved[1]
    loaded, before = sparsify.load(path), path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(sparsify.SparsifyError, match="No space left"):
        sparsify.save(loaded, path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_python_parts_come_from_the_model_and_their_weights_from_the_file(tmp_path):
    def build():
        odd = module_of(lambda self, x: x * self.gain if x.sum() > -1e9 else x, gain=torch.rand(1))
        return nn.Sequential(block(), odd).eval().requires_grad_(False)

    model, x = build(), image()
    sparsify.save(compile_checked(model, x, kernels=["csr"]), tmp_path / "model")
    with pytest.raises(sparsify.SparsifyError, match=r"'1' stayed Python.*model="):
        sparsify.load(tmp_path / "model")
    with pytest.raises(sparsify.SparsifyError, match="'1' in model= is a ReLU"):
        sparsify.load(tmp_path / "model", model=nn.Sequential(block(), nn.ReLU()).eval())
    assert_same(sparsify.load(tmp_path / "model", model=build())(x), model(x))


def test_a_changed_argument_needs_the_very_model_that_was_compiled(tmp_path):
    def build():
        return module_of(lambda self, x, gain: self.body(x) * gain, body=block()).requires_grad_(
            False
        )

    model, x = build(), image()
    sparsify.save(sparsify.compile(model, (x, 2)), tmp_path / "model")
    for given in (None, build()):
        with pytest.raises(sparsify.SparsifyError, match="needs the source model"):
            sparsify.load(tmp_path / "model", model=given)(x, 3)
    with pytest.warns(sparsify.SparsifyWarning):
        assert_same(sparsify.load(tmp_path / "model", model=model)(x, 3), model(x, 3))


def test_a_loaded_model_follows_autocast_without_its_source(saved):
    model, path = saved
    loaded, x = sparsify.load(path), image()
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(loaded(x), model(x), 8e-2)
