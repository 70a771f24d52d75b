"""Fused groups in exported programs."""

import contextlib
import copy
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import SqueezeExcitation

import sparsify
from sparsify.calibration import measuring
from sparsify.exporting import op
from sparsify.exporting import program as exporting
from sparsify.exporting.released import group_description, group_op
from sparsify.exporting.released.group_op import group
from sparsify.ir.regions import Constants
from sparsify.kernels import KERNEL_NAMES
from sparsify.kernels.contract import Plan
from sparsify.runtime.groups import Group
from sparsify.runtime.layers import FusedLayer
from tests.fusing import as_on_a_gpu, compile_fused, groups
from tests.helpers import assert_same, module_of
from tests.kernels.harness import GPU_OR_INTERPRETER, HAS_GPU
from tests.test_export import op_calls

pytestmark = [
    pytest.mark.usefixtures("strict_fp32"),
    pytest.mark.filterwarnings("ignore:The given buffer is not writable"),
    pytest.mark.filterwarnings("error::sparsify.SparsifyWarning"),
]


@pytest.fixture
def gpu_or_pretence():
    with as_on_a_gpu():
        yield


@pytest.fixture
def exported(tmp_path, gpu_or_pretence):
    def run(fast, *example):
        # export's own comparisons take a dozen calls, which is too slow in the interpreter.
        skipped = dict.fromkeys(["expected_outcome", "difference"], lambda *args: None)
        with contextlib.nullcontext() if HAS_GPU else mock.patch.multiple(exporting, **skipped):
            sparsify.export(fast, tmp_path / "model.pt2", *example)
        return torch.export.load(tmp_path / "model.pt2").module()

    return run


@contextlib.contextmanager
def fused_only():
    with mock.patch.object(group_op, "_unfused", side_effect=AssertionError("ran apart")):
        yield


