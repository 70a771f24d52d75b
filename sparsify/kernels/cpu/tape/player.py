"""Plays a draft's steps: one call into C for all that lie between two calls of torch."""

import ctypes
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsify.ir.primitives import Shape
from sparsify.kernels.cpu import abi, library
from sparsify.kernels.cpu.buffers import POOL
from sparsify.kernels.cpu.convolution import NO_SCRATCH, address
from sparsify.kernels.cpu.layout import pooled
from sparsify.kernels.cpu.tape.draft import Draft
from sparsify.kernels.cpu.tape.scratch import Site, lay_out
from sparsify.kernels.cpu.tape.steps import Encoder, TorchCall, lifetimes_of
from sparsify.kernels.cpu.tape.strips import in_strips
from sparsify.kernels.cpu.tape.values import Buffer
from sparsify.kernels.layouts import poison


class Output(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape


class _Call(NamedTuple):
    function: Callable[..., Tensor]
    views: list[tuple[int, torch.dtype, Shape, list[int], int]]  # each operand's tensor and place
    out: int
    clock: int
    spent: list[int]  # tensors that earlier calls made, and that nothing reads from here on


class Tape:
    """Each call has its own memory, so threads may share a tape."""

    def __init__(self, draft: Draft, inputs: list[Buffer], outputs: list[Output]) -> None:
        self._threads = torch.get_num_threads()
        steps = in_strips(draft.steps, self._threads)
        lifetimes = lifetimes_of(steps)
        made = [step.out.buffer for step in steps if isinstance(step, TorchCall)]
        constants = [buffer for buffer in lifetimes if buffer.constant is not None]
        allocated = [output for output in outputs if output.buffer not in made]
        outside = [*inputs, *constants, *(output.buffer for output in allocated), *made]

        inner = {buffer: span for buffer, span in lifetimes.items() if buffer.is_scratch}
        unbanded = {value.buffer for step in steps for value in step.unbanded()}
        sites, size = lay_out(inner, unbanded, self._threads, 0)
        self.scratch_floats = size // 4
        sites |= {buffer: Site.whole(buffer, tensor) for tensor, buffer in enumerate(outside, 1)}

        self._constants = [buffer.constant for buffer in constants]
        self._allocated = [(shape, strides, b.elements, b.dtype) for b, shape, strides in allocated]
        self._outputs = [
            (sites[buffer].tensor, shape, strides) for buffer, shape, strides in outputs
        ]
        self._addresses = ctypes.c_void_p * (1 + len(outside))
        timed = (filter(None, (node, *others)) for node, others in draft.clocks.items())
        self._clocks = [tuple(dict.fromkeys(nodes)) for nodes in timed]
        self._play = library.load().play
        self._pieces: list[Any] = []
        encoder = Encoder(sites, self._threads, {node: n for n, node in enumerate(draft.clocks)})
        live = [buffer for buffer in made if all(buffer is not out.buffer for out in outputs)]
        for is_call, group in itertools.groupby(enumerate(steps), _is_call):
            if not is_call:
                encoded = [step.encode(encoder) for _, step in group]
                self._pieces.append((abi.Step * len(encoded))(*encoded))
                continue
            for number, step in group:
                spent = [buffer for buffer in live if lifetimes[buffer][1] < number]
                live = [buffer for buffer in live if buffer not in spent]
                self._pieces.append(_prepared(step, encoder, spent))  # type: ignore[arg-type]
        self._pointed_to = encoder.pointed_to

    def __call__(self, inputs: Sequence[Tensor], clocks: Any = None) -> list[Tensor]:
        """`inputs` must be plain, with the shapes and strides that the tape was made for."""
        scratch = poison(POOL.take(max(1, self.scratch_floats), briefly=True))
        tensors: list[Any] = [scratch, *inputs, *self._constants]
        tensors += itertools.starmap(pooled, self._allocated)
        addresses = self._addresses(*map(address, tensors))
        for piece in self._pieces:
            if type(piece) is not _Call:
                if not self._play(piece, len(piece), addresses, clocks, self._threads):
                    raise MemoryError(NO_SCRATCH)
                continue
            start = time.perf_counter_ns()
            for spent in piece.spent:
                tensors[spent] = None
            operands = [
                x.as_strided(shape, strides, x.storage_offset() + offset)
                for i, dtype, shape, strides, offset in piece.views
                for x in [tensors[i] if tensors[i].dtype is dtype else tensors[i].view(dtype)]
            ]
            tensors.append(piece.function(*operands))
            addresses[piece.out] = address(tensors[-1])
            del operands
            if clocks is not None:
                clocks[piece.clock] += time.perf_counter_ns() - start
        return [
            x if (x := tensors[i]).stride() == strides else x.as_strided_(shape, strides)
            for i, shape, strides in self._outputs
        ]

    def profile(
        self, inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[tuple[tuple[str, ...], float]]]:
        """With the microseconds of each step, and the nodes that it ran."""
        clocks = (ctypes.c_int64 * len(self._clocks))()
        results = self(inputs, clocks)
        return results, [
            (nodes, t / 1000) for nodes, t in zip(self._clocks, clocks, strict=True) if t
        ]


def _is_call(numbered: tuple[int, object]) -> bool:
    return isinstance(numbered[1], TorchCall)


def _prepared(step: TorchCall, encoder: Encoder, spent: list[Buffer]) -> _Call:
    sites = encoder.sites
    views = [
        (site.tensor, x.dtype, x.shape, site.strides(x), site.start + site.real(x.offset))
        for x in step.operands
        for site in [sites[x.buffer]]
    ]
    out = sites[step.out.buffer].tensor
    return _Call(
        step.function,
        views,
        out,
        encoder.clocks[step.node],
        [sites[buffer].tensor for buffer in spent],
    )
