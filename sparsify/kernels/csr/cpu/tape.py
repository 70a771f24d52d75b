"""A run of engine calls, planned for inputs of fixed shapes and strides, and played in one call.

Python between two layers runs from cold caches, and evicts what the next layer reads.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.kernels.csr.cpu import abi, library, pooling
from sparsify.kernels.csr.cpu.buffers import POOL
from sparsify.kernels.csr.cpu.convolution import NO_SCRATCH, Convolution, address
from sparsify.kernels.csr.cpu.layout import CNHW, LINE, is_worth_sharing, padded_strides, pooled
from sparsify.kernels.epilogues import Window

_MOST_SCRATCH_FLOATS = 2**24  # layers that large dwarf the Python between them


@dataclass(eq=False)
class _Memory:
    floats: int  # 0 for the caller's
    last_step: int = -1  # that uses it


class Value(NamedTuple):
    """A tensor that will exist when the tape plays."""

    like: Tensor  # on the meta device
    memory: _Memory


class _Step(NamedTuple):
    function: str
    layer: Convolution | None
    sweep: bytes
    is_small: bool
    x: Value
    residual: Value | None
    out: _Memory


@dataclass
class Draft:
    """Its methods raise `Refusal` for whatever is more than one call of the engine."""

    inputs: list[Value] = field(default_factory=list)
    converted: dict[int, Value] = field(default_factory=dict)  # by position among the inputs
    constants: dict[_Memory, Tensor] = field(default_factory=dict)
    steps: list[_Step] = field(default_factory=list)

    def take(self, x: Tensor) -> Value:
        self.inputs.append(Value(_like(x.shape, x.stride()), _Memory(0)))
        return self.inputs[-1]

    def keep(self, constant: Tensor) -> Value:
        self.constants[memory := _Memory(0)] = constant
        return Value(_like(constant.shape, constant.stride()), memory)

    def convolve(self, layer: Convolution, x: Value, residual: Value | None) -> Value:
        if layer.plan(x.like).converts_input:
            x = self._convert(x)
        if residual is not None and not CNHW.holds(residual.like):
            residual = self._convert(residual)
        plan = layer.plan(x.like)
        out = _Memory(plan.out_floats)
        self._add(_Step(layer.filters.function, layer, plan.sweep, plan.is_small, x, residual, out))
        return Value(_like(plan.out_shape, plan.out_strides), out)

    def max_pool(self, x: Value, window: Window) -> Value:
        plan = pooling.plan(x.like.shape, x.like.stride(), window) if x.like.dim() == 4 else None
        if plan is None or plan.function not in abi.STEP_FUNCTIONS:
            raise Refusal("a tape pools only images whose rows are contiguous")
        out, is_small = _Memory(plan.out_floats), not is_worth_sharing(x.like)
        self._add(_Step(plan.function, None, plan.sweep, is_small, x, None, out))
        return Value(_like(plan.out_shape, plan.out_strides), out)

    def _convert(self, x: Value) -> Value:
        """Inputs change their layout before the tape starts."""
        position = next((i for i, given in enumerate(self.inputs) if given.like is x.like), None)
        if position is None:
            raise Refusal("a tape changes the layout only of its inputs")
        like = _like(x.like.shape, padded_strides(x.like.shape))
        return self.converted.setdefault(position, Value(like, _Memory(0)))

    def _add(self, step: _Step) -> None:
        for memory in (step.x.memory, step.residual and step.residual.memory, step.out):
            if memory is not None:
                memory.last_step = len(self.steps)
        self.steps.append(step)


class Tape:
    """Each call has its own memory, so threads may share a tape."""

    def __init__(self, draft: Draft, outputs: Sequence[Value]) -> None:
        given = [value.memory for value in (*draft.inputs, *draft.converted.values())]
        own = [*given, *draft.constants, *(value.memory for value in outputs)]
        offsets = _scratch_offsets(draft.steps, set(own))
        self._scratch_floats = max((at + m.floats for m, at in offsets.items()), default=0)
        if self._scratch_floats > _MOST_SCRATCH_FLOATS:
            raise Refusal("these layers are too large to gain from a tape")
        places = {memory: abi.Place(index, 0) for index, memory in enumerate(own)}
        places |= {memory: abi.Place(len(own), offset) for memory, offset in offsets.items()}
        self._converted = list(draft.converted)
        self._constants = list(draft.constants.values())
        self._outputs = [(v.like.shape, v.like.stride(), v.memory.floats) for v in outputs]
        self._pointed_to = [(step.layer, step.sweep) for step in draft.steps]
        self._steps = (abi.Step * len(draft.steps))(*(_encode(s, places) for s in draft.steps))
        self._addresses = ctypes.c_void_p * (len(own) + 1)
        self._play = library.load().play

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """`inputs` must be plain fp32, with the shapes and strides that the draft took."""
        converted = [CNHW.convert(inputs[position]) for position in self._converted]
        scratch = POOL.take(max(1, self._scratch_floats))
        outputs = [pooled(*output) for output in self._outputs]
        buffers = (*inputs, *converted, *self._constants, *outputs, scratch)
        addresses = self._addresses(*map(address, buffers))
        if not self._play(self._steps, len(self._steps), addresses, torch.get_num_threads()):
            raise MemoryError(NO_SCRATCH)
        return outputs


def _like(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return torch.empty_strided(shape, strides, device="meta")


def _scratch_offsets(steps: Sequence[_Step], elsewhere: set[_Memory]) -> dict[_Memory, int]:
    """From the largest down, each result takes the lowest gap that is free for as long as it."""
    starts = {step.out: index for index, step in enumerate(steps) if step.out not in elsewhere}
    offsets: dict[_Memory, int] = {}
    for memory in sorted(starts, key=lambda memory: -memory.floats):
        first, last = starts[memory], memory.last_step
        rivals = [other for other in offsets if starts[other] <= last and first <= other.last_step]
        offset = 0
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + memory.floats <= offsets[other]:
                break
            offset = max(offset, offsets[other] + other.floats + -other.floats % LINE)
        offsets[memory] = offset
    return offsets


def _encode(step: _Step, places: dict[_Memory, abi.Place]) -> abi.Step:
    return abi.Step(
        function=abi.STEP_FUNCTIONS.index(step.function),
        weights=step.layer and step.layer.weights,
        sweep=step.sweep,
        x=places[step.x.memory],
        residual=places[step.residual.memory] if step.residual else abi.Place(-1, 0),
        out=places[step.out],
        residual_pitch=step.residual.like.stride(1) if step.residual else 0,
        is_small=step.is_small,
    )
