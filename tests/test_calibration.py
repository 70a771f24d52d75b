import logging
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import sparsify
from sparsify import kernels
from sparsify.calibration import whole_model
from sparsify.calibration.choice import choose
from sparsify.calibration.measuring import Candidate
from sparsify.calibration.timer import Timer
from sparsify.kernels.building import build_all, building
from sparsify.kernels.cpu import csr as cpu_csr
from sparsify.kernels.triton import csr as triton_csr
from sparsify.kernels.triton.csr import Block
from sparsify.kernels.triton.launch import TritonProgram
from sparsify.kernels.vendor import onednn
from sparsify.kernels.vendor.portable import Call
from sparsify.support import comparison, workers
from tests.cases import block, image
from tests.helpers import assert_same, compile_checked


def out_of_memory(out):
    raise torch.OutOfMemoryError


def broken(out):
    raise OSError("no compiler")


def unwritten(out):
    out[-1, -1, -1, -1] = torch.nan
    return out


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda out: out * 1.001, "csr gave a wrong result"),
        (unwritten, "csr gave a wrong result"),
        (torch.nan_to_num, "csr drops NaN"),
        (broken, "csr failed to build or run (OSError: no compiler)"),
    ],
)
def test_a_bad_candidate_is_a_fault_that_warns_every_time(monkeypatch, tmp_path, spoil, reason):
    model, x = block().eval(), image()
    with monkeypatch.context() as patch:
        spoil_csr(patch, spoil)
        for _ in range(2):
            with pytest.warns(sparsify.SparsifyWarning, match=re.escape(reason)):
                fast = sparsify.compile(model, x, kernels=["csr"], cache=tmp_path)
    (layer,) = sparsify.report(fast).layers
    assert layer.kernel == "dense" and reason in layer.reason
    assert_same(fast(x), model(x).detach())
    compile_checked(model, x, kernels=["csr"], cache=tmp_path)


def spoil_csr(monkeypatch, spoil):
    spoiled = replace(
        cpu_csr.KERNEL, run=lambda *operands: [spoil(cpu_csr.KERNEL.run(*operands)[0])]
    )
    monkeypatch.setattr(kernels, "KERNELS", (spoiled, *kernels.KERNELS))


def test_a_lack_of_memory_is_no_fault(monkeypatch):
    spoil_csr(monkeypatch, out_of_memory)
    fast = sparsify.compile(block().eval(), image(), kernels=["csr"], cache=False)
    assert "csr ran out of memory" in sparsify.report(fast).layers[0].reason


def test_a_weight_that_is_nan_is_no_fault():
    model, x = block().eval().requires_grad_(False), image()
    model[0].weight[0, 0, 1, 1] = torch.nan
    assert_same(sparsify.compile(model, x, kernels=["csr"], cache=False)(x), model(x))


def test_the_logger_shows_each_pass_and_trial(caplog):
    with caplog.at_level(logging.DEBUG, "sparsify"):
        sparsify.compile(block().eval(), image(), cache=False)
    assert "fold_norms" in caplog.text and re.search(r"csr .*: [\d.]+ us", caplog.text)


@pytest.mark.parametrize(
    ("csr_times", "chosen"),
    [
        ([9, 20, 20], ["dense"] * 3),  # one win does not repay two conversions
        ([2, 11, 2], ["csr"] * 3),  # a small loss spares two
        ([9.9, 9.9, 9.9], ["dense"] * 3),  # within the noise
    ],
)
def test_a_win_counts_only_after_the_conversions_that_it_forces(csr_times, chosen):
    model = nn.Sequential(block(), block(), block()).eval()
    fast = sparsify.compile(model, image().contiguous(memory_format=torch.channels_last))
    field = {
        node: (
            module.describe((2, 10, 8)),
            [
                Candidate(onednn.KERNEL, Call("convolution"), 10),
                Candidate(triton_csr.KERNEL, Block(1, 1, 1, 1), time),
            ],
        )
        for (node, module), time in zip(fast._root.layers(), csr_times, strict=True)
    }
    price = 0 if 9.9 in csr_times else 3
    choices = choose(fast.graph, field, lambda layer, shape, old, new: price * (old != new))
    assert [choices[node].kernel.name for node in field] == chosen


def layer_timings(monkeypatch, *args, **options):
    """How many kernels and conversions a compile times."""
    timed, sampler = [], Timer.sampler

    def counting(self, work, *rest):
        timed.extend([] if rest else [work])
        return sampler(self, work, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Timer, "sampler", counting)
        compile_checked(*args, **options)
    return len(timed)


