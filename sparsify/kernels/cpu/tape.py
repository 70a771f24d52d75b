"""A run of engine calls, planned for inputs of fixed shapes and strides, and played in one call.

Python between two layers runs from cold caches, and evicts what the next layer reads.
"""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Window
from sparsify.kernels.cpu import abi, library, pooling
from sparsify.kernels.cpu.buffers import POOL
from sparsify.kernels.cpu.convolution import NO_SCRATCH, Convolution, address
from sparsify.kernels.cpu.layout import CNHW, is_worth_sharing, padded_strides, pooled
from sparsify.kernels.cpu.scratch import Memory, Scratch, Spread

_MOST_SCRATCH_FLOATS = 2**24  # layers that large dwarf the Python between them


class Value(NamedTuple):
    """A tensor that will exist when the tape plays."""

    like: Tensor  # on the meta device
    memory: Memory


class _Step(NamedTuple):
    function: str
    layer: Convolution | None
    sweep: bytes
    is_small: bool
    x: Value
    residual: Value | None
    out: Value


@dataclass
class Draft:
    """Its methods raise `Refusal` for whatever is more than one call of the engine."""

    inputs: list[Value] = field(default_factory=list)
    converted: dict[int, Value] = field(default_factory=dict)  # by position among the inputs
    constants: dict[Memory, Tensor] = field(default_factory=dict)
    steps: list[_Step] = field(default_factory=list)

    def take(self, x: Tensor) -> Value:
        self.inputs.append(Value(_like(x.shape, x.stride()), Memory()))
        return self.inputs[-1]

    def keep(self, constant: Tensor) -> Value:
        self.constants[memory := Memory()] = constant
        return Value(_like(constant.shape, constant.stride()), memory)

    def convolve(self, layer: Convolution, x: Value, residual: Value | None) -> Value:
        if layer.plan(x.like).converts_input:
            x = self._convert(x)
        if residual is not None and not CNHW.holds(residual.like):
            residual = self._convert(residual)
        plan = layer.plan(x.like)
        out = self._result(plan.out_shape, plan.out_strides, plan.out_floats)
        self._add(_Step(layer.filters.function, layer, plan.sweep, plan.is_small, x, residual, out))
        return out

    def max_pool(self, x: Value, window: Window) -> Value:
        plan = pooling.plan(x.like.shape, x.like.stride(), window) if x.like.dim() == 4 else None
        if plan is None or plan.function not in abi.STEP_FUNCTIONS:
            raise Refusal("a tape pools only images whose rows are contiguous")
        out = self._result(plan.out_shape, plan.out_strides, plan.out_floats)
        is_small = not is_worth_sharing(x.like)
        self._add(_Step(plan.function, None, plan.sweep, is_small, x, None, out))
        return out

    def _result(self, shape: Sequence[int], strides: Sequence[int], floats: int) -> Value:
        memory = Memory(floats, shape[1], math.prod(shape) // shape[1], len(self.steps))
        return Value(_like(shape, strides), memory)

    def _convert(self, x: Value) -> Value:
        """Inputs change their layout before the tape starts."""
        position = next((i for i, given in enumerate(self.inputs) if given.like is x.like), None)
        if position is None:
            raise Refusal("a tape changes the layout only of its inputs")
        like = _like(x.like.shape, padded_strides(x.like.shape))
        return self.converted.setdefault(position, Value(like, Memory()))

    def _add(self, step: _Step) -> None:
        for like, memory in filter(None, (step.x, step.residual, step.out)):
            memory.last_step = len(self.steps)
            is_as_written = like.shape[1] == memory.channels and CNHW.holds(like)
            if step.function == "winograd" or not is_as_written:
                memory.channels = memory.pixels = 0
        self.steps.append(step)


class Tape:
    """Each call has its own memory, so threads may share a tape."""

    def __init__(self, draft: Draft, outputs: Sequence[Value]) -> None:
        given = [value.memory for value in (*draft.inputs, *draft.converted.values())]
        own = [*given, *draft.constants, *(value.memory for value in outputs)]
        inner = [step.out.memory for step in draft.steps if step.out.memory not in own]
        scratch = Scratch(inner, torch.get_num_threads())
        self._scratch_floats = scratch.floats
        if self._scratch_floats > _MOST_SCRATCH_FLOATS:
            raise Refusal("these layers are too large to gain from a tape")
        places = {memory: abi.Place(index, 0) for index, memory in enumerate(own)}
        places |= {memory: abi.Place(len(own), at) for memory, at in scratch.offsets.items()}
        self._converted = list(draft.converted)
        self._constants = list(draft.constants.values())
        self._outputs = [(v.like.shape, v.like.stride(), v.memory.floats) for v in outputs]
        encoded = [_encode(step, places, scratch.spreads) for step in draft.steps]
        self._pointed_to = list(zip((step.layer for step in draft.steps), encoded, strict=True))
        self._steps = (abi.Step * len(encoded))(*encoded)
        self._addresses = ctypes.c_void_p * (len(own) + 1)
        self._play = library.load().play

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """`inputs` must be plain fp32, with the shapes and strides that the draft took."""
        converted = [CNHW.convert(inputs[position]) for position in self._converted]
        scratch = POOL.take(max(1, self._scratch_floats), briefly=True)
        outputs = [pooled(*output) for output in self._outputs]
        buffers = (*inputs, *converted, *self._constants, *outputs, scratch)
        addresses = self._addresses(*map(address, buffers))
        if not self._play(self._steps, len(self._steps), addresses, torch.get_num_threads()):
            raise MemoryError(NO_SCRATCH)
        return outputs


def _like(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return torch.empty_strided(shape, strides, device="meta")


def _settle(step: _Step, spreads: dict[Memory, Spread]) -> bytes:
    """The step's sweep, for where its operands really lie."""
    sweep = abi.Sweep.from_buffer_copy(step.sweep)
    if spread := spreads.get(step.x.memory):
        sweep.channel_step, sweep.bands, sweep.extent = spread
    if spread := spreads.get(step.out.memory):
        sweep.out_pitch, sweep.out_bands = spread.pitch, spread.bands
    if step.residual and (spread := spreads.get(step.residual.memory)):
        sweep.out_bands.pixels, sweep.residual_gap = spread.bands.pixels, spread.bands.gap
    return bytes(sweep)


def _encode(
    step: _Step, places: dict[Memory, abi.Place], spreads: dict[Memory, Spread]
) -> abi.Step:
    encoded = abi.Step(
        function=abi.STEP_FUNCTIONS.index(step.function),
        weights=step.layer and step.layer.weights,
        sweep=_settle(step, spreads),
        x=places[step.x.memory],
        residual=abi.Place(-1, 0),
        out=places[step.out.memory],
        is_small=step.is_small,
    )
    if step.residual:
        spread = spreads.get(step.residual.memory)
        encoded.residual = places[step.residual.memory]
        encoded.residual_pitch = spread.pitch if spread else step.residual.like.stride(1)
    return encoded
