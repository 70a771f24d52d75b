"""Files that sparsify did not write. Each has a right checksum, so the real checks are reached."""

import contextlib
import copy
import json
import os
import random
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import sparsify
from sparsify.runtime.layers import FusedLayer
from sparsify.storage import container, limits
from tests.cases import block, image
from tests.helpers import module_of

FIXTURES = Path(__file__).with_name("fixtures")
MUTANTS = int(os.environ.get("SPARSIFY_MUTANTS", "150"))
pytestmark = pytest.mark.filterwarnings("ignore::sparsify.SparsifyWarning")


@pytest.fixture
def file():
    return container.read(FIXTURES / f"version_{container.VERSION}.sparsify")


def write(path, document, tensors, text=None):
    """Unlike `container.write`, this writes anything."""
    text = text or json.dumps(document)
    metadata = {"sparsify": "1", "document": text, "sha256": container.digest(tensors, text)}
    path.write_bytes(safetensors.torch.save(tensors, metadata))
    return path


def nodes(document):
    return document["parts"][0]["nodes"]


def layer(document, name="b.0"):
    return next(node for node in nodes(document) if node.get("name") == name)


def masked(tensors):
    return next(name for name in sorted(tensors) if name.endswith("mask")).partition(".")[0]


def plans_at(*sizes):
    return [{"size": size, "kernel": "dense", "config": {}} for size in sizes]


def convention(document):
    return document["parts"][0]["convention"]


DISAGREEMENTS = {
    "shape does not fit": lambda d, t: d["tensors"][layer(d)["bias"]].update(shape=[9]),
    "bad shape": lambda d, t: d["tensors"][1].update(shape=[-8]),
    "order of axes": lambda d, t: d["tensors"][0].update(order=[0, 0, 1, 2]),
    "mask does not fit its shape": lambda d, t: t.update(
        {f"{masked(t)}.mask": t[f"{masked(t)}.mask"][1:]}
    ),
    "mask does not fit its values": lambda d, t: t[f"{masked(t)}.mask"].fill_(255),
    "has no values": lambda d, t: t.pop("0.values"),
    "does not list": lambda d, t: t.update({"99.values": torch.ones(1)}),
    "refers to tensor -1": lambda d, t: layer(d).update(bias=-1),
    "refers to tensor 99": lambda d, t: layer(d).update(weight=99),
    "refers to tensor True": lambda d, t: layer(d).update(bias=True),
    "do not fit its geometry": lambda d, t: layer(d)["geometry"].update(out_channels=9),
    "border does not fit": lambda d, t: layer(d).update(border=0),
    "no usable bias": lambda d, t: t.update({"1.values": t["1.values"].long()}),
    "form cannot have": lambda d, t: layer(d).update(form="linear"),
    "weights do not fit it": lambda d, t: layer(d, "up.0").update(bias=1),
    "bad operands": lambda d, t: layer(d).update(args=[3]),
    "unknown value": lambda d, t: layer(d).update(args=[{"node": 50}]),
    "outputs do not fit": lambda d, t: convention(d)["result"].update(items=[1]),
    "inputs do not fit": lambda d, t: convention(d)["arguments"].update(items=[-1]),
    "keys do not fit": lambda d, t: convention(d)["result"].update(keys=[]),
    "tuned input does not fit": lambda d, t: d.update(tuned_inputs=[[[[2], [0]]]]),
    "bad size": lambda d, t: layer(d).update(plans=plans_at([0, 4, 4])),
    "two plans": lambda d, t: layer(d).update(plans=plans_at([1, 4, 4], [1, 4, 4])),
    "make no model": lambda d, t: d.update(root_is_traced=False),
    "not JSON": lambda d, t: d.update(cuda_graphs=float("nan")),
}


@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_a_file_that_disagrees_with_itself_is_refused(file, tmp_path, message):
    DISAGREEMENTS[message](*file)
    with pytest.raises(sparsify.SparsifyError, match=f"model is damaged: .*{message}"):
        sparsify.load(write(tmp_path / "model", *file))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def many_plans(document):
    for name in ("a.0", "b.0", "c.0"):
        layer(document, name)["plans"] = plans_at(*([n, 4, 4] for n in range(1, 250)))
    nodes(document)[-1:-1] = [layer(document)] * 20


