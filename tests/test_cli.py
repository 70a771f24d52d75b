"""The command line, called as a shell would call it."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import sparsify
from sparsify.calibration.bench import Bench
from sparsify.cli import main
from sparsify.cli.racing import Race
from sparsify.ir.layer import Geometry, Layer, Target
from sparsify.kernels import KERNEL_NAMES
from sparsify.kernels.cuda import nvrtc
from sparsify.kernels.triton import tiled
from sparsify.kernels.triton.tiled.space import Tile
from sparsify.kernels.vendor import portable
from sparsify.reporting.patterns import pattern_of
from tests.test_prune_speedup import MadeUpSpeeds

NETS = """
import torch
from torch import nn

def small(classes=4):
    print("building")
    layers = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(16, classes, 1))

class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(2, 8), nn.Linear(8, 4)

    def forward(self, ids, *, mask):
        return self.head(self.embed(ids) * mask[..., None])

def hooked():
    model = small()
    model[2].register_forward_hook(lambda *_: None)
    return model

def greedy():
    return torch.empty(2**50)

def needy(width):
    pass
"""
SMALL = "nets.py:small -i 2x8x6x6"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that holds nets.py; returns its stdout, or its one error."""
    (tmp_path / "nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(command, status=0):
        found = main(shlex.split(command))
        out, run.stderr = capsys.readouterr()
        assert found == status, run.stderr
        run.stdout = json.loads(out) if "--json" in command and out else out
        if not status:
            return run.stdout
        *before, error = run.stderr.splitlines()
        assert error.startswith("sparsify: error: ")
        assert all(line == "building" or line.startswith("sparsify: note") for line in before)
        return error

    yield run
    for name in [name for name in sys.modules if name.startswith(("nets", "project"))]:
        del sys.modules[name]


def test_from_a_checkpoint_to_a_saved_model(cli, device):
    namespace = {}
    exec(NETS.replace('print("building")', ""), namespace)
    model, x = sparsify.prune(namespace["small"](6), 0.8).eval(), torch.randn(3, 8, 6, 6)
    torch.save({"state_dict": nn.DataParallel(model).cpu().state_dict()}, "best.pt")
    source = f"nets.py:small --arg classes=6 -w best.pt --device {device}"

    options = "--batch-sizes 1,4 --kernels csr -o m.sp --report r.html --report r.json --json"
    report = cli(f"compile {source} -i 2x8x6x6 {options}")
    assert [time["batch_size"] for time in report["model_times"]] == [1, 4]
    assert [round(layer["sparsity"], 1) for layer in report["layers"]] == [0.8] * 4
    torch.testing.assert_close(
        sparsify.load("m.sp")(x.to(device)).cpu(), model(x), atol=5e-3, rtol=5e-3
    )

    assert cli("report m.sp --json") == cli("report r.json --json") == report
    assert cli("report m.sp") == f"{sparsify.report(sparsify.load('m.sp'))}\n"
    assert cli("report m.sp -o again.html") == ""
    assert Path("again.html").read_bytes() == Path("r.html").read_bytes()

    results = cli(f"verify m.sp {source} --json")["results"]
    assert [result["layers"][1]["output_shape"][0] for result in results] == [1, 4]
    np.save("x.npy", x.double().numpy())
    assert "3x6x6x6" in cli(f"verify m.sp {source} -i x.npy")
    assert "'0' is the first layer" in cli("verify m.sp nets.py:small --arg classes=6 --json", 1)
    assert cli.stdout["passed"] is False

    (result,) = cli(f"bench m.sp {source} -i x.npy --trace trace.json --json")["results"]
    assert result["batch_size"] == 3 and result["speedup"] > 0
    assert {"0", "3"} <= {
        event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]
    }
    (alone,) = cli("bench m.sp -i x.npy --json")["results"]
    assert alone["speedup"] is None and alone["layers"][0]["compiled_microseconds"] > 0


