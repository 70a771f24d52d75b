"""An 8-bit model through files, copies, programs, `refit`, `verify` and `torch.compile`."""

import copy
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch

import sparsify
from sparsify import SparsifyError, SparsifyWarning
from sparsify.backend import backend
from sparsify.calibration.measuring import Measurer
from sparsify.storage import container
from tests.cases import conv
from tests.helpers import compiled_layer, module_of, only_kernels
from tests.int8_models import (
    assert_near,
    images,
    neck,
    precisions,
    quantised,
    residual,
    spare_the_gpu,
    with_fast_kernels,
)
from tests.test_foreign_files import layer, nodes, write

FIXTURES = Path(__file__).with_name("fixtures")
pytestmark = pytest.mark.usefixtures("strict_fp32")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("build", [residual, neck])
def test_files_copies_and_programs_answer_alike(build, device, tmp_path):
    model, x = build().to(device), images(3, device)
    fast = with_fast_kernels(model, x[:2])
    sparsify.save(fast, tmp_path / "model")
    sparsify.export(fast, tmp_path / "model.pt2")
    torch.save(fast, pickled := io.BytesIO())
    others = [
        sparsify.load(tmp_path / "model"),
        sparsify.load(tmp_path / "model", model=model),
        copy.deepcopy(fast),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
    ]
    assert all(
        sparsify.report(k).quantisation == sparsify.report(fast).quantisation for k in others
    )
    program = torch.export.load(tmp_path / "model.pt2").module()
    marked = x.index_fill(0, torch.tensor([2], device=device), torch.nan)
    for other in (*others, program):
        assert_near(other(x), fast(x), 0.01)
        assert other(marked).isnan().flatten(1).all(1).tolist() == [False, False, True]
    with torch.enable_grad(), pytest.raises(SparsifyError, match="no gradient"):
        program(x.requires_grad_()).sum().backward()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::sparsify.SparsifyWarning")
@pytest.mark.parametrize(("home", "away"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_file_runs_on_the_other_kind_of_device(home, away, tmp_path):
    fast = quantised(neck().to(home), x := images(2, home))
    sparsify.save(fast, tmp_path / "model")
    assert_near(sparsify.load(tmp_path / "model", device=away)(x.to(away)).to(home), fast(x), 0.02)


@pytest.mark.filterwarnings("ignore::sparsify.SparsifyWarning")
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("int8_*.sparsify")), ids=lambda p: p.stem)
def test_every_format_version_still_opens(path, device):
    call = safetensors.torch.load_file(path.with_suffix(".safetensors"), str(device))
    fast = sparsify.load(path, device=device)
    assert_near(fast(call.pop("input")), call, 0.01)
    assert set(precisions(fast).values()) == {torch.int8}


@pytest.mark.filterwarnings("ignore::sparsify.SparsifyWarning", "ignore:The given buffer")
def test_a_program_of_version_3_still_runs():
    call = safetensors.torch.load_file(FIXTURES / "program_3.safetensors")
    program = torch.export.load(FIXTURES / "program_3.pt2").module()
    assert_near(program(call["input"]), call["output"], 0.01)


@pytest.mark.parametrize(
    ("role", "form"),
    [
        ("input", [0.0, 0, "uint8"]),
        ("input", ["1", 0, "uint8"]),
        ("input", [1.0, 256, "uint8"]),
        ("input", [1.0, 0, "fp16"]),
        ("input", "fp32"),
        ("output", "int8"),
        ("output", None),
        ("residual", None),
        ("residual", [1.0, 0, "int8"]),  # it has a border
    ],
)
def test_impossible_formats_are_refused(role, form, tmp_path):
    document, tensors = container.read(FIXTURES / f"int8_{container.VERSION}.sparsify")
    layer(document)["formats"][role] = form
    with pytest.raises(SparsifyError, match="damaged"):
        sparsify.load(write(tmp_path / "model", document, tensors))


