"""The steps of a tape, and how each is written for the engine once its buffers have sites."""

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.kernels.cpu import abi, host, sweeps
from sparsify.kernels.cpu.bands import band_pixels
from sparsify.kernels.cpu.tape.expressions import Prologue
from sparsify.kernels.cpu.tape.nests import Nest
from sparsify.kernels.cpu.tape.scratch import Site
from sparsify.kernels.cpu.tape.values import Buffer, Value
from sparsify.kernels.triton.launch import ceil_div

_FEWEST_SHARED_FLOATS = 8192  # a tape's threads are awake, so they share less than a lone call's
_TASK_FLOATS = 4096
Pair = tuple[int, int]


@dataclass
class Encoder:
    sites: dict[Buffer, Site]
    threads: int
    clocks: dict[str, int]  # by node
    pointed_to: list[object] = field(default_factory=list)

    def address(self, structure: Any) -> int:
        self.pointed_to.append(structure)
        return ctypes.addressof(structure)

    def array(self, items: Sequence[Any], kind: Any) -> int:
        return self.address((kind * len(items))(*items))

    def strides(self, value: Value) -> list[int]:
        return list(map(self.sites[value.buffer].real, value.strides))

    def extent(self, value: Value) -> int:
        site = self.sites[value.buffer]
        return site.extent - site.real(value.offset)

    def place(self, value: Value | None) -> abi.Place:
        if value is None:
            return abi.Place(abi.ABSENT, 0)
        site = self.sites[value.buffer]
        return abi.Place(site.tensor, (site.start + site.real(value.offset)) * value.dtype.itemsize)

    def step(
        self, function: str, plan: Any, operands: Sequence[Value | None], **fields: Any
    ) -> abi.Step:
        return abi.Step(
            function=abi.STEP_FUNCTIONS.index(function),
            plan=None if plan is None else self.address(plan),
            places=self.array(list(map(self.place, operands)), abi.Place),
            operands=len(operands),
            **fields,
        )


@dataclass(frozen=True, kw_only=True)
class Step:
    out: Value
    node: str = ""  # a profile times its steps together

    @property
    def values(self) -> list[Value]:
        """The output first."""
        raise NotImplementedError

    def unbanded(self) -> Iterable[Value]:
        """Those that it cannot follow from band to band."""
        return self.values

    def encode(self, encoder: Encoder) -> abi.Step:
        raise NotImplementedError


def lifetimes_of(steps: Sequence[Step]) -> dict[Buffer, Pair]:
    """The first and the last step that use each buffer."""
    lifetimes: dict[Buffer, Pair] = {}
    for number, step in enumerate(steps):
        for value in step.values:
            lifetimes[value.buffer] = lifetimes.get(value.buffer, (number,))[0], number
    return lifetimes


@dataclass(frozen=True, kw_only=True)
class TorchCall(Step):
    """Its output is the new tensor that `function` returns."""

    function: Callable[..., Tensor]
    operands: tuple[Value, ...]

    @property
    def values(self) -> list[Value]:
        return [self.out, *self.operands]


class Slide(NamedTuple):
    taps: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Pair = (0, 0)  # before; the output's size says how much comes after


class Doubled(NamedTuple):
    """Channels of a layer's input that it reads from smaller images, and not from `x`."""

    images: Value
    first_channel: int = 0

    def encode(self, encoder: Encoder, own: abi.Sweep, slide: Slide, out: Value) -> abi.Doubled:
        """Its sweep counts half elements."""
        images, real = self.images, encoder.sites[self.images.buffer].real
        image_step, channel_step = encoder.strides(images)[:2]
        step, odd_row, _, odd_column = (
            real(stride) for _, stride in images.axes[2] + images.axes[3]
        )
        steps = 2 * image_step, channel_step, step, 1
        sweep = abi.Sweep.from_buffer_copy(
            sweeps.sliding(images.shape, steps, out.shape, (0, 0), *slide)
        )
        sweep.extent, sweep.odd_row = encoder.extent(images), 2 * odd_row - step
        sweep.out_bands, sweep.residual_gap = own.out_bands, own.residual_gap
        return abi.Doubled(sweep, self.first_channel, odd_column)


