"""The report's account of the time, and its advice."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsify
from sparsify.calibration import stepping, whole_model
from sparsify.calibration.advising import advise
from sparsify.reporting.data import ModelTime, StepReport
from tests.cases import block, conv, dense, image
from tests.helpers import compile_checked, module_of
from tests.test_report_formats import entry


def report_of(model, x, **options):
    return sparsify.report(compile_checked(model, x, kernels="dense", **options))


def test_every_operation_has_a_row_and_the_rows_make_the_whole(device):
    def forward(self, x):
        y = self.shared(self.shared(x)).cumsum(1)
        return (
            self.tail(F.interpolate(y, scale_factor=6.0, mode="bicubic")).flatten(2).transpose(1, 2)
        )

    tail = module_of(lambda _, x: x.sort(1).values)
    model = module_of(forward, shared=conv(), tail=tail).to(device)
    report = report_of(model, image().to(device), batch_sizes=[1, 2])
    for whole in report.model_times:
        steps = [step for step in report.steps if step.batch_size == whole.batch_size]
        times = [step.microseconds for step in steps]
        assert times == sorted(times, reverse=True)
        assert sum(times) == pytest.approx(whole.compiled_microseconds)
        assert [step.share for step in steps] == pytest.approx([t / sum(times) for t in times])
        layers = sorted((step.name, step.call_index) for step in steps if step.kind == "layer")
        assert layers == [("shared", 0), ("shared", 1)]
        assert [step.kind for step in steps].count("overhead") == 1
        others = {op: s.name for s in steps if s.kind == "operation" for op in s.operations}
        assert others.items() >= {"sort": "tail", "interpolate": ""}.items()
        assert "transpose" not in others
        timed = [step for step in steps if step.kind != "overhead"]
        assert all(0 <= step.floor_microseconds <= step.microseconds for step in timed)
        floors = {op: step.floor_microseconds for step in timed for op in step.operations}
        assert floors["sort"] > floors["interpolate"] > 0
    assert report.steps[0].microseconds > min(s.microseconds for s in report.steps if s.layers)


@pytest.mark.parametrize("is_root", [False, True])
def test_a_slow_python_part_comes_first_with_its_remedy(is_root, device):
    def waits(self, x):
        time.sleep(0.02)
        return self.body(x) if x.sum() < 1e9 else x

    slow = module_of(waits, body=block())
    model = slow if is_root else nn.Sequential(conv(), slow).eval()
    report = report_of(model.to(device), image().to(device))
    name = "" if is_root else "1"
    assert (report.steps[0].kind, report.steps[0].name) == ("python", name)
    assert f"{name}.body.0".lstrip(".") in {step.name for step in report.steps if step.layers}
    assert (report.advice[0].kind, report.advice[0].part) == ("trace", name)
    opening = " ".join(str(report).split("\n\n")[1].split())
    assert opening.startswith(f"Next step: bring {name or 'the model'} into the graph. It branches")


def test_a_hook_is_named_as_what_to_remove():
    model = nn.Sequential(conv(), nn.Tanh()).eval()
    model[1].register_forward_hook(lambda *_: time.sleep(0.005))
    assert "Next step: remove the hooks of 1 " in str(report_of(model, image()))


def test_where_the_source_runs_it_has_all_the_time_and_advice_has_to_beat_it(monkeypatch):
    model = nn.Sequential(dense(), nn.Tanh()).eval()
    model[1].register_forward_hook(lambda *_: time.sleep(0.05))
    monkeypatch.setattr(whole_model, "_times", lambda *_: [1e5, 1.5e5])
    fast = sparsify.compile(model, image())
    report = sparsify.report(fast)
    assert report.steps == [StepReport(2, "source", 1e5, share=1)]
    assert list(fast._root.prefers_source.values()) == [True]
    (advice,) = report.advice
    assert advice.kind == "unhook" and 5e4 < advice.saved_microseconds < 1e5
    assert "Next step: remove the hooks of 1 " in str(report)


def test_time_lost_to_a_busy_machine_is_not_called_overhead(monkeypatch):
    monkeypatch.setattr(whole_model, "_times", lambda *_: [2e8, 1e8])
    steps = sparsify.report(sparsify.compile(block().eval(), image())).steps
    assert sum(step.microseconds for step in steps) == pytest.approx(1e8)
    assert (steps[-1].kind, steps[-1].share < 0.01) == ("overhead", True)


def test_a_failure_to_time_the_steps_is_a_fault_but_costs_no_model(monkeypatch):
    model, x = nn.Sequential(conv(), nn.Softmin(1)).eval(), image()
    monkeypatch.setattr(stepping._Clock, "run_node", None)
    with pytest.warns(sparsify.SparsifyWarning, match="timing the model's steps"):
        fast = compile_checked(model, x, kernels="dense")
    torch.testing.assert_close(fast(x), model(x))
    assert fast._root.runners and [s.kind for s in sparsify.report(fast).steps] == ["overhead"]


def advised(device, dtype, layers, cuda_graphs=True):
    """The layers share 90 of 100 microseconds."""
    part = SimpleNamespace(layers=lambda: [(None, SimpleNamespace(name="stem", dtype=dtype))])
    root = SimpleNamespace(device=torch.device(device), parts=[part])
    steps = [StepReport(1, "layer", 90.0 / len(layers), "stem", 0, ("stem",))] * len(layers)
    steps.append(StepReport(1, "overhead", 10.0))
    options = SimpleNamespace(cuda_graphs=cuda_graphs, is_int8=False)
    model = nn.ModuleDict({"stem": nn.Linear(1, 1)})
    return advise(root, model, layers, steps, ModelTime(1, 200, 100), {}, options)


def advice_for(device, dtype, layer, cuda_graphs=True):
    found = advised(device, dtype, [layer], cuda_graphs)
    return [(one.kind, one.pattern, one.amount, round(one.saved_microseconds)) for one in found]


def test_advice_counts_each_of_the_layers_that_share_a_name():
    found = advised("cuda", torch.float32, [entry(1, kernel="tiled", faster_pattern="2:4")] * 2)
    assert [(one.layers, round(one.saved_microseconds)) for one in found] == [(2, 60), (2, 18)]


def test_pruning_is_advised_only_for_the_weights_that_prune_reaches():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.bare, self.linear = nn.Parameter(torch.randn(256, 256)), nn.Linear(256, 256)

        def forward(self, x):
            return self.linear(torch.mm(x, self.bare))

    model = Mixed().eval()
    for weight in (model.bare, model.linear.weight):
        weight.data *= torch.rand(256, 256) < 0.5
    report = sparsify.report(compile_checked(model, torch.randn(256, 256), kernels="csr"))
    assert [layer.kernel for layer in report.layers] == ["csr", "csr"]
    assert [one.layers for one in report.advice if one.kind == "prune"] == [1]


def test_advice_is_sized_by_the_time_that_it_bears_on():
    tiled = entry(1, kernel="tiled", faster_pattern="2:4")
    pruning = ("prune", "2:4", 0.5, 18)
    assert advice_for("cuda", torch.float32, tiled) == [("dtype", None, None, 60), pruning]
    assert advice_for("cuda", torch.half, tiled, False) == [
        pruning,
        ("cuda_graphs", None, None, 10),
    ]
    for sparsity, wanted in ((0.5, [0.9]), (0.9, [0.95]), (0.97, [])):
        found = advice_for("cpu", torch.float32, replace(entry(1), sparsity=sparsity))
        assert [amount for _, _, amount, _ in found] == wanted