EXCESSES = {
    "nests values": lambda d: layer(d).update(kwargs={"a": nested(100)}),
    "nodes": lambda d: nodes(d).extend([{"op": "input"}] * limits.MOST_NODES),
    "parts": lambda d: d["python_parts"].extend([{}] * limits.MOST_PARTS),
    "tensors": lambda d: d["tensors"].extend([{}] * limits.MOST_TENSORS),
    "axes": lambda d: d["tensors"][1].update(shape=[1] * 40),
    "elements in tensor": lambda d: d["tensors"][1].update(shape=[2**40]),
    "elements in a plan": lambda d: layer(d).update(plans=plans_at([2**20, 2**20, 2**20])),
    "elements in a tuned": lambda d: d.update(tuned_inputs=[[[[2**12] * 4, [0, 1, 2, 3]]]]),
    "tuned inputs": lambda d: d.update(tuned_inputs=d["tuned_inputs"] * 300),
    "plans for": lambda d: layer(d).update(plans=plans_at([1, 4, 4]) * 300),
    "pixels of padding": lambda d: layer(d)["geometry"].update(padding=[0, 0, 0, 10**9]),
    "pixels of stride": lambda d: layer(d, "up.0")["options"].update(stride={"tuple": [1, 10**9]}),
    "max_bytes|unpacked": lambda d: d["tensors"][1].update(shape=[2**33]),
    "max_bytes|padding": lambda d: layer(d, "c.0")["geometry"].update(padding=[4000] * 4),
    "max_bytes|border": lambda d: layer(d).update(plans=plans_at([1, 20_000, 20_000])),
    "max_bytes|plans": many_plans,
}


@pytest.mark.parametrize("message", EXCESSES)
def test_a_file_past_the_limits_is_refused_before_any_work(file, tmp_path, monkeypatch, message):
    if "stride" in message:  # there, torch runs the transposed layer
        file = container.read(FIXTURES / "version_3.sparsify")
    EXCESSES[message](file[0])
    monkeypatch.setattr("sparsify.storage.assembling.read_tensors", None)
    wanted = f"past the format's limits: .*{message.partition('|')[0]}"
    with pytest.raises(sparsify.SparsifyError, match=wanted):
        sparsify.load(write(tmp_path / "model", *file))


def test_a_huge_header_endless_nesting_and_a_folder(tmp_path):
    (tmp_path / "huge").write_bytes((2**26).to_bytes(8, "little") + b"{")
    write(tmp_path / "deep", None, {}, "[" * 200_000)
    write(tmp_path / "wide", None, {}, "[" + "0," * container.MOST_VALUES + "0]")
    for name, message in [
        ("huge", "header has"),
        ("deep", "nests"),
        ("wide", "000 values"),
        ("", "regular file"),
    ]:
        with pytest.raises(sparsify.SparsifyError, match=message):
            sparsify.load(tmp_path / name)


def test_max_bytes_moves_the_limit(file, tmp_path, monkeypatch):
    path = write(tmp_path / "model", *file)
    with pytest.raises(sparsify.SparsifyError, match="larger max_bytes"):
        sparsify.load(path, max_bytes=10**6)
    with pytest.raises(sparsify.SparsifyError, match="positive whole number"):
        sparsify.load(path, max_bytes="1GB")
    layer(file[0])["plans"] = plans_at([1, 20_000, 20_000])
    monkeypatch.setattr(FusedLayer, "adopt", lambda *_: None)
    assert sparsify.report(sparsify.load(write(path, *file), max_bytes=2**40)).layers


