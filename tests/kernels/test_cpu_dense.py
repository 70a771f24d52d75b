"""oneDNN with packed weights."""

import copy
import random

import pytest
import torch

from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels.vendor import onednn
from sparsify.kernels.vendor.onednn import Prepacked
from tests.kernels import cpu_cases
from tests.kernels.harness import make_problem, run_layer

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("sliced", [False, True])
def test_any_geometry_size_and_strides_are_exact(sliced, monkeypatch):
    monkeypatch.setattr(onednn, "_SLICE_FLOATS", 1000)
    rng = random.Random(2)
    for _ in range(80):
        geometry = cpu_cases.random_geometry(rng)
        problem = make_problem(
            onednn.KERNEL,
            geometry,
            cpu_cases.random_size(rng, geometry),
            integers=True,
            activation=Activation(rng.choice(["identity", "relu", "leaky_relu"]), 0.5),
            has_bias=rng.random() < 0.7,
            has_residual=rng.random() < 0.5,
            is_linear=geometry.is_pointwise and geometry.groups == 1 and not sliced,
        )
        packed = problem.pack(onednn.KERNEL, Prepacked(sliced))
        for size in (None, cpu_cases.random_size(rng, geometry)):
            operands = [
                cpu_cases.restride(t, rng.choice(cpu_cases.LAYOUTS)) for t in problem.operands(size)
            ]
            expected = problem.expected(*operands)
            assert torch.equal(run_layer(onednn.KERNEL, packed, *operands).double(), expected), (
                problem.layer
            )
            assert torch.equal(problem.expected(*operands), expected)
            packed = copy.deepcopy(packed)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("alpha", [0.0, 0.1])
def test_no_fusion_drops_nan(name, alpha):
    for geometry, is_linear, sliced in [
        (Geometry(8, 8), True, False),
        (Geometry(8, 8), False, True),
        (Geometry(8, 8, (3, 3), groups=8), False, False),
        (Geometry(6, 10, (3, 3), groups=2), False, False),
    ]:
        activation = Activation(name, alpha, 1.5)
        problem = make_problem(
            onednn.KERNEL,
            geometry,
            (2, 6, 6),
            density=1,
            activation=activation,
            is_linear=is_linear,
        )
        x, _ = problem.operands()
        x[0, :, 2, 3] = torch.nan
        out = problem.run(onednn.KERNEL, Prepacked(sliced), x, None).double()
        expected = problem.expected(x, None)
        torch.testing.assert_close(out, expected, atol=2e-5, rtol=2e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("geometry", "size"),
    [
        (Geometry(8, 32, (1, 1), (2, 2), (1, 1, 1, 1), (2, 2)), (2, 5, 1)),
        (Geometry(16, 2, (1, 3), (2, 2), (5, 5, 5, 5), (1, 2), 2), (1, 3, 1)),
    ],
)
def test_rows_that_read_only_padding_do_not_crash_onednn(geometry, size):
    problem = make_problem(onednn.KERNEL, geometry, size, integers=True)
    x, _ = problem.operands()
    for config in problem.configs(onednn.KERNEL):
        assert problem.run(onednn.KERNEL, config, x, None).equal(problem.expected(x, None).float())
