"""The GPU's `dense` as a matrix product. These are plain torch calls, so a CPU runs them too."""

import pytest
import torch

from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels.building import dry_run
from sparsify.kernels.triton import launch
from sparsify.kernels.vendor import cudnn
from tests.kernels.harness import in_layout, make_problem, triton_helpers


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "sliced"])
@pytest.mark.parametrize("size", [(5, 1, 1), (2, 3, 7)])
@pytest.mark.parametrize("widths", [(32, 16), (37, 10)], ids=["aligned", "padded"])
def test_products_with_and_without_a_fused_relu_are_exact(widths, size, layout):
    problem = make_problem(
        cudnn.KERNEL,
        Geometry(*widths),
        size,
        torch.float16,
        integers=True,
        activation=Activation("relu"),
        is_linear=size[1:] == (1, 1),
    )
    calls = [call for call in problem.configs(cudnn.KERNEL) if call.function.startswith("matmul")]
    assert {call.function for call in calls} == {"matmul", "matmul+relu"}
    x, _ = problem.operands()
    for call in calls:
        out = problem.run(cudnn.KERNEL, call, in_layout(x, layout), None)
        assert torch.equal(out.double(), problem.expected(x, None)), call


@pytest.mark.parametrize("activation", ["relu", "identity"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_products_with_a_transposed_weight_are_exact(activation, has_residual):
    problem = make_problem(
        cudnn.KERNEL,
        Geometry(37, 16),
        (16, 1, 1),
        torch.float16,
        integers=True,
        activation=Activation(activation),
        has_residual=has_residual,
        is_linear=True,
    )
    calls = [
        call for call in problem.configs(cudnn.KERNEL) if call.function.startswith("transposed")
    ]
    assert len(calls) == (2 if activation == "relu" and not has_residual else 1)
    x, residual = problem.operands()
    for call in calls:
        packed = problem.pack(cudnn.KERNEL, call)
        assert packed.library.weight.stride() == (1, 16)
        out = problem.run(cudnn.KERNEL, call, x, residual)
        assert torch.equal(out.double(), problem.expected(x, residual)), call


def test_a_weight_larger_than_the_input_and_the_output_is_not_copied():
    problem = make_problem(
        cudnn.KERNEL, Geometry(32, 16), (15, 1, 1), torch.float16, is_linear=True
    )
    assert [call.function for call in problem.configs(cudnn.KERNEL)] == ["matmul"]


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("geometry", [Geometry(3, 10, (3, 3), (2, 2)), Geometry(32, 16)], ids=str)
def test_a_dry_run_lists_what_a_real_one_launches(geometry, has_residual, monkeypatch):
    options = {"activation": Activation("silu"), "has_residual": has_residual}
    problem = make_problem(cudnn.KERNEL, geometry, (2, 7, 9), torch.float16, **options)
    x, residual = (in_layout(operand, "NHWC") for operand in problem.operands())
    for call in problem.configs(cudnn.KERNEL):
        with triton_helpers(), monkeypatch.context() as patch:
            patch.setattr(cudnn.portable, "product", None)
            with dry_run() as listed:
                dry = problem.run(cudnn.KERNEL, call, x, residual)
        launched = []
        with triton_helpers(), monkeypatch.context() as patch:
            patch.setattr(launch, "deferred", launched.append)
            real = problem.run(cudnn.KERNEL, call, x, residual)
        assert (dry.shape, dry.stride(), dry.dtype) == (real.shape, real.stride(), real.dtype)
        assert any(program.function.endswith(":finish") for program in listed)
        assert listed == launched, call