def test_random_weights_are_the_same_in_every_command(cli, device):
    source = f"--prune 75% --pattern 2:4 --device {device}"
    cli(f"compile {SMALL} {source} --dtype float16 --kernels dense -o m.sp")
    torch.manual_seed(1)
    (result,) = cli(f"verify m.sp nets:small {source} --json")["results"]
    assert 1e-5 < result["rms_error"] < 1e-2


def test_integer_and_keyword_inputs(cli):
    cli("compile nets.py:Text -i 2x5:int64 -i mask=2x5 --kernels dense -o m.sp")
    assert cli("verify m.sp nets.py:Text").startswith("Passed")
    torch.save({"ids": torch.ones(3, 7).long(), "mask": torch.ones(3, 7)}, "batch.pt")
    assert "3x7x4" in cli("verify m.sp nets.py:Text -i batch.pt")


def test_python_parts_need_the_model_but_their_report_does_not(cli):
    cli("compile nets.py:hooked -i 2x8x6x6 --kernels dense -o m.sp")
    assert "2 stays Python" in cli("report m.sp")
    assert "because 2 stayed Python" in cli("bench m.sp", 2)
    assert cli("verify m.sp nets.py:hooked -i 2x8x6x6").startswith("Passed")


def test_a_file_may_be_part_of_a_package_or_a_script(cli):
    Path("project/models").mkdir(parents=True)
    for name in ("project/__init__.py", "project/models/__init__.py"):
        Path(name).touch()
    Path("project/parts.py").write_text("from torch.nn import Linear")
    Path("project/models/net.py").write_text(
        "import argparse\nfrom ..parts import Linear\n"
        "argparse.ArgumentParser().parse_args()\nmodel = Linear(3, 5)"
    )
    assert cli("inspect project/models/net.py:model -i 1x3 --json")["weights"] == 15


@pytest.mark.parametrize(
    ("model", "first"),
    [("torchvision:squeezenet1_1", "features.0"), ("timm:test_resnet", "conv1.0")],
)
def test_models_from_libraries(cli, model, first):
    pytest.importorskip(model.partition(":")[0])
    layers = cli(f"inspect {model} --arg num_classes=7 -i 1x3x32x32 --device cpu --json")["layers"]
    assert (layers[0]["name"], layers[-1]["weight_shape"][0]) == (first, 7)
    assert "random weights" in cli.stderr


def test_inspect_measures_nothing(cli, monkeypatch):
    monkeypatch.delattr("sparsify.calibration.timer.Timer.sampler")
    first, second = cli(f"inspect {SMALL} --pattern 2:4 --device cpu --json")["layers"]
    assert (first["name"], first["sparsity"], first["pattern"]) == ("0", 0.5, "2:4")
    assert "csr" in first["kernels"] and "needs a CUDA GPU" in first["refusals"]["tiled"]
    assert sorted([*second["kernels"], *second["refusals"]]) == sorted(KERNEL_NAMES)
    text = cli(f"inspect {SMALL} --pattern 2:4 --hopper --why")
    assert "dense tiled" in text and "two_four needs fp16 or bf16" in text


