"""The stem on a Hopper GPU, or else through the emulator; and its build, which needs neither."""

import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.epilogues import Step
from sparsify.ir.layer import Geometry
from sparsify.ir.regions import ShapeMismatch
from sparsify.kernels import building
from sparsify.kernels.cuda import nvrtc
from sparsify.kernels.cuda.sm90.patch import CONV_EPILOGUE
from sparsify.kernels.cuda.sm90.stem.space import Strip
from tests.kernels import harness
from tests.kernels.harness import AMPERE, HAS_HOPPER, HOPPER
from tests.kernels.hopper_cases import assert_same, finished, make_problem, max_pool, same

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="needs torch's CUDA wheels")
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
RELU = Activation("relu")
RESNET = same(3, 64, stride=2, taps=7)
POOLS = [
    None,
    max_pool(2),
    max_pool(2, 1, ceil_mode=True),
    max_pool(3, 1),
    max_pool(3),
    max_pool(3, ceil_mode=True),
    max_pool(3, 1, ceil_mode=True),
]
STEPS = [
    *(Step(operation) for operation in ("scale", "shift", "maximum", "minimum", "slope")),
    Step("activation", RELU),
    Step("activation", Activation("hardtanh", -3.0, float("inf"))),
]


@pytest.mark.parametrize("pool", [None, *POOLS])
@settings(max_examples=6)
@given(data=st.data())
def test_any_stem_is_exact_at_any_size_and_spreads_no_nan(pool, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = Geometry(
        data.draw(st.sampled_from([3, 1, 2, 4, 5, 8])),
        data.draw(st.sampled_from([64, 16, 19, 32, 72, 128])),
        data.draw(harness.pairs(1, 7)),
        data.draw(harness.pairs(1, 2)),
        data.draw(harness.pairs(0, 3)) + data.draw(harness.pairs(0, 3)),
    )
    sizes = st.tuples(st.integers(1, 3), st.integers(7, 20), st.sampled_from([40, 7, 16, 33, 261]))
    dtype = data.draw(st.sampled_from([torch.float16, torch.bfloat16]))
    problem = make_problem(
        geometry,
        data.draw(sizes),
        dtype,
        mask=torch.ones(geometry.weight_shape, dtype=torch.bool),
        activation=data.draw(harness.exact_activations),
        has_bias=data.draw(st.booleans()),
        target=replace(HOPPER, processors=data.draw(st.sampled_from([1, 132]))),
    )
    case = finished(
        problem,
        data.draw(st.lists(st.sampled_from(STEPS), max_size=3)),
        pool,
        in_dtype=data.draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32])),
        out_dtype=data.draw(st.sampled_from([dtype, dtype, torch.float32])),
    )
    clean, dirty = case.inputs(), case.inputs(data.draw(sizes))
    dirty[0].view(-1)[torch.randint(dirty[0].numel(), (3,))] = dirty[0].new_tensor(
        [torch.nan, torch.inf, -torch.inf]
    )
    try:
        for inputs in (clean, dirty):
            case.region.output_shapes(inputs[0].shape)
    except ShapeMismatch:
        assume(False)
    strip = data.draw(st.sampled_from(case.configs(CONV_EPILOGUE)))
    case.assert_exact(CONV_EPILOGUE, strip, clean, data.draw(harness.layouts))
    case.assert_exact(CONV_EPILOGUE, strip, dirty, data.draw(harness.layouts), into_range=True)


@pytest.mark.parametrize(
    ("geometry", "pool"),
    [
        pytest.param(RESNET, max_pool(3, 1), id="resnet"),
        pytest.param(Geometry(3, 64, (3, 3), (2, 2)), max_pool(3, ceil_mode=True), id="squeezenet"),
        pytest.param(same(3, 32, stride=2), None, id="mobilenet"),
        pytest.param(same(3, 64), None, id="vgg"),
        pytest.param(same(3, 128, taps=5), None, id="5x5"),
        pytest.param(same(8, 64), max_pool(2), id="8-channels"),
    ],
)
def test_the_strips_of_known_networks_are_exact(geometry, pool):
    case = finished(make_problem(geometry, (32, 224, 224), activation=RELU), pool=pool)
    size = (9, 224, 224) if HAS_HOPPER else (1, 9, 224)
    inputs = case.inputs(size)
    for strip in case.configs(CONV_EPILOGUE):
        case.assert_exact(CONV_EPILOGUE, strip, inputs, "NCHW")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_is_right_before_the_pool(name):
    problem = make_problem(
        same(3, 16), (1, 8, 8), integers=False, activation=Activation(name, -0.25, 1.5)
    )
    case = finished(problem, pool=max_pool(3, 1), out_dtype=torch.float32)
    (x,) = case.inputs()
    x[0, 1, 0, 0] = torch.nan
    (out,) = case.run(CONV_EPILOGUE, Strip(16), [x])
    expected = case.expected([x])[0].float()
    torch.testing.assert_close(out.cpu(), expected, atol=2e-5, rtol=2e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("geometry", "layer", "options", "reason"),
    [
        (RESNET, {"target": AMPERE}, {}, "got sm_80"),
        (RESNET, {"dtype": torch.float32}, {}, "fp16 or bf16, got fp32"),
        (RESNET, {"has_residual": True}, {}, "no second input"),
        (same(3, 64, stride=4), {}, {}, r"got \(4, 4\)"),
        (same(3, 64, dilation=2), {}, {}, r"and \(2, 2\)"),
        (same(3, 64, taps=15), {}, {}, "15x15 filter in registers"),
        (RESNET, {}, {"pool": max_pool(4)}, "2x2 or 3x3"),
        (RESNET, {}, {"pool": replace(max_pool(2), is_average=True)}, "only by the maximum"),
        (RESNET, {}, {"pool": max_pool(2), "keeps_unpooled": True}, "nothing else reads"),
        (RESNET, {}, {"in_dtype": torch.float64}, "float64"),
    ],
)
def test_refusals_name_the_cause(geometry, layer, options, reason):
    with pytest.raises(Refusal, match=reason):
        finished(make_problem(geometry, (1, 20, 20), **layer), **options).configs(CONV_EPILOGUE)


def test_a_dry_run_lists_a_program_that_a_worker_can_build():
    case = finished(make_problem(same(8, 24), (1, 8, 8)), STEPS, out_dtype=torch.float32)
    with building.dry_run() as programs:
        case.run(CONV_EPILOGUE, Strip(16), case.inputs())
    program = pickle.loads(pickle.dumps(programs[-1]))
    assert program.build().startswith(b"\x7fELF")
    assert "wgmma.mma_async" in program.ptx()


@needs_hopper
@pytest.mark.parametrize("pool", [None, max_pool(2)], ids=["unpooled", "pooled"])
def test_an_output_of_more_than_2_to_the_31_elements(pool):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB of free GPU memory")
    case = finished(
        make_problem(same(3, 128, taps=5), (16400 if pool else 4100, 64, 64)), pool=pool
    )
    (x,) = case.inputs()
    (out,) = case.run(CONV_EPILOGUE, case.configs(CONV_EPILOGUE)[0], [x])
    assert_same(out[-2:].cpu(), case.expected([x[-2:]])[0])
    assert not out.isnan().any()
