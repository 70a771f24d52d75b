"""Spells a compiled layer in primitives."""

import math
from typing import Any

import torch

from sparsify.ir.primitives import (
    Convolve,
    Dequantise,
    Quantise,
    Shape,
)
from sparsify.ir.quantisation import Quantisation
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.terms import Term, affine, by_channel, mapped


def spell_layer(layer: Any, out: Shape, x: Term, residual: Term | None = None) -> Term | None:
    if not isinstance(layer, FusedLayer) or layer.border is not None or layer.form == "conv1d":
        return None
    x = as_read_by(layer, x)
    if layer.form == "linear":
        x = x.reshaped(math.prod(x.shape[:-1]), x.shape[-1], 1, 1)
    if len(x.shape) != 4 or (residual and residual.shape != out):
        return None
    shape = layer.geometry.output_shape(x.shape[0], *x.shape[2:])
    if (formats := layer.formats) is None:
        x = Term(Convolve(layer.geometry), (x, Term.of(layer.weight)), tuple(shape))
    else:
        x = _integer_product(layer, formats.input, x, tuple(shape))
    if formats and residual and isinstance(formats.residual, Quantisation):
        residual = residual.through(Dequantise(formats.residual))
    x = affine(x, None, None if layer.bias is None else by_channel(Term.of(layer.bias), x))
    x = affine(x.reshaped(*out), None, residual)
    x = x.through(layer.activation) if layer.activation else x
    if formats is None or not isinstance(formats.output, Quantisation):
        return x
    return _in_fp32(x).through(Quantise(formats.output))


def _integer_product(layer: FusedLayer, form: Quantisation, x: Term, shape: Shape) -> Term:
    """Tensor cores are given signed bytes."""
    assert layer.scales is not None
    taken = 128 + form.limits[0]
    signed = _in_fp32(mapped("sub", x, taken)) if taken else x
    fill = form.zero_point - taken
    sums = Term(Convolve(layer.geometry, fill), (signed, Term.of(layer.weight)), shape)
    vectors = -fill * layer.weight.sum((1, 2, 3)).float(), layer.scales * form.scale
    lacking, factors = (by_channel(Term.of(vector), sums) for vector in vectors)
    return _in_fp32(affine(affine(sums, None, lacking), factors, None))


def _in_fp32(term: Term) -> Term:
    """Otherwise new terms take the dtype of their node's result."""
    if term.dtype is None:
        term.dtype = torch.float32
        for operand in term.operands:
            _in_fp32(operand)
    return term


def as_read_by(layer: Any, x: Term) -> Term:
    """An 8-bit layer quantises a floating input as it reads."""
    if not (getattr(layer, "formats", None) and x.dtype and x.dtype.is_floating_point):
        return x
    return Term(Quantise(layer.formats.input), (x,), x.shape, layer.formats.input.dtype)
