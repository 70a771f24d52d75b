"""Made-up 8-bit layers whose every step is exact in fp32, so results are compared bit for bit."""

import math
from dataclasses import replace

import torch

from sparsify.ir.layer import Layer, mask_digest
from sparsify.ir.quantisation import EIGHT_BITS, Formats, Quantisation
from sparsify.ir.regions import Constants
from sparsify.kernels.layouts import NHWC

UNSIGNED = Quantisation(2**-4, 0, torch.uint8)
SIGNED = Quantisation(2**-3, 0, torch.int8)
SHIFTED = Quantisation(2**-4, 37, torch.uint8)
SHIFTED_SIGNED = Quantisation(2**-3, -91, torch.int8)
QUANTISATIONS = (UNSIGNED, SIGNED, SHIFTED, SHIFTED_SIGNED)


def draw(shape, dtype, device, extreme=False):
    """Any bytes, or only the least and the greatest. Floating values are small eighths."""
    if dtype not in EIGHT_BITS:
        return (torch.randint(-40, 41, shape) / 8).to(device, dtype)
    steps = torch.randint(0, 2, shape) * 255 if extreme else torch.randint(0, 256, shape)
    return (steps + torch.iinfo(dtype).min).to(device, dtype)


def int8_layer(geometry, size, target, device, formats=None, mask=None, extreme=False, **fields):
    """The layer, and its constants. Its outputs spread over their range, and some saturate."""
    formats = formats or Formats(UNSIGNED, UNSIGNED)
    weight = draw(geometry.weight_shape, torch.int8, device, extreme)
    if mask is not None:
        weight *= mask.to(device)
    spread = weight.float().flatten(1).norm(dim=1).clamp(min=1) * 128 * formats.input.scale
    # A sum times its scale, plus a bias in quarters, must fit fp32's 24 bits.
    scales = (4 / spread).log2().round().clamp(min=-14).exp2()
    bias = torch.randint(-8, 9, scales.shape).to(device) / 4
    fields = {"has_bias": True, "has_residual": formats.residual is not None} | fields
    layer = Layer(geometry, size, torch.int8, target, formats=formats, **fields)
    weight = weight.contiguous(memory_format=torch.channels_last)
    constants = Constants([(weight, bias if layer.has_bias else None)], scales=[scales])
    return replace(layer, mask_digest=mask_digest(weight)), constants


def joined(*constants):
    """Of a region with several layers, in the order of `Region.layers`."""
    return Constants([c.weights[0] for c in constants], scales=[c.scales[0] for c in constants])


def inputs_of(region, device, extreme=False):
    return [NHWC.convert(draw(x.shape, x.dtype, device, extreme)) for x in region.inputs]


def assert_exact(region, constants, inputs, results):
    expected = region.reference(constants, *inputs)
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        wrong = (result != wanted.to(result)).nonzero()
        assert not len(wrong), (
            f"result {number}: {len(wrong)} of {math.prod(result.shape)} differ, at "
            f"{wrong[:6].tolist()}: {result[*wrong[:6].T].tolist()} "
            f"for {wanted.to(result)[*wrong[:6].T].tolist()}"
        )
