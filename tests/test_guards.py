"""Nothing that a trace read stays frozen at the example's value."""

import contextvars
import copy
import ctypes
import dataclasses
import functools
import os
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsify
from tests.cases import conv, image
from tests.helpers import assert_same, compile_checked, module_of, only_kernels, python_parts

pytestmark = pytest.mark.filterwarnings("ignore:this call ran the source")

GAIN = 1.0
THIS = sys.modules[__name__]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Settings:
    gain = 1.0

    @property
    def doubled(self):
        return 2 * self.gain


def held_by(owner, read=lambda owner: owner.gain):
    return lambda patch: (
        lambda: read(owner),
        lambda: patch.setattr(owner, "gain", 3.0, raising=False),
    )


def item_of(container, key, read):
    def prepare(_):
        own = copy.deepcopy(container)
        return lambda: read(own), lambda: own.__setitem__(key, 3.0)

    return prepare


def closure(_):
    gain = 1.0

    def change():
        nonlocal gain
        gain = 3.0

    return lambda: gain, change


def context_variable(_):
    variable = contextvars.ContextVar("gain", default=1.0)
    return lambda: variable.get(), lambda: variable.set(3.0)


def thread_local(_):
    local = threading.local()
    return lambda: getattr(local, "gain", 1.0), lambda: setattr(local, "gain", 3.0)


def cached_settings(_):
    settings = functools.cache(Settings)
    settings()
    return lambda: settings().gain, lambda: setattr(settings(), "gain", 3.0)


def cached_dict(maxsize):
    def prepare(_):
        settings = functools.lru_cache(maxsize)(lambda name: {name: 1.0})
        settings("other"), settings(name="gain")
        return lambda: settings(name="gain")["gain"], lambda: settings(name="gain").update(gain=3.0)

    return prepare


def cleared_cache(maxsize):
    def prepare(_):
        values = [1.0]
        gain = functools.lru_cache(maxsize)(lambda: values[0])
        gain()
        return lambda: gain(), lambda: (values.insert(0, 3.0), gain.cache_clear())

    return prepare


def helper():
    return GAIN


