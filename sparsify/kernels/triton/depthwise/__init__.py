"""`depthwise`: one filter for each channel, on the ordinary cores, with its epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Epilogue
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, ConvEpilogue
from sparsify.kernels.contract import Config, Kernel, layer_kernel, optional, powers_of_two
from sparsify.kernels.layouts import NHWC, Layout
from sparsify.kernels.triton.epilogue import pitch_of, pitched_or_none, readable_by
from sparsify.kernels.triton.launch import ceil_div, launch
from sparsify.kernels.triton.pointwise.support import channel_block
from sparsify.kernels.triton.product import WARPS, Product, require_triton_layer
from sparsify.kernels.triton.scaling import as_constant, numbers_of, terms_of

_MOST_TAPS = 81  # they are unrolled
_MOST_UNROLLED = 100
_MOST_TALL_TAPS = 25
_MOST_PIXELS = 64
_FEWEST_WIDE_TAPS = 20


@dataclass(frozen=True)
class Strip(Config):
    rows: int
    strips: int
    channels: int
    warps: int = 4
    columns: int = optional(1)
    rolled: bool = optional(False)  # the filter's rows are a loop, which keeps the code short

    @property
    def layout(self) -> Layout:
        return NHWC

    def __str__(self) -> str:
        pixels = f"{self.rows}x{self.columns}" if self.columns > 1 else self.rows
        return f"{self.strips} strips of {pixels} pixels x {self.channels} channels"

    def count_in_image(self, height: int, width: int) -> int:
        return ceil_div(height, self.rows) * ceil_div(width, self.columns)

    def tiles_of_image(self, height: int, width: int) -> int:
        """Where no tile may span two images."""
        return ceil_div(self.count_in_image(height, width), self.strips)

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        batch, channels, height, width = layer.output_shape
        tiles = ceil_div(batch * self.count_in_image(height, width), self.strips)
        return tiles * ceil_div(channels, self.channels), 0.0


@dataclass(frozen=True)
class Reach:
    """Along one axis, the inputs that a strip reads, so that it loads each of them once."""

    outputs: int
    taps: int
    offsets: tuple[int, ...]
    sources: tuple[int, ...]  # for each output and tap, which of the offsets it reads

    @staticmethod
    def of(outputs: int, taps: int, stride: int, dilation: int) -> "Reach":
        read = [
            output * stride + tap * dilation for output in range(outputs) for tap in range(taps)
        ]
        offsets = tuple(sorted(set(read)))
        return Reach(outputs, taps, offsets, tuple(map(offsets.index, read)))

    @property
    def count(self) -> int:
        return len(self.offsets)


@dataclass(frozen=True)
class Packed:
    layer: Layer
    strip: Strip
    constants: dict[str, Any]
    weight: Tensor  # taps by channels
    bias: Tensor | None


def _require_support(layer: Layer) -> None:
    geometry = layer.geometry
    if not geometry.is_depthwise:
        raise Refusal(
            f"depthwise needs one filter for each channel, got {geometry.out_channels} filters "
            f"of {geometry.weight_shape[1]} channels"
        )
    require_triton_layer("depthwise", layer)
    if geometry.filter_length > _MOST_TAPS:
        raise Refusal(f"depthwise needs at most {_MOST_TAPS} taps, got {geometry.filter_length}")


def validate(layer: Layer, saved: Any) -> Strip:
    _require_support(layer)
    sizes = powers_of_two(1, 512)
    strip = Strip.from_dict(
        saved, rows=range(1, 17), columns=range(1, 17), strips=sizes, channels=sizes, warps=WARPS
    )
    if strip.rows * strip.columns > _MOST_PIXELS:
        raise Refusal(f"depthwise keeps at most {_MOST_PIXELS} pixels in a lane, got {strip}")
    return strip


def configs(layer: Layer, mask: Tensor) -> list[Strip]:
    _require_support(layer)
    geometry, taps = layer.geometry, layer.geometry.filter_length
    channels = channel_block(geometry.groups)
    strips = 128 * (16 // max(2, layer.dtype.itemsize)) // max(8, channels)
    is_small = layer.output_pixels * geometry.groups < 8 * 1024 * layer.target.processors
    heights = [rows for rows in ((1, 2) if is_small else (4, 2)) if rows * taps <= _MOST_UNROLLED]
    offered = [Strip(rows, strips, channels) for rows in heights or [1]]
    if not is_small and taps <= _MOST_TALL_TAPS:
        # Half as many channels to a lane leave room for more rows, which share more pixels.
        offered.append(Strip(7 if layer.output_shape[2] % 7 == 0 else 8, strips // 2, channels))
    if taps >= _FEWEST_WIDE_TAPS and geometry.dilation == (1, 1):
        return _wide_strips(layer, is_small)
    return offered


def _wide_strips(layer: Layer, is_small: bool) -> list[Strip]:
    """A large window is bound by arithmetic, so a lane should convert few pixels for each sum."""
    geometry, width = layer.geometry, layer.output_shape[3]
    channels = channel_block(geometry.groups)
    strips, columns = 512 // channels, 4 if is_small or width % 7 else 7
    first = Strip(1, strips, channels, columns=columns, rolled=True)
    if geometry.filter_length <= _MOST_TALL_TAPS:
        return [first, Strip(2, strips, channels, columns=4)]
    return [first, replace(first, strips=strips // 2, columns=8 if width % 14 else 14)]


def pack(
    layer: Layer, strip: Strip, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None
) -> Packed:
    g = layer.geometry
    unrolled = 1 if strip.rolled else g.kernel_size[0], g.kernel_size[1]
    axes = zip((strip.rows, strip.columns), unrolled, g.stride, g.dilation, strict=True)
    down, across = (Reach.of(*axis) for axis in axes)
    constants = {"L": Product.of(layer), "T": strip, "DOWN": down, "ACROSS": across}
    bias = terms_of(layer, weight, bias, scales, flips=False)
    # A large window is bound by arithmetic, and converting its weights would add to that.
    weight = weight.float() if strip.rolled else weight.half() if layer.formats else weight
    return Packed(layer, strip, constants, weight.flatten(1).T.contiguous(), bias)


def run(
    packed: Packed,
    x: Tensor,
    residual: Tensor | None,
    out: Tensor | None = None,
    *,
    epilogue: tuple[Epilogue, Tensor | None, Tensor | None] | None = None,
    sums: Tensor | None = None,
) -> Tensor:
    """The `epilogue` comes with its vectors and addend. `sums` is images by tiles by channels."""
    strip, layer = packed.strip, packed.layer
    x = readable_by(layer, x)
    steps, vectors, addend = epilogue or (None, None, None)
    residual, addend = pitched_or_none(residual), pitched_or_none(addend)
    if out is None:
        out = NHWC.empty(layer.geometry.output_shape(len(x), *x.shape[2:]), x, layer.out_dtype)
    strips = strip.count_in_image(*out.shape[2:]) if sums is None else sums.shape[1] * strip.strips
    # A dense input's pitch is a constant, which makes each tap's address an immediate offset.
    x_pitch = None if pitch_of(x) == x.shape[1] else pitch_of(x)
    launch(
        "sparsify.kernels.triton.depthwise.programs:convolve",
        ceil_div(len(x) * strips, strip.strips) * ceil_div(x.shape[1], strip.channels),
        (
            *(x, packed.weight, packed.bias, residual, vectors, addend, out, sums),
            *(numbers_of(layer, steps), len(x), strips, *x.shape[2:], *out.shape[2:], x_pitch),
            *map(pitch_of, (residual, addend, out)),
        ),
        {**packed.constants, "EPILOGUE": as_constant(steps)},
        warps=strip.warps,
        overlap=True,
    )
    return out


PackedFinish = tuple[Packed, ConvEpilogue, Tensor | None]


def _finished_layer(region: ConvEpilogue) -> Layer:
    if (
        region.layer is None
        or region.epilogue.pool
        or not (region.epilogue.steps or region.epilogue.output)
    ):
        raise Refusal("depthwise fuses only a layer's elementwise steps")
    return region.layer


def _pack_finish(region: ConvEpilogue, strip: Strip, constants: Constants) -> PackedFinish:
    assert region.layer
    layer = pack(region.layer, strip, *constants.weights[0], *constants.scales)
    return layer, region, constants.vectors


def _finish(
    packed: PackedFinish, inputs: Sequence[Tensor], out: Tensor | None = None
) -> list[Tensor]:
    layer, region, vectors = packed
    if out is None:
        (shape,) = region.output_shapes(*(x.shape for x in inputs))
        out = NHWC.empty(shape, inputs[0], region.out_dtype)
    residual = inputs[1] if layer.layer.has_residual else None
    addend = inputs[-1] if region.epilogue.has_addend else None
    return [run(layer, inputs[0], residual, out, epilogue=(region.epilogue, vectors, addend))]


KERNEL = layer_kernel(
    "depthwise",
    "cuda",
    skips_zeros=False,
    configs=configs,
    validate=validate,
    pack=pack,
    run=run,
    takes_out=True,
    takes_int8=True,
)
CONV_EPILOGUE = Kernel(
    "depthwise",
    "cuda",
    ConvEpilogue,
    False,
    configs=lambda region, masks: configs(_finished_layer(region), masks[0]),
    validate=lambda region, saved: validate(_finished_layer(region), saved),
    pack=_pack_finish,
    run=_finish,
    takes_int8=True,
)
