"""`export`, and the ops that its programs call."""

import collections
import copy
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsify
from sparsify import export
from sparsify.exporting import op
from sparsify.exporting.description import read_description, write_description
from sparsify.exporting.released import layer_ops
from sparsify.runtime.layers import FusedLayer
from sparsify.support.structure import cloned, map_tensors
from tests.cases import CASES, block, conv, image, thin
from tests.fixtures.make import every_kind_of_node
from tests.helpers import assert_same, compile_checked, module_of, on

pytestmark = [
    pytest.mark.usefixtures("strict_fp32"),
    pytest.mark.filterwarnings("ignore:The given buffer is not writable"),
]


@pytest.fixture
def exported(tmp_path):
    def run(fast, *example, **options):
        export(fast, tmp_path / "model.pt2", *example, **options)
        return torch.export.load(tmp_path / "model.pt2").module()

    return run


@pytest.fixture
def packings(monkeypatch):
    made, adopt = [], FusedLayer.adopt

    def counted(self, kernel, config, layer):
        made.append(kernel.name)
        adopt(self, kernel, config, layer)

    monkeypatch.setattr(FusedLayer, "adopt", counted)
    return made


def forced(model, example, **options):
    return compile_checked(model.eval().requires_grad_(False), example, kernels=["csr"], **options)


def op_calls(program, *args):
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", "") == "sparsify":
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    Recorder(program).run(*args)
    return calls


def test_a_program_takes_any_batch_and_its_ops_pass_opcheck(exported, device):
    model = every_kind_of_node().to(device)
    program = exported(forced(model, torch.randn(1, 3, 6, 8, device=device), batch_sizes=[1, 8]))
    for batch in (1, 2, 7, 40, 0):
        x = torch.randn(batch, 3, 6, 8, device=device)
        assert_same(program(x), model(x))
    calls = op_calls(program, torch.randn(3, 3, 6, 8, device=device))
    assert calls and {target for target, _ in calls} == {op.run}
    for _, (inputs, *rest) in calls:
        torch.library.opcheck(op.run, ([x[:1] for x in inputs], *rest))
        torch.library.opcheck(op.run, ([x.clone().requires_grad_() for x in inputs], *rest))
    x, other = (
        torch.ones(2, 3, 6, 8, device=device).cumsum(3).sin().requires_grad_() for _ in "ab"
    )
    program(x)["scores"].sum().backward()
    model(other)["scores"].sum().backward()
    torch.testing.assert_close(x.grad, other.grad, atol=1e-4, rtol=1e-3)


Scores = collections.namedtuple("Scores", "best every")


