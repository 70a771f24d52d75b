"""`two_four` and `patch` from sm_80's instructions: on any GPU since, or emulated."""

import random
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import sparsify
from sparsify.errors import Refusal, SparsifyError
from sparsify.ir import hardware
from sparsify.ir.activations import Activation
from sparsify.ir.hardware import FEATURES, features_of, held_to
from sparsify.ir.layer import Geometry, Target
from sparsify.ir.regions import LoneLayer
from sparsify.kernels import find_kernel
from sparsify.kernels.building import dry_run
from sparsify.kernels.cuda import nvrtc
from sparsify.kernels.cuda.launch import Divisor
from tests.kernels import int8_cases
from tests.kernels.ampere_cases import Case, random_case
from tests.kernels.harness import HAS_GPU, HAS_HOPPER
from tests.kernels.hopper_cases import assert_same, same
from tests.kernels.int8_cases import SHIFTED, SHIFTED_SIGNED, SIGNED, UNSIGNED

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="needs torch's CUDA wheels")
CARDS = [capability for capability, own in FEATURES.items() if not own.has_wgmma]
BF16 = (torch.bfloat16,) * 3
CASES = {
    "2:4": (same(96, 72), (2, 9, 5), "2:4"),
    "conflicts": (same(96, 128), (1, 7, 9), "conflicts", "residual", BF16),
    "strided": (same(64, 64, 2), (2, 13, 9), "crowded", "shortcut"),
    "gaps": (Geometry(400, 128), (1, 9, 13), "gaps", "adds"),
    "pooled": (same(40, 24), (2, 9, 7), "dense", "both"),
    "1-D": (Geometry(32, 64, (1, 5), padding=(0, 0, 2, 2)), (3, 1, 45), "2:4"),
    "padded bytes": (same(80, 48), (1, 6, 7), "conflicts", "pools", (SHIFTED, SIGNED, SIGNED)),
    "two scales": (
        Geometry(131, 64),
        (1, 5, 9),
        "dense",
        "shortcut",
        (UNSIGNED, *[SHIFTED_SIGNED] * 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_offered_tiles_are_exact(name):
    case = Case(*CASES[name])
    for tile in case.configs()[: 2 if HAS_GPU else 1]:
        assert case.kernel.validate(case.region, tile.to_dict()) == tile
        case.assert_exact(tile)


@pytest.mark.parametrize("seed", range(16) if HAS_GPU else range(2, 9))
def test_any_tile_is_exact_for_any_geometry_form_and_formats(seed):
    case, tile = random_case(seed)
    case.assert_exact(tile)


@pytest.mark.parametrize("size", [(1, 1, 1), (5, 2, 3), (1, 16, 37)])
def test_a_packed_layer_is_exact_at_other_sizes(size):
    case = Case(*CASES["2:4"])
    tile = case.configs()[0]
    case.region = LoneLayer.of(replace(case.region.layer, input_size=size))
    case.assert_exact(tile)


def test_nan_reaches_only_its_receptive_field_and_inf_meets_no_made_up_zero():
    case = Case(same(32, 32), (2, 8, 6), "crowded", activation=Activation())
    weight = case.constants.weights[0][0]
    weight[:, :4] = 1  # so that channel 2 is in a second step
    (x,) = case.inputs()
    x[0, 2, 7, 5], x[1, 2, 0, 0] = torch.nan, torch.inf
    (out,) = case.run(case.tile(2, 7, 1, 2, 1, 1, 1, 6), [x])
    expected = case.region.reference(case.constants, x.nan_to_num(0, 0))[0]
    expected[0, :, 6:, 4:], expected[1, :, :2, :2] = torch.nan, torch.inf
    assert_same(out, expected)


@pytest.mark.parametrize("capability", CARDS)
def test_each_card_builds_its_kernels_without_spills(capability):
    if capability not in nvrtc.capabilities():
        pytest.skip("this NVRTC is older than the card")
    bytes_ = (UNSIGNED, UNSIGNED, UNSIGNED)
    work = [("conflicts", "residual", BF16), ("dense", "alone", bytes_)]
    work = [("dense", "pools"), ("2:4", "residual", bytes_)] if capability % 2 else work
    for mask, *rest in work:
        case = Case(same(128, 128), (32, 28, 28), mask, *rest, target=Target.example(capability))
        packed = case.kernel.pack(case.region, case.configs()[0], case.constants)
        assert packed.plan.shared_bytes(packed.plan.stages) <= FEATURES[capability].shared_memory
        program = packed.program
        assert f"--gpu-architecture=sm_{capability}" in program.options
        _, log = nvrtc.compile_cubin(program.source(), [*program.options, "--ptxas-options=-v"])
        assert " 0 bytes spill stores" in log, log


def test_a_newer_gpu_assembles_the_same_source_for_itself():
    held = replace(Target.example(80), chip=90)
    case = Case(*CASES["2:4"], target=held)
    with dry_run() as programs:
        case.run(case.configs()[0], case.inputs())
    assert "--gpu-architecture=sm_90" in programs[-1].options
    assert re.search(r"\.target sm_80\b.*cp\.async.*mma\.sp", programs[-1].ptx(), re.S)


def test_each_card_gets_its_own_kernel_and_refuses_the_others_tiles():
    kernel, case = find_kernel("two_four", "cuda"), Case(same(64, 64), (8, 14, 14), "2:4")
    masks = [case.constants.weights[0][0] != 0]
    ampere, hopper, turing = (
        LoneLayer.of(replace(case.region.layer, target=Target.example(n))) for n in (80, 90, 75)
    )
    for own, other in ((ampere, hopper), (hopper, ampere)):
        saved = kernel.configs(own, masks)[0].to_dict()
        assert ("warpgroups" in saved) == (own is hopper)
        with pytest.raises(Refusal, match="the saved config"):
            kernel.validate(other, saved)
    with pytest.raises(Refusal, match="sm_80 or later, got sm_75"):
        kernel.configs(turing, masks)


def test_a_saved_tile_must_fit_the_card():
    roomy, small = (
        Case(same(256, 256), (8, 14, 14), "2:4", target=Target.example(n)) for n in (80, 86)
    )
    numbers = 4, 7, 4, 2, 1, 2, 1, 14
    assert roomy.tile(*numbers).filters == 256
    for case, wrong in (
        (small, numbers),
        (roomy, (4, 7, 8, 8, 1, 1, 1, 14)),
        (roomy, (4, 7, 1, 1, 2, 1, 1, 14)),
    ):
        with pytest.raises(Refusal, match=r"cannot fit|more splits"):
            case.tile(*wrong)


@pytest.mark.parametrize(
    "geometry",
    [
        same(64, 64, 2, taps=7),
        same(256, 256, dilation=36),
        same(16, 16, 4, taps=11),
        Geometry(16, 1),
    ],
    ids=["7x7", "dilated", "11x11", "one filter"],
)
def test_awkward_layers_have_tiles_on_the_smallest_card(geometry):
    assert Case(geometry, (2, 56, 56), "2:4", target=Target.example(86)).configs()


def test_division_by_multiplying_is_exact():
    pick = random.Random(0).randrange
    for value in [*range(1, 70), 2**31 - 1, *(pick(1, 2 ** pick(1, 32)) for _ in range(300))]:
        divisor, top = Divisor.of(value), (2**31 - 1) // value * value
        for n in (0, value - 1, value, top - 1, top, 2**31 - 1, pick(2**31)):
            assert n * divisor.multiplier >> divisor.shift == n // value


def test_cards_that_the_table_lacks_count_as_the_one_before_but_never_as_hopper():
    found = [features_of(capability) for capability in (88, 91, 103, 121, 150)]
    assert found == [FEATURES[capability] for capability in (87, 89, 100, 120, 120)]
    assert not any(features_of(capability).has_sparse_cores for capability in (0, 70, 75))


def test_only_a_newer_and_roomier_gpu_is_held():
    def acting(capability):
        with held_to(capability):
            return [hardware.acting_capability(own) for own in (0, 80, 89, 90, 100)]

    assert acting(80) == [0, 80, 89, 80, 80]
    assert acting(86) == [0, 80, 86, 86, 86]
    assert acting(90) == acting(120) == [0, 80, 89, 90, 100]
    with pytest.raises(SparsifyError, match="one of 80, 86"):
        acting(75)


@pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("kernel", ["two_four", "tiled"])
def test_a_model_compiles_held_to_sm_80(kernel):
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 128, 1)
    model = sparsify.prune(nn.Sequential(*layers).cuda().half().eval(), 0.9)
    x = int8_cases.draw((4, 64, 14, 14), torch.float16, "cuda")
    with held_to(80), torch.no_grad():
        fast = sparsify.compile(model, x, kernels=[kernel], cache=False)
        torch.testing.assert_close(fast(x), model(x), atol=5e-3, rtol=5e-3)
    report = sparsify.report(fast)
    assert report.device.endswith("held to sm_80")
    assert {layer.kernel for layer in report.layers} == {kernel}
