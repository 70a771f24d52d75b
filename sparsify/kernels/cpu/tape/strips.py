"""Runs a few layers on one strip of their output after another.

What they pass on then stays in one core's cache: the wide middle of an expand, depthwise and
project block, say, or of an MLP. Rows that two strips need are computed twice.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sparsify.kernels.cpu import abi, host
from sparsify.kernels.cpu.bands import band_pixels
from sparsify.kernels.cpu.tape.scratch import Site, lay_out
from sparsify.kernels.cpu.tape.steps import Encoder, Slide, Step, Windowed, lifetimes_of
from sparsify.kernels.cpu.tape.values import IMAGES, Buffer, Value
from sparsify.kernels.triton.launch import ceil_div

_MOST_LAYERS = 12
_MOST_STRIPS = 256
_STRIPS_FOR_EACH = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)  # thread
_SHARED_CACHE_FLOATS = 2**22  # what a process can count on
# In nanoseconds, from profiles of MobileNetV2, ConvNeXt and ResNet-50.
_FROM_SHARED_CACHE = 0.1  # to read or write a float
_FROM_NEAR_SHARED_CACHE = 0.005
_FROM_MEMORY = 0.2
_BORDER = 120  # for each channel whose rows at the edge of a band go to another core and back
_BARRIER = 3000
_STEP = 2000
_IDLE_PIXELS = 16  # that a step's last tile is worth
_LEAST_GAIN = 1.03
Span = tuple[int, int]


class Strip(NamedTuple):
    """Of the last step's output. Of several images, it has all rows."""

    images: Span
    rows: Span
    pixels: Span | None = None  # of the one image, where not all of those rows are wanted


Cut = list[Strip]