OUTSIDE = {
    "global": lambda patch: (lambda: GAIN, lambda: patch.setattr(THIS, "GAIN", 3.0)),
    "helper's global": lambda patch: (helper, lambda: patch.setattr(THIS, "GAIN", 3.0)),
    "function": lambda patch: (lambda: helper(), lambda: patch.setattr(THIS, "helper", lambda: 3)),
    "namespace": held_by(types.SimpleNamespace(gain=1.0)),
    "slot": held_by(Slotted()),
    "class": held_by(Settings),
    "property": held_by(Settings(), lambda owner: owner.doubled),
    "absent": held_by(types.SimpleNamespace(), lambda owner: getattr(owner, "gain", 1.0)),
    "dict": item_of({"gain": 1.0}, "gain", lambda d: d["gain"]),
    "absent key": item_of({}, "gain", lambda d: d.get("gain", 1.0)),
    "list": item_of([1.0], 0, sum),
    "array": item_of(np.ones(1), 0, lambda a: float(a[0])),
    "tensor": item_of(torch.ones(1), 0, lambda t: t),
    "closure": closure,
    "context variable": context_variable,
    "thread-local": thread_local,
    "cached settings": cached_settings,
    **{f"dict in a cache of {size}": cached_dict(size) for size in (None, 8)},
    **{f"cleared cache of {size}": cleared_cache(size) for size in (None, 8)},
    "environment": lambda patch: (
        lambda: float(os.environ.get("GAIN_FOR_A_TEST", "1")),
        lambda: patch.setenv("GAIN_FOR_A_TEST", "3"),
    ),
    "backend flag": lambda patch: (
        lambda: 3.0 if torch.backends.cudnn.benchmark else 1.0,
        lambda: patch.setattr(torch.backends.cudnn, "benchmark", True),
    ),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_value_from_outside_the_model_is_followed(name, monkeypatch, tmp_path):
    read, change = OUTSIDE[name](monkeypatch)
    model, x = module_of(lambda self, x: self.conv(x) * read(), conv=conv()), image()
    fast, before = compile_checked(model, x, kernels=["csr"]), model(x)
    with only_kernels():
        assert_same(fast(x), before)
    sparsify.save(fast, tmp_path / "model")
    sides = [fast, copy.deepcopy(fast), sparsify.load(tmp_path / "model", model=model)]
    with only_kernels():
        sides[-1](x)
    change()
    assert not torch.allclose(model(x), before)
    for side in sides:
        assert_same(side(x), model(x))


def test_a_cache_that_is_too_large_to_check_keeps_its_reader_in_python():
    gain = functools.cache(lambda number: [1.0])
    for number in range(65):
        gain(number)
    model, x = module_of(lambda self, x: self.conv(x) * gain(0)[0], conv=conv()), image()
    fast = compile_checked(model, x, kernels=["csr"])
    assert "cache is too large" in sparsify.report(fast).python_parts[0].cause
    gain(0)[0] = 3.0
    assert_same(fast(x), model(x))


def test_a_methods_cache_is_followed_for_its_own_model_alone():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.gain = conv(), 1.0

        @functools.lru_cache(8)  # noqa: B019
        def scale(self):
            return self.gain

        def forward(self, x):
            return self.conv(x) * self.scale()

    model, x = Scaled().eval(), image()
    before = model(x)
    fast = compile_checked(model, x, kernels=["csr"])
    with only_kernels():
        assert_same(fast(x), before)
    fast.gain = 3.0
    Scaled.scale.cache_clear()
    assert_same(fast(x), 3 * before)


@pytest.mark.parametrize(
    ("read", "mode"),
    [
        (torch.is_grad_enabled, torch.enable_grad),
        (torch.is_inference_mode_enabled, torch.inference_mode),
        (lambda: torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
    ],
)
def test_torchs_modes_are_followed(read, mode):
    model = module_of(lambda self, x: self.body(x) * (2 if read() else 1), body=conv())
    fast, x = sparsify.compile(model.requires_grad_(False), image(), kernels=["csr"]), image()
    assert_same(fast(x), model(x))
    with mode():
        assert_same(fast(x), model(x), 5e-2)


def through_a_context(make, put, get):
    def parent(self, x):
        put(self.context, (y := self.stem(x)).sigmoid())
        return self.child(y)

    context = make()
    child = module_of(lambda s, x: s.conv(x) * get(s.context), conv=conv(), context=context)
    return module_of(parent, stem=conv(), child=child, context=context)


def reflects_if_it_can(self, x):
    try:
        x = F.pad(x, [8] * 4, mode="reflect")
    except RuntimeError:
        x = F.pad(x, [8] * 4)
    return self.conv(x)


def gated(test):
    def forward(self, x):
        x, shift = self.gate(x)
        return self.conv(x) * 100 if test(shift) else self.conv(x) + shift

    gate = module_of(lambda _, x: (x, x.mean() if x.mean() > 0 else None))
    return module_of(forward, gate=gate, conv=conv())


def rewrites_its_weight(self, x):
    if self.width != x.shape[-1]:
        self.width = x.shape[-1]
        self.conv.weight.data.copy_(self.base / self.width)
    return self.conv(x)


PER_CALL = {
    "namespace": lambda: through_a_context(
        types.SimpleNamespace, lambda c, v: setattr(c, "gate", v), lambda c: c.gate
    ),
    "dict": lambda: through_a_context(dict, lambda c, v: c.update(gate=v), lambda c: c["gate"]),
    "stack": lambda: through_a_context(list, list.append, list.pop),
    "in place": lambda: through_a_context(
        lambda: torch.zeros(()), lambda c, v: c.copy_(v.mean()), lambda c: c
    ),
    "except": lambda: module_of(reflects_if_it_can, conv=nn.Sequential(conv())),
    "is None": lambda: gated(lambda shift: shift is None),
    "isinstance": lambda: gated(lambda shift: not isinstance(shift, torch.Tensor)),
    "weight": lambda: module_of(
        rewrites_its_weight, conv=conv(), base=conv().weight.detach(), width=None
    ),
}


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("name", PER_CALL)
def test_what_each_call_decides_is_not_the_examples(name, has_run):
    model, example = PER_CALL[name](), torch.rand(2, 32, 8, 8)
    if has_run:
        model(example)
    fast = sparsify.compile(model, example, kernels=["csr"])
    for x in (example, -torch.rand(2, 32, 8, 8), torch.rand(1, 32, 12, 20), example):
        assert_same(fast(x), model(x))


def test_an_error_that_forward_handles_does_not_escape_raw(tmp_path):
    model, small = module_of(reflects_if_it_can, conv=conv()), torch.randn(1, 32, 8, 8)
    fast = compile_checked(model, torch.randn(1, 32, 12, 12), kernels=["csr"])
    assert_same(fast(small), model(small))
    sparsify.save(fast, tmp_path / "model")
    with pytest.raises(sparsify.SparsifyError, match="model="):
        sparsify.load(tmp_path / "model")(small)


def test_a_trace_is_checked_on_other_values_than_the_examples():
    """Nothing can watch an element that is read through a raw address."""

    def forward(self, x):
        return self.body(x) * ctypes.c_float.from_address(x.data_ptr()).value

    model, x = module_of(forward, body=nn.Sequential(conv())), image()
    fast = sparsify.compile(model, image(), kernels=["csr"])
    assert "" in python_parts(fast)
    assert_same(fast(x), model(x))


def test_a_module_that_forward_is_the_first_to_import_is_no_effect(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("exec('GAIN = 2')\nprint(end='')\n")
    monkeypatch.syspath_prepend(tmp_path)

    def forward(self, x):
        import imported_late

        return self.layer(x) * imported_late.GAIN

    model, x = module_of(forward, layer=nn.Linear(8, 8)), torch.randn(2, 8)
    fast = compile_checked(model, x)
    assert not python_parts(fast)
    monkeypatch.setattr(sys.modules["imported_late"], "GAIN", 3)
    with pytest.warns(sparsify.SparsifyWarning, match="GAIN"), torch.no_grad():
        assert_same(fast(x), model(x))
    del sys.modules["imported_late"]
