"""The meaning that 8-bit kernels are held to, against sums written out in Python's integers."""

import itertools

import pytest
import torch

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry, Target
from sparsify.ir.quantisation import Formats, Quantisation
from sparsify.ir.regions import LoneLayer
from sparsify.kernels import KERNELS
from tests.kernels.int8_cases import SHIFTED, SHIFTED_SIGNED, SIGNED, draw, int8_layer

CPU = torch.device("cpu")


def small_layer():
    geometry, formats = (
        Geometry(3, 4, (3, 3), padding=(1,) * 4),
        Formats(SHIFTED, SHIFTED_SIGNED, SIGNED),
    )
    activation = Activation("relu")
    return int8_layer(geometry, (1, 3, 3), Target.of(CPU), CPU, formats, activation=activation)


def test_quantising_rounds_to_even_and_saturates():
    x = torch.tensor([-torch.inf, -1.75, 0.25, 0.75, 1.25, 200.0, torch.inf])
    assert Quantisation(0.5, 3, torch.uint8).quantise(x).tolist() == [0, 0, 3, 5, 5, 255, 255]


def test_the_reference_is_integer_arithmetic_in_which_padding_adds_nothing():
    layer, constants = small_layer()
    x, residual = draw((1, 3, 3, 3), torch.uint8, CPU), draw((1, 4, 3, 3), torch.int8, CPU)
    (out,) = LoneLayer.of(layer).reference(constants, x, residual)
    ((weight, bias),), (scales,) = constants.weights, constants.scales
    for k, i, j in itertools.product(range(4), range(3), range(3)):
        total = sum(
            (int(x[0, c, i + r - 1, j + s - 1]) - 37) * int(weight[k, c, r, s])
            for c, r, s in itertools.product(range(3), repeat=3)
            if 0 <= i + r - 1 < 3 and 0 <= j + s - 1 < 3
        )
        real = total * float(scales[k]) / 16 + float(bias[k]) + int(residual[0, k, i, j]) / 8
        assert out[0, k, i, j] == min(127, round(max(real, 0) * 8) - 91)


def test_a_kernel_is_offered_eight_bits_only_if_it_takes_them():
    layer, constants = small_layer()
    for kernel in (kernel for kernel in KERNELS if not kernel.takes_int8):
        with pytest.raises(Refusal, match="8-bit"):
            kernel.configs(LoneLayer.of(layer), [constants.weights[0][0] != 0])