@pytest.mark.parametrize(
    ("amount", "pattern", "block", "name"),
    [
        (0.0, "unstructured", None, "dense"),
        (0.5, "unstructured", None, "unstructured"),
        (0.95, "unstructured", None, "unstructured"),
        (0.999, "unstructured", None, "unstructured, fits 2:4"),
        (0.5, "2:4", None, "2:4"),
        (0.8, "2:4", None, "2:4"),
        (0.75, "block", (32, 16), "block 32x16"),
        (0.8, "block", (1, 4), "block 1x4"),
        (0.9, "vector", 64, "vector 64"),
        (0.5, "channel", None, "channel"),
        (1.0, "unstructured", None, "all zeros"),
    ],
)
def test_patterns_are_named(amount, pattern, block, name):
    model = nn.Sequential(nn.Conv2d(256, 256, 3), nn.Linear(1, 1))
    sparsify.prune(model, amount, pattern=pattern, block=block)
    assert pattern_of(model[0].weight) == name


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("frobnicate", 2, "No such command"),
        ("compile", 2, "Missing argument"),
        (f"compile {SMALL} --bogus", 2, "see 'sparsify compile --help'"),
        ("compile nets.py:small", 2, "such as --input 1x3x224x224"),
        ("compile resnet18 -i 1x3", 2, "torchvision:NAME"),
        ("compile nets.py:small -i 2x0x6", 2, "positive whole numbers"),
        ("compile nets.py:small -i 2x8:int65", 2, "'int65'"),
        (f"compile {SMALL} --prune 90", 2, "0.9 or 90%"),
        (f"compile {SMALL} --pattern block", 2, "--prune"),
        (f"compile {SMALL} --dtype int16", 2, "fp16, bf16, fp32, int8"),
        (f"compile {SMALL} --device gpu", 2, "cpu, cuda or cuda:N"),
        (f"compile {SMALL} --device cuda:99", 1, ""),
        (f"compile {SMALL} --kernels fast", 1, "no kernel called 'fast'"),
        (f"compile {SMALL} -w absent.pt", 1, "cannot read absent.pt"),
        (f"compile {SMALL} -o absent/m.sp", 1, "cannot write absent/m.sp"),
        (f"compile {SMALL} -o nets.py", 1, "would replace nets.py"),
        (f"compile {SMALL} -o m.sp --report r.pdf", 1, ".html"),
        ("compile nets.py:small -i absent.npy", 1, "cannot read absent.npy"),
        ("compile nets.py:small -i 2x3x6x6", 1, "the model itself fails"),
        ("compile absent.py:f -i 1", 1, "no file absent.py"),
        ("compile broken.py:f -i 1", 1, "No module named 'absent_library'"),
        ("compile broken:f -i 1", 1, "No module named 'absent_library'"),
        ("compile exits.py:f -i 1", 1, "made Python exit"),
        ("compile nets.py:smal -i 1", 1, "did you mean small?"),
        ("compile nets.py:needy -i 1", 1, "--arg NAME=VALUE"),
        ("compile nets.py:torch -i 1", 1, "gave a module"),
        ("compile nets.py:greedy -i 1", 1, "out of memory"),
        ("report 'a\x1b[2J\nb'", 1, "a\\x1b[2J b"),
        ("report nets.py", 1, "not a sparsify file"),
        ("report wrong.json", 1, "report must be a mapping"),
        ("layer -C 8", 2, "-K"),
        ("layer -C 8 -K 6 --groups 4", 2, "divide both"),
        ("layer -C 8 -K 8 -R 3 --padding 0", 2, "larger than"),
        ("layer -C 6 -K 8 --pattern 2:4", 1, "channels in fours"),
        ("layer -C 8 -K 8 --tile 64x64", 2, "128x128x64"),
        ("layer -C 8 -K 8 --tile 64x48x64", 2, "power of two"),
        ("layer -C 8 -K 8 --tile 256x256x256", 2, "shared memory"),
        ("layer -C 8 -K 8 --tile 64x64x64 --device cpu", 1, "needs a CUDA GPU"),
        ("layer -C 8 -K 8 --dtype fp16 --out-dtype bf16", 2, "must be fp32"),
        ("layer -C 8 -K 8 --dtype fp16 --out-dtype fp32 --device cpu", 1, "cannot write fp32"),
        ("cache clear --cache absent", 1, "no folder absent"),
    ],
)
def test_an_error_is_one_line(cli, command, status, message):
    Path("broken.py").write_text("import absent_library")
    Path("exits.py").write_text("raise SystemExit(0)")
    Path("wrong.json").write_text("[]")
    assert message in cli(command, status)
    assert not Path("m.sp").exists() and Path("nets.py").read_text() == NETS


def test_traceback_shows_the_cause(cli):
    with pytest.raises(sparsify.SparsifyError) as caught:
        cli("--traceback inspect nets.py:needy -i 1")
    assert isinstance(caught.value.__cause__, TypeError)


