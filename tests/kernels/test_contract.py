"""Every kernel, against float64."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels import find_kernel
from sparsify.kernels.triton import launch
from tests.kernels import harness
from tests.kernels.harness import (
    HAS_GPU,
    LAYER_KERNELS,
    domain_of,
    in_layout,
    make_problem,
)

SAME_3X3 = Geometry(16, 24, (3, 3), padding=(1, 1, 1, 1))
TOLERANCES = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


@pytest.fixture(
    params=LAYER_KERNELS, ids=lambda kernel: f"{kernel.name}-{kernel.device}", scope="module"
)
def kernel(request):
    if request.param is find_kernel("dense", "cuda") and not HAS_GPU:
        pytest.skip("cuDNN needs a GPU")
    if request.param.name in ("two_four", "patch") and not HAS_GPU:
        pytest.skip("it needs a GPU; its own tests emulate it")
    if request.param.name == "depthwise":
        pytest.skip("it takes none of these layers; see test_depthwise.py")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@settings(max_examples=30)
@given(data=st.data())
def test_small_integers_are_exact_for_any_geometry_mask_size_and_strides(kernel, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    domain = domain_of(kernel)
    geometry = data.draw(harness.geometries(domain))
    problem = make_problem(
        kernel,
        geometry,
        data.draw(harness.input_sizes(geometry)),
        data.draw(st.sampled_from(domain.dtypes)),
        mask=data.draw(harness.masks(geometry, domain)),
        integers=True,
        activation=data.draw(harness.exact_activations),
        has_bias=data.draw(st.booleans()),
        has_residual=data.draw(st.booleans()),
    )
    try:
        config = data.draw(st.sampled_from(problem.configs(kernel)))
    except Refusal:
        assume(False)
    for size in (None, data.draw(harness.input_sizes(geometry))):
        x, residual = problem.operands(size)
        strided = [in_layout(t, data.draw(harness.layouts)) for t in (x, residual)]
        out = problem.run(kernel, config, *strided)
        assert out.dtype == x.dtype
        expected = problem.expected(x, residual).to(x.dtype)
        torch.testing.assert_close(out, expected, atol=0, rtol=0)
        assert torch.equal(strided[0], x)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_config_matches_on_real_numbers(kernel, dtype):
    if dtype == torch.bfloat16 and kernel.device == "cuda" and not HAS_GPU:
        pytest.skip("the interpreter gets bf16 wrong")
    geometry = domain_of(kernel).widen(SAME_3X3)
    if dtype == torch.float32 and dtype not in domain_of(kernel).dtypes:
        with pytest.raises(Refusal, match="got fp32"):
            make_problem(kernel, geometry, (2, 7, 9), dtype).configs(kernel)
        return
    problem = make_problem(
        kernel, geometry, (2, 7, 9), dtype, activation=Activation("relu"), has_residual=True
    )
    operands = problem.operands()
    for config in problem.configs(kernel):
        out = problem.run(kernel, config, *operands).double()
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(out, problem.expected(*operands), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_is_right_and_passes_nan(kernel, name):
    geometry = domain_of(kernel).widen(Geometry(32, 8, domain_of(kernel).window or (1, 1)))
    mask = torch.zeros(geometry.weight_shape, dtype=torch.bool)
    mask[:, 1:8] = True
    activation = Activation(name, -0.25, 1.5)
    problem = make_problem(kernel, geometry, (1, 4, 8), mask=mask, activation=activation)
    x, _ = problem.operands()
    x[0, :, -1, -1] = torch.nan
    x[0, :, 0] *= 20
    out = problem.run(kernel, problem.configs(kernel)[0], x, None)
    assert out.isnan().sum() == geometry.out_channels
    expected = problem.expected(x, None)
    rtol = max(2e-5, torch.finfo(out.dtype).eps)
    torch.testing.assert_close(out.double(), expected, atol=3e-5, rtol=rtol, equal_nan=True)


def test_linear_is_the_pointwise_case(kernel):
    geometry = domain_of(kernel).widen(Geometry(37, 10))
    problem = make_problem(kernel, geometry, (5, 1, 1), integers=True, is_linear=True)
    if domain_of(kernel).window:
        with pytest.raises(Refusal, match="needs a window"):
            problem.configs(kernel)
        return
    x, _ = problem.operands()
    expected = torch.nn.functional.linear(
        x.flatten(1), problem.weight.flatten(1), problem.bias.to(x)
    )
    for config in problem.configs(kernel):
        assert torch.equal(problem.run(kernel, config, x, None).flatten(1), expected)


def test_64_bit_offsets_give_the_same_result(kernel, monkeypatch):
    monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
    geometry = domain_of(kernel).widen(SAME_3X3)
    problem = make_problem(kernel, geometry, (2, 5, 6), integers=True, has_residual=True)
    operands = problem.operands()
    out = problem.run(kernel, problem.configs(kernel)[-1], *operands)
    assert torch.equal(out.double(), problem.expected(*operands))
