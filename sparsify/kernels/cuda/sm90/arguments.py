"""What one launch tells the kernel: the boxes to copy, and the sizes of its loops and rings."""

import ctypes
from collections.abc import Sequence

from sparsify.kernels.cuda.finishing import Numbers
from sparsify.kernels.cuda.launch import Boxes, Divisor, fields
from sparsify.kernels.cuda.operands import CHANNEL_MULTIPLE, padded_channels
from sparsify.kernels.cuda.sm90.tiling import MAX_PATCHES, Plan
from sparsify.kernels.cuda.work import BLOCK, round_up
from sparsify.kernels.triton.launch import ceil_div

_DIVISORS = (
    *("filter_tiles", "column_tiles", "row_tiles", "tile_images", "pitch", "tile_windows"),
    *("patch_slots", "weight_slots"),
)


class Arguments(ctypes.Structure):
    """Mirrors `Arguments` in rings.cu."""

    _fields_ = [
        *fields(ctypes.c_uint64, "stages step_counts bias direct residual"),
        *fields(
            ctypes.c_uint32,
            """direct_stride residual_stride filters batch out_height out_width
            stages_per_block chunks chunk_channels tile_patches
            shortcut_chunks shortcut_stride_w shortcut_stride_h
            tiles filter_tiles column_tiles row_tiles
            tile_columns tile_windows tile_rows tile_images pitch stride_w stride_h
            patch_slots patch_slot_bytes patch_bytes
            result_slots result_block_bytes residual_start residual_bytes stores store_bytes
            weight_slots keeps_weights paces_stores""",
        ),
        *[(f"by_{name}", Divisor) for name in _DIVISORS],
        ("numbers", Numbers),
        *fields(ctypes.c_uint32, "patches_across patches_down"),
        *fields(ctypes.c_int32 * MAX_PATCHES, "patch_lefts patch_tops"),
    ]


def describe_launch(
    plan: Plan,
    size: tuple[int, int, int],
    addend_size: tuple[int, int, int],
    strides: Sequence[int],
    may_pace: bool = False,
) -> tuple[Arguments, tuple[Boxes, ...]]:
    """All that follows from the sizes, and the boxes of input, output and addend.

    `strides` are those three's, from pixel to pixel.
    """
    work, geometry, tile, slots = plan.work, plan.work.geometry, plan.tile, plan.slots
    batch, height, width = work.tiled_size(*size)
    shortcut_stride = work.shortcut.stride if work.shortcut else (1, 1)
    out_height, out_width = geometry.output_size(height, width)
    columns = plan.columns_at(width, out_width)
    column_tiles, row_tiles = ceil_div(out_width, columns), ceil_div(out_height, tile.rows)
    is_paced = may_pace and plan.paces_stores(size)
    # The image's edge clips a lone tile's spare columns; tiles side by side go out row by row.
    stored = (tile.pitch, tile.rows) if column_tiles == 1 and not is_paced else (columns, 1)
    addend_box = work.chunk_channels if work.shortcut else BLOCK
    arguments = Arguments(
        residual_stride=strides[2],
        filters=round_up(geometry.out_channels, CHANNEL_MULTIPLE),
        batch=batch,
        out_height=out_height,
        out_width=out_width,
        chunks=work.chunks,
        chunk_channels=work.chunk_channels,
        tile_patches=plan.block_patches,
        shortcut_chunks=work.shortcut_chunks,
        shortcut_stride_w=shortcut_stride[1],
        shortcut_stride_h=shortcut_stride[0],
        tiles=plan.tiles(size),
        filter_tiles=plan.filter_tiles,
        column_tiles=column_tiles,
        row_tiles=row_tiles,
        tile_columns=columns,
        tile_windows=max(1, columns // 2),
        tile_rows=tile.rows,
        tile_images=tile.images,
        pitch=tile.pitch,
        stride_w=plan.across.stride,
        stride_h=plan.down.stride,
        patch_slots=slots.patches,
        patch_slot_bytes=plan.patch_slot_bytes,
        patch_bytes=plan.patch_bytes,
        result_slots=slots.results,
        result_block_bytes=plan.result_block_bytes,
        residual_start=plan.residual_start,
        residual_bytes=tile.rows * plan.row_pixels * addend_box * work.addend_itemsize,
        stores=tile.rows // stored[1] * work.keeps_unpooled,
        store_bytes=plan.row_pixels * BLOCK * work.out_itemsize,
        weight_slots=slots.weights,
        keeps_weights=plan.keeps_weights,
        paces_stores=is_paced,
        patches_across=len(plan.across.starts),
        patches_down=len(plan.down.starts),
        patch_lefts=plan.across.starts,
        patch_tops=plan.down.starts,
    )
    for name in _DIVISORS:
        setattr(arguments, f"by_{name}", Divisor.of(getattr(arguments, name)))
    channels = padded_channels(geometry.in_channels, work.in_itemsize)
    filters = padded_channels(geometry.out_channels, work.out_itemsize)
    addends = work.shortcut.in_channels if work.shortcut else geometry.out_channels
    _, addend_height, addend_width = work.tiled_size(*addend_size)
    return arguments, (
        Boxes(
            (channels, batch, width, height),
            strides[0],
            (work.chunk_channels, tile.images, tile.pitch, plan.patch_rows),
            (1, 1, plan.across.stride, plan.down.stride),
            work.in_itemsize,
        ),
        Boxes(
            (filters, batch, out_width, out_height),
            strides[1],
            (BLOCK, tile.images, *stored),
            itemsize=work.out_itemsize,
        ),
        Boxes(
            (padded_channels(addends, work.addend_itemsize), batch, addend_width, addend_height),
            strides[2],
            (addend_box, tile.images, tile.pitch, tile.rows),
            (1, 1, shortcut_stride[1], shortcut_stride[0]),
            work.addend_itemsize,
        ),
    )
