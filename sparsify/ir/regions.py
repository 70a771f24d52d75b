"""Regions: the work of one kernel, as a small graph of `ops` without tensors.

Each class is a form that kernels can take, and gives names to its parts. Its `outputs` alone say
what it computes. Sizes are what it is tuned for: a packed kernel must be right at any size for
which `output_shapes` has an answer.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Epilogue
from sparsify.ir.layer import Layer, Target
from sparsify.ir.ops import Conv, Gate, Input, Mean, Op, Pointwise, Pooling, Semantics
from sparsify.ir.primitives import Constant, Dataflow, Elementwise, Number, Shape, Source, Step
from sparsify.ir.quantisation import EIGHT_BITS, decoded
from sparsify.ir.reference import in_float64, reference

Weights = tuple[Tensor, Tensor | None]  # as a kernel's `pack` takes them


class Constants(NamedTuple):
    weights: Sequence[Weights]  # for each of `Region.layers`
    vectors: Tensor | None = None  # fp32, a row for each step of an epilogue
    tensors: Sequence[Tensor] = ()  # a dataflow's constants
    scales: Sequence[Tensor] = ()  # for each of `Region.layers`, if they have 8 bits: fp32, (K,)


@dataclass(frozen=True)
class TensorType:
    """An input, as it arrives in the calibrated call."""

    shape: Shape
    dtype: torch.dtype
    layout: str | None = "NHWC"  # None for whichever the kernel wants
    strides: Shape | None = None  # where no layout is meant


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
        return self.layers[-1].out_dtype if self.has_int8 and self.layers else self.inputs[0].dtype

    @property
    def has_int8(self) -> bool:
        dtypes = (*(x.dtype for x in self.inputs), *(layer.dtype for layer in self.layers))
        return any(dtype in EIGHT_BITS for dtype in dtypes)

    def without_mask(self) -> Self:
        blind: Any = {name: layer.without_mask() for name, layer in self._layers_by_field().items()}
        return replace(self, **blind)

    def bare(self) -> Self:
        """Only what moves values between pixels and channels: no activation or other step."""
        layers = self._layers_by_field().items()
        plain: Any = {name: replace(layer, activation=Activation()) for name, layer in layers}
        return replace(self, **plain)

    @functools.cached_property
    def outputs(self) -> tuple[Op, ...]:
        raise NotImplementedError

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        """Or raises `ShapeMismatch`."""
        _require([shape[1] for shape in shapes] == [x.shape[1] for x in self.inputs])
        _require(min(map(min, shapes)) > 0)
        return _SHAPES.evaluate(self.outputs, list(map(tuple, shapes)))

    def reference(self, constants: Constants, *inputs: Tensor) -> list[Tensor]:
        """The results in float64."""
        return _Float64(constants).evaluate(self.outputs, inputs)

    def _through(self, field: str, x: Op, residual: Op | None = None) -> Op:
        """`x` itself if the layer is absent. It reads `residual` only if it has one."""
        layers = self._layers_by_field()
        if (layer := layers.get(field)) is None:
            return x
        return Conv(list(layers).index(field), layer, x, residual if layer.has_residual else None)

    def _layers_by_field(self) -> dict[str, Layer]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Layer)}


@dataclass(frozen=True)
class LoneLayer(Region):
    """Inputs: `x`; the residual, if any."""

    layer: Layer

    @staticmethod
    def of(layer: Layer) -> "LoneLayer":
        x = TensorType(layer.input_shape, layer.in_dtype, None)
        residual = TensorType(layer.output_shape, layer.residual_dtype, None)
        return LoneLayer((x, residual) if layer.has_residual else (x,), layer.target, layer)

    @functools.cached_property
    def outputs(self) -> tuple[Op, ...]:
        return (self._through("layer", Input(0), Input(1)),)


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

    @property
    def has_int8(self) -> bool:
        return super().has_int8 or self.epilogue.output is not None

    def bare(self) -> Self:
        return replace(super().bare(), epilogue=replace(self.epilogue, steps=()))

    @functools.cached_property
    def outputs(self) -> tuple[Op, ...]:
        x, epilogue = self._through("layer", Input(0), Input(1)), self.epilogue
        x = Pointwise(epilogue, x, Input(-1) if epilogue.has_addend else None)
        if epilogue.pool is None:
            return (x,)
        pooled = Pooling(epilogue.pool, x)
        return (x, pooled) if epilogue.keeps_unpooled else (pooled,)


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

    @property
    def out_dtype(self) -> torch.dtype:
        """Of the first result. An 8-bit tail's may differ."""
        return self.body.out_dtype

    @functools.cached_property
    def outputs(self) -> tuple[Op, ...]:
        inner = self._through("head", Input(0), Input(1))
        out = self._through("body", inner, self._through("shortcut", Input(-1)))
        return (out, self._through("tail", out)) if self.tail else (out,)


