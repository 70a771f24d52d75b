"""Frozen, tensor-free descriptions of work that a fused kernel does in place of several nodes.

As with a `Layer`, sizes are what it is tuned for, and a packed kernel must be right at any size
for which `output_shapes` has an answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Epilogue
from sparsify.ir.layer import Layer, Target
from sparsify.ir.reference import reference

Shape = tuple[int, ...]
Weights = tuple[Tensor, Tensor | None]  # as a kernel's `pack` takes them


class Constants(NamedTuple):
    weights: Sequence[Weights]  # for each of `Region.layers`
    vectors: Tensor | None = None  # fp32, a row for each step of an epilogue


@dataclass(frozen=True)
class TensorType:
    """An input, as it arrives in the calibrated call."""

    shape: Shape
    dtype: torch.dtype
    layout: str = "NHWC"


class ShapeMismatch(Exception):
    """The inputs' shapes would make torch broadcast, or raise."""


@dataclass(frozen=True)
class Region:
    inputs: tuple[TensorType, ...]
    target: Target

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(self._layers_by_field().values())

    @property
    def out_dtype(self) -> torch.dtype:
        return self.inputs[0].dtype

    def without_mask(self) -> Self:
        blind: Any = {name: layer.without_mask() for name, layer in self._layers_by_field().items()}
        return replace(self, **blind)

    def bare(self) -> Self:
        """Only what moves values between pixels and channels: no activation or other step."""
        layers = self._layers_by_field().items()
        plain: Any = {name: replace(layer, activation=Activation()) for name, layer in layers}
        return replace(self, **plain)

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        """Or raises `ShapeMismatch`."""
        raise NotImplementedError

    def reference(self, constants: Constants, *inputs: Tensor) -> list[Tensor]:
        """The results in float64."""
        raise NotImplementedError

    def _layers_by_field(self) -> dict[str, Layer]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Layer)}


@dataclass(frozen=True)
class ConvEpilogue(Region):
    """A layer and a general epilogue, or the epilogue alone as one pass after any kernel.

    Inputs: `x`, in any dtype and layout; the layer's residual, if any; the addend, if any.
    """

    layer: Layer | None
    epilogue: Epilogue

    @property
    def out_dtype(self) -> torch.dtype:
        return self.epilogue.dtype

    def bare(self) -> Self:
        return replace(super().bare(), epilogue=replace(self.epilogue, steps=()))

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        shape = _through(self.layer, shapes[0])
        _require(shape[1] == _through(self.layer, self.inputs[0].shape)[1])
        results = self.epilogue.output_shapes(shape)
        _require(all(other == shape for other in shapes[1:]) and min(results[-1]) > 0)
        return results

    def reference(self, constants: Constants, *inputs: Tensor) -> list[Tensor]:
        x = inputs[0]
        if layer := self.layer:
            residual = inputs[1] if layer.has_residual else None
            x = reference(layer, x.to(layer.dtype), *constants.weights[0], residual)
        return self.epilogue(x.double(), constants.vectors, inputs[-1].double())


@dataclass(frozen=True)
class ConvChain(Region):
    """Layers without groups, back to back: `tail(body(head(x), residual))`.

    The residual is an input, or `shortcut` of an input: a 1x1 layer without padding, residual or
    activation, whose products go into the body's sums. With a head or a tail, the body is
    pointwise. The tail is always pointwise, and has no residual.

    Inputs: `x`; the head's residual, if any; the body's residual or the shortcut's input, if any.
    Results: the body's, and the tail's if there is one.
    """

    head: Layer | None
    body: Layer
    shortcut: Layer | None
    tail: Layer | None

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        inner = _through(self.head, shapes[0])
        if self.head and self.head.has_residual:
            _require(shapes[1] == inner)
        shape = _through(self.body, inner)
        if self.body.has_residual:
            _require(_through(self.shortcut, shapes[-1]) == shape)
        return [shape, _through(self.tail, shape)] if self.tail else [shape]

    def reference(self, constants: Constants, *inputs: Tensor) -> list[Tensor]:
        weights = iter(constants.weights)
        x, residual = inputs[0], inputs[-1] if self.body.has_residual else None
        if head := self.head:
            x = reference(head, x, *next(weights), inputs[1] if head.has_residual else None)
        body_weights = next(weights)
        if self.shortcut:
            residual = reference(self.shortcut, inputs[-1], *next(weights), None)
        out = reference(self.body, x, *body_weights, residual)
        return [out, reference(self.tail, out, *next(weights), None)] if self.tail else [out]


@dataclass(frozen=True)
class SqueezeExcite(Region):
    """Squeeze-and-excite: `project(y * expand(reduce(mean(y))))`, where `y = depthwise(x)`.

    Inputs: `x`; the projection's residual, if any.
    """

    depthwise: Layer | None
    reduce: Layer
    expand: Layer
    project: Layer | None

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        inner = _through(self.depthwise, shapes[0])
        _require(_through(self.expand, _through(self.reduce, inner)) == inner)
        shape = _through(self.project, inner)
        _require(all(other == shape for other in shapes[1:]))
        return [shape]

    def reference(self, constants: Constants, *inputs: Tensor) -> list[Tensor]:
        weights, x = iter(constants.weights), inputs[0].double()
        if self.depthwise:
            x = reference(self.depthwise, x, *next(weights), None)
        hidden = reference(self.reduce, x.mean((2, 3), keepdim=True), *next(weights), None)
        x = x * reference(self.expand, hidden, *next(weights), None)
        if project := self.project:
            x = reference(project, x, *next(weights), inputs[1] if project.has_residual else None)
        return [x]


@dataclass(frozen=True)
class GlobalPool(Region):
    """The mean of each channel of each image, and then the classifier that reads it, if any."""

    classifier: Layer | None

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        _require(min(shapes[0]) > 0 and shapes[0][1] == self.inputs[0].shape[1])
        return [_through(self.classifier, (*shapes[0][:2], 1, 1))]

    def reference(self, constants: Constants, *inputs: Tensor) -> list[Tensor]:
        x = inputs[0].double().mean((2, 3), keepdim=True)
        return [
            reference(self.classifier, x, *constants.weights[0], None) if self.classifier else x
        ]


def _through(layer: Layer | None, shape: Shape) -> Shape:
    _require(min(shape) > 0)
    if layer is None:
        return tuple(shape)
    out = layer.geometry.output_shape(shape[0], shape[2], shape[3])
    _require(shape[1] == layer.geometry.in_channels and min(out) > 0)
    return out


def _require(condition: bool) -> None:
    if not condition:
        raise ShapeMismatch