def test_scales_must_fit_their_layer(tmp_path):
    document, tensors = container.read(FIXTURES / f"int8_{container.VERSION}.sparsify")
    layer(document)["scales"] = [n for n in nodes(document) if "scales" in n][-1]["scales"]
    with pytest.raises(SparsifyError, match="scales do not fit"):
        sparsify.load(write(tmp_path / "model", document, tensors))


def test_a_file_does_not_grow_with_the_data(tmp_path):
    model, stored = residual(), []
    for count in (32, 160):
        sparsify.save(quantised(model, images(2), data=images(count)), tmp_path / "model")
        stored.append({k: v.shape for k, v in container.read(tmp_path / "model")[1].items()})
    assert stored[0] == stored[1]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_refit_keeps_the_ranges_or_finds_them_again(is_loaded, device, tmp_path, monkeypatch):
    spare_the_gpu(device, is_loaded)
    model, x = residual().to(device), images(2, device)
    fast = quantised(model, x)
    if is_loaded:
        sparsify.save(fast, tmp_path / "model")
        fast = sparsify.load(tmp_path / "model")
    monkeypatch.setattr(Measurer, "_measure", None)  # scales are no reason to measure again
    model.fc.weight.neg_()
    again = sparsify.refit(fast, model)
    assert_near(again(x), model(x))
    for name in precisions(fast):
        assert compiled_layer(again, name).formats == compiled_layer(fast, name).formats
    assert sparsify.report(again).quantisation.judged_on == "example"
    model.stem[1].weight.mul_(8)
    with pytest.warns(SparsifyWarning, match="old ranges.*pass data="):
        sparsify.refit(fast, model)
    assert_near(sparsify.refit(fast, model, data=images(48))(x), model(x))


def test_verify_allows_rounding_and_no_more(device):
    model, x = residual().to(device), images(2, device)
    fast = quantised(model, x)
    result = sparsify.verify(model, fast, x)
    assert len(result.layers) == 6 and all(0 < k.rms_error < 0.04 for k in result.layers)
    with pytest.raises(SparsifyError, match=r"'stem.0' is the first.*inputs like its data"):
        sparsify.verify(model, fast, 10 * x)
    with pytest.raises(SparsifyError, match="is the first layer that differs"):
        sparsify.verify(model, fast, x, tolerance=1e-4)
    assert len(sparsify.benchmark(model, fast, x).layers) == 6


def test_verify_allows_a_rare_value_to_saturate():
    model, x = residual(), images(64)
    fast = quantised(model, x[:2])
    x[0, 0, 3, 3] = 12
    result = sparsify.verify(model, fast, x)
    assert result.layers[0].max_error > 10 * result.layer_tolerance


def optimised(model, data):
    torch._dynamo.reset()
    options = {"dtype": torch.int8, "data": data, "kernels": ["csr"], "cuda_graphs": False}
    return torch.compile(model, backend=backend, options=options)


def test_the_backend_takes_the_models_data():
    model, x = residual(), images(5)
    fast = optimised(model, [(images(24), None), (images(17), None)])
    fast(x)
    with only_kernels():
        assert_near(fast(x), model(x))
    report = sparsify.report(fast)
    assert {k.precision for k in report.layers} == {"int8"} and report.quantisation


def broken(m, x):
    x = m.a(x).relu()
    torch._dynamo.graph_break()
    return m.b(x)


def test_the_backend_calibrates_pieces_on_their_first_calls():
    model, x = module_of(broken, a=conv(3, 8), b=conv(8, 8)), images(8)
    fast = optimised(model, 3)
    for _ in range(3):
        assert torch.equal(fast(y := images(8)), model(y))
    assert_near(fast(x), model(x))
    assert [k.precision for k in sparsify.report(fast).layers] == ["int8", "int8"]
    with pytest.warns(SparsifyWarning, match="does not take the model's own arguments"):
        assert_near(optimised(model, images(32))(x), model(x))
    with pytest.raises(Exception, match="need each other"):
        optimised(model, None)(x)
