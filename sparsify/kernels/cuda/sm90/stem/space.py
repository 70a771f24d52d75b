"""Which fusions the stem takes, and which widths of strip are worth timing for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.regions import ConvEpilogue
from sparsify.kernels.contract import Config
from sparsify.kernels.cuda.finishing import BYTES
from sparsify.kernels.cuda.program import ELEMENTS
from sparsify.kernels.cuda.sm90.program import require_hopper
from sparsify.kernels.cuda.sm90.stem.arguments import describe_launch
from sparsify.kernels.cuda.sm90.stem.program import INPUTS, Variant
from sparsify.kernels.cuda.sm90.stem.units import MAX_CHANNELS, PLANE_UNITS
from sparsify.kernels.layouts import NHWC, Layout
from sparsify.kernels.triton.launch import ceil_div

_MOST_CONFIGS = 3
_MOST_BYTE_WEIGHTS = 2**24 // (255 * 128)  # in a filter, for fp32 to hold any sum
_WIDTHS = range(16, PLANE_UNITS + 1, 8)


@dataclass(frozen=True)
class Strip(Config):
    pixels: int  # columns of the convolution's output

    @property
    def layout(self) -> Layout:
        return NHWC

    def __str__(self) -> str:
        return f"64 filters x strips of {self.pixels} pixels"


def configs(region: ConvEpilogue, masks: Sequence[Tensor]) -> list[Strip]:
    _require_support(region)
    # Of the strips that cover the image in the same number, only the narrowest is of use.
    narrowest: dict[tuple[int, int], Variant] = {}
    width = region.output_shapes(region.inputs[0].shape)[0][3]
    for pixels in _WIDTHS:
        program = Variant.of(region, pixels)
        if fits(program):
            narrowest.setdefault((ceil_div(width, program.columns), program.folds), program)
    if not narrowest:
        size = "x".join(map(str, region.layers[0].geometry.kernel_size))
        raise Refusal(f"patch cannot keep a {size} filter in registers")
    ranked = sorted(narrowest.values(), key=lambda program: _cycles(region, program))
    return [Strip(program.pixels) for program in ranked[:_MOST_CONFIGS]]


def validate(region: ConvEpilogue, saved: Any) -> Strip:
    _require_support(region)
    return Strip.from_dict(saved, pixels=_WIDTHS)


def fits(program: Variant) -> bool:
    return program.resident_blocks > 0 and program.pixels + program.units.halo <= PLANE_UNITS


def _require_support(region: ConvEpilogue) -> None:
    layer, epilogue = region.layer, region.epilogue
    if layer is None or layer.geometry.in_channels > MAX_CHANNELS:
        raise Refusal(f"patch's stem needs a layer of at most {MAX_CHANNELS} input channels")
    require_hopper("patch", layer)
    stride, dilation = layer.geometry.stride, layer.geometry.dilation
    if max(stride) > 2 or max(dilation) > 1:
        raise Refusal(
            f"patch's stem needs a stride of 1 or 2 and no dilation, got {stride} and {dilation}"
        )
    if len(region.inputs) > 1:
        raise Refusal("patch's stem adds no second input")
    first, last = region.inputs[0].dtype, epilogue.dtype
    reads = first in INPUTS and (first.is_floating_point or first == layer.in_dtype)
    if not reads or last not in (
        *BYTES,
        torch.float32,
        *(ELEMENTS if layer.formats else [layer.dtype]),
    ):
        raise Refusal(f"patch's stem cannot turn {first} into {last}")
    if layer.formats and (length := layer.geometry.filter_length) > _MOST_BYTE_WEIGHTS:
        raise Refusal(f"patch's stem sums {_MOST_BYTE_WEIGHTS} bytes exactly, got {length}")
    if layer.out_dtype in BYTES and (epilogue.steps or epilogue.output):
        raise Refusal("patch's stem only pools a result that is already in 8 bits")
    if pool := epilogue.pool:
        window = pool.window
        is_usual = window.kernel_size in ((2, 2), (3, 3)) and window.stride == (2, 2)
        if not is_usual or pool.is_average or max(window.dilation) > 1 or epilogue.keeps_unpooled:
            raise Refusal(
                "patch's stem pools only by the maximum of 2x2 or 3x3 pixels at stride 2, and only "
                "if nothing else reads them"
            )


def _cycles(region: ConvEpilogue, program: Variant) -> float:
    """A rough time, only to rank strips by. The constants were fitted on an H200."""
    a, grid = describe_launch(region, program, region.inputs[0].shape)
    rows = a.block_rows + (a.longer_blocks > 0)
    rounds = 2 * rows + program.pool - 2 if program.pool else rows
    products = program.products * max(16, program.pixels / 2)
    finishing = 5 * program.pixels / program.folds
    sharing = ceil_div(grid[0] * grid[1], region.target.processors)
    return rounds * max(sharing * (240 + max(products, finishing)), 600 + products + finishing)
