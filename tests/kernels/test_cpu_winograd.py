"""What is particular to `winograd` on a CPU; test_cpu_engine.py has the rest."""

import random
from dataclasses import replace

import pytest
import torch

from sparsify.errors import Refusal
from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels.cpu import library
from sparsify.kernels.cpu.winograd import KERNEL
from sparsify.support.comparison import errors
from tests.kernels import cpu_cases
from tests.kernels.harness import make_problem

SAME_3X3 = Geometry(32, 32, (3, 3), padding=(1, 1, 1, 1))


@pytest.fixture(autouse=True)
def engine():
    try:
        library.find_compiler()
    except library.BuildError as error:
        pytest.skip(str(error))


def run(problem, x, residual=None):
    return problem.run(KERNEL, problem.configs(KERNEL)[0], x, residual)


def test_nan_inf_and_huge_numbers_give_what_a_direct_convolution_gives():
    rng = random.Random(1)
    for _ in range(100):
        cpu_cases.check_winograd_off_the_finite(rng)


def test_a_weight_that_is_not_finite_spoils_only_its_own_filter():
    problem = make_problem(KERNEL, replace(SAME_3X3, padding=(0,) * 4), (1, 9, 9), integers=True)
    problem.weight[3, 5, 0, 2] = torch.inf
    x, _ = problem.operands()
    expected = problem.expected(x, None)
    torch.testing.assert_close(run(problem, x).double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_is_right_and_passes_nan(name):
    activation = Activation(name, -0.25, 1.5)
    problem = make_problem(
        KERNEL, SAME_3X3, (2, 9, 9), density=1, activation=activation, has_residual=True
    )
    x, residual = problem.operands()
    x[1, 4, 3, 4] = torch.nan
    out, expected = run(problem, x, residual).double(), problem.expected(x, residual)
    torch.testing.assert_close(out, expected, atol=3e-5, rtol=3e-5, equal_nan=True)


def test_a_deep_layer_rounds_well_within_what_calibration_allows():
    problem = make_problem(KERNEL, replace(SAME_3X3, in_channels=512), (1, 14, 14), density=1)
    x, _ = problem.operands()
    largest, rms = errors(run(problem, x).double(), problem.expected(x, None))
    assert largest < 1e-4 and rms < 5e-6


def test_the_weights_do_not_grow():
    problem = make_problem(KERNEL, SAME_3X3, (1, 7, 7))
    packed = problem.pack(KERNEL, problem.configs(KERNEL)[0])
    assert packed.filters.values.nbytes == problem.weight.nbytes


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"kernel_size": (3, 5)}, "a window of 3x3, got 3x5"),
        ({"stride": (2, 1)}, "a stride of 1x1, got 2x1"),
        ({"dilation": (2, 2)}, "a dilation of 1x1, got 2x2"),
        ({"groups": 2}, "one group, got 2"),
        ({"in_channels": 3}, "input channels, got 3"),
    ],
)
def test_a_refusal_names_the_value(change, reason):
    with pytest.raises(Refusal, match=reason):
        make_problem(KERNEL, replace(SAME_3X3, **change), (1, 9, 9)).configs(KERNEL)


@pytest.mark.parametrize("value", [-9999.0, 1e6, 1e20, 9.96921e36])
@pytest.mark.parametrize("channels", [slice(None), 3])
def test_a_huge_pixel_stays_inside_its_window(value, channels):
    geometry = Geometry(32, 40, (3, 3), padding=(1, 1, 1, 1))
    problem = make_problem(KERNEL, geometry, (1, 11, 13), density=1.0)
    (config,) = problem.configs(KERNEL)
    for row, column in [(4, 4), (5, 6), (7, 3), (10, 12)]:
        x, _ = problem.operands()
        x[0, channels, row, column] = value
        error = problem.run(KERNEL, config, x, None) - problem.expected(x, None)
        error[..., row - 1 : row + 2, column - 1 : column + 2] = 0
        assert error.abs().max() < 1e-4