def test_a_fresh_process_needs_only_the_import(tmp_path):
    def forward(self, x, gain, *, shift):
        out = self.body(x) * gain + shift
        return {"scores": Scores(out.amax(1), [out, None])}

    model, x, shift = module_of(forward, body=block()), image()[:1], image()[:1]
    export(forced(model, (x, 2.0), example_kwargs={"shift": shift}), tmp_path / "model.pt2")
    assert x.numpy().tobytes()[:64] not in (tmp_path / "model.pt2").read_bytes()
    x, shift = image().repeat(3, 1, 1, 1), image().repeat(3, 1, 1, 1)
    torch.save((x, shift, model(x, 2.0, shift=shift)["scores"].best), tmp_path / "call")
    script = """import torch, sparsify
x, shift, best = torch.load("call")
scores = torch.export.load("model.pt2").module()(x, 2.0, shift=shift)["scores"]
torch.testing.assert_close(scores.best, best, atol=1e-3, rtol=1e-3)
assert scores.every[1] is None"""
    env = {**os.environ, "PYTHONPATH": str(Path(sparsify.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)


@pytest.mark.parametrize(
    "name",
    [
        "nested_outputs",
        "mutates_input",
        "optional_arguments",
        "hooks_change_values",
        "view_after_conv",
    ],
)
@torch.no_grad()
def test_cases(name, exported, device):
    model, args, kwargs = CASES[name]()
    args, kwargs = on(device, (args, kwargs))
    fast = forced(model.to(device), args, example_kwargs=kwargs)
    program = exported(fast, args, example_kwargs=kwargs)
    assert "sparsify.run" in program.code
    more = (
        (torch.cat([args[0], args[0][:1]]),),
        {k: torch.cat([v, v[:1]]) if k == "skip" else v for k, v in kwargs.items()},
    )
    for call in ((args, kwargs), more):
        ours, theirs = cloned(call), cloned(call)
        assert_same(
            (program(*ours[0], **ours[1]), ours), (model(*theirs[0], **theirs[1]), theirs), 1e-3
        )


def test_sequences_a_broadcast_residual_and_a_narrow_dtype(exported, device):
    def forward(self, x):
        tokens = self.conv(self.first(x)).transpose(1, 2)
        return F.relu(self.linear(tokens) + self.position)

    layers = {name: conv(8, 8, cls=nn.Conv1d) for name in ("first", "conv")}
    model = module_of(forward, **layers, linear=thin(nn.Linear(8, 4)))
    model.register_buffer("position", torch.randn(1, 6, 4))
    x = torch.randn(5, 8, 6, device=device)
    program = exported(forced(model.to(device), x[:1], dtype=torch.bfloat16))
    assert_same([program(x), program(x[:1])], [model(x), model(x[:1])], 8e-2)


def test_a_model_compiled_under_autocast_keeps_it(exported):
    model, x = nn.Sequential(block(), nn.Flatten(), nn.Softmax(1)), image()
    with torch.autocast("cpu", torch.bfloat16):
        fast, expected = forced(model, x), model(x)
    assert_same(exported(fast)(x), expected, 8e-2)


def test_each_batch_runs_its_own_plan_and_the_eager_path_no_op(exported, monkeypatch):
    fast = forced(block(), image(), batch_sizes=[1, 16])
    program, used, run = exported(fast), [], FusedLayer._run

    def watched(self, route, x, residual, *rest):
        assert self._kernel_may_run(route, x, residual)
        used.append((route.plan.kernel.name, route.plan.layer.input_size[0]))
        return run(self, route, x, residual, *rest)

    monkeypatch.setattr(FusedLayer, "_run", watched)
    for batch in (1, 16, 100):
        program(torch.randn(batch, 32, 10, 8))
    assert used == [("csr", 1), ("csr", 16), ("csr", 16)]
    monkeypatch.setattr(op, "run_packed", None)
    assert fast(image()).shape == image().shape


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_are_packed_once_and_never_stale(exported, packings, monkeypatch, device, mode):
    layer, x = conv().to(device), image().to(device)
    fast = forced(nn.Sequential(layer), x)
    with mode():
        program = exported(fast)
        (holder,) = (m for m in program.modules() if "weights_0" in m._buffers)
        changes = [
            lambda: None,
            lambda: holder.weights_0.mul_(2),
            lambda: holder.weights_0.data[35].fill_(1),
            lambda: holder.weights_0.data[-32:].neg_(),
            lambda: program.load_state_dict(
                {k: v.flip(0) for k, v in program.state_dict().items()}
            ),
            lambda: setattr(holder, "weights_0", holder.weights_0.roll(1)),
        ]
        for change in changes:
            change()
            packings.clear()
            weight, bias = holder.weights_0.clone().split([32 * 32 * 9, 32])
            weight = weight.view(32, 3, 3, 32).permute(0, 3, 1, 2).contiguous()
            assert_same(program(x), F.conv2d(x, weight, bias, padding=1))
            with monkeypatch.context() as patch:
                patch.setattr(torch, "equal", None)  # nor are they read on each call
                program(x)
            assert packings == ["csr"]
    assert_same(fast(x), layer(x))


def step_of_a_fused_optimiser(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_foreach_and_fused_kernels_do_not_write_unseen(exported, packings, device, mode):
    x = torch.randn(2, 16, device=device)
    fast = forced(nn.Sequential(thin(nn.Linear(16, 8))).to(device), x)
    with mode():
        program, aliases = exported(fast), []
        (weights,) = program.buffers()
        changes = [
            lambda: None,
            lambda: torch._foreach_mul_([weights], 2),
            lambda: torch._foreach_add_([weights[-8:]], 1),
            lambda: (aliases.append(weights.data), torch._foreach_neg_(aliases)),
            lambda: torch._foreach_neg_(aliases),
            lambda: step_of_a_fused_optimiser(aliases[0]),
            lambda: (aliases.clear(), weights.mul_(2)),
            lambda: step_of_a_fused_optimiser(weights),
            lambda: step_of_a_fused_optimiser(weights),
        ]
        for change in changes:
            change()
            packings.clear()
            weight, bias = weights.clone().split([8 * 16, 8])
            for _ in range(3):
                assert_same(program(x), F.linear(x, weight.view(8, 16), bias))
            assert len(packings) == 1


@torch.no_grad()
def test_a_whole_network_is_one_op_that_plays_a_tape_or_a_graph(exported, device):
    model = nn.Sequential(block(), nn.MaxPool2d(2), block(), nn.Flatten()).to(device)
    program, x = exported(forced(model, image().to(device))), image().to(device)
    assert len(op_calls(program, x)) == 1
    program(x), program(x)
    with mock.patch.object(FusedLayer, "forward", side_effect=AssertionError):
        assert_same(program(x), model(x))


def around_python(self, x):
    y = self.first(x)
    batch, halves = y.shape[0], y.chunk(2, 1)
    z = self.second(self.hooked(y.tanh()))
    return (z + torch.cat(halves[::-1], 1)).view(batch, -1)


def writes_across_a_check(self, x):
    y = self.first(x)
    assert y.shape[2] > 1
    y += self.second(y)
    return y, y[:, :4], x[:, :1]


def writes_through_a_view_across_a_check(self, x):
    y = self.first(x)
    corner = y[:, :4]
    assert y.shape[2] > 1
    corner += self.second(x)[:, :4]
    return y


@pytest.mark.parametrize(
    "forward", [around_python, writes_across_a_check, writes_through_a_view_across_a_check]
)
@torch.no_grad()
def test_sizes_views_and_writes_cross_between_ops(forward, exported, device):
    model = module_of(forward, first=block(), second=block(), hooked=nn.Identity()).to(device)
    model.hooked.register_forward_hook(lambda _, args, out: out * 2)
    program, x = exported(forced(model, image().to(device))), torch.randn(5, 32, 10, 8).to(device)
    assert "sparsify.run" in program.code
    assert_same(*(map_tensors(side(x), torch.Tensor.contiguous) for side in (program, model)))


def test_a_runs_hints_give_way_and_bad_descriptions_are_refused(exported):
    model, x = block(), image()
    ((_, (_, buffers, text)),) = op_calls(exported(forced(model, x)), x)

    def run(change):
        change(document := copy.deepcopy(read_description(text)))
        return op.run([x], buffers, write_description(document))[0]

    with pytest.warns(sparsify.SparsifyWarning, match="give way.*of_the_future"):
        out = run(lambda d: d["nodes"][-3]["plans"][0].update(kernel="of_the_future"))
    assert_same(out, model(x))
    for change, message in [
        (lambda d: d.update(version=99), "upgrade sparsify"),
        (lambda d: d["tensors"][0].update(place=[0, 2**20]), "outside its buffer"),
        (lambda d: d["nodes"][-2].update(name="builtins.eval"), "allow-list"),
        (lambda d: d["nodes"][-3]["geometry"].update(padding=[9000] * 4), "past the format's"),
    ]:
        with pytest.raises(sparsify.SparsifyError, match=message):
            run(change)
    with pytest.raises(sparsify.SparsifyError, match="damaged"):
        op.run([x], buffers, text[:-8])


# As version 1 was released. It must keep running, so never edit it.
DESCRIPTION = {
    **{"version": 1, "name": "a", "form": "conv2d", "fused_operations": ["relu"]},
    "geometry": {
        **{"in_channels": 32, "out_channels": 32, "kernel_size": [3, 3], "stride": [1, 1]},
        **{"padding": [1, 1, 1, 1], "dilation": [1, 1], "groups": 1},
    },
    **{"activation": ["relu", 0.0, 0.0], "has_residual": False},
    "plans": [{"size": [2, 10, 8], "kernel": "dense", "config": {}}],
}


def described(x, weight, order=(0, 1, 2, 3), alignment=0, **changes):
    text = json.dumps({**DESCRIPTION, **changes})
    return torch.ops.sparsify.layer(x, None, weight, None, None, text, order, alignment)


def test_a_description_of_version_1_runs_with_the_strides_it_is_asked_for():
    x, weight = image(), conv().weight.detach()
    for order, alignment, strides in [
        ((0, 2, 3, 1), 0, (2560, 1, 256, 32)),
        ((1, 0, 2, 3), 16, (80, 176, 8, 1)),
    ]:
        out = described(x, weight, order, alignment)
        assert out.stride() == strides
        assert_same(out.contiguous(), F.conv2d(x, weight, padding=1).relu())


def test_a_result_that_tracks_gradients_may_be_written_to():
    x, weight = torch.randn(2, 32, requires_grad=True), torch.randn(32, 32, 1, 1)
    geometry = {**DESCRIPTION["geometry"], "kernel_size": [1, 1], "padding": [0] * 4}
    out = described(x, weight, (), form="linear", geometry=geometry).mul_(2)
    expected = 2 * F.linear(x, weight.flatten(1)).relu()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, expected)))