def test_the_cache_spares_every_timing_until_it_is_damaged_or_the_mask_changes(
    monkeypatch, tmp_path
):
    model, x = block().eval(), image()
    assert layer_timings(monkeypatch, model, x, cache=tmp_path)
    assert not layer_timings(monkeypatch, model, x, cache=tmp_path)
    for damage in (
        lambda text: text[:20],
        lambda text: text.replace(".", "", 1),
        lambda _: "[" * 10**5,
    ):
        for path in tmp_path.rglob("*.json"):
            path.write_text(damage(path.read_text()))
        assert layer_timings(monkeypatch, model, x, cache=tmp_path)
        assert not layer_timings(monkeypatch, model, x, cache=tmp_path)
    model[0].weight.data[0, 0] = 1
    assert layer_timings(monkeypatch, model, x, cache=tmp_path)


def test_an_unwritable_cache_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(sparsify.SparsifyWarning, match="cannot write to the cache"):
        compile_checked(block().eval(), image(), cache=tmp_path / "file")


def test_two_processes_share_a_cache(monkeypatch, tmp_path):
    script = (
        "import sys, torch, sparsify; from tests.cases import block, image\n"
        f"torch.manual_seed(0); torch.set_num_threads({torch.get_num_threads()})\n"
        "sparsify.compile(block().eval(), image(), cache=sys.argv[1], kernels=['csr'])"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script, tmp_path]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert not list(tmp_path.rglob("*.partial"))
    assert not layer_timings(monkeypatch, block().eval(), image(), cache=tmp_path, kernels=["csr"])


def test_ctrl_c_while_building_leaves_no_worker(monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )

    programs = [TritonProgram(f"os:missing{i}", (), (), 4, 1, 90) for i in range(3)]
    with pytest.raises(KeyboardInterrupt), building(programs, always=True) as wait_for:
        assert "missing0" in wait_for(programs[0])
        raise KeyboardInterrupt
    assert started
    for process in started:
        with pytest.raises(ProcessLookupError):
            os.kill(process.pid, 0)


@dataclass(frozen=True)
class Exit:
    status: int

    def build(self):
        if self.status:
            os._exit(self.status)


def test_one_worker_serves_several_lists_and_outlives_a_crashed_compiler(monkeypatch):
    popen = mock.Mock(side_effect=subprocess.Popen)
    monkeypatch.setattr(subprocess, "Popen", popen)
    with workers.keeping_the_worker():
        for programs in ([Exit(1), Exit(2), Exit(3), Exit(0)], [Exit(4)]):
            crashed = {program: "the compiler crashed" for program in programs if program.status}
            assert build_all(programs, always=True) == crashed
    assert popen.call_count == 1


def test_ctrl_c_while_tracing_restores_python_and_torch():
    class Interrupted(nn.Conv2d):
        def forward(self, x):
            if sys.gettrace() is not None:
                raise KeyboardInterrupt
            return super().forward(x)

    before = isinstance, len, torch.zeros, dict(vars(nn.Module)), set(vars(torch.Tensor))
    with pytest.raises(KeyboardInterrupt):
        sparsify.compile(Interrupted(32, 4, 1).eval(), image())
    assert before == (isinstance, len, torch.zeros, dict(vars(nn.Module)), set(vars(torch.Tensor)))
    assert sys.gettrace() is None
    compile_checked(block().eval(), image())


def test_work_grows_in_line_with_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_model, "_times", lambda *_: [2.0, 1.0])  # timing repeats by the clock

    def python_calls(depth):
        model = nn.Sequential(*(BasicBlock(8, 8) for _ in range(depth))).eval()
        for unit in model[::4]:
            unit.relu.register_forward_hook(lambda *_: None)
        count = 0

        def on_event(frame, event, argument):
            nonlocal count
            count += 1

        sys.setprofile(on_event)
        try:
            sparsify.compile(model, torch.randn(1, 8, 4, 4), cache=tmp_path)
        finally:
            sys.setprofile(None)
        return count

    python_calls(4)
    assert python_calls(24) < 6.6 * python_calls(4)


def test_errors_are_the_same_when_taken_a_part_at_a_time(monkeypatch):
    expected = torch.tensor([[3.0, -4.0], [0.0, torch.inf], [0.0, 1.0]])
    actual = expected + torch.tensor([[0.0, 2.0], [0.0, 0.0], [1.0, 0.0]])
    floor = (26 / 6) ** 0.5
    wanted = pytest.approx((0.5, ((0.25 + floor**-2) / 6) ** 0.5))
    assert comparison.errors(actual, expected) == wanted
    monkeypatch.setattr(comparison, "_MOST_AT_ONCE", 2)
    assert comparison.errors(actual, expected) == wanted


@pytest.mark.parametrize(("microseconds", "runs"), [(9000.0, 2), (600.0, 3)])
def test_a_long_first_run_on_a_cpu_counts_as_a_sample(microseconds, runs, monkeypatch):
    times = [microseconds + run for run in range(4)]
    monkeypatch.setattr(Timer, "_wall", lambda *_: times.pop(0))
    sampler = Timer(torch.device("cpu")).sampler(list)
    assert [sampler(), sampler()] == [microseconds + runs - 2, microseconds + runs - 1]