@dataclass(frozen=True, kw_only=True)
class Stripped(Step):
    """Its output is the memory that each thread keeps the inner results in."""

    whole: Value  # the last step's output
    cut: Cut
    strips: list[list[Windowed]]
    sites: dict[Buffer, Site]  # of the inner results
    own_floats: int

    @property
    def values(self) -> list[Value]:
        used = (value for step in self.strips[0] for value in step.values)
        return [self.out, *(value for value in used if value.buffer not in self.sites)]

    def unbanded(self) -> Iterable[Value]:
        """A strip of pixels lies in one band."""
        follows = self.cut[0].pixels and self.whole.fills_rows(self.whole.pixels)
        return [value for value in self.values if not (follows and value == self.strips[0][-1].out)]

    def encode(self, encoder: Encoder) -> abi.Step:
        sites, steps = encoder.sites | self.sites, []
        inner, site = replace(encoder, sites=sites, threads=1), sites[self.whole.buffer]
        for strip, own in zip(self.cut, self.strips, strict=True):
            if strip.pixels and site.bands.gap:
                sites[self.whole.buffer] = site.of_band(strip.pixels[0] // site.bands.pixels)
            steps += [step.encode(inner) for step in own]
        sizes = len(self.strips), len(self.strips[0]), self.own_floats
        plan = abi.Strips(encoder.array(steps, abi.Step), *sizes)
        return encoder.step("strips", plan, [self.out])


def in_strips(steps: Sequence[Step], threads: int) -> list[Step]:
    """Picks the runs that save the most together."""
    lifetimes = lifetimes_of(steps)
    best: list[tuple[float, int, Cut | None]] = [(0, 0, None)] * (len(steps) + 1)
    for end in range(1, len(steps) + 1):
        best[end] = best[end - 1][0], end - 1, None
        for run in _runs_up_to(steps, end, lifetimes):
            gain, cut = best_cut(run, threads)
            if (total := best[end - len(run)][0] + gain) > best[end][0] and cut:
                best[end] = total, end - len(run), cut
    result, end = list[Step](), len(steps)
    while end:
        _, start, cut = best[end]
        run = [step for step in steps[start:end] if isinstance(step, Windowed)]
        result.append(_stripped(run, cut, threads) if cut else steps[start])
        end = start
    return result[::-1]


def _runs_up_to(
    steps: Sequence[Step], end: int, lifetimes: dict[Buffer, Span]
) -> Iterator[list[Windowed]]:
    """Those in which only the last step's output is seen from outside."""
    run: list[Windowed] = []
    for number in range(end - 1, max(0, end - _MOST_LAYERS) - 1, -1):
        step = steps[number]
        if not (isinstance(step, Windowed) and _may_be_cut(step)):
            return
        if run:
            buffer, first, last = step.out.buffer, *lifetimes[step.out.buffer]
            uses = [v for later in run for v in later.values if v.buffer is buffer]
            images = [v for later in run for v in (later.x, later.residual) if v == step.out]
            is_inner = buffer.is_scratch and first == number < last < end
            if not is_inner or len(uses) != len(images) or step.x.shape[0] != run[0].x.shape[0]:
                return
        run = [step, *run]
        if len(run) > 1:
            yield run


def _may_be_cut(step: Windowed) -> bool:
    """Each row of output must read some row of input."""
    top, bottom = (_rows_read(step, (row, row + 1)) for row in (0, step.out.shape[2] - 1))
    reads_rows = step.function != "resample" and not step.doubled
    return reads_rows and top[0] < top[1] and bottom[0] < bottom[1]


def _rows_read(step: Windowed, rows: Span) -> Span:
    taps, stride, dilation, padding = (pair[0] for pair in step.slide)
    last = (rows[1] - 1) * stride - padding + (taps - 1) * dilation
    return max(0, rows[0] * stride - padding), min(step.x.shape[2], last + 1)


def _rows_written(run: Sequence[Windowed], strip: Strip) -> list[Span]:
    """By each step. Several images stay whole, or they would not be one run of pixels."""
    if strip.images[1] - strip.images[0] > 1:
        return [(0, step.out.shape[2]) for step in run]
    needed = {run[-1].out.buffer: strip.rows}
    for step in reversed(run):
        own = needed[step.out.buffer]
        for value, (top, bottom) in ((step.x, _rows_read(step, own)), (step.residual, own)):
            if value and value.buffer is not run[-1].out.buffer:
                known = needed.get(value.buffer, (top, bottom))
                needed[value.buffer] = min(top, known[0]), max(bottom, known[1])
    return [needed[step.out.buffer] for step in run]


def best_cut(run: Sequence[Windowed], threads: int) -> tuple[float, Cut | None]:
    """With the nanoseconds that it saves."""
    inner = {step.out.buffer for step in run[:-1]}
    windows = [s.x for s in run if s.slide.taps[0] > 1 and s.x.buffer in inner]
    borders = sum(_borders(x, threads) for x in windows) - _borders(run[0].x, threads)
    largest = max(_floats(step.out) for step in run[:-1])
    if borders <= 0 and not _per_float(largest // threads, threads):
        return 0, None
    bands = [min(s.out.pixels, band_pixels(s.out.pixels, threads)) for s in run]
    shares = [n / threads if n == s.out.pixels else n for n, s in zip(bands, run, strict=True)]
    whole = _cost(run, shares, threads, set()) + borders + _BARRIER * (threads > 1) * len(inner)
    best: tuple[float, Cut | None] = whole / _LEAST_GAIN, None
    for cut in cuts(run[-1], threads):
        # The first is as large as any, and the second has neighbours on both sides.
        each = max(_cost(run, _pixels(run, strip), threads, inner) for strip in cut[:2])
        if (cost := ceil_div(len(cut), threads) * each) < best[0]:
            best = cost, cut
    return whole - best[0], best[1]


def _pixels(run: Sequence[Windowed], strip: Strip) -> list[int]:
    spans = zip(run, _rows_written(run, strip), strict=True)
    images = strip.images[1] - strip.images[0]
    return [images * (bottom - top) * step.out.shape[3] for step, (top, bottom) in spans]


def cuts(last: Windowed, threads: int) -> Iterator[Cut]:
    """From few strips to many. Each starts at a whole cache line."""
    batch, _, height, width = last.out.shape
    images, rows = (abi.LINE // math.gcd(abi.LINE, n) for n in (height * width, width))
    takes_any_pixels = last.function == "depthwise" or _is_pointwise(last)
    for count in (threads * n for n in _STRIPS_FOR_EACH if 1 < threads * n <= _MOST_STRIPS):
        if batch == 1 and takes_any_pixels:
            band = band_pixels(height * width, threads)
            step = ceil_div(band, count // threads * abi.LINE) * abi.LINE
            spans = (s for ends in _spans(0, height * width, band) for s in _spans(*ends, step))
            cut = [Strip((0, 1), (a // width, ceil_div(b, width)), (a, b)) for a, b in spans]
        elif count > batch and (batch == 1 or images == 1):
            step = ceil_div(height, count // batch * rows) * rows
            pairs = itertools.product(_spans(0, batch, 1), _spans(0, height, step))
            cut = list(itertools.starmap(Strip, pairs))
        else:
            step = ceil_div(batch, count * images) * images
            cut = [Strip(span, (0, height)) for span in _spans(0, batch, step)]
        if len(cut) > 1:
            yield cut


def _spans(start: int, end: int, step: int) -> list[Span]:
    return [(first, min(end, first + step)) for first in range(start, end, step)]


def _is_pointwise(step: Windowed) -> bool:
    is_alike = step.slide == Slide() and step.x.shape[2:] == step.out.shape[2:]
    return is_alike and step.x.is_channel_major


def _borders(images: Value, threads: int) -> float:
    is_cut = images.shape[0] % threads and band_pixels(images.pixels, threads) < images.pixels
    return _BORDER * images.shape[1] if is_cut else 0


def _floats(x: Value) -> int:
    """That take as much memory."""
    return math.prod(x.shape) * x.dtype.itemsize // 4


def _per_float(floats: float, threads: int) -> float:
    """What it costs to reach data of which each thread goes through that much."""
    if 4 * floats <= host.l2_bytes() * 0.75:
        return 0
    if floats * threads > _SHARED_CACHE_FLOATS:
        return _FROM_MEMORY
    return _FROM_NEAR_SHARED_CACHE if host.is_l3_near() else _FROM_SHARED_CACHE


def _cost(
    run: Sequence[Windowed], pixels: Sequence[float], threads: int, inner: set[Buffer]
) -> float:
    """For one thread to write that many pixels in each step."""
    total = 0.0
    for step, count in zip(run, pixels, strict=True):
        share = count / step.out.pixels
        sizes = {v.buffer: _floats(v) for v in (step.out, step.x, step.residual) if v}
        near, far = (_per_float(sum(sizes.values()) * s, threads) for s in (share, 1 / threads))
        for buffer, size in sizes.items():
            is_inner = buffer in inner
            is_streamed = size * (share if is_inner else 1) >= abi.STREAMED_OUTPUT
            total += share * size * (_FROM_MEMORY if is_streamed else near if is_inner else far)
        idle = _IDLE_PIXELS + (2 * step.out.shape[3] if step.slide.taps[0] > 1 else 0)
        total += _STEP + (count + idle) * step.nanoseconds
    return total


def _stripped(run: Sequence[Windowed], cut: Cut, threads: int) -> Stripped:
    strips = [list(_steps_for(run, strip, len(cut))) for strip in cut]
    sites: dict[Buffer, Site] = {}
    floats = 0
    for strip in strips:
        lifetimes = lifetimes_of(strip)
        own, size = lay_out(
            {s.out.buffer: lifetimes[s.out.buffer] for s in strip[:-1]}, (), 1, abi.OWN
        )
        sites, floats = sites | own, max(floats, size // 4)
    memory = Value(Buffer(1, threads * floats), 0, ())
    return Stripped(
        out=memory, whole=run[-1].out, cut=cut, strips=strips, sites=sites, own_floats=floats
    )


def _steps_for(run: Sequence[Windowed], strip: Strip, count: int) -> Iterator[Windowed]:
    made: dict[Buffer, tuple[Value, int]] = {}  # with the row that each starts at

    def part(value: Value, rows: Span) -> Value:
        images, top = made.get(value.buffer) or (_narrowed(value, 0, strip.images), 0)
        return _narrowed(images, 2, (rows[0] - top, rows[1] - top))

    def siblings(value: Value) -> int:
        return 0 if value.buffer in made else count - 1

    for step, rows in zip(run, _rows_written(run, strip), strict=True):
        _, channels, _, width = step.out.shape
        if step is not run[-1]:
            shape = strip.images[1] - strip.images[0], channels, rows[1] - rows[0], width
            made[step.out.buffer] = Value.new(shape, IMAGES, step.out.dtype), rows[0]
        read, slide = _rows_read(step, rows), step.slide
        padding = read[0] + slide.padding[0] - rows[0] * slide.stride[0], slide.padding[1]
        own = replace(
            step,
            out=part(step.out, rows),
            x=part(step.x, read),
            residual=step.residual and part(step.residual, rows),
            slide=slide._replace(padding=padding),
            siblings=(siblings(step.x), siblings(step.out)),
        )
        if step is run[-1] and strip.pixels:
            own = _on_pixels(
                own, (strip.pixels[0] - rows[0] * width, strip.pixels[1] - rows[0] * width)
            )
        yield own


def _on_pixels(step: Windowed, pixels: Span) -> Windowed:
    if not _is_pointwise(step):
        return replace(step, margins=(pixels[0], step.out.pixels - pixels[1]))

    def part(images: Value) -> Value:
        row = images.reshaped((1, images.shape[1], 1, images.pixels))
        assert row is not None
        return _narrowed(row, 3, pixels)

    residual = step.residual and part(step.residual)
    return replace(step, out=part(step.out), x=part(step.x), residual=residual)


def _narrowed(images: Value, axis: int, span: Span) -> Value:
    narrow = images.narrowed(axis, span[0], span[1] - span[0])
    assert narrow is not None
    return narrow
