"""Copies, pickles, folders and moves keep a compiled model's results and its report."""

import collections
import copy
import dataclasses
import importlib
import io
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import fx, nn

import sparsify
from sparsify.kernels import KERNELS
from sparsify.storage import copies
from tests.cases import CASES, Net, block, image
from tests.helpers import assert_same, compile_checked, compiled_layers, module_of, on

pytestmark = pytest.mark.usefixtures("strict_fp32")


def through_torch_save(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


WAYS = [copy.copy, copy.deepcopy, through_pickle, through_torch_save]


class Scaled(Net):
    def forward(self, x, gain=2):
        return self.body(x) * gain


def scaled(device="cpu"):
    model = Scaled(body=block()).eval().requires_grad_(False).to(device)
    return model, compile_checked(model, image().to(device), kernels=["csr"])


def kernels(fast):
    layers = [layer for part in fast._root.parts for _, layer in part.layers()]
    return [(p.kernel.name, p.config) for r in layers for p in r.plans.values()]


@pytest.mark.parametrize(
    "name",
    [
        "iadd_alias",
        "nested_outputs",
        "hooks_change_values",
        "data_dependent_branch",
        "stateful_buffer",
    ],
)
@torch.no_grad()
def test_copies_keep_results_kernels_and_report(name, device):
    model, args, _ = CASES[name]()
    args = on(device, args)
    fast = compile_checked(model.to(device), args, kernels=["csr"])
    fast(*args)  # the copies take over its state, and then keep their own
    twins = [way(fast) for way in WAYS]
    twins.append(copy.deepcopy(twins[-1]))
    expected = [fast(*args) for _ in range(3)]
    for twin in twins:
        assert_same([twin(*args) for _ in range(3)], expected, 0 if device.type == "cpu" else 2e-4)
        assert sparsify.report(twin) == sparsify.report(fast)
        assert kernels(twin) == kernels(fast) != []
        assert not set(twin.modules()) & set(fast.modules())


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_falls_back_to_its_source(way, device):
    model, fast = scaled(device)
    twin, x = way(fast), image().to(device)
    with pytest.warns(sparsify.SparsifyWarning, match="ran the source"):
        assert_same(twin(x, 3), model(x, 3))


@pytest.mark.parametrize("way", WAYS[1:])
def test_as_a_child_that_appears_twice(way):
    model, fast = scaled()
    parent, x = way(nn.Sequential(fast, nn.Tanh(), fast).eval()), image()
    assert parent[0] is parent[2] is not fast
    assert_same(parent(x), model(model(x).tanh()))
    assert sparsify.report(parent[0]) == sparsify.report(fast)


def test_a_source_that_cannot_be_pickled_is_left_behind_unless_it_is_needed():
    model, x = module_of(lambda self, x, gain: self.body(x) * gain, body=block()), image()
    twin = through_pickle(fast := sparsify.compile(model.requires_grad_(False), (x, 2)))
    assert_same(twin(x, 2), model(x, 2))
    with pytest.raises(sparsify.SparsifyError, match="needs the source model"):
        twin(x, 3)
    fast._root.source.module.lock = threading.Lock()
    assert_same(copy.deepcopy(fast)(x, 2), model(x, 2))

    odd = module_of(lambda self, x: self.body(x) if x.sum() > -1e9 else x, body=block())
    fast = sparsify.compile(odd.requires_grad_(False), x)
    assert_same(copy.deepcopy(fast)(x), odd(x))
    with pytest.raises(sparsify.SparsifyError, match="top level of a module"):
        pickle.dumps(fast)
    with pytest.raises(sparsify.SparsifyError, match="use the whole model"):
        copy.deepcopy(fast._root.nested[0])


def test_a_deep_copy_returns_the_very_same_local_classes():
    Pair, Box = collections.namedtuple("Pair", "a b"), dataclasses.make_dataclass("Box", ["x"])
    model = module_of(lambda self, x: Pair(self.body(x), Box(-x)), body=block())
    x = image()
    fast = sparsify.compile(model.requires_grad_(False), x)
    assert_same(copy.deepcopy(fast)(x), model(x))
    with pytest.raises(sparsify.SparsifyError, match="Box, which pickle could not find"):
        pickle.dumps(fast)


def double(module, args, out):
    return 2 * out


@pytest.mark.parametrize("way", WAYS)
def test_hooks_and_attributes_come_along(way):
    model, fast = scaled()
    fast.register_forward_hook(double)
    compiled_layers(fast)[0].register_forward_hook(double)
    fast.labels = ["cat"]
    twin, x = way(fast), image()
    assert_same(twin(x), 4 * model(x))
    assert twin.labels == ["cat"]


def test_a_weight_changed_since_compiling_is_not_mistaken_for_the_folded_one():
    odd = module_of(lambda self, x: self.body(x) if x.sum() > -1e9 else x, body=block())
    fast, x = sparsify.compile(odd.requires_grad_(False), image(), kernels=["csr"]), image()
    for model in (odd, fast._root.python_model):
        model.body[0].weight.mul_(2)
    with pytest.warns(sparsify.SparsifyWarning, match="body.0.weight has changed"):
        assert_same(copy.deepcopy(fast)(x), odd(x))


def imported(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder.parent)
    try:
        return importlib.import_module(folder.name)
    finally:
        for name in (folder.name, f"{folder.name}.module"):
            sys.modules.pop(name, None)


def test_a_folder_runs_elsewhere_and_its_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module('a"""\n\rraise SystemExit #', block())
    fast, x = compile_checked(model.eval(), image(), kernels=["csr"]), image()
    fast.to_folder(tmp_path / "it's", "Fast")
    (tmp_path / "it's").rename(tmp_path / "moved")
    torch.save((x, fast(x)), tmp_path / "call")
    script = """import moved, torch
x, y = torch.load("call")
torch.testing.assert_close(moved.Fast()(x), y)"""
    root = str(Path(sparsify.__file__).parents[1])
    subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": root},
        check=True,
    )


