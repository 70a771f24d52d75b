"""What one launch tells stem.cu."""

import ctypes
from collections.abc import Sequence

from sparsify.ir.regions import ConvEpilogue
from sparsify.kernels.cuda.finishing import Numbers
from sparsify.kernels.cuda.launch import fields
from sparsify.kernels.cuda.operands import CHANNEL_MULTIPLE
from sparsify.kernels.cuda.sm90.stem.program import Variant
from sparsify.kernels.cuda.sm90.stem.steps import last_rounding
from sparsify.kernels.cuda.work import BLOCK, round_up
from sparsify.kernels.triton.launch import ceil_div


class Arguments(ctypes.Structure):
    """Mirrors `Arguments` in stem.cu."""

    _fields_ = [
        *fields(ctypes.c_uint64, "input output weights vectors"),
        *fields(ctypes.c_int64, "image_bytes channel_bytes row_bytes column_bytes"),
        *fields(
            ctypes.c_int32,
            """height width top left
            sum_rows sum_columns pool_top pool_left
            out_rows out_columns out_pixel_bytes filters""",
        ),
        *fields(ctypes.c_uint32, "tile_columns column_tiles block_rows longer_blocks padding"),
        *fields(ctypes.c_float, "in_gain in_zero in_least in_most"),
        ("numbers", Numbers),
    ]


def describe_launch(
    region: ConvEpilogue, program: Variant, shape: Sequence[int]
) -> tuple[Arguments, tuple[int, int]]:
    """All that follows from the input's shape, and the grid."""
    geometry, pool = region.layers[0].geometry, region.epilogue.pool
    batch, _, height, width = shape
    sum_rows, sum_columns = geometry.output_size(height, width)
    out_rows, out_columns = (
        pool.output_size(sum_rows, sum_columns) if pool else (sum_rows, sum_columns)
    )
    column_tiles, filter_blocks = (
        ceil_div(out_columns, program.columns),
        ceil_div(geometry.out_channels, BLOCK),
    )
    rows = batch * column_tiles * out_rows
    blocks = min(rows, max(1, region.target.processors * program.resident_blocks // filter_blocks))
    arguments = Arguments(
        height=height,
        width=width,
        top=geometry.padding[0],
        left=geometry.padding[2],
        sum_rows=sum_rows,
        sum_columns=sum_columns,
        pool_top=pool.window.padding[0] if pool else 0,
        pool_left=pool.window.padding[1] if pool else 0,
        out_rows=out_rows,
        out_columns=out_columns,
        filters=round_up(geometry.out_channels, CHANNEL_MULTIPLE),
        tile_columns=program.columns,
        column_tiles=column_tiles,
        block_rows=rows // blocks,
        longer_blocks=rows % blocks,
        numbers=last_rounding(region).numbers,
    )
    if formats := region.layers[0].formats:
        zero = formats.input.zero_point
        arguments.in_least, arguments.in_most = (limit - zero for limit in formats.input.limits)
        if region.inputs[0].dtype.is_floating_point:
            arguments.in_gain = 1 / formats.input.scale
        else:
            arguments.in_gain, arguments.in_zero, arguments.padding = 1, zero, zero % 256
    return arguments, (blocks, filter_blocks)
