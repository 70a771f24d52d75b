"""How a layer's sums become its results: the constants for the last part of elementwise.cu."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Epilogue
from sparsify.ir.layer import Layer
from sparsify.ir.quantisation import Format, Quantisation, dtype_of
from sparsify.ir.regions import Constants
from sparsify.kernels.cuda.program import ELEMENTS

BYTES = {torch.uint8: "u8", torch.int8: "s8"}
ROWS = ("bias", "factor", "scale", "offset", "shortcut_scale", "shortcut_offset")
_COMMUTE_WITH_SCALING = ("identity", "relu", "leaky_relu", "hardtanh")
_COARSE_STEP = 2**-6  # the hardware's tanh puts a SiLU off by under a third of this


class Recipe(NamedTuple):
    """Mirrors `Recipe` in elementwise.cu. No scale is part of it, so layers share programs."""

    activation: str = "identity"
    residual: str = "none"
    output: str = "half"
    adds_last: bool = False
    has_offsets: bool = False
    has_gain: bool = False
    has_zero_point: bool = False
    is_coarse: bool = False

    def __str__(self) -> str:
        types = f"Activation::{self.activation}, Type::{self.residual}, Type::{self.output}"
        return f"(Recipe{{{types}, {', '.join(str(flag).lower() for flag in self[3:])}}})"


class Numbers(ctypes.Structure):
    """Mirrors `Numbers` in elementwise.cu."""

    _fields_ = [
        (name, ctypes.c_float) for name in ("alpha", "beta", "gain", "zero_point", "residual_zero")
    ]


@dataclass(frozen=True)
class Finish:
    activation: Activation
    input: Format
    output: Format
    residual: Format | None = None
    shortcut: Format | None = None  # of its input
    adds_last: bool = False  # the residual is scaled by filter, and comes after the activation

    @staticmethod
    def of(
        layer: Layer,
        shortcut: Layer | None = None,
        epilogue: Epilogue | None = None,
        addend: torch.dtype | None = None,
    ) -> "Finish":
        """An `epilogue` may add an `addend` of that dtype, and change the output's format."""
        output: Format = layer.formats.output if layer.formats else layer.dtype
        residual: Format | None = None
        if layer.has_residual and not shortcut:
            residual = (layer.formats and layer.formats.residual) or layer.residual_dtype
        if epilogue and not isinstance(output, Quantisation):
            output = epilogue.output or epilogue.dtype
        if epilogue and epilogue.has_addend:
            residual = epilogue.addend or addend
        adds_last = bool(epilogue and epilogue.has_addend)
        second = _input(shortcut) if shortcut else None
        return Finish(layer.activation, _input(layer), output, residual, second, adds_last)

    def require_supported(self, kernel: str) -> None:
        if len(self._floating) > 1 or self._floating - ELEMENTS.keys():
            found = " and ".join(sorted(map(str, self._floating)))
            raise Refusal(f"{kernel} adds and writes 8 bits or one 16-bit dtype here, not {found}")
        if self.shortcut and self.is_integer != isinstance(self.shortcut, Quantisation):
            raise Refusal(f"{kernel} needs a layer and its shortcut both in 8 bits, or neither")

    @property
    def _floating(self) -> set[torch.dtype]:
        forms = (self.input, self.output, self.residual, self.shortcut)
        return {form for form in forms if isinstance(form, torch.dtype)}

    @property
    def element(self) -> str:
        return next((ELEMENTS[dtype] for dtype in self._floating if dtype in ELEMENTS), "f16")

    @property
    def is_integer(self) -> bool:
        return isinstance(self.input, Quantisation)

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
        """Of the input, the output, and the residual or the shortcut's input."""
        addend = self.shortcut or self.residual or self.output
        return dtype_of(self.input), dtype_of(self.output), dtype_of(addend)

    @property
    def _gains(self) -> tuple[float, float]:
        """What turns a value into the output's steps: one before the activation, one after."""
        gain = 1 / _scale(self.output)
        return (gain, 1.0) if self.activation.name in _COMMUTE_WITH_SCALING else (1.0, gain)

    @property
    def recipe(self) -> Recipe:
        name, output = self.activation.name, _type(self.output)
        saturates_at_zero = output == "u8" and not (_zero_point(self.output) or self.adds_last)
        return Recipe(
            "identity" if name == "relu" and saturates_at_zero else name,
            _type(self.residual),
            output,
            self.adds_last,
            has_offsets=bool(_zero_point(self.input) or _zero_point(self.shortcut)),
            has_gain=output != "half" and name not in _COMMUTE_WITH_SCALING,
            has_zero_point=bool(_zero_point(self.output)),
            is_coarse=name == "silu" and output != "half" and _scale(self.output) >= _COARSE_STEP,
        )

    @property
    def numbers(self) -> Numbers:
        (early, late), activation = self._gains, self.activation
        bounds = early if activation.name == "hardtanh" else 1.0
        zero = 2**23 + _zero_point(self.residual) + 128 * (_type(self.residual) == "s8")
        alpha, beta = activation.alpha * bounds, activation.beta * bounds
        return Numbers(alpha, beta, late, _zero_point(self.output), zero)

    def vectors(self, constants: Constants, filters: int) -> Tensor:
        """fp32, as [each of ROWS][filter], padded to `filters`. Offsets are the bits of int32s.

        `constants` are the layer's, then its shortcut's.
        """
        (early, late), first = self._gains, constants.weights[0][0]
        table = first.new_zeros(len(ROWS), filters, dtype=torch.float32)
        bias, factor, *pairs = table[:, : len(first)]
        for _, own in constants.weights:
            if own is not None:
                bias += own.detach().to(bias)
        bias *= early
        factor += _scale(self.residual) * early * (late if self.adds_last else 1.0)
        if self.adds_last and constants.vectors is not None:
            factor *= constants.vectors[0].to(factor)
        for number, (weight, _) in enumerate(constants.weights):
            scale, offset = pairs[2 * number : 2 * number + 2]
            form = self.shortcut if number else self.input
            scale += early * _scale(form)
            if isinstance(form, Quantisation):
                scale *= constants.scales[number].to(scale)
                offset.view(torch.int32).copy_(-form.zero_point * weight.sum((1, 2, 3)))
        return table


def _input(layer: Layer) -> Format:
    return layer.formats.input if layer.formats else layer.dtype


def _type(form: Format | None) -> str:
    return "none" if form is None else BYTES.get(dtype_of(form), "half")


def _scale(form: Format | None) -> float:
    return form.scale if isinstance(form, Quantisation) else 1.0


def _zero_point(form: Format | None) -> int:
    return form.zero_point if isinstance(form, Quantisation) else 0
