"""The CPU engine in 8 bits, against the integer reference."""

import copy
import random

import pytest
import torch

from sparsify.errors import Refusal
from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.layer import Geometry, Target
from sparsify.ir.quantisation import Formats, Quantisation
from sparsify.ir.regions import Constants, LoneLayer
from sparsify.kernels.cpu import csr, depthwise, host, library, panel
from sparsify.kernels.cpu.tiling import ByteTiling
from tests.kernels import cpu_cases, tape_cases
from tests.kernels.int8_cases import SHIFTED, SIGNED, UNSIGNED, assert_exact, inputs_of, int8_layer

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the CPU engine")
FORMS = {
    "anywhere": (csr.KERNEL, ByteTiling(8, 100, False)),
    "in runs": (csr.KERNEL, ByteTiling(12, 100, True)),
    "dense": (panel.KERNEL, ByteTiling(12, 75, True)),
    "depthwise": (depthwise.KERNEL, depthwise.Rows()),
}
each_form = pytest.mark.parametrize("form", FORMS)


def case(form, formats, channels=12, taps=3, **fields):
    groups = channels if form == "depthwise" else 1
    geometry = Geometry(channels, channels, (taps, taps), padding=(1, 1, 1, 1), groups=groups)
    target = Target.of(torch.device("cpu"))
    layer, constants = int8_layer(geometry, (1, 23, 23), target, "cpu", formats, **fields)
    return LoneLayer.of(layer), constants


def run(form, region, constants, inputs):
    kernel, config = FORMS[form]
    return kernel.run(kernel.pack(region, config, constants), inputs)


def test_the_engine_has_this_processors_dot_products():
    is_plain_x86 = host.instruction_sets()[0] in (host.AVX2, host.AVX512)
    assert library.load().pairs_saturate() == is_plain_x86


@pytest.mark.parametrize("kernel", cpu_cases.INT8_KERNELS, ids=lambda kernel: kernel.name)
def test_any_geometry_format_blocking_and_strides_are_exact(kernel):
    rng = random.Random(1)
    for _ in range(200 if kernel is csr.KERNEL else 100):
        cpu_cases.check_int8(rng, kernel)


def test_random_tapes_of_bytes_are_exact():
    rng = random.Random(1)
    for _ in range(150):
        cpu_cases.check_tape(rng, True, [tape_cases.in_bytes])


@each_form
@pytest.mark.parametrize("weights", [(-128,), (127,), (64, 65), (-64, -65, 127)])
@pytest.mark.parametrize(
    "byte", [Quantisation(1, 0, torch.uint8), Quantisation(1, -128, torch.int8)]
)
def test_the_largest_products_in_every_lane_do_not_saturate(form, weights, byte):
    region, constants = case(
        form, Formats(byte, torch.float32), 40, 22 if form == "depthwise" else 3
    )
    weight = constants.weights[0][0]
    weight.copy_(torch.tensor(weights).repeat(weight.numel())[: weight.numel()].view(weight.shape))
    constants = Constants([(weight, None)], scales=[torch.ones(len(weight))])
    x = torch.full(region.inputs[0].shape, byte.limits[1], dtype=byte.dtype)
    assert_exact(region, constants, [x], run(form, region, constants, [x]))


@each_form
def test_results_far_beyond_32_bits_saturate(form):
    region, constants = case(form, Formats(SIGNED, SHIFTED))
    constants.scales[0].fill_(2.0**40)
    inputs = inputs_of(region, "cpu")
    assert_exact(region, constants, inputs, run(form, region, constants, inputs))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation_and_scale_is_within_a_step(name):
    formats = Formats(
        SIGNED, Quantisation(0.013, 21, torch.uint8), Quantisation(0.021, -3, torch.int8)
    )
    region, constants = case("anywhere", formats, activation=Activation(name, 0.1, 2))
    constants.scales[0].mul_(0.37)
    inputs = inputs_of(region, "cpu")
    (out,) = run("anywhere", region, constants, inputs)
    errors = (out - region.reference(constants, *inputs)[0]).abs()
    assert errors.max() <= 1 and errors.mean() < 1e-3


def test_runs_of_four_are_offered_where_the_zeros_have_them():
    region, _ = case("anywhere", None, 64)
    scattered = torch.rand(64, 64, 3, 3) < 0.1
    in_runs = scattered[:, ::4].repeat_interleave(4, 1)
    assert not any(config.in_runs for config in csr.KERNEL.configs(region, [scattered]))
    assert (first := csr.KERNEL.configs(region, [in_runs])[0]).in_runs
    assert csr.KERNEL.validate(region, first.to_dict()) == first


def test_what_could_not_be_exact_is_refused():
    with pytest.raises(Refusal, match="at most 512"):
        depthwise.KERNEL.validate(case("depthwise", None, taps=23)[0], {})
    with pytest.raises(Refusal, match="in_runs=False"):
        panel.KERNEL.validate(case("dense", None)[0], FORMS["anywhere"][1].to_dict())
    region, constants = case("dense", Formats(UNSIGNED, UNSIGNED))
    with pytest.raises(RuntimeError, match=r"packed to read torch\.uint8, got torch\.int8"):
        run("dense", region, constants, [inputs_of(region, "cpu")[0].to(torch.int8)])


@each_form
def test_a_copy_has_arrays_of_its_own(form):
    (region, constants), (kernel, config) = case(form, Formats(SHIFTED, SIGNED)), FORMS[form]
    packed, inputs = copy.deepcopy(kernel.pack(region, config, constants)), inputs_of(region, "cpu")
    assert_exact(region, constants, inputs, kernel.run(packed, inputs))
