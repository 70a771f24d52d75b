"""`make test` runs the quick part of the zoo, and `make zoo` all of it."""

import pytest
import torch
from torch import nn

import sparsify
from sparsify.support.structure import cloned
from tests.helpers import assert_same, compile_checked
from tests.zoo import BRANCHING, MODELS, QUICK, build_pruned, make_input

NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.zoo) for name in MODELS]


@pytest.mark.usefixtures("strict_fp32")
@pytest.mark.parametrize("name", NAMES)
def test_compiles_pruned_and_matches_at_another_size(name, device, tmp_path):
    model = build_pruned(name, device)
    fast = compile_checked(
        model, make_input(name, 2, 64, 64, device), every_branch=name in BRANCHING
    )
    report = sparsify.report(fast)
    convolutions = {
        path for path, m in model.named_modules() if isinstance(m, nn.modules.conv._ConvNd)
    }
    found = convolutions & {layer.name for layer in report.layers}
    print(f"{name}: {len(found)} of {len(convolutions)}", report.model_times, report.python_parts)
    merged = {name for layer in report.layers for name in layer.fused_with}
    assert len(found | (merged & convolutions)) >= 0.95 * len(convolutions)

    sparsify.save(fast, tmp_path / "model")
    loaded = sparsify.load(tmp_path / "model", model=model if report.python_parts else None)
    for part in (*fast._root.parts, *loaded._root.parts):
        part.prefers_source = {}  # the graphs are under test, even where the source is faster
    other = make_input(name, 3, 96, 70, device)
    with torch.no_grad():
        expected = model(other)
        assert_same([fast(other), loaded(other)], [expected, cloned(expected)], 5e-3)
