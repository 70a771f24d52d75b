"""`tiled` on narrow groups and few channels, against float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Step
from sparsify.ir.layer import Geometry
from sparsify.ir.regions import LoneLayer
from sparsify.kernels.building import dry_run
from sparsify.kernels.triton.tiled import KERNEL, bands, conv_epilogue
from tests.kernels import harness
from tests.kernels.fusion_cases import convolutions, finished, layer, options, slice_for
from tests.kernels.harness import in_layout, make_problem

RESNEXT = Geometry(8, 8, (3, 3), padding=(1, 1, 1, 1), groups=2)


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


@settings(max_examples=14)
@given(data=st.data())
def test_small_integers_are_exact_in_bands_of_any_height(data):
    sides = [(16, 16, 1), (32, 4, 1), (24, 24, 1), (32, 32, 8), (48, 24, 2), (12, 20, 4)]
    channels, filters, groups = data.draw(st.sampled_from(sides))
    window = data.draw(st.integers(2, 3)), data.draw(st.integers(1, 3))
    stride, dilation = ((1, data.draw(st.integers(1, 2))) for _ in range(2))
    padding = data.draw(harness.pairs(0, 2)) + data.draw(harness.pairs(0, 2))
    geometry = Geometry(channels, filters, window, stride, padding, dilation, groups)
    extras = {"integers": True, "has_residual": data.draw(st.booleans()), **data.draw(options)}
    problem = make_problem(KERNEL, geometry, (64, 128, 128), torch.float16, density=0.8, **extras)
    tile = data.draw(st.sampled_from(bands.configs(problem.layer)))
    assert KERNEL.validate(LoneLayer.of(problem.layer), tile.to_dict()) == tile
    x, residual = problem.operands(data.draw(harness.input_sizes(geometry)))
    expected = problem.expected(x, residual)
    out, around = slice_for(expected.shape, x.dtype)
    packed = problem.pack(KERNEL, replace(tile, band=data.draw(st.sampled_from([3, 4]))))
    with harness.triton_helpers():
        strided = [in_layout(t, data.draw(harness.layouts)) for t in (x, residual)]
        harness.run_layer(KERNEL, packed, *strided, out)
    assert torch.equal(out.double(), expected) and all(part.isnan().all() for part in around)


@pytest.mark.parametrize("is_band", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_what_is_not_finite_stays_in_its_group(poison, is_band):
    mask = torch.ones(RESNEXT.weight_shape, dtype=torch.bool)
    options = {"mask": mask, "integers": True, "has_residual": True}
    problem = make_problem(KERNEL, RESNEXT, (64, 56, 56), torch.float16, **options)
    tile = next(t for t in merging(problem) if isinstance(t, bands.Band) == is_band)
    x, residual = problem.operands((2, 3, 4))
    x[1, 5, 1, 2] = poison
    out = problem.run(KERNEL, tile, x, residual)
    assert (~out.isfinite()).sum() == 9 * 4
    expected = problem.expected(x, residual)
    torch.testing.assert_close(out.double(), expected, atol=0, rtol=0, equal_nan=True)


def test_a_band_takes_an_addend_after_its_activation():
    problem = layer(Geometry(32, 32, (3, 3)), (16, 32, 160, 160), activation=Activation("relu"))
    case = finished(problem, problem.layer.input_shape, (Step("add"), Step("shift")))
    tile = case.configs(conv_epilogue.KERNEL)[0]
    assert conv_epilogue.validate(case.region, tile.to_dict()) == tile and tile.band > 1
    inputs = [in_layout(problem.draw((2, 32, n, n)), "pitched") for n in (7, 5)]
    (out,) = case.run(conv_epilogue.KERNEL, tile, inputs)
    assert torch.equal(out.double(), case.expected(inputs)[0])


@pytest.mark.parametrize(("size", "layout"), [(8, "NHWC"), (11, "NHWC"), (9, "NCHW")])
def test_patches_of_three_channels_are_read_as_they_lie(size, layout):
    problem = make_problem(KERNEL, Geometry(3, 24, (4, 4), (4, 4)), (2, size, size), integers=True)
    x, tile = in_layout(problem.operands()[0], layout), problem.configs(KERNEL)[0]
    assert torch.equal(problem.run(KERNEL, tile, x, None).double(), problem.expected(x, None))
    with dry_run() as programs:
        problem.run(KERNEL, tile, x, None)
    assert len(programs) == (1 if size == 8 else 2)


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
