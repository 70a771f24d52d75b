"""Turns a dataflow into the steps of a tape."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsify.ir import primitives as ir
from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Pool
from sparsify.kernels.cpu import abi
from sparsify.kernels.cpu.convolution import Convolution, Ending
from sparsify.kernels.cpu.layout import ENGINE_DTYPES, padded_strides
from sparsify.kernels.cpu.tape import windows
from sparsify.kernels.cpu.tape.attention import try_product
from sparsify.kernels.cpu.tape.draft import Draft
from sparsify.kernels.cpu.tape.expressions import Expression, Lazy, moved, order_of, terms
from sparsify.kernels.cpu.tape.homes import Homes
from sparsify.kernels.cpu.tape.player import Output, Tape
from sparsify.kernels.cpu.tape.steps import Doubled, TorchCall
from sparsify.kernels.cpu.tape.values import IMAGES, Value
from sparsify.support import private


class EngineLayer(NamedTuple):
    """How the engine runs one call of a layer. The shapes are those of its tensors as images."""

    convolution: Convolution
    input_shape: ir.Shape
    output_shape: ir.Shape
    addend: Tensor | None = None  # a constant that joins the residual


def lower(
    flow: ir.Dataflow,
    constants: Sequence[Tensor],
    inputs: Sequence[Tensor],
    layers: dict[int, EngineLayer],
) -> Tape:
    """For inputs like these. `layers` are by step; torch runs any other `Opaque` one."""
    with private.without_subclasses():
        held = [Value.of(constant.detach()) for constant in constants]
    given = [Value.outside(x.shape, x.stride(), x.dtype) for x in inputs]
    layers = {
        index: layer
        for index, layer in layers.items()
        if layer.convolution.takes(
            *(flow.steps[n].dtype for n in (index, *flow.steps[index].operands))
        )
    }
    lowering = _Lowering(flow, layers, {ir.Input: given, ir.Constant: held})
    return Tape(lowering.draft, [value.buffer for value in given], lowering.run())


class _Lowering:
    def __init__(
        self, flow: ir.Dataflow, layers: dict[int, EngineLayer], sources: dict[type, list[Value]]
    ) -> None:
        self.draft = Draft()
        self._flow, self._steps, self._layers, self._sources = flow, flow.steps, layers, sources
        self._results = [_result(flow.steps[r.step], r.strides) for r in flow.results]
        wanted = {r.step: value for r, value in zip(flow.results, self._results, strict=True)}
        self._homes = Homes(flow, wanted)
        self._values: dict[int, Lazy] = {}
        self._borders: dict[int, tuple[int, int]] = {}  # of pads that a layer applies as it reads
        self._doubled: dict[int, Doubled] = {}  # parts that concatenations leave to their layer
        self._filled: set[Value] = set()  # parts of concatenations that were copied there

    def run(self) -> list[Output]:
        for index, step in enumerate(self._steps):
            if index not in self._values:
                self.draft.start_clock(step.node)
                x = self._lower(index, step, [self._values[i] for i in step.operands])
                if isinstance(x, Expression) and self._homes.sole_reader(index) is None:
                    x = self.draft.write(x, self._homes.for_any_writer(index, order_of(x)))
                self._values[index] = x
        outputs: list[Output] = []
        for result, out in zip(self._flow.results, self._results, strict=True):
            self.draft.start_clock(self._steps[result.step].node)
            out = self._deliver(self._values[result.step], out, result.strides, outputs)
            outputs.append(Output(out.buffer, out.shape, result.strides))
        return outputs

    def _deliver(self, x: Lazy, out: Value, strides: ir.Shape, earlier: list[Output]) -> Value:
        if x == out:
            return out
        is_new = any(isinstance(step, TorchCall) and step.out == x for step in self.draft.steps)
        if is_new and isinstance(x, Value) and x.axes == out.axes:
            is_taken = any(x.buffer is output.buffer for output in earlier)
            if not is_taken:
                return x
        if x.dtype is out.dtype and out.dtype in ENGINE_DTYPES:
            return self.draft.write(x, out)
        return self.draft.call(torch.clone, [x], out.shape, out.buffer.dtype, strides)

    def _lower(self, index: int, step: ir.Step, operands: list[Lazy]) -> Lazy:
        op = step.op
        if isinstance(op, ir.Number):
            dtype = torch.float64 if step.dtype is torch.float64 else torch.float32
            return Value.of(torch.tensor(op.value, dtype=dtype, device="cpu"))
        if isinstance(op, ir.Source):
            return self._sources[type(op)][op.position]
        if isinstance(op, ir.View | ir.Reshape):
            return self._view(step, op, operands[0])
        if op == ir.Elementwise("cast") and operands[0].dtype is step.dtype:
            return operands[0]
        if all(isinstance(x, Value) and x.buffer.constant is not None for x in operands):
            return Value.of(op(*(x.tensor() for x in operands)).to(step.dtype))  # type: ignore[union-attr, arg-type]
        found: Lazy | None = None
        if isinstance(op, ir.Opaque) and index not in self._layers:
            is_fp32 = step.dtype is torch.float32
            found = try_product(self.draft, op, operands, step.shape) if is_fp32 else None
        elif _takes_dtypes(op, step.dtype, *(x.dtype for x in operands)):
            found = self._in_engine(index, step, operands)
        return found or self.draft.call(op, operands, step.shape, step.dtype)

    def _in_engine(self, index: int, step: ir.Step, operands: list[Lazy]) -> Lazy | None:
        draft, x = self.draft, operands[0]
        match op := step.op:
            case ir.Opaque():
                return self._layer(index, *operands)
            case ir.Elementwise(function) if function in abi.OPERATION_CODES:
                return self._pointwise(function, step, operands)
            case Activation(name) if name in abi.ACTIVATION_CODES:
                return self._pointwise(op, step, operands)
            case ir.Quantise() | ir.Dequantise():
                return self._pointwise(op, step, operands)
            case ir.Concat(axis):
                return self._join(index, axis, operands)
            case ir.Pad(mode="constant"):
                return self._pad(index, op, x)
            case ir.Resize() if doubled := self._doubling(index, op, x):
                return doubled
            case ir.Pad() | ir.Resize() if len(step.shape) == 4:
                return windows.resample(draft, x, op, self._images(index, step.shape))
            case Pool(window, is_average=False):
                return windows.max_pool(draft, x, window, self._images(index, step.shape))
            case ir.AveragePool():
                return windows.average_pool(draft, x, op, self._images(index, step.shape))
            case ir.Reduce(function, axes):
                return draft.reduce(function, x, axes, step.shape)
            case ir.Normalize(axes, eps, is_centred):
                function = "standardize" if is_centred else "divide_by_rms"
                return draft.reduce(function, x, axes, step.shape, eps)
            case ir.Softmax(axis, is_log):
                return draft.reduce("log_softmax" if is_log else "softmax", x, [axis], step.shape)
        return None

    def _view(self, step: ir.Step, op: ir.View | ir.Reshape, x: Lazy) -> Lazy:
        if isinstance(x, Value) and (constant := x.tensor()) is not None:
            return Value.of(op(constant))
        if isinstance(op, ir.View):
            x = self.draft.held(x) if math.prod(op.shape) > math.prod(x.shape) else x
            found = moved(x, lambda value: value.viewed(op)) or self.draft.simple(x).viewed(op)
            assert found is not None
            return found
        if step.dtype in ENGINE_DTYPES:
            return self.draft.reshaped(x, op.shape)
        assert isinstance(x, Value)
        if (same := x.reshaped(op.shape)) and same.is_simple:
            return same
        return self.draft.call(lambda x: op(x).clone(), [x], op.shape, step.dtype)

    def _pointwise(self, function: abi.Function, step: ir.Step, operands: list[Lazy]) -> Lazy:
        most_terms = (abi.MOST_SLOTS - 2) // len(operands)

        def prepared(x: Lazy) -> Lazy:
            if isinstance(x, Expression) and x.shape == step.shape:
                return x if sum(1 for _ in terms(x)) <= most_terms else self.draft.held(x)
            return self.draft.held(x).expanded(step.shape)

        ready = {x: prepared(x) for x in dict.fromkeys(operands)}
        return Expression(function, tuple(ready[x] for x in operands), step.node)

    def _images(self, index: int, shape: ir.Shape) -> Value:
        """Where a step that writes channel-major images should write them."""
        natural = Value.new(shape, IMAGES, self._steps[index].dtype)
        seen = natural.reshaped(self._steps[index].shape)
        home = seen and self._homes.of(index, seen)
        images = home and home.reshaped(shape)
        return images if images and images.takes_vectors else natural

    def _layer(self, index: int, x: Lazy, residual: Lazy | None = None) -> Lazy:
        convolution, input_shape, shape, addend = self._layers[index]
        source = self._steps[index].operands[0]
        x = x if source in self._borders else self.draft.reshaped(x, input_shape)
        doubled = self._doubled.get(source)
        if isinstance(x, Value) and x.is_doubled and self._feeds_a_layer(source):
            x, doubled = Value.new(x.shape, IMAGES, x.dtype), Doubled(x)
        residual = residual and self.draft.reshaped(residual, shape)
        if addend is not None:
            constant = Value.of(addend.float()).expanded(shape)
            residual = (
                Expression("add", (self.draft.held(residual), constant)) if residual else constant
            )
        ending, absorbed = convolution.ending, [index]
        while longer := self._extended(convolution, ending, residual, absorbed[-1], shape):
            reader, ending, residual = longer
            absorbed.append(reader)
            self.draft.credit(self._steps[reader].node)
        out, border = self._images(absorbed[-1], shape), self._borders.get(source, (0, 0))
        windows.convolve(self.draft, convolution, x, residual, ending, out, border, doubled)
        result = self.draft.reshaped(out, self._steps[index].shape)
        self._values.update(dict.fromkeys(absorbed, result))
        return result

    def _extended(
        self, layer: Convolution, ending: Ending, residual: Lazy | None, last: int, shape: ir.Shape
    ) -> tuple[int, Ending, Lazy | None] | None:
        """With the step that reads `last`, if the layer can do that too."""
        if (reader := self._homes.sole_reader(last)) is None or ending.output:
            return None
        step = self._steps[reader]
        if isinstance(step.op, ir.Quantise) and layer.may_end_in_bytes:
            return reader, ending._replace(output=step.op.quantisation), residual
        if step.dtype is not torch.float32 or step.shape != self._steps[last].shape:
            return None
        if isinstance(step.op, Activation) and not ending.activation:
            is_known = step.op.name in abi.ACTIVATION_CODES
            return (reader, ending._replace(activation=step.op), residual) if is_known else None
        if step.op != ir.Elementwise("add") or residual:
            return None
        addend = self._steps[other := sum(step.operands) - last]
        if addend.dtype is not torch.float32:
            return None
        form = None
        if isinstance(addend.op, ir.Dequantise) and layer.may_end_in_bytes:
            (other,), form = addend.operands, addend.op.quantisation
        if not isinstance(found := self._values.get(other), Value):
            return None
        residual = found.expanded(step.shape).reshaped(shape)
        if residual is None or not residual.is_channel_major:
            return None
        return reader, ending._replace(residual=form, adds_last=bool(ending.activation)), residual

    def _feeds_a_layer(self, index: int) -> bool:
        """Whether these images are only the input of a layer that can read doubled ones."""
        if (reader := self._homes.sole_reader(index)) is None or reader not in self._layers:
            return False
        layer, is_input = self._layers[reader], index not in self._steps[reader].operands[1:]
        is_alike = layer.input_shape == self._steps[index].shape
        return is_input and is_alike and windows.reads_doubled(layer.convolution)

    def _doubling(self, index: int, op: ir.Resize, x: Lazy) -> Value | None:
        """As a view, if a layer reads it: alone, or in a concatenation."""
        if op.mode == "bilinear" or op.size != (2 * x.shape[2], 2 * x.shape[3]):
            return None
        reader = self._homes.sole_reader(index)
        if reader is not None and self._steps[reader].op == ir.Concat(1):
            index = reader
        if not self._feeds_a_layer(index) or min(x.shape[1:]) == 1:
            return None
        return self.draft.in_rows(x).doubled()

    def _join(self, index: int, axis: int, parts: list[Lazy]) -> Value:
        whole = self._homes.whole(index, order_of(*parts))
        slots = _slots(whole, axis, [part.shape[axis] for part in parts])
        if slots is None:
            whole = Value.new(whole.shape, order_of(*parts), whole.dtype)
            slots = _slots(whole, axis, [part.shape[axis] for part in parts])
        may_leave = axis == 1 and self._feeds_a_layer(index) and whole.is_channel_major
        for number, (part, slot) in enumerate(zip(parts, slots or (), strict=True)):
            if may_leave and isinstance(part, Value) and part.is_doubled and part != slot:
                self._doubled[index] = Doubled(part, sum(own.shape[1] for own in parts[:number]))
                may_leave = False
            elif part != slot and slot not in self._filled:
                self._filled.add(self.draft.write(part, slot))
        return whole

    def _pad(self, index: int, op: ir.Pad, x: Lazy) -> Lazy:
        step, reader = self._steps[index], self._homes.sole_reader(index)
        if reader in self._layers and index not in self._steps[reader].operands[1:]:  # type: ignore[index]
            convolution, input_shape, _, _ = self._layers[reader]  # type: ignore[index]
            formats = convolution.layer.formats
            is_zero = op.value == (formats.input.zero_point if formats else 0)
            if is_zero and op.amounts[:2] == ((0, 0), (0, 0)) and input_shape == step.shape:
                self._borders[index] = op.amounts[2][0], op.amounts[3][0]
                return x
        whole = self._homes.for_any_writer(index, order_of(x))
        inside = whole = whole if whole.is_simple else Value.new(step.shape, order_of(x), x.dtype)
        for axis, (before, after) in enumerate(op.amounts):
            slots = _slots(inside, axis, [before, x.shape[axis], after])
            assert slots is not None
            for slot in slots:
                if slot is not slots[before > 0]:
                    self.draft.write(windows.number(op.value, slot.shape, x.dtype), slot)
            inside = slots[before > 0]
        self.draft.write(x, inside)
        return whole


def _slots(whole: Value, axis: int, lengths: list[int]) -> list[Value] | None:
    """One for each length but 0."""
    slots = [whole.narrowed(axis, sum(lengths[:i]), n) for i, n in enumerate(lengths) if n]
    return None if None in slots else [slot for slot in slots if slot]


def _takes_dtypes(op: ir.Primitive, *dtypes: torch.dtype) -> bool:
    """The step's, and its operands'. Between layers, bytes only move or are converted."""
    if isinstance(op, ir.Opaque):
        return True  # `lower` has asked the layer
    if isinstance(op, ir.Quantise | ir.Dequantise):
        return set(dtypes) == {torch.float32, op.quantisation.dtype}
    is_nearest = isinstance(op, ir.Resize) and op.mode != "bilinear"
    moves = is_nearest or isinstance(op, ir.Concat | ir.Pad | Pool)
    return len(set(dtypes)) == 1 and dtypes[0] in (ENGINE_DTYPES if moves else [torch.float32])


def _result(step: ir.Step, strides: ir.Shape) -> Value:
    is_images = len(step.shape) == 4 and step.dtype in ENGINE_DTYPES
    if is_images and strides == padded_strides(step.shape, step.dtype):
        value = Value.new(step.shape, IMAGES, step.dtype)
        value.buffer.is_scratch = False
        return value
    return Value.outside(step.shape, strides, step.dtype)
