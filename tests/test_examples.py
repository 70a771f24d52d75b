import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
from torch import nn

import sparsify
from tests.ranks import run_ranks
from tests.test_prune_speedup import MadeUpSpeeds

EXAMPLES = Path(__file__).parents[1] / "examples"
OWN_TEST = {"demo.py", "fine_tune.py", "pruned_int8.py", "sharded_inference.py"}


def test_the_demo_prints_a_report_and_matches_its_source(capsys):
    ran = runpy.run_path(str(EXAMPLES / "demo.py"))
    assert "layer4.1.conv2" in capsys.readouterr().out
    assert ran["error"] < 1e-2


def test_fine_tuning_recovers_accuracy_and_refit_keeps_it():
    pytest.importorskip("sklearn")
    shares = runpy.run_path(str(EXAMPLES / "fine_tune.py"))["accuracies"]
    assert shares["pruned by magnitude"] + 0.1 < shares["pruned from data"]
    assert shares["pruned by magnitude"] < 0.9 < shares["fine-tuned"]
    assert shares["pruned, compiled"] == pytest.approx(shares["pruned from data"], abs=0.006)
    assert shares["fine-tuned, refitted"] == pytest.approx(shares["fine-tuned"], abs=0.006)


def test_a_trained_model_becomes_a_pruned_int8_file(tmp_path, monkeypatch):
    timm, pillow = pytest.importorskip("timm"), pytest.importorskip("PIL.Image")
    for index in range(20):
        pillow.effect_noise((8, 8), 10 * index).save(tmp_path / f"{index}.png")
    layers = nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(128, 4))
    model.pretrained_cfg = {"input_size": (3, 8, 8), "first_conv": "0", "classifier": "4"}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    monkeypatch.setattr(sparsify.pruning, "Speeds", MadeUpSpeeds)
    monkeypatch.setattr(sparsify, "compile", partial(sparsify.compile, kernels=["dense"]))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--speedup", "1.05"])
    monkeypatch.chdir(tmp_path)
    results = runpy.run_path(str(EXAMPLES / "pruned_int8.py"))["results"]
    assert abs(results["compiled"]) < 1e-4 and results["pruned INT8"] < 0.01
    layer = sparsify.report(sparsify.load("pruned_int8.sparsify")).layers[1]
    assert layer.sparsity > 0.7 and layer.precision == "int8"


def test_uneven_shards_share_a_plan_and_add_up_to_the_whole():
    printed, _ = run_ranks(2, EXAMPLES / "sharded_inference.py", "--cpu", "--samples", "65")
    counts, plans = zip(*re.findall(r"(\d+) samples, with (.*)", printed), strict=True)
    assert counts == ("33", "32") and plans[0] == plans[1]
    assert float(printed.split()[-1]) < 1e-4


@pytest.mark.parametrize("name", sorted({p.name for p in EXAMPLES.glob("*.py")} - OWN_TEST))
def test_every_other_example_prints_a_report_and_a_small_difference(name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    printed = capsys.readouterr().out
    assert (
        "us before" in printed
        or "the source model runs, because the compiled model took" in printed
    )
    assert float(printed.split()[-1]) < 0.2  # some compute in bf16
