"""Every fused kernel that is written in Triton, against float64."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.regions import GlobalPool, SqueezeExcite
from sparsify.kernels.building import dry_run
from sparsify.kernels.triton import launch
from tests.kernels.fusion_cases import CASES, slice_for
from tests.kernels.harness import FUSED_KERNELS, in_layout, layouts

IN_TRITON = [kernel for kernel in FUSED_KERNELS if kernel.name in ("tiled", "depthwise")]


@pytest.fixture(params=IN_TRITON, ids=lambda kernel: kernel.run.__module__[17:], scope="module")
def kernel(request):
    return request.param


def draw_case(kernel, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    case = data.draw(CASES[kernel.takes](kernel))
    assume(case.fits())
    try:
        return case, data.draw(st.sampled_from(case.configs(kernel)))
    except Refusal:
        assume(False)


def assert_matches(case, results, inputs):
    # Means and gates are not whole numbers.
    slack = 4e-3 if isinstance(case.region, GlobalPool | SqueezeExcite) else 0
    for result, expected in zip(results, case.expected(inputs), strict=True):
        assert result.dtype == case.region.out_dtype
        scale = float(expected.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(
            result, expected.to(result.dtype), atol=slack * scale, rtol=0, equal_nan=True
        )


@settings(max_examples=25)
@given(data=st.data())
def test_small_integers_are_exact_for_any_strides_and_destination(kernel, data):
    case, config = draw_case(kernel, data)
    inputs = case.inputs()
    shape = case.region.output_shapes(*(x.shape for x in inputs))[0]
    out, around = slice_for(shape, case.region.out_dtype)
    if data.draw(st.booleans()):
        out = None
    results = case.run(kernel, config, [in_layout(x, data.draw(layouts)) for x in inputs], out)
    assert out is None or results[0] is out
    assert all(part.isnan().all() for part in around)
    assert_matches(case, results, inputs)


@settings(max_examples=8)
@given(data=st.data())
def test_ranges_of_channels_are_read_where_they_lie(kernel, data):
    case, config = draw_case(kernel, data)
    assume(all(x.shape[1] % 8 == 0 and x.dtype == torch.float16 for x in case.region.inputs))
    with dry_run() as programs:
        case.run(kernel, config, [in_layout(x, "pitched") for x in case.inputs()])
    assert programs and not any("copy_padded" in program.function for program in programs)


@settings(max_examples=6)
@given(data=st.data())
def test_nan_lands_where_torch_puts_it_and_offsets_may_be_wide(kernel, data):
    case, config = draw_case(kernel, data)
    inputs = case.inputs()
    inputs[0][0, :, 0, 0] = torch.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "NARROW_LIMIT", 0)
        results = case.run(kernel, config, inputs)
    assert_matches(case, results, inputs)
