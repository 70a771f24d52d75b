"""What one launch tells the kernel: the boxes to copy, and the sizes of its loops and rings."""

import ctypes
from dataclasses import dataclass

from sparsify.kernels.gpu.launch import ceil_div
from sparsify.kernels.two_four.tiling import BLOCK, MAX_PATCHES, Plan, round_up, tiled_size

CHANNEL_MULTIPLE = 8  # the copy engine's strides are multiples of 16 bytes


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Arguments(ctypes.Structure):
    """Mirrors `Arguments` in convolve.cu."""

    _fields_ = [
        *_fields(ctypes.c_uint64, "stages step_counts bias"),
        *_fields(
            ctypes.c_uint32,
            """stages_per_block channels
            tiles filter_tiles column_tiles row_tiles
            tile_columns tile_rows tile_images stride_w stride_h
            patch_slots patch_slot_bytes patch_bytes
            result_slots result_block_bytes residual_bytes stores store_bytes
            weight_slots""",
        ),
        *_fields(ctypes.c_float, "alpha beta"),
        *_fields(ctypes.c_uint32, "patches_across patches_down"),
        *_fields(ctypes.c_int32 * MAX_PATCHES, "patch_lefts patch_tops"),
    ]


@dataclass(frozen=True)
class Boxes:
    """An NHWC tensor, cut into boxes. Every tuple runs (channels, images, columns, rows)."""

    sizes: tuple[int, int, int, int]
    box: tuple[int, int, int, int]  # the elements copied
    steps: tuple[int, int, int, int] = (1, 1, 1, 1)


def describe_launch(plan: Plan, size: tuple[int, int, int]) -> tuple[Arguments, tuple[Boxes, ...]]:
    """All that follows from the input's size, and the boxes of input, output and residual."""
    geometry, tile, slots = plan.geometry, plan.tile, plan.slots
    batch, height, width = tiled_size(geometry, *size)
    out_height, out_width = geometry.output_size(height, width)
    columns = plan.columns_at(width, out_width)
    column_tiles, row_tiles = ceil_div(out_width, columns), ceil_div(out_height, tile.rows)
    # The image's edge clips a lone tile's spare columns; tiles side by side go out row by row.
    stored = (tile.pitch, tile.rows) if column_tiles == 1 else (columns, 1)
    arguments = Arguments(
        channels=geometry.in_channels,
        tiles=plan.filter_tiles * column_tiles * row_tiles * ceil_div(batch, tile.images),
        filter_tiles=plan.filter_tiles,
        column_tiles=column_tiles,
        row_tiles=row_tiles,
        tile_columns=columns,
        tile_rows=tile.rows,
        tile_images=tile.images,
        stride_w=plan.across.stride,
        stride_h=plan.down.stride,
        patch_slots=slots.patches,
        patch_slot_bytes=plan.patch_slot_bytes,
        patch_bytes=plan.patch_bytes,
        result_slots=slots.results,
        result_block_bytes=plan.result_block_bytes,
        residual_bytes=tile.rows * plan.row_bytes,
        stores=tile.rows // stored[1],
        store_bytes=plan.row_bytes,
        weight_slots=slots.weights,
        patches_across=len(plan.across.starts),
        patches_down=len(plan.down.starts),
        patch_lefts=plan.across.starts,
        patch_tops=plan.down.starts,
    )
    inputs = (round_up(geometry.in_channels, CHANNEL_MULTIPLE), batch, width, height)
    outputs = (round_up(geometry.out_channels, CHANNEL_MULTIPLE), batch, out_width, out_height)
    steps = (1, 1, plan.across.stride, plan.down.stride)
    return arguments, (
        Boxes(inputs, (BLOCK, tile.images, tile.pitch, plan.patch_rows), steps),
        Boxes(outputs, (BLOCK, tile.images, *stored)),
        Boxes(outputs, (BLOCK, tile.images, tile.pitch, tile.rows)),
    )
