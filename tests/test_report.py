import csv
import json
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn

import sparsify
from sparsify.calibration.floors import Ceilings
from sparsify.calibration.measuring import Candidate, Measurer
from sparsify.calibration.timer import Timer
from tests.cases import CASES, block, conv, dense, image
from tests.helpers import layer_named


@pytest.fixture(scope="module")
def report():
    model = nn.Sequential(block(), dense()).eval()
    return sparsify.report(sparsify.compile(model, image(), batch_sizes=[1, 4], kernels=["csr"]))


def test_one_entry_for_each_layer_and_batch_size(report):
    entries = [(layer.name, layer.batch_size, layer.input_shape[0]) for layer in report.layers]
    assert entries == [("0.0", 1, 1), ("1", 1, 1), ("0.0", 4, 4), ("1", 4, 4)]
    pruned, whole = report.layers[:2]
    assert (pruned.kernel, pruned.fused_with) == ("csr", ("0.1", "0.2"))
    assert 0.75 < pruned.sparsity < 0.85 and whole.sparsity == 0
    assert whole.kernel == "dense" and "got 0% sparsity" in whole.reason
    for layer in report.layers:
        assert {"dense", "csr", "panel"} <= {trial.kernel for trial in layer.trials}
        assert all(
            (trial.microseconds is None) != (trial.rejected is None) for trial in layer.trials
        )


def test_sparsity_is_credited_only_with_the_gain_over_dense(report):
    times = {trial.kernel: trial.microseconds for trial in report.layers[0].trials}
    assert [layer.sparsity_gain for layer in report.layers[:2]] == [
        times["dense"] / times["csr"],
        1,
    ]


def test_each_call_of_a_shared_layer_has_its_index():
    model, args, _ = CASES["shared_conv_two_bns"]()
    layers = sparsify.report(sparsify.compile(model, args)).layers
    assert [(layer.name, layer.call_index) for layer in layers] == [("conv", i) for i in range(3)]


def test_a_cpus_report_names_a_gpus_kernel_only_if_it_was_asked_for(report):
    text = f"{report} {report.to_dict()}"
    assert not any(word in text for word in ("GPU", "tiled", "two_four", "block_sparse"))
    fast = sparsify.compile(block().eval(), image(), kernels=["tiled"])
    assert "Every layer: tiled needs a CUDA GPU" in str(sparsify.report(fast))


def test_no_layer_beats_its_floor(monkeypatch):
    monkeypatch.setattr(Ceilings, "_find_rate", lambda *_: 1e-3)  # as if the library were very slow
    report = sparsify.report(sparsify.compile(block().eval(), image(), kernels=["csr"]))
    (layer,) = report.layers
    assert (layer.floor_share, layer.floor_microseconds) == (1, layer.microseconds)
    old = report.to_dict()
    old["layers"][0] |= {"floor_share": 2.2, "floor_microseconds": 2.2 * layer.microseconds}
    assert type(report).from_dict(old) == report


def test_it_says_when_dense_wins_and_what_would_change_that(monkeypatch):
    def sampler(self, work, microseconds=0):
        is_csr = "csr" in getattr(getattr(work, "func", None), "__module__", "")
        return lambda: 40.0 if is_csr else 10.0

    monkeypatch.setattr(Timer, "sampler", sampler)
    model = sparsify.prune(nn.Sequential(dense()), 0.6).eval()
    fast = sparsify.compile(model, image(), cache=False)
    assert layer_named(fast, "0").reason == (
        "dense wins; skipping zeros gains nothing here: csr takes 4.0x as long at 60%, and needs "
        'at least 90% to draw level; pruning with pattern="unstructured" should be faster'
    )
    assert "csr needs at least 90%" in " ".join(str(sparsify.report(fast)).split())


def test_json_and_csv_hold_the_same_figures(report, tmp_path):
    report.save(tmp_path / "report.json")
    report.save(tmp_path / "report.csv")
    assert json.loads((tmp_path / "report.json").read_text()) == report.to_dict()
    with (tmp_path / "report.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["microseconds"]) for row in rows] == [x.microseconds for x in report.layers]
    assert float(rows[-1]["model_source_microseconds"]) == report.model_times[1].source_microseconds
    with pytest.raises(sparsify.SparsifyError, match=r"\.json, \.csv"):
        report.save(tmp_path / "report.xlsx")


def test_layer_names_stay_text(tmp_path):
    name = "=cmd|[red]<b>\x1b"
    model = nn.Sequential(OrderedDict({name: conv()})).eval()
    report = sparsify.report(sparsify.compile(model, image()))
    assert "=cmd|[red]<b>\\x1b" in str(report)
    for suffix, text in ((".csv", "'=cmd|[red]<b>\\x1b"), (".md", r"=cmd\|\[red\]\<b\>\\x1b")):
        report.save(tmp_path / f"report{suffix}")
        assert text in (tmp_path / f"report{suffix}").read_text()


def test_sparsity_is_credited_only_with_what_it_gains_over_the_best_other_kernel():
    model = sparsify.prune(nn.Conv2d(64, 64, 3, padding=1), 0.9).eval()
    times = {"dense": 100.0, "panel": 60.0, "winograd": 40.0, "csr": 10.0}

    def measure(self, subject, bench, offers, failures, outcome):
        outcome.candidates += [Candidate(k, config, times[k.name]) for k, config in offers]

    with mock.patch.object(Measurer, "_measure", measure):
        fast = sparsify.compile(model, torch.randn(1, 64, 8, 8), kernels=list(times), cache=False)
    (layer,) = sparsify.report(fast).layers
    assert (layer.kernel, layer.sparsity_gain) == ("csr", 4.0)
