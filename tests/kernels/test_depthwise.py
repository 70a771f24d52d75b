"""`depthwise`, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels.triton.depthwise import KERNEL
from tests.kernels import harness
from tests.kernels.fusion_cases import convolutions, options, widths
from tests.kernels.harness import HAS_GPU, in_layout, make_problem


@settings(max_examples=25)
@given(data=st.data())
def test_small_integers_are_exact_for_any_geometry_size_and_strides(data):
    channels = data.draw(widths)
    geometry = data.draw(convolutions(channels, channels, channels))
    problem = make_problem(
        KERNEL,
        geometry,
        data.draw(st.sampled_from([(1, 8, 8), (512, 56, 56)])),
        data.draw(st.sampled_from([torch.float32, torch.float16] + [torch.bfloat16] * HAS_GPU)),
        density=0.8,
        integers=True,
        has_residual=data.draw(st.booleans()),
        **data.draw(options),
    )
    x, residual = problem.operands(data.draw(harness.input_sizes(geometry)))
    strided = [in_layout(t, data.draw(harness.layouts)) for t in (x, residual)]
    out = problem.run(KERNEL, data.draw(st.sampled_from(problem.configs(KERNEL))), *strided)
    assert torch.equal(out.double(), problem.expected(x, residual))


@settings(max_examples=8)
@given(data=st.data())
def test_large_windows_are_exact_in_wide_strips(data):
    channels, window = data.draw(st.sampled_from([3, 24, 64])), data.draw(harness.pairs(5, 7))
    padding = data.draw(harness.pairs(0, 3)) + data.draw(harness.pairs(0, 3))
    stride = data.draw(harness.pairs(1, 2))
    geometry = Geometry(channels, channels, window, stride, padding, groups=channels)
    size = data.draw(st.sampled_from([(1, 14, 14), (32, 56, 56), (2, 20, 20)]))
    problem = make_problem(
        KERNEL, geometry, size, torch.float16, density=0.8, integers=True, has_residual=True
    )
    wide = [strip for strip in problem.configs(KERNEL) if strip.columns > 1]
    x, residual = problem.operands(data.draw(harness.input_sizes(geometry)))
    strided = [in_layout(t, data.draw(harness.layouts)) for t in (x, residual)]
    out = problem.run(KERNEL, data.draw(st.sampled_from(wide)), *strided)
    assert torch.equal(out.double(), problem.expected(x, residual))


def test_nan_reaches_its_own_window_and_channel_alone():
    geometry = Geometry(24, 24, (5, 5), (2, 2), (2, 2, 2, 2), groups=24)
    problem = make_problem(KERNEL, geometry, (1, 9, 9), density=1, activation=Activation("silu"))
    x, _ = problem.operands()
    x[0, 3, 4, 4] = torch.nan
    out = problem.run(KERNEL, problem.configs(KERNEL)[0], x, None)
    assert out.isnan().sum() == 9
    torch.testing.assert_close(out, problem.expected(x, None).float(), equal_nan=True)


def test_other_groupings_are_refused():
    with pytest.raises(Refusal, match="one filter for each channel, got 16 filters of 1 channels"):
        make_problem(KERNEL, Geometry(8, 16, groups=8), (1, 4, 4)).configs(KERNEL)
