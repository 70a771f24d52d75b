"""The portable 8-bit kernel, and the bench that holds the others to the reference."""

from dataclasses import replace

import pytest
import torch

from sparsify.calibration.bench import Bench
from sparsify.calibration.measuring import Subject
from sparsify.errors import Fault
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry, Target
from sparsify.ir.quantisation import Formats
from sparsify.ir.regions import LoneLayer
from sparsify.kernels import kernels_for
from sparsify.kernels.layouts import NHWC
from tests.kernels import int8_cases as cases

GEOMETRIES = [
    Geometry(3, 8, (7, 7), (2, 2), (3, 3, 3, 3)),
    Geometry(160, 5, (3, 3), padding=(1, 0, 2, 1)),
    Geometry(6, 4, (2, 3), (2, 1), (1, 1, 0, 0), (2, 2), groups=2),
    Geometry(6, 6, (3, 3), (2, 2), (1, 1, 1, 1), groups=6),
    Geometry(1100, 3),
]
FORMATS = [
    Formats(cases.UNSIGNED, cases.UNSIGNED, cases.SIGNED),
    Formats(cases.SHIFTED, cases.SHIFTED_SIGNED, torch.float16),
    Formats(cases.SHIFTED_SIGNED, torch.float32),
]


def dense(geometry, formats, device, **fields):
    layer, constants = cases.int8_layer(
        geometry, (2, 7, 8), Target.of(device), device, formats, **fields
    )
    region = LoneLayer.of(layer)
    (kernel,) = kernels_for(region, "dense")
    return region, constants, kernel, kernel.configs(region, [constants.weights[0][0] != 0])[0]


@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_it_is_exact(geometry, formats, device):
    for extreme in (False, True):
        region, constants, kernel, config = dense(
            geometry, formats, device, extreme=extreme, activation=Activation("hardtanh", -6, 6)
        )
        inputs = cases.inputs_of(region, device, extreme)
        results = kernel.run(kernel.pack(region, config, constants), inputs)
        cases.assert_exact(region, constants, inputs, results)
        assert NHWC.holds(results[0])
    Bench(region, constants, device).checked(kernel, config)


def test_sums_past_24_bits_are_exact(device):
    region, constants, kernel, config = dense(
        Geometry(4097, 2), Formats(cases.UNSIGNED, torch.float32), device, has_bias=False
    )
    weight = constants.weights[0][0].fill_(127)
    weight[:, 2049:] = -127
    x = torch.full(region.inputs[0].shape, 255, dtype=torch.uint8, device=device)
    (out,) = kernel.run(kernel.pack(region, config, constants), [x])
    assert (out == 255 * 127 * cases.UNSIGNED.scale * constants.scales[0][:, None, None]).all()


def _forgets_a_byte(right):
    out = NHWC.empty(right.shape, right)
    out.permute(NHWC.order).view(-1)[:-1] = right.permute(NHWC.order).reshape(-1)[:-1]
    return out


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_forgets_a_byte, "unwritten"),
        (lambda right: right - (right > 0).to(right.dtype), "wrong result"),
        (lambda right: right.to(torch.uint8), "gave torch.uint8"),
    ],
)
def test_the_bench_catches(spoil, message, device):
    region, constants, kernel, config = dense(
        GEOMETRIES[1], Formats(cases.UNSIGNED, cases.SIGNED), device
    )
    wrong = replace(kernel, run=lambda *args: [spoil(kernel.run(*args)[0])])
    with pytest.raises(Fault, match=message):
        Bench(region, constants, device).checked(wrong, config)


def test_layers_share_measurements_whatever_their_scales():
    region = dense(GEOMETRIES[0], FORMATS[0], torch.device("cpu"))[0]

    def subject(**changes):
        formats = replace(FORMATS[0], input=replace(cases.UNSIGNED, **changes))
        return Subject(LoneLayer.of(replace(region.layer, formats=formats)))

    assert subject() == subject(scale=0.3) != subject(zero_point=3) == subject(zero_point=9)
    assert subject() != subject(dtype=torch.int8)