@pytest.mark.parametrize(
    ("sizes", "operation", "output_shape"),
    [
        ("-N 2 -C 16 -H 9 -W 6 -K 32 -R 3 -S 1 --stride 2", "conv2d", [2, 32, 5, 3]),
        ("-N 24 -C 64 -K 32", "linear", [24, 32, 1, 1]),
    ],
)
def test_layer_accounts_for_every_kernel(cli, device, sizes, operation, output_shape):
    data = cli(f"layer {sizes} --sparsity 0.75 --device {device} --json")
    assert (data["operation"], data["output_shape"]) == (operation, output_shape)
    assert data["sparsity"] == 0.75
    assert sorted(result["kernel"] for result in data["results"]) == sorted(KERNEL_NAMES)
    timed = {result["kernel"]: result for result in data["results"] if not result["rejected"]}
    assert {"dense", "csr"} <= timed.keys()
    assert all(r["microseconds"] > 0 and 0 < r["rms_error"] < 2e-3 for r in timed.values())


def test_layer_fails_on_a_wrong_kernel(cli, monkeypatch):
    wrong = replace(portable.KERNEL, run=lambda *args: [portable.KERNEL.run(*args)[0] * 1.01])
    monkeypatch.setattr("sparsify.kernels.KERNELS", (wrong,))
    assert "dense gave a wrong result" in cli("layer -C 8 -K 8 --device cpu", 1)


def test_fp32_output_is_unrounded(device):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    target = Target.of(device) if device.type == "cuda" else Target.example(90)
    layer = Layer(Geometry(16, 16, (3, 3)), (1, 6, 6), torch.float16, target)
    weight = torch.randn(16, 16, 3, 3, device=device).half()
    narrow, wide = (
        Race(Bench.of(layer, weight, None), dtype).check(tiled.KERNEL, Tile(16, 16, 16, 4, 2))[0]
        for dtype in (torch.float16, torch.float32)
    )
    assert wide.rejected is None
    assert wide.rms_error < 2e-6 and narrow.rms_error > 5e-5


@pytest.mark.gpu
def test_layer_on_a_gpu_with_a_tile_fp32_output_and_ptx(cli):
    data = cli("layer -N 256 -C 512 -K 128 --tile 64x32x64 --out-dtype fp32 --ptx --json")
    timed = {result["kernel"]: result for result in data["results"] if not result["rejected"]}
    assert timed.keys() == {"dense", "tiled"} and timed["tiled"]["config"] == "64x32x64"
    assert all(result["rms_error"] < 2e-5 for result in timed.values())
    assert "mma" in data["ptx"]["tiled 64x32x64"]


@pytest.mark.gpu
def test_bench_with_nvtx(cli):
    cli(f"compile {SMALL} --kernels dense -o m.sp")
    assert "Batch 2 on" in cli("bench m.sp --nvtx")


@pytest.mark.skipif(nvrtc.version() is None, reason="needs torch's CUDA wheels")
def test_layer_and_inspect_answer_for_a_card_that_is_not_here(cli):
    command = "layer -N 4 -C 64 -H 7 -K 64 -R 3 --pattern 2:4 --kernels two_four --device cpu"
    data = cli(f"{command} --capability 8.6 --json")
    assert data["device"] == "an A10 (sm_86)" and data["dtype"] == "fp16"
    assert [(r["kernel"], r["microseconds"], r["rejected"]) for r in data["results"]] == [
        ("two_four", None, None)
    ]
    text = cli(f"{command} --capability sm_89 --ptx")
    assert text.startswith("// two_four") and ".target sm_89" in text and "mma.sp" in text
    command = f"inspect {SMALL} --pattern 2:4 --dtype fp16 --device cpu --kernels two_four"
    data = cli(f"{command} --capability 80 --ptx --json")
    assert [entry["kernels"] for entry in data["layers"]] == [[], ["two_four"]]
    ((title, text),) = data["ptx"].items()
    assert title.startswith("3: two_four") and ".target sm_80" in text
    assert "one of 80, 86" in cli(f"{command} --capability 75", 2)
    assert "--capability 80" in cli(f"{command} --ptx", 2)