def conv(channels=8, filters=8, size=1, **options):
    return nn.Conv2d(channels, filters, size, padding=size // 2, **options)


def images(batch=2, channels=8, dtype=torch.float32):
    return torch.randn(batch, channels, 4, 4).to(GPU_OR_INTERPRETER, dtype)


def frozen(forward, like, **parts):
    return module_of(forward, **parts).requires_grad_(False).to(like)


def finishes(m, x):
    y = (0.5 * m.a(x) + m.vector * x).relu()
    return F.avg_pool2d(y, 2), y, m.fc(x[:, :, 0, 0]).relu().clamp(max=0.5)


def stacks(m, x):
    y = (m.body(m.head(x).relu()) + m.shortcut(x)).relu()
    return y, m.tail(y)


def excites(m, x):
    return m.fc((m.b(m.se(m.a(x))) + x).mean((2, 3)))


MODELS = {
    "finishes": lambda: (
        finishes,
        {"a": conv(), "fc": nn.Linear(8, 5), "vector": nn.Parameter(torch.randn(8, 1, 1))},
        [("ConvEpilogue", "a"), ("ConvEpilogue", "fc")],
    ),
    "stacks": lambda: (
        stacks,
        {"head": conv(), "body": conv(), "shortcut": conv(bias=False), "tail": conv()},
        [("ConvChain", "head", "body", "shortcut", "tail")],
    ),
    "excites": lambda: (
        excites,
        {"a": conv(size=3, groups=8), "se": SqueezeExcitation(8, 3), "b": conv()}
        | {"fc": nn.Linear(8, 5)},
        [("SqueezeExcite", "a", "se.fc1", "se.fc2", "b"), ("GlobalPool", "fc")],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_groups_run_fused_at_any_batch_and_pass_opcheck(exported, name):
    forward, parts, wanted = MODELS[name]()
    dtype, tolerance = (torch.float16, 2e-2) if name == "stacks" else (torch.float32, 2e-4)
    x = images(3, dtype=dtype)
    model = frozen(forward, x, **parts)
    fast = compile_fused(model, x[:1], cuda_graphs=False)
    assert sorted(groups(fast)) == sorted(wanted)
    program = exported(fast)
    ((_, arguments),) = op_calls(program, x[:1])
    with no_layer_alone():
        assert_same(program(x), model(x), tolerance)
        torch.library.opcheck(op.run, arguments, test_utils="test_faketensor")
    assert_same(program(x[:0]), model(x[:0]))
    gradients = []
    for run in (program, model):
        results = run(given := x.clone().requires_grad_())
        total = sum(result.float().square().sum() for result in results)
        gradients.append(torch.autograd.grad(total, given)[0].contiguous())
    assert_same(*gradients, 5 * tolerance)


def no_layer_alone():
    return mock.patch.object(FusedLayer, "forward", side_effect=AssertionError("ran unfused"))


def test_under_autocast_the_stem_reads_its_input_as_it_is(exported):
    x = images(3, 3)
    model = frozen(
        lambda m, x: torch.maximum(m.a(x), m.vector),
        x,
        a=conv(3, 8),
        vector=nn.Parameter(torch.randn(8, 1, 1)),
    )
    with torch.autocast(x.device.type, torch.float16):
        fast, expected = compile_fused(model, x[:1], cuda_graphs=False), model(x)
    assert groups(fast) == [("ConvEpilogue", "a")]
    program = exported(fast)
    with no_layer_alone():
        assert_same(program(x), expected, 1e-2)


def test_each_batch_runs_its_own_groups(exported):
    x = images(16)
    model = frozen(lambda m, x: m.fc(x.mean((2, 3))), x, fc=nn.Linear(8, 5))
    fast = compile_fused(model, x[:1], batch_sizes=[1, 2, 16], cuda_graphs=False)
    assert groups(fast) == [("GlobalPool", "fc"), ("GlobalPool", "fc"), ("GlobalPool",)]
    program = exported(fast)
    with mock.patch.object(Group, "forward", autospec=True, side_effect=Group.forward) as spy:
        for batch in (1, 3, 16):
            assert_same(program(x[:batch]), model(x[:batch]))
    used = [call.args[0].plan.region for call in spy.call_args_list]
    assert [(r.inputs[0].shape[0], len(r.layers)) for r in used] == [(1, 1), (2, 1), (16, 0)]


def test_a_group_that_fits_only_one_batch_runs_as_its_nodes_at_others(exported):
    x = images(3)
    model = frozen(
        lambda m, x: (m.a(x).relu() * m.vector + x[:1]).tanh(),
        x,
        a=conv(),
        vector=nn.Parameter(torch.randn(8, 1, 1)),
    )
    fast = compile_fused(model, x[:1], cuda_graphs=False)
    assert len(fast._root.programs[1, 128].fused[0].plan.region.inputs) == 2
    assert_same(exported(fast)(x), model(x))


# As version 1 was released. It must keep running, so never edit it.
IDENTITY, INPUTS = ["identity", 0.0, 0.0], [[[2, 8, 4, 4], "fp32", "NCHW"]]
LAYER = {
    **{"name": "a", "form": "conv2d", "fused_operations": ["relu"], "dtype": "fp32"},
    "geometry": {
        **{"in_channels": 8, "out_channels": 8, "kernel_size": [3, 3], "stride": [1, 1]},
        **{"padding": [1, 1, 1, 1], "dilation": [1, 1], "groups": 1},
    },
    **{"activation": ["relu", 0.0, 0.0], "has_residual": False, "has_bias": True},
    "plans": [{"size": [2, 4, 4], "kernel": "dense", "config": {}}],
}
POOL = {"kernel_size": [2, 2], "stride": [2, 2], "padding": [0, 0], "dilation": [1, 1]}
DESCRIPTION = {
    **{"version": 1, "kind": "finished", "takes_rows": False, "gives_rows": False},
    **{"inputs": INPUTS, "layers": {"layer": LAYER}},
    "epilogue": {
        **{"dtype": "fp32", "steps": [["scale", IDENTITY]], "keeps_unpooled": True},
        "pool": {**POOL, "ceil_mode": False, "is_average": False},
    },
    "plans": [{"size": [2, 128], "kernel": None}],
}


def constants():
    shapes = (8, 8, 3, 3), (8,), (1, 8)
    return [torch.randn(shape).to(GPU_OR_INTERPRETER) for shape in shapes]


def meaning(x, weight, bias, vectors):
    y = F.conv2d(x, weight.clone(), bias.clone(), padding=1).relu() * vectors[0, :, None, None]
    return [z.contiguous(memory_format=torch.channels_last) for z in (y, F.max_pool2d(y, 2))]


def hinted(kernel, config):
    plan = {"size": [2, 128], "inputs": INPUTS, "kernel": kernel, "config": config}
    return json.dumps({**DESCRIPTION, "plans": [plan]})


def with_an_offered_kernel(held, allow_tf32=False):
    """The last that takes this region, whatever it is called."""
    outline = group_description.read_description(json.dumps(DESCRIPTION)).region
    target = type(outline.target).of(held[0].device)
    layer = replace(outline.layer, input_size=(2, 4, 4), target=target, allow_tf32=allow_tf32)
    kernel, config = measuring.choices_for(
        replace(outline, target=target, layer=layer),
        Constants([held[:2]], held[2]),
        KERNEL_NAMES,
        measuring.Outcome([], {}),
    )[-1]
    return hinted(kernel.name, config.to_dict())


def test_a_description_of_version_1_runs_and_passes_opcheck():
    x, held = images().requires_grad_(), [tensor.requires_grad_() for tensor in constants()]
    ours, theirs = group([x], held, json.dumps(DESCRIPTION)), meaning(x, *held)
    assert_same(ours, theirs)
    gradients = [torch.autograd.grad(out[1].square().sum(), [x, *held]) for out in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    torch.library.opcheck(group, ([x], constants(), json.dumps(DESCRIPTION)))


def test_results_that_track_gradients_may_be_written_to():
    x = images().requires_grad_()
    text = json.dumps({**DESCRIPTION, "kind": "averaged", "layers": {}, "gives_rows": True})
    (means,) = group([x], [], text)
    (gradient,) = torch.autograd.grad(means.mul_(16).square().sum() / 2, x, create_graph=True)
    torch.testing.assert_close(gradient, x.sum((2, 3), keepdim=True).expand_as(x))
    torch.testing.assert_close(torch.autograd.grad(gradient.sum(), x)[0], torch.full_like(x, 16))


def test_a_program_of_version_2_runs_where_its_fused_kernels_cannot():
    path = Path(__file__).with_name("fixtures") / "program_2.pt2"
    call = safetensors.torch.load_file(path.with_suffix(".safetensors"))
    with pytest.warns(sparsify.SparsifyWarning, match="give way.*need a CUDA GPU"):
        assert_same(torch.export.load(path).module()(call["input"]), call["output"])


def test_a_program_of_version_1_runs_where_its_fused_kernels_cannot():
    path = Path(__file__).with_name("fixtures") / "program_1.pt2"
    call = safetensors.torch.load_file(path.with_suffix(".safetensors"))
    program = torch.export.load(path).module()
    assert all(f"sparsify.{op}" in program.code for op in ("layer", "max_pool", "group"))
    with pytest.warns(sparsify.SparsifyWarning, match="gives way to its layers.*need a CUDA GPU"):
        assert_same(program(call["input"]), call["output"])


@pytest.mark.usefixtures("gpu_or_pretence")
def test_a_group_is_packed_once_and_never_stale():
    x, held = images(1), constants()
    text = with_an_offered_kernel(held)
    changes = [
        lambda: None,
        lambda: held[0].data[3, 5].fill_(1),
        lambda: held[1].neg_(),
        lambda: held.__setitem__(2, held[2].roll(1, 1)),
    ]
    for change in changes:
        change()
        with (
            fused_only(),
            mock.patch.object(group_op, "pack_group", wraps=group_op.pack_group) as p,
        ):
            for _ in range(2):
                assert_same(group([x], held, text), meaning(x, *held))
        assert p.call_count == 1


@pytest.mark.usefixtures("gpu_or_pretence")
def test_a_kernel_packed_for_tf32_gives_way_once_that_is_forbidden(monkeypatch):
    def as_if_tf32(kernel, config, region, constants):  # the interpreter cannot round to it
        layer = replace(region.layer, allow_tf32=True)
        return Plan(
            kernel, config, replace(region, layer=layer), kernel.pack(region, config, constants)
        )

    x, held = images(1), constants()
    with monkeypatch.context() as patch, fused_only():
        patch.setattr(torch.backends.cudnn, "allow_tf32", True)
        if not HAS_GPU:
            patch.setattr(Plan, "of", as_if_tf32)
        group([x], held, text := with_an_offered_kernel(held, allow_tf32=HAS_GPU))
    with mock.patch.object(group_op, "_unfused", wraps=group_op._unfused) as apart:
        assert_same(group([x], held, text), meaning(x, *held))
    assert apart.called


@pytest.mark.usefixtures("gpu_or_pretence")
def test_hints_give_way_and_bad_calls_and_descriptions_are_refused():
    x, held = images(), constants()
    with pytest.warns(sparsify.SparsifyWarning, match="gives way to its layers.*of_the_future"):
        assert_same(group([x], held, hinted("of_the_future", {})), meaning(x, *held))
    group([x], held, hinted("of_the_future", {}))  # and warns only once
    for inputs, given, message in [
        ([x[:, :4]], held, "takes shapes like"),
        ([x, x], held, "takes shapes like"),
        ([x], held[:2], "takes 3 constants"),
        ([x], [], "takes 3 constants"),
        ([x], [*held[:2], held[2][:, :4]], "1 vectors of 8 channels"),
        ([x], [held[0][:4], *held[1:]], "do not fit"),
    ]:
        with pytest.raises((RuntimeError, sparsify.SparsifyError), match=message):
            group(inputs, given, json.dumps(DESCRIPTION))
    for path, value, message in [
        (["version"], group_description.VERSION + 1, "upgrade sparsify"),
        (["kind"], "unheard_of", "unknown kind"),
        (["kind"], "stacked", "a layer that its kind cannot"),
        (["gives_rows"], True, "do not fit its kind"),
        (["layers", "layer", "has_residual"], True, "do not fit its kind"),
        (["layers", "layer", "geometry", "padding"], [9000] * 4, "past the format's limits"),
        (["epilogue", "steps"], [["exec", IDENTITY]], "unknown step"),
        (["epilogue", "steps"], [["scale", IDENTITY]] * 99, "past the format's limits"),
        (["epilogue", "pool", "stride"], [0, 1], "impossible pool"),
        (["plans", 0, "inputs", 0, 0], [1, 8, 2**14, 2**14], "past the format's limits"),
        (["plans", 0, "inputs", 0, 0], [2, 9, 4, 4], "does not fit its group"),
        (["plans"], DESCRIPTION["plans"] * 999, "past the format's limits"),
    ]:
        entry = place = copy.deepcopy(json.loads(hinted("of_the_future", {})))
        for key in path[:-1]:
            place = place[key]
        place[path[-1]] = value
        with pytest.raises(sparsify.SparsifyError, match=message):
            group([x], held, json.dumps(entry))


@pytest.mark.usefixtures("gpu_or_pretence")
def test_a_fresh_process_runs_the_groups_or_says_why_not(tmp_path):
    x = images(3)
    model = frozen(lambda m, x: (m.a(x).relu() * 3).tanh(), x, a=conv())
    sparsify.export(compile_fused(model, x[:1], cuda_graphs=False), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "call")
    script = """import warnings, torch, sparsify
from torch.export.passes import move_to_device_pass
torch.backends.cudnn.allow_tf32 = False
x, expected = torch.load("call")
for device in {x.device.type, "cpu"}:
    program = move_to_device_pass(torch.export.load("model.pt2"), device).module()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(program(x.to(device)), expected.to(device), atol=1e-4, rtol=1e-4)
    said = [str(w.message) for w in caught if "give way" in str(w.message)]
    assert len(said) == (device == "cpu"), said"""
    env = {**os.environ, "PYTHONPATH": str(Path(sparsify.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
