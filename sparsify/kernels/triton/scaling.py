"""What a program is told about 8-bit tensors. Scales are arguments, so that layers share code."""

from dataclasses import replace

import torch
from torch import Tensor

from sparsify.ir.epilogues import Epilogue
from sparsify.ir.layer import Layer
from sparsify.ir.quantisation import Format, Quantisation

# A factor and a zero point for the input, the residual, the addend and the output.
Numbers = tuple[float, ...] | None


def numbers_for(
    x: Format | None = None,
    residual: Format | None = None,
    addend: Format | None = None,
    output: Format | None = None,
) -> Numbers:
    """A program rounds to the first and the last, so their factors are reciprocals."""
    forms = (x, -1), (residual, 1), (addend, 1), (output, -1)
    if not any(isinstance(form, Quantisation) for form, _ in forms):
        return None
    pairs = (
        (form.scale**power, float(form.zero_point))
        if isinstance(form, Quantisation)
        else (1.0, 0.0)
        for form, power in forms
    )
    return tuple(number for pair in pairs for number in pair)


def numbers_of(layer: Layer | None, epilogue: Epilogue | None = None) -> Numbers:
    addend, output = (epilogue.addend, epilogue.output) if epilogue else (None, None)
    if layer is None or (formats := layer.formats) is None:
        return numbers_for(addend=addend, output=output)
    return numbers_for(formats.input, formats.residual, addend, output or formats.output)


def as_constant(epilogue: Epilogue | None) -> Epilogue | None:
    """Without its scales."""
    has_any = epilogue and (epilogue.addend or epilogue.output)
    return replace(epilogue, addend=None, output=None) if epilogue and has_any else epilogue


def terms_of(
    layer: Layer, weight: Tensor, bias: Tensor | None, scales: Tensor | None, flips: bool = True
) -> Tensor | None:
    """The bias. For 8 bits, rows of biases, factors, and the int32 that each filter's sum lacks.

    Tensor cores are given signed bytes, so a program that `flips` has taken 128 from unsigned ones.
    """
    if layer.formats is None:
        return bias
    assert scales is not None
    x = layer.formats.input
    taken = 128 if flips and x.dtype == torch.uint8 else 0
    lacking = (taken - x.zero_point) * weight.flatten(1).sum(1, dtype=torch.int32)
    bias = torch.zeros_like(scales) if bias is None else bias.float()
    return torch.stack([bias, (scales.double() * x.scale).float(), lacking.view(torch.float32)])