def test_writes_through_numpy_are_noticed():
    x, weight = image(), conv().weight.detach()
    array = weight.numpy()
    for tensor in (weight, torch.from_numpy(array)):
        described(x, tensor)
        array[7, 1] += 1
        assert_same(described(x, tensor), F.conv2d(x, weight, padding=1).relu())


def test_hints_give_way_and_bad_descriptions_are_refused():
    x, weight = image(), conv().weight.detach()
    plans = [{"size": [2, 10, 8], "kernel": "of_the_future", "config": {}}]
    with pytest.warns(sparsify.SparsifyWarning, match="gives way to dense.*of_the_future"):
        assert_same(described(x, weight, plans=plans), F.conv2d(x, weight, padding=1).relu())
    for changes, message in [
        ({"version": layer_ops.DESCRIPTION_VERSION + 1}, "upgrade sparsify"),
        ({"geometry": {**DESCRIPTION["geometry"], "out_channels": 64}}, "do not fit"),
        ({"geometry": {**DESCRIPTION["geometry"], "padding": [9000] * 4}}, "past the format's"),
    ]:
        with pytest.raises(sparsify.SparsifyError, match=message):
            described(x, weight, **changes)


def checks_its_batch(self, x):
    if x.shape[0] < 2 or len(x) > 5:
        raise ValueError("between 2 and 5")
    return self.body(x)