@pytest.mark.parametrize("out_dtype", ["int8", "fp32"])
def test_layer_in_8_bits(cli, out_dtype):
    command = "layer -C 32 -H 9 -K 16 -R 3 --sparsity 80% --device cpu --dtype int8"
    data = cli(f"{command} --out-dtype {out_dtype} --json")
    assert (data["dtype"], data["out_dtype"]) == ("int8", out_dtype)
    timed = {result["kernel"]: result for result in data["results"] if not result["rejected"]}
    assert timed.keys() == {"csr", "panel"}
    assert all(result["rms_error"] < 2e-3 for result in timed.values())


@pytest.mark.skipif(nvrtc.version() is None, reason="needs torch's CUDA wheels")
def test_layer_and_inspect_answer_for_another_card_in_8_bits(cli):
    options = "--pattern 2:4 --dtype int8 --kernels two_four --device cpu --capability 80 --ptx"
    layer = cli(f"layer -N 4 -C 64 -H 7 -K 64 -R 3 {options} --json")
    for data in (layer, cli(f"inspect {SMALL} {options} --json")):
        (text,) = data["ptx"].values()
        assert "mma.sp" in text and ".s32.s8.u8.s32" in text


def test_python_m_prints_ptx_without_a_gpu(tmp_path):
    root = str(Path(sparsify.__file__).parents[1])
    changes = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "PYTHONPATH": root}
    command = "layer -N 128 -C 64 -K 64 --tile 64x64x32 --kernels tiled --ptx"
    done = subprocess.run(
        [sys.executable, "-m", "sparsify", *command.split()],
        env={**os.environ, **changes},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("// tiled 64x64x32") and ".target sm_90" in done.stdout
    assert "m64n64k16.f32.f16.f16" in done.stdout


def test_cache_clears_only_its_own_entries(cli):
    cli(f"compile {SMALL} --kernels dense --cache mine")
    others = [Path("mine/calibration/notes.json"), Path("mine/objects") / ("a" * 38)]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    entries = len(list(Path("mine/calibration").iterdir())) - 1
    assert cli("cache --cache mine --json")["entries"] == entries > 0
    assert f"Removed {entries} entries" in cli("cache clear --cache mine")
    assert cli("cache show --cache mine --json")["entries"] == 0
    assert all(path.exists() for path in others)


def test_the_default_cache_includes_built_code(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cli("cache --json")["entries"] == 0
    built = tmp_path / "sparsify" / "cpu" / f"{'a' * 20}-{'b' * 20}.so"
    built.parent.mkdir(parents=True)
    built.write_bytes(b"12345")
    assert cli("cache clear --json")["kinds"] == {"cpu": {"entries": 1, "bytes": 5}}
    assert not built.exists()


def test_pruning_from_data_to_a_checkpoint_that_verifies(cli, device):
    x = torch.randn(32, 2, 6, 6).repeat(1, 4, 1, 1)
    torch.save((x, torch.zeros(32)), "data.pt")
    np.save("x.npy", x.numpy())
    start = f"compile nets.py:small -i x.npy --prune 50% --skip 3 --kernels dense --device {device}"
    plain = cli(f"{start} -o plain.sp --json")["pruning"]
    report = cli(f"{start} --data data.pt --save-pruned p.safetensors -o m.sp --json")
    assert [layer["sparsity"] for layer in report["layers"]] == [0.5, 0]
    assert report["pruning"]["samples"] == 4 and report["pruning"]["is_held_out"]
    assert report["pruning"]["relative_error"] < 0.5 * plain["relative_error"]
    assert "Compared with nets.py:small with p.s" in cli(
        "verify m.sp nets.py:small -w p.safetensors"
    )
    printed = " ".join(cli("verify plain.sp nets.py:small --prune 50% --skip 3").split())
    assert "pruned to 50%, not the dense model. Pruning moved the outputs by" in printed


def test_pruning_for_a_speed(cli, monkeypatch):
    monkeypatch.setattr(sparsify.pruning, "Speeds", MadeUpSpeeds)
    np.save("x.npy", np.random.default_rng(0).normal(size=(32, 8, 6, 6)))
    options = "--data x.npy --speedup 1.05 --skip 3 --kernels dense --device cpu"
    printed = " ".join(cli(f"compile {SMALL} {options} --save-pruned p.pt").split())
    assert "the speed of torch. Pruning moved the outputs by" in printed
    zeros = {name: float((w == 0).float().mean()) for name, w in torch.load("p.pt").items()}
    assert 0.83 < zeros["0.weight"] < 0.89 and zeros["3.weight"] == 0
    assert "out of reach" in cli(f"compile {SMALL} {options.replace('1.05', '9')}", 1)


@pytest.mark.parametrize(
    "model", ["torchvision:squeezenet1_1", "timm:test_resnet --arg num_classes=3"]
)
def test_a_folder_of_images_is_read_as_its_library_would(cli, model, monkeypatch):
    pytest.importorskip(model.partition(":")[0])
    pillow = pytest.importorskip("PIL.Image")
    Path("images/cats").mkdir(parents=True)
    for index, mode in enumerate(["RGB", "L", "RGBA"]):
        pillow.new(mode, (40, 30 + index), "white").save(f"images/cats/{index}.png")

    def stop(model, data, **_):
        seen.extend(data)
        raise sparsify.SparsifyError("enough")

    seen = []
    monkeypatch.setattr("sparsify.cli.pruning.prune", stop)
    command = f"compile {model} -i 1x3x32x32 --prune 50% --data images --device cpu"
    assert "enough" in cli(command, 1)
    side, red = (224, (1 - 0.485) / 0.229) if "vision" in model else (160, 1.0)
    assert [batch.shape for batch in seen] == [(2, 3, side, side)] * 4
    assert torch.cat(seen)[:, 0].unique().tolist() == pytest.approx([red])
    Path("images/cats/1.png").write_text("no image")
    assert "cannot read images/cats/1.png" in cli(command, 1)
    assert "preprocessed tensors" in cli(f"compile {SMALL} --prune 50% --data images", 1)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--speedup 1.5", 2, "needs --data"),
        ("--speedup 1.5 --prune 50% --data x.npy", 2, "takes the place"),
        ("--data x.npy", 2, "needs --prune"),
        ("--skip 0", 2, "needs --prune"),
        ("--prune 50% --skip 0,9", 1, "'9', which matches no layer"),
        ("--prune 50% --data missing.pt", 1, "cannot read missing.pt"),
        ("--prune 50% --data .", 1, "holds no image"),
        ("--prune 50% --data x.npy", 1, "the example's axes"),
        ("--prune 50% --data x.npy --save-pruned x.npy", 1, "would replace"),
    ],
)
def test_mistakes_in_pruning(cli, options, status, message):
    np.save("x.npy", np.ones((8, 6, 6)))
    assert message in cli(f"compile {SMALL} {options}", status)


def test_compile_quantises_from_data(cli, tmp_path):
    torch.save(torch.randn(40, 8, 6, 6), tmp_path / "data.pt")
    command = f"compile {SMALL} --device cpu --kernels csr --dtype int8"
    report = cli(f"{command} --data data.pt -o model --json")
    assert [layer["precision"] for layer in report["layers"]] == ["int8", "int8"]
    assert 0 < report["quantisation"]["relative_error"] < 0.05
    assert "In 8 bits" in cli("verify model nets.py:small")
    torch.save(100 * torch.randn(2, 8, 6, 6), tmp_path / "unlike.pt")
    assert "as --input FILE" in cli("verify model nets.py:small -i unlike.pt", status=1)
    assert "int8 needs --data" in cli(command, status=2)