@dataclass(frozen=True, kw_only=True)
class Windowed(Step):
    """A layer, a pool or a resampling: from images to channel-major images."""

    function: str
    plan: Any = None  # the structure that `function` takes
    owner: object = None  # of the arrays that it points to
    slide: Slide
    x: Value
    residual: Value | None = None
    prologue: Prologue | None = None
    doubled: Doubled | None = None
    is_small: bool
    nanoseconds: float  # for each pixel of output, roughly, with all operands in cache
    siblings: Pair = (0, 0)  # other strips of the tensors that `x` and `out` are strips of
    margins: Pair = (0, 0)  # pixels at each end of `out` that a depthwise step leaves alone

    def __post_init__(self) -> None:
        assert all(images.is_channel_major for images in (self.out, self.residual or self.out))

    @property
    def _others(self) -> tuple[Value | None, ...]:
        vectors = self.prologue[:2] if self.prologue else (None, None)
        return *vectors, self.doubled.images if self.doubled else None

    @property
    def values(self) -> list[Value]:
        return list(filter(None, (self.out, self.x, self.residual, *self._others)))

    def unbanded(self) -> Iterable[Value]:
        if self.function == "winograd":
            return self.values
        images = filter(None, (self.out, self.x, self.residual))
        partial = [v for v in images if not (v.is_channel_major and v.fills_rows(v.pixels))]
        return [*partial, *filter(None, self._others)]

    def encode(self, encoder: Encoder) -> abi.Step:
        x, out = self.x, self.out
        steps = encoder.strides(x)
        steps[3] = steps[3] if x.shape[3] > 1 else 1
        out_steps = (out.shape[2] * out.shape[3], encoder.strides(out)[1])
        is_pointwise = self.slide == Slide() and x.shape[2:] == out.shape[2:]
        is_layer = self.function in ("convolve", "depthwise")
        if self.doubled and self.plan.patches.across:
            is_pointwise = False  # both sweeps must have the same patches
        packed = sweeps.single_row(x.shape, steps, out_steps) if is_pointwise and is_layer else None
        packed = packed or sweeps.sliding(x.shape, steps, out.shape, out_steps, *self.slide)
        sweep = abi.Sweep.from_buffer_copy(packed)
        sweep.extent, sweep.bands = encoder.extent(x), encoder.sites[x.buffer].bands
        gap = encoder.sites[out.buffer].bands.gap
        sweep.out_bands = abi.Bands(band_pixels(out.pixels, encoder.threads), gap)
        sweep.x_siblings, sweep.out_siblings = self.siblings
        sweep.leading, sweep.trailing = self.margins
        step = encoder.step(
            self.function,
            self.plan,
            (out, x, self.residual, *self._others),
            sweep=encoder.address(sweep),
            is_small=self.is_small,
            clock=encoder.clocks[self.node],
        )
        encoder.pointed_to.append(self.owner)
        if self.residual:
            step.residual_pitch = encoder.strides(self.residual)[1]
            sweep.residual_gap = encoder.sites[self.residual.buffer].bands.gap
        if self.prologue:
            pitches = (encoder.strides(vector)[1] for vector in filter(None, self.prologue[:2]))
            step.prologue = abi.Prologue(None, None, *pitches, *self.prologue[2:])
        if self.doubled:
            step.doubled = encoder.address(self.doubled.encode(encoder, sweep, self.slide, out))
        return step


@dataclass(frozen=True, kw_only=True)
class Looped(Step):
    """A pointwise chain, a reduction or attention."""

    function: str
    operands: tuple[Value, ...]
    nest: Nest
    plan: Callable[[abi.Loop, Encoder], ctypes.Structure]
    work: int = 1  # for each element of the nest

    def __post_init__(self) -> None:
        if len(self.nest.outer) > abi.MOST_AXES:
            raise Refusal(f"the engine loops over at most {abi.MOST_AXES + 2} axes")

    @property
    def values(self) -> list[Value]:
        return [self.out, *self.operands]

    def _fills_rows(self, position: int) -> bool:
        size, strides = self.nest.columns
        return strides[position] == 1 and self.values[position].fills_rows(size)

    def unbanded(self) -> Iterable[Value]:
        may_band = self.nest.block_columns and self.function != "attend"
        return [v for i, v in enumerate(self.values) if not (may_band and self._fills_rows(i))]

    def encode(self, encoder: Encoder) -> abi.Step:
        outer, rows, columns, width, height = self.nest
        band = columns.size
        if width and self.function != "attend":
            band = min(band, band_pixels(band, encoder.threads))
        lanes = host.instruction_set().lanes
        width = ceil_div(band, ceil_div(band, width) * lanes) * lanes if width else band
        height = min(rows.size, height or abi.BLOCK_FLOATS // width)
        loop = abi.Loop(
            axes=len(outer),
            sizes=tuple(dimension.size for dimension in outer),
            rows=rows.size,
            columns=columns.size,
            band=band,
            block_rows=height,
            block_columns=width,
            blocks_in_task=ceil_div(_TASK_FLOATS, height * width * self.work),
            may_overshoot=self._fills_rows(0),
            operands=encoder.array(list(self._operands(encoder)), abi.Operand),
        )
        work = self.work * math.prod(dimension.size for dimension in (*outer, rows, columns))
        plan, is_small = self.plan(loop, encoder), work < _FEWEST_SHARED_FLOATS
        return encoder.step(
            self.function, plan, self.values, is_small=is_small, clock=encoder.clocks[self.node]
        )

    def _operands(self, encoder: Encoder) -> Iterable[abi.Operand]:
        nest = self.nest
        for position, value in enumerate(self.values):
            site = encoder.sites[value.buffer]
            loops = (*nest.outer, nest.rows, nest.columns)
            *outer, row, column = (site.real(loop.strides[position]) for loop in loops)
            gap, form = site.bands.gap, abi.Format.of(value.dtype)
            yield abi.Operand(tuple(outer), row, column, gap, encoder.extent(value), form)