def test_save_refuses_what_load_would(tmp_path, monkeypatch):
    fast = sparsify.load(FIXTURES / "version_1.sparsify")
    monkeypatch.setattr(limits, "MOST_NODES", 3)
    with pytest.raises(sparsify.SparsifyError, match=r"model is past the format's limits.*nodes"):
        sparsify.save(fast, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_save_names_the_max_bytes_that_load_will_need(tmp_path, monkeypatch):
    fast = sparsify.load(FIXTURES / "version_1.sparsify")
    monkeypatch.setattr(limits, "_MOST_DEFAULT_BYTES", 10**6)
    with pytest.warns(sparsify.SparsifyWarning, match="max_bytes=") as warned:
        sparsify.save(fast, tmp_path / "model")
    needed = int(str(warned[0].message).rpartition("=")[2])
    assert sparsify.load(tmp_path / "model", max_bytes=needed)._root.report == fast._root.report


ODD_VALUES = [None, True, -1, 0, 1, 3, 0.5, 1e300, "", "x", "\0", [], {}, [[]], {"node": 0}]
LARGE_VALUES = [255, 4000, 60_000, 10**6, 2**31 - 1, 2**31, 10**12, 2**63, 10**40]


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            if key != "trials":  # they would draw most of the mutations
                yield from places(value[key])


def mutate_document(document, draw):
    everywhere = list(places(document))
    holder, key = draw.choice(everywhere)
    match draw.randrange(6):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        case 2:
            other, other_key = draw.choice(everywhere)
            holder[key] = copy.deepcopy(other[other_key])
        case 3 | 4:
            holder, key = draw.choice([(h, k) for h, k in everywhere if type(h[k]) is int])
            holder[key] = draw.choice([holder[key] - 1, holder[key] + 1, *LARGE_VALUES])
        case _:
            holder[key] = copy.deepcopy(draw.choice(ODD_VALUES))


def mutate_tensor(tensors, draw):
    name = draw.choice(sorted(tensors))
    tensor = tensors.pop(name)
    match draw.randrange(6):
        case 0:
            tensors[name] = tensor[1:].clone()
        case 1:
            tensors[name] = tensor[None].clone()
        case 2:
            tensors[name] = tensor.to(
                draw.choice([torch.bool, torch.int64, torch.half, torch.double])
            )
        case 3:
            tensors[name] = tensor.clone()
            flat = tensors[name].view(-1).view(torch.uint8)
            flat[draw.randrange(len(flat))] ^= 1 << draw.randrange(8)
        case 4:
            tensors[name] = tensors[draw.choice(sorted(tensors))].clone()


@contextlib.contextmanager
def at_most_2_gib_more():
    """Makes the kernel refuse more memory. A GPU's driver reserves too much to be limited."""
    if sys.platform != "linux" or torch.cuda.is_available():
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**31, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def with_python_parts(tmp_path):
    odd = module_of(lambda self, x: self.body(x) if x.sum() > -1e9 else x, body=block(8, 8))
    model = nn.Sequential(block(8, 8), odd).eval()
    sparsify.save(sparsify.compile(model, image(8), kernels=["csr"]), tmp_path / "model")
    return container.read(tmp_path / "model"), model


@pytest.mark.parametrize("kind", ["traced", "python"])
def test_every_mutant_loads_or_is_refused(file, tmp_path, monkeypatch, kind):
    original, model = (file, None) if kind == "traced" else with_python_parts(tmp_path)
    del original[0]["report"]["layers"][1:]
    monkeypatch.setattr("gc.collect", lambda: 0)
    hidden = []  # `load` would turn running out of memory into a refusal, or into `dense`

    def note(error):
        hidden.append(error)
        return repr(error)

    monkeypatch.setattr("sparsify.storage.layers.why_failed", lambda _, error: note(error))
    monkeypatch.setattr("sparsify.storage.container.one_line", note)
    refused = 0
    with at_most_2_gib_more():
        for seed in range(MUTANTS):
            draw, (document, tensors) = random.Random(seed), copy.deepcopy(original)
            if draw.random() < 0.15:
                mutate_tensor(tensors, draw)
            else:
                for _ in range(draw.choice([1, 1, 2, 3])):
                    mutate_document(document, draw)
            try:
                sparsify.load(
                    write(tmp_path / "mutant", document, tensors), model=model, device="cpu"
                )
            except sparsify.SparsifyError:
                refused += 1
            assert not [e for e in hidden if isinstance(e, MemoryError) or "allocate" in str(e)], (
                seed
            )
            hidden.clear()
    assert 0.4 * MUTANTS < refused < MUTANTS  # some fields are hints, which may be anything
