"""The GPU's `dense` as a matrix product. These are plain torch calls, so a CPU runs them too."""

import pytest
import torch

from sparsify.kernels import dense
from sparsify.kernels.activations import Activation
from sparsify.kernels.layer import Geometry
from tests.kernels.harness import in_layout, make_problem


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "sliced"])
@pytest.mark.parametrize("size", [(5, 1, 1), (2, 3, 7)])
@pytest.mark.parametrize("widths", [(32, 16), (37, 10)], ids=["aligned", "padded"])
def test_products_with_and_without_a_fused_relu_are_exact(widths, size, layout):
    problem = make_problem(
        dense.CUDA,
        Geometry(*widths),
        size,
        torch.float16,
        integers=True,
        activation=Activation("relu"),
        is_linear=size[1:] == (1, 1),
    )
    calls = [call for call in problem.configs(dense.CUDA) if call.function.startswith("matmul")]
    assert {call.function for call in calls} == {"matmul", "matmul+relu"}
    x, _ = problem.operands()
    for call in calls:
        out = problem.run(dense.CUDA, call, in_layout(x, layout), None)
        assert torch.equal(out.double(), problem.expected(x, None)), call
