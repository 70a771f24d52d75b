"""`tiled` with several narrow groups in each tile, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.layer import Geometry
from sparsify.ir.regions import LoneLayer
from sparsify.kernels.building import dry_run
from sparsify.kernels.triton.tiled import KERNEL
from tests.kernels import harness
from tests.kernels.fusion_cases import convolutions, options
from tests.kernels.harness import in_layout, make_problem

RESNEXT = Geometry(32, 32, (3, 3), padding=(1, 1, 1, 1), groups=8)


def merging(problem):
    return [tile for tile in problem.configs(KERNEL) if tile.merged_groups > 1]


@settings(max_examples=10)
@given(data=st.data())
def test_small_integers_are_exact_for_any_width_of_group(data):
    groups = data.draw(st.sampled_from([2, 6, 8]))
    channels, filters = data.draw(st.sampled_from([(1, 2), (4, 4), (3, 5), (8, 4), (24, 24)]))
    geometry = data.draw(convolutions(channels * groups, filters * groups, groups))
    size, has_residual = data.draw(harness.input_sizes(geometry)), data.draw(st.booleans())
    extras = {"integers": True, "has_residual": has_residual, **data.draw(options)}
    problem = make_problem(KERNEL, geometry, size, torch.float16, density=0.8, **extras)
    x, residual = problem.operands()
    strided = [in_layout(t, data.draw(harness.layouts)) for t in (x, residual)]
    out = problem.run(KERNEL, data.draw(st.sampled_from(merging(problem))), *strided)
    assert torch.equal(out.double(), problem.expected(x, residual))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_what_is_not_finite_stays_in_its_group(poison):
    mask = torch.ones(RESNEXT.weight_shape, dtype=torch.bool)
    problem = make_problem(KERNEL, RESNEXT, (1, 5, 5), mask=mask, integers=True, has_residual=True)
    x, residual = problem.operands()
    x[0, 5, 2, 2] = poison
    out = problem.run(KERNEL, merging(problem)[0], x, residual)
    assert (~out.isfinite()).sum() == 9 * 4
    expected = problem.expected(x, residual)
    torch.testing.assert_close(out.double(), expected, atol=0, rtol=0, equal_nan=True)


def test_ranges_of_channels_are_not_copied():
    problem = make_problem(KERNEL, RESNEXT, (1, 5, 5), has_residual=True)
    with dry_run() as programs:
        ranges = (in_layout(x, "pitched") for x in problem.operands())
        problem.run(KERNEL, merging(problem)[0], *ranges)
    assert len(programs) == 1


@pytest.mark.parametrize("change", [{"merged_groups": 3}, {"splits": 2}])
def test_a_merger_that_cannot_run_is_refused(change):
    problem = make_problem(KERNEL, RESNEXT, (1, 5, 5))
    with pytest.raises(Refusal, match="merge"):
        KERNEL.validate(LoneLayer.of(problem.layer), merging(problem)[0].to_dict() | change)
