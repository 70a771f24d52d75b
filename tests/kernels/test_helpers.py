"""The copy and pooling programs, against torch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.kernels.layouts import CHWN, NCHW, NHWC, poisoned_allocations
from sparsify.kernels.max_pool import Window, max_pool
from tests.kernels.harness import GPU_OR_INTERPRETER, in_layout, layouts, pairs, triton_helpers

shapes = st.tuples(st.sampled_from([1, 3, 8]), st.sampled_from([1, 3, 8, 70]), pairs(1, 9))


@settings(max_examples=40)
@given(
    shapes, layouts, st.sampled_from([NCHW, NHWC, CHWN]), pairs(0, 2), pairs(0, 2), st.booleans()
)
def test_padded_copy(shape, source, layout, rows, columns, widens):
    x = torch.randn(*shape[:2], *shape[2], device=GPU_OR_INTERPRETER)
    channels = x.shape[1] + 5 * widens
    with triton_helpers(), poisoned_allocations():
        out = layout.pad(in_layout(x, source), channels, rows + columns, torch.float16)
    assert layout.holds(out)
    assert torch.equal(out, F.pad(x, (*columns, *rows, 0, 5 * widens)).half())


@settings(max_examples=40)
@given(shapes, pairs(1, 3), pairs(1, 3), pairs(0, 1), pairs(1, 2), st.booleans())
def test_max_pool_matches_torch_and_passes_nan(shape, kernel, stride, padding, dilation, ceil_mode):
    x = torch.randn(*shape[:2], *shape[2], device=GPU_OR_INTERPRETER).half() - 2
    x[0, 0, 0, 0] = torch.nan
    try:
        expected = F.max_pool2d(x, kernel, stride, padding, dilation, ceil_mode)
    except RuntimeError:
        assume(False)
    with triton_helpers(), poisoned_allocations():
        out = max_pool(in_layout(x, "NHWC"), Window(kernel, stride, padding, dilation, ceil_mode))
    torch.testing.assert_close(out, expected, atol=0, rtol=0, equal_nan=True)


def test_max_pool_raises_torchs_error_for_a_tiny_image():
    x = in_layout(torch.randn(1, 8, 2, 2, device=GPU_OR_INTERPRETER), "NHWC")
    with triton_helpers(), pytest.raises(RuntimeError, match="too small"):
        max_pool(x, Window((3, 3), (1, 1), (0, 0), (1, 1), False))