@dataclass(frozen=True)
class SqueezeExcite(Region):
    """Squeeze-and-excite: `project(y * expand(reduce(mean(y))))`, where `y = depthwise(x)`.

    The first and the last layer may have 8 bits; `y` and the gates do not.

    Inputs: `x`; the projection's residual, if any.
    """

    depthwise: Layer | None
    reduce: Layer
    expand: Layer
    project: Layer | None

    @functools.cached_property
    def outputs(self) -> tuple[Op, ...]:
        x = self._through("depthwise", Input(0))
        gates = self._through("expand", self._through("reduce", Mean(x)))
        return (self._through("project", Gate(x, gates), Input(1)),)


@dataclass(frozen=True)
class GlobalPool(Region):
    """The mean of each channel of each image, and then the classifier that reads it, if any."""

    classifier: Layer | None

    @functools.cached_property
    def outputs(self) -> tuple[Op, ...]:
        return (self._through("classifier", Mean(Input(0))),)


@dataclass(frozen=True)
class Flow(Region):
    """What lies between layers. It holds for these shapes alone: others are described again."""

    flow: Dataflow

    @property
    def has_int8(self) -> bool:
        return any(step.dtype in EIGHT_BITS for step in self.flow.steps)

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        _require(list(map(tuple, shapes)) == [x.shape for x in self.inputs])
        return [self.flow.steps[result.step].shape for result in self.flow.results]

    def reference(self, constants: Constants, *inputs: Tensor) -> list[Tensor]:
        def source(op: Source) -> Tensor:
            if isinstance(op, Number):
                return in_float64(inputs[0].new_empty(())).fill_(op.value)
            return in_float64(
                (constants.tensors if isinstance(op, Constant) else inputs)[op.position]
            )

        def apply(step: Step, *operands: Tensor) -> Tensor:
            assert callable(step.op)
            x = step.op(*operands)
            return x.to(step.dtype).double() if step.op == Elementwise("cast") else x

        return self.flow.evaluate(source, apply)


@dataclass(frozen=True)
class LayerFlow(Flow):
    """A flow around one layer, which is spelt out among its steps."""

    layer: Layer


class _Shapes(Semantics[Shape]):
    """Nothing broadcasts."""

    def conv(self, op: Conv, x: Shape, residual: Shape | None) -> Shape:
        geometry = op.layer.geometry
        out = geometry.output_shape(x[0], x[2], x[3])
        _require(x[1] == geometry.in_channels and min(out) > 0 and residual in (None, out))
        return out

    def pointwise(self, op: Pointwise, x: Shape, addend: Shape | None) -> Shape:
        _require(addend in (None, x))
        return x

    def pooling(self, op: Pooling, x: Shape) -> Shape:
        size = op.pool.output_size(*x[2:])
        _require(min(size) > 0)
        return (*x[:2], *size)

    def mean(self, x: Shape) -> Shape:
        return (*x[:2], 1, 1)

    def gate(self, x: Shape, gates: Shape) -> Shape:
        _require(gates == self.mean(x))
        return x


_SHAPES = _Shapes()


class OnTensors(Semantics[Tensor]):
    """By torch's operations, in the dtype of what comes in."""

    def __init__(self, vectors: Tensor | None) -> None:
        self._vectors = vectors

    def pointwise(self, op: Pointwise, x: Tensor, addend: Tensor | None) -> Tensor:
        vectors = () if self._vectors is None else self._vectors
        if addend is not None and op.epilogue.addend:
            addend = decoded(addend, op.epilogue.addend, x.dtype)
        for step, vector in zip(op.epilogue.steps, vectors, strict=True):
            x = step(x, vector.to(x.dtype)[:, None, None], addend)
        return x if op.epilogue.output is None else op.epilogue.output.quantise(x).to(x.dtype)

    def pooling(self, op: Pooling, x: Tensor) -> Tensor:
        return op.pool(x)

    def mean(self, x: Tensor) -> Tensor:
        return x.mean((2, 3), keepdim=True)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates


class _Float64(OnTensors):
    def __init__(self, constants: Constants) -> None:
        super().__init__(constants.vectors)
        self._weights, self._scales = constants.weights, constants.scales

    def conv(self, op: Conv, x: Tensor, residual: Tensor | None) -> Tensor:
        layer = op.layer
        if isinstance(op.x, Input) and x.is_floating_point():  # a stem rounds as it reads
            x = layer.formats.input.quantise(x) if layer.formats else x.to(layer.dtype)
        if isinstance(op.x, Gate) and layer.formats:
            x = layer.formats.input.quantise(x)
        scales = self._scales[op.number] if layer.formats else None
        return reference(layer, x, *self._weights[op.number], residual, scales)

    def pointwise(self, op: Pointwise, x: Tensor, addend: Tensor | None) -> Tensor:
        return super().pointwise(op, in_float64(x), None if addend is None else in_float64(addend))

    def mean(self, x: Tensor) -> Tensor:
        return super().mean(in_float64(x))


def _require(condition: bool) -> None:
    if not condition:
        raise ShapeMismatch