def test_the_models_own_shape_checks_stay_in_the_program(exported):
    model = module_of(checks_its_batch, body=block())
    program, x = exported(forced(model, image())), torch.randn(6, 32, 10, 8)
    assert_same(program(x[:5]), model(x[:5]))
    for batch in (1, 6):
        with pytest.raises((RuntimeError, AssertionError)):
            program(x[:batch])


@pytest.mark.parametrize("own", [1, 2])
def test_a_branch_on_a_batch_of_one_is_never_taken_wrongly(exported, own):
    model = module_of(lambda self, x: self.body(x if x.shape[0] == 1 else -x), body=block())
    x = image()
    with pytest.warns(sparsify.SparsifyWarning, match="example's batch|refuses batch 1"):
        program = exported(forced(model, x[:own]), x[:own])
    assert_same(program(x[:own]), model(x[:own]))
    with pytest.raises((RuntimeError, AssertionError)):
        program(x[: 3 - own])


def test_where_the_source_is_only_faster_the_graph_is_exported(exported):
    model, x = block(), image()
    fast = forced(model, x)
    fast._root.prefers_source = {(2,): True}
    assert_same(exported(fast)(x), model(x))


def hooks_itself_once(self, x):
    if not getattr(self, "is_hooked", False):
        self.body.register_forward_hook(lambda module, args, result: result * 2)
        self.is_hooked = True
    return self.body(x)


def test_a_model_that_sets_itself_up_exports_before_its_first_call(exported):
    model, x = module_of(hooks_itself_once, body=block()), image()
    assert_same(exported(forced(model, x))(x), 2 * model.body(x))


def keeps_its_first_mean(self, x):
    vars(self).setdefault("mean", x.mean())
    return self.body(x - self.mean)


def hooks_itself_each_time(self, x):
    self.body.register_forward_hook(lambda module, args, result: None)
    return self.body(x)


def changes_from_its_third_call(self, x):
    scale = 2 if getattr(self, "has_run_twice", False) else 1
    self.has_run_twice, self.has_run = hasattr(self, "has_run"), True
    return self.body(x) * scale


@pytest.mark.parametrize(
    "forward", [keeps_its_first_mean, hooks_itself_each_time, changes_from_its_third_call]
)
def test_state_that_only_looks_like_setting_up_is_refused(forward, tmp_path):
    fast = sparsify.compile(module_of(forward, body=block()), image())
    with pytest.raises(sparsify.SparsifyError, match="keeps state"):
        export(fast, tmp_path / "model.pt2")


def test_what_cannot_be_exported_says_why_and_leaves_the_old_file(tmp_path):
    path, x = tmp_path / "model.pt2", image()
    path.write_bytes(b"old")
    plain = forced(module_of(lambda self, x, y: self.body(x) + y, body=block()), (x, -x))
    failed = forced(block(), x)
    failed._root.report.model_times[0] = replace(
        failed._root.report.model_times[0], compiled_microseconds=None
    )
    for fast, example, message in [
        (forced(CASES["stateful_buffer"]()[0], x), x, "RunningMean.*keeps state"),
        (forced(CASES["data_dependent_branch"]()[0], x + 1), x + 1, "branches on a tensor's value"),
        (plain, (x, x), "one tensor twice"),
        (plain, (x, 2), "does not cover this call"),
        (failed, None, "failed its check"),
        (block(), None, "compile the model first"),
    ]:
        with pytest.raises(sparsify.SparsifyError, match=message):
            export(fast, path, example)
    assert path.read_bytes() == b"old"
    with pytest.raises(sparsify.SparsifyError, match="cannot write"):
        export(plain, tmp_path / "missing" / "model.pt2")


@pytest.mark.filterwarnings("ignore::sparsify.SparsifyWarning")
def test_a_file_of_version_1_exports(exported):
    fast = sparsify.load(Path(__file__).with_name("fixtures") / "version_1.sparsify")
    x = torch.randn(3, 3, 6, 8)
    assert_same(exported(fast)(x), fast(x))
