"""The command line reads checkpoints as people save them."""

import argparse
import json
import pathlib
import random
from collections import OrderedDict, deque

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao.pruning import FakeSparsity
from torch.nn.utils import parametrize

import sparsify
from sparsify import SparsifyError
from sparsify.cli.checkpoints import load_checkpoint
from tests.cases import Net, block, image


def network(classes=4):
    return nn.Sequential(block(), nn.Conv2d(32, classes, 1)).eval()


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def halved(state):
    return {key: value / 2 for key, value in state.items()}


def masked(state):
    weight = state.pop("0.0.weight")
    return {"0.0.weight_orig": weight + (weight == 0), "0.0.weight_mask": weight != 0, **state}


def parametrized(state):
    model = network()
    model.load_state_dict(state)
    layer, mask = model[0][0], state["0.0.weight"] != 0
    layer.weight.data += ~mask
    parametrize.register_parametrization(layer, "weight", FakeSparsity(mask))
    return {**model.state_dict(), "0.0.parametrizations.weight.0.mask": mask}


def training_run(state):
    optimizer = torch.optim.Adam(network().parameters())
    extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.7), "loss": np.ones(3)}
    extras |= {"folder": pathlib.Path("runs"), "rng": (np.random.get_state(), random.getstate())}
    extras |= {
        "criterion": nn.CrossEntropyLoss(torch.ones(4)),
        "seen": {1, 2},
        "names": deque("ab"),
    }
    return {"epoch": 3, "model": state, "optimizer": optimizer.state_dict(), **extras}


FORMS = {
    "plain": lambda state: state,
    "state_dict": lambda state: {"state_dict": state, "step": torch.tensor(1)},
    "training run": training_run,
    "own name": lambda state: {"run": {"generator": state}},
    "tuple": lambda state: (state, 12),
    "parallel": lambda state: prefixed("module.", state),
    "compiled and parallel": lambda state: {"model": prefixed("_orig_mod.module.", state)},
    "compiled inside": lambda s: {k.replace(".", "._orig_mod.", 1): v for k, v in s.items()},
    "lightning": lambda s: {"state_dict": {**prefixed("model.", s), "loss.weight": torch.ones(4)}},
    "with an average": lambda state: {"model_ema": halved(state), "model": state},
    "with a fuller average": lambda s: {"ema": halved(s), "model": FORMS["old norms"](s)},
    "parameters": lambda s: {k: nn.Parameter(v, requires_grad=False) for k, v in s.items()},
    "masked": masked,
    "masked and parallel": lambda state: {"state_dict": prefixed("module.", masked(state))},
    "parametrized": parametrized,
    "sparse tensors": lambda s: {k: v.to_sparse() if v.dim() > 1 else v for k, v in s.items()},
    "double": lambda state: {key: value.double() for key, value in state.items()},
    "old norms": lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
    "profiled": lambda state: {**state, "total_ops": torch.ones(1), "1.total_ops": torch.ones(1)},
}
WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "protocol 4": lambda state, path: torch.save(training_run(state), path, pickle_protocol=4),
    "npz": lambda state, path: np.savez(path, **{k: v.numpy() for k, v in state.items()}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my weights.npz"  # whatever it holds


def assert_loads(path, source, model=None, entry=None):
    model, x = network() if model is None else model, image()
    load_checkpoint(model, path, entry)
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize("form", FORMS)
def test_form(form, path):
    source = network()
    torch.save(FORMS[form](dict(source.state_dict())), path)
    assert_loads(path, source)


@pytest.mark.parametrize("writer", WRITERS)
def test_format(writer, path):
    source = sparsify.prune(network(), 0.9)
    WRITERS[writer](dict(source.state_dict()), path)
    assert_loads(path, source)


@pytest.mark.parametrize("has_masks", [False, True])
def test_a_factory_may_prune_the_model_itself(has_masks, path):
    source = sparsify.prune(network(), 0.8) if has_masks else network()
    torch.save(source.state_dict(), path)
    assert_loads(path, source, sparsify.prune(network(), 0.95))


def test_a_child_may_be_called_module(path):
    source, model = (nn.Sequential(OrderedDict(module=network())) for _ in range(2))
    torch.save(prefixed("module.", source.state_dict()), path)
    assert_loads(path, source, model)
    assert_loads(path, source)


def test_tied_weights_need_one_name(path):
    def tied():
        model = Net(first=nn.Linear(4, 4, bias=False), second=nn.Linear(4, 4, bias=False))
        model.second.weight = model.first.weight
        return model

    source, model = tied(), tied()
    safetensors.torch.save_model(source, path)
    load_checkpoint(model, path, None)
    assert torch.equal(model.second.weight, source.first.weight)


def test_it_does_not_guess_between_models(path):
    student, teacher = network(), network()
    torch.save({"student": student.state_dict(), "teacher": teacher.state_dict()}, path)
    with pytest.raises(SparsifyError, match="student, teacher; pick one with --weights-key"):
        load_checkpoint(network(), path, None)
    with pytest.raises(SparsifyError, match="no weights under 'pupil'; try student, teacher"):
        load_checkpoint(network(), path, "pupil")
    assert_loads(path, teacher, entry="teacher")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("0.1.running_var"), "lacks: 0.1.running_var;"),
        (lambda state: state.update(extra=torch.ones(1)), "has the unknown: extra;"),
        (lambda state: state.update(network(9).state_dict()), "1.weight is 9x32x1x1, not 4x32x1x1"),
        (lambda state: state.update({"1.weight_orig": state.pop("1.weight")}), "1.weight_orig"),
        (lambda state: state.clear(), "holds no named tensors"),
    ],
)
def test_a_mismatch_names_its_keys(change, message, path):
    state = network().state_dict()
    change(state)
    torch.save(state, path)
    with pytest.raises(SparsifyError, match=message):
        load_checkpoint(network(), path, None)


