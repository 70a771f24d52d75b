"""Every model in `cases`, by default and with each kernel forced, before and after saving."""

import pytest
import torch

import sparsify
from sparsify.support.structure import cloned
from tests.cases import CASES, TAGS, later_calls
from tests.helpers import assert_same, compile_checked, on, only_kernels
from tests.kernels.harness import LAYER_KERNELS

pytestmark = pytest.mark.usefixtures("strict_fp32")


def on_each(kind):
    names = [None, *(kernel.name for kernel in LAYER_KERNELS if kernel.device == kind)]
    marks = [pytest.mark.gpu] if kind == "cuda" else []
    return [pytest.param(torch.device(kind), name, marks=marks) for name in names]


def build(name, device):
    model, args, kwargs = CASES[name]()
    return model.to(device), on(device, args), on(device, kwargs)


def calls(name, device):
    example = build(name, "cpu")[1:]
    # The example comes three times, so that a CUDA graph is recorded and then replayed.
    return [on(device, call) for call in (*map(cloned, [example] * 3), *later_calls(name))]


def check(name, fast, device, is_narrow=False):
    reference = build(name, device)[0]
    ours, theirs = calls(name, device), calls(name, device)
    with torch.no_grad():
        actual = [fast(*args, **kwargs) for args, kwargs in ours]
        expected = [reference(*args, **kwargs) for args, kwargs in theirs]
    if "policy" in TAGS[name]:
        # A NaN that meets only zero weights may vanish, but no other value may change.
        actual = [
            torch.where(e.isnan(), e, a, out=a) for a, e in zip(actual, expected, strict=True)
        ]
    tolerance = 8e-2 if is_narrow or "low_precision" in TAGS[name] else 1e-3
    assert_same((actual, ours), (expected, theirs), tolerance)


@pytest.mark.parametrize(("device", "kernel"), [*on_each("cpu"), *on_each("cuda")], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_case(name, kernel, device, tmp_path):
    model, args, kwargs = build(name, device)
    is_narrow = kernel == "two_four" and "keep_dtype" not in TAGS[name]  # it refuses fp32
    dtype = torch.float16 if is_narrow else None
    fast = compile_checked(model, args, example_kwargs=kwargs, kernels=kernel, dtype=dtype)
    kernels = {layer.kernel for layer in sparsify.report(fast).layers}
    assert kernels and (kernel not in ("csr", "tiled") or kernel in kernels)  # they take anything
    assert_same((args, kwargs), build(name, device)[1:], tolerance=0)
    sparsify.save(fast, tmp_path / "model")
    check(name, fast, device, is_narrow)
    check(name, sparsify.load(tmp_path / "model", model=build(name, device)[0]), device, is_narrow)
    check(name, model, device)
    with only_kernels(), torch.no_grad():
        fast(*args, **kwargs)