@torch.no_grad()
def test_a_folder_with_python_parts(tmp_path, monkeypatch):
    model, args, _ = CASES["data_dependent_branch"]()
    compile_checked(model, args).to_folder(tmp_path / "branching")
    twin = imported(tmp_path / "branching", monkeypatch).FxModule()
    assert_same([twin(args[0]), twin(-args[0])], [model(args[0]), model(-args[0])])


@pytest.mark.filterwarnings("ignore:Was not able to save")
def test_the_folder_of_a_parent_graph(tmp_path, monkeypatch):
    model, fast = scaled()
    graph, x = fx.Graph(), image()
    graph.output(graph.call_module("fast", (graph.placeholder("x"),)))
    parent = fx.GraphModule({"fast": fast}, graph)
    parent.to_folder(tmp_path / "parent")
    assert_same(imported(tmp_path / "parent", monkeypatch).FxModule()(x), model(x))
    with pytest.raises(sparsify.SparsifyError, match="into the source model"):
        parent.load_state_dict({name: 2 * t for name, t in parent.state_dict().items()})


def test_a_move_is_in_place_and_a_failed_one_loses_nothing(monkeypatch):
    model, fast = scaled()
    x, report, old = image(), sparsify.report(fast), compiled_layers(fast)[0]
    handles = [module.register_forward_hook(double) for module in (fast, old)]

    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(type(old), "adopt", out_of_memory)
        copies.move(fast, fast._root.device)
    assert compiled_layers(fast)[0] is old
    assert_same(fast(x), 4 * model(x))

    copies.move(fast, fast._root.device)
    assert compiled_layers(fast)[0] is not old and sparsify.report(fast) == report
    assert_same(fast(x), 4 * model(x))
    for handle in handles:
        handle.remove()
    assert_same(fast(x), model(x))


def test_a_model_that_comes_home_gets_its_kernels_back(monkeypatch):
    _, fast = scaled()
    report, chosen = sparsify.report(fast), kernels(fast)
    with monkeypatch.context() as patch, pytest.warns(sparsify.SparsifyWarning, match="give way"):
        patch.setattr("sparsify.kernels.KERNELS", [k for k in KERNELS if k.name != "csr"])
        copies.move(fast, fast._root.device)
    assert {name for name, _ in kernels(fast)} == {"dense"}
    fast = through_pickle(fast)
    copies.move(fast, fast._root.device)
    assert (sparsify.report(fast), kernels(fast)) == (report, chosen)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["iadd_alias", "data_dependent_branch"])
@pytest.mark.parametrize(("here", "there"), [("cuda", "cpu"), ("cpu", "cuda")])
@torch.no_grad()
def test_moving_between_cpu_and_gpu(name, here, there):
    model, (x,), _ = CASES[name]()
    fast = compile_checked(model.to(here), x.to(here), kernels=["csr"])
    report, parent = sparsify.report(fast), nn.Sequential(fast)
    with pytest.warns(sparsify.SparsifyWarning):
        mapped = through_torch_save(fast, map_location=there)
    with pytest.warns(sparsify.SparsifyWarning):
        parent.to(there)
    expected = model.to(there)(x.to(there))
    for moved in (fast, mapped):
        assert_same([moved(x.to(there)) for _ in range(3)], [expected.clone() for _ in range(3)])
    assert fast.to(here) is fast and sparsify.report(fast) == report
    assert_same(fast(x.to(here)), expected.to(here))