def test_a_pickle_runs_no_code(path, tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    source = network()
    torch.save({"model": source.state_dict(), "callback": Touching()}, path)
    assert_loads(path, source)
    torch.save({"model": Touching()}, path)
    with pytest.raises(SparsifyError, match=r"holds no named tensors.*state_dict"):
        load_checkpoint(network(), path, None)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("others", [dict, lambda: {"ema": network().state_dict()}])
def test_a_whole_pickled_model_is_refused(others, path):
    torch.save({"model": network(), **others()}, path)
    with pytest.raises(SparsifyError, match=r"holds a pickled .*Sequential.*state_dict"):
        load_checkpoint(network(), path, None)


def test_an_average_never_stands_in_for_a_model_that_lacks_a_weight(path):
    state = network().state_dict()
    torch.save({"ema": dict(state), "model": {k: state[k] for k in list(state)[1:]}}, path)
    with pytest.raises(SparsifyError, match=r"lacks: 0\.0\.weight"):
        load_checkpoint(network(), path, None)


@pytest.mark.parametrize("given", ["model.bin.index.json", "model-00002-of-00002.bin", ""])
@pytest.mark.parametrize("write", [torch.save, safetensors.torch.save_file])
def test_shards_are_read_through_their_index(given, write, tmp_path):
    source = network()
    state = source.state_dict()
    shards = {key: f"model-0000{1 + int(key[0])}-of-00002.bin" for key in state}
    for name in set(shards.values()):
        write({key: state[key] for key in state if shards[key] == name}, tmp_path / name)
    index = tmp_path / "model.bin.index.json"
    index.write_text(json.dumps({"meta": {}, "weight_map": shards}), "utf-8-sig")
    assert_loads(tmp_path / given, source)
    (tmp_path / "model-00001-of-00002.bin").unlink()
    with pytest.raises(SparsifyError, match="lists model-00001-of-00002"):
        load_checkpoint(network(), tmp_path / given, None)


@pytest.mark.parametrize("write", [torch.save, *WRITERS.values()])
def test_a_truncated_file_says_so(write, path):
    write(dict(network().state_dict()), path)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(SparsifyError, match="damaged or truncated"):
        load_checkpoint(network(), path, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "of no known format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_failed_download_says_so(content, message, path):
    path.write_bytes(content)
    with pytest.raises(SparsifyError, match=message):
        load_checkpoint(network(), path, None)
