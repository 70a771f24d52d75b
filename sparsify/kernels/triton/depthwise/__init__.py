"""`depthwise`: one filter for each channel, on the ordinary cores, with its epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Epilogue
from sparsify.ir.layer import Layer
from sparsify.ir.regions import Constants, ConvEpilogue
from sparsify.kernels.contract import Config, Kernel, layer_kernel, powers_of_two
from sparsify.kernels.layouts import NHWC, Layout
from sparsify.kernels.triton.epilogue import pitch_of
from sparsify.kernels.triton.launch import ceil_div, launch
from sparsify.kernels.triton.pointwise.support import channel_block
from sparsify.kernels.triton.product import WARPS, Product, require_triton_layer

_MOST_TAPS = 81  # they are unrolled
_MOST_UNROLLED = 100
_MOST_TALL_TAPS = 25


@dataclass(frozen=True)
class Strip(Config):
    rows: int
    strips: int
    channels: int
    warps: int = 4

    @property
    def layout(self) -> Layout:
        return NHWC

    def __str__(self) -> str:
        return f"{self.strips} strips of {self.rows} pixels x {self.channels} channels"

    def tiles_of_image(self, height: int, width: int) -> int:
        return ceil_div(ceil_div(height, self.rows) * width, self.strips)

    def tiling(self, layer: Layer, mask: Tensor) -> tuple[int, float]:
        batch, channels, height, width = layer.output_shape
        return batch * self.tiles_of_image(height, width) * ceil_div(channels, self.channels), 0.0


@dataclass(frozen=True)
class Packed:
    layer: Layer
    strip: Strip
    product: Product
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
    return Strip.from_dict(saved, rows=range(1, 17), strips=sizes, channels=sizes, warps=WARPS)


def configs(layer: Layer, mask: Tensor) -> list[Strip]:
    _require_support(layer)
    geometry, taps = layer.geometry, layer.geometry.filter_length
    channels = channel_block(geometry.groups)
    strips = 128 * (16 // layer.dtype.itemsize) // max(8, channels)
    is_small = layer.output_pixels * geometry.groups < 8 * 1024 * layer.target.processors
    heights = [rows for rows in ((1, 2) if is_small else (4, 2)) if rows * taps <= _MOST_UNROLLED]
    offered = [Strip(rows, strips, channels) for rows in heights or [1]]
    if not is_small and taps <= _MOST_TALL_TAPS:
        # Half as many channels to a lane leave room for more rows, which share more pixels.
        offered.append(Strip(7 if layer.output_shape[2] % 7 == 0 else 8, strips // 2, channels))
    return offered


def pack(layer: Layer, strip: Strip, weight: Tensor, bias: Tensor | None) -> Packed:
    return Packed(layer, strip, Product.of(layer), weight.flatten(1).T.contiguous(), bias)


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
    strip, x = packed.strip, NHWC.convert(x, packed.layer.dtype)
    steps, vectors, addend = epilogue or (None, None, None)
    residual, addend = (None if t is None else NHWC.convert(t) for t in (residual, addend))
    if out is None:
        out = NHWC.empty(packed.layer.geometry.output_shape(len(x), *x.shape[2:]), x)
    tiles = strip.tiles_of_image(*out.shape[2:])
    launch(
        "sparsify.kernels.triton.depthwise.programs:convolve",
        len(x) * tiles * ceil_div(x.shape[1], strip.channels),
        (
            *(x, packed.weight, packed.bias, residual, vectors, addend, out, sums),
            *(tiles, *x.shape[2:], *out.shape[2:], pitch_of(out)),
        ),
        {"L": packed.product, "EPILOGUE": steps, "T": strip},
        warps=strip.warps,
        overlap=True,
    )
    return out


PackedFinish = tuple[Packed, ConvEpilogue, Tensor | None]


def _finished_layer(region: ConvEpilogue) -> Layer:
    if region.layer is None or region.epilogue.pool or not region.epilogue.steps:
        raise Refusal("depthwise fuses only a layer's elementwise steps")
    return region.layer


def _pack_finish(region: ConvEpilogue, strip: Strip, constants: Constants) -> PackedFinish:
    assert region.layer
    return pack(region.layer, strip, *constants.weights[0]), region, constants.vectors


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
)
