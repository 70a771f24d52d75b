"""Sizes that overflow 32-bit offsets and CUDA's grid."""

import pytest
import torch

from sparsify.ir.layer import Geometry
from sparsify.kernels.max_pool import Window, max_pool
from sparsify.kernels.triton import csr as triton_csr
from sparsify.kernels.triton import tiled
from tests.kernels.harness import make_problem

pytestmark = pytest.mark.gpu
SHAPE = (70_000, 64, 22, 22)  # a little over 2^31 elements


@pytest.fixture
def huge():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB of free GPU memory")
    yield torch.empty(SHAPE, dtype=torch.float16, device="cuda").random_(-2, 3)
    torch.cuda.empty_cache()


def test_convolutions_and_pooling_past_2_to_the_31(huge):
    ends = torch.tensor([0, 35_000, 69_999], device="cuda")
    for kernel in (tiled.KERNEL, triton_csr.KERNEL):
        geometry = Geometry(64, 64, (3, 3), padding=(1, 1, 1, 1))
        problem = make_problem(
            kernel, geometry, (8, 22, 22), huge.dtype, density=0.02, integers=True
        )
        out = problem.run(kernel, problem.configs(kernel)[0], huge, None)
        assert torch.equal(out[ends].double(), problem.expected(huge[ends], None))
        assert not out.isnan().any()
        if kernel is tiled.KERNEL:
            pooled = max_pool(out, Window((2, 2), (2, 2), (0, 0), (1, 1), False))[ends]
            assert torch.equal(pooled, torch.max_pool2d(out[ends], 2))
        del out
