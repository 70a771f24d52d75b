import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.ranks import run_ranks

EXAMPLES = Path(__file__).parents[1] / "examples"
OWN_TEST = {"demo.py", "fine_tune.py", "sharded_inference.py"}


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
