"""A saved config is checked by what its kernel can run, which needs no GPU to tell."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.layer import Geometry
from sparsify.ir.regions import LoneLayer
from sparsify.kernels import find_kernel
from tests.kernels import harness
from tests.kernels.fusion_cases import CASES
from tests.kernels.harness import FUSED_KERNELS, LAYER_KERNELS


def as_saved(config):
    return json.loads(json.dumps(config.to_dict()))


@pytest.mark.parametrize(
    "kernel", LAYER_KERNELS, ids=lambda kernel: f"{kernel.name}-{kernel.device}"
)
@settings(max_examples=15)
@given(data=st.data())
def test_every_offered_config_is_valid(kernel, data):
    geometry = data.draw(harness.geometries(harness.domain_of(kernel)))
    if kernel.name == "depthwise":
        width = geometry.in_channels + 1
        geometry = Geometry(width, width, geometry.kernel_size, groups=width)
    size = data.draw(st.sampled_from([(1, 7, 7), (32, 14, 14), (256, 56, 56)]))
    problem = harness.make_problem(kernel, geometry, size, has_residual=data.draw(st.booleans()))
    try:
        offered = problem.configs(kernel)
    except Refusal:
        assume(False)
    assert [
        kernel.validate(LoneLayer.of(problem.layer), as_saved(config)) for config in offered
    ] == offered


IN_TRITON = [kernel for kernel in FUSED_KERNELS if kernel.name in ("tiled", "depthwise")]


@pytest.mark.parametrize("kernel", IN_TRITON, ids=lambda kernel: kernel.run.__module__[17:])
@settings(max_examples=10)
@given(data=st.data())
def test_every_offered_fused_config_is_valid(kernel, data):
    case = data.draw(CASES[kernel.takes](kernel))
    assume(case.fits())
    try:
        offered = case.configs(kernel)
    except Refusal:
        assume(False)
    assert [kernel.validate(case.region, as_saved(config)) for config in offered] == offered


def test_a_config_that_was_never_offered_runs():
    kernel = find_kernel("csr", "cpu")
    problem = harness.make_problem(kernel, Geometry(16, 24, (3, 3)), (2, 9, 9), integers=True)
    config = kernel.validate(LoneLayer.of(problem.layer), {"pixels": 40, "panel_percent": 33})
    assert config not in problem.configs(kernel)
    x, _ = problem.operands()
    assert problem.run(kernel, config, x, None).equal(problem.expected(x, None).float())


@pytest.mark.parametrize(
    "change", [{"m": 48}, {"m": 2**20}, {"m": 64.0}, {"warps": True}, {"overlap": 1}, {"other": 1}]
)
def test_a_config_that_cannot_run_is_refused(change):
    kernel = find_kernel("tiled", "cuda")
    problem = harness.make_problem(kernel, Geometry(16, 24), (2, 9, 9))
    with pytest.raises(Refusal, match="the saved config"):
        kernel.validate(LoneLayer.of(problem.layer), as_saved(problem.configs(kernel)[0]) | change)
