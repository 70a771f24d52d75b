"""Does in torch what convolve.cu does, from the same bytes and arguments.

The layouts are spelt out index by index, as the hardware reads them, and not by undoing the
packer's reshapes. Shared memory that nothing wrote holds NaN.
"""

import contextlib
from unittest import mock

import torch

from sparsify.kernels import two_four
from sparsify.kernels.two_four.arguments import describe_launch
from sparsify.kernels.two_four.packing import ENDS_PATCH, ENDS_TILE
from sparsify.kernels.two_four.tiling import SHARED_BYTES
from tests.kernels.harness import HAS_GPU

_FILTER, _KEPT = torch.meshgrid(torch.arange(64), torch.arange(16), indexing="ij")
_VALUE = _FILTER // 8 * 128 + _KEPT // 8 * 64 + _FILTER % 8 * 8 + _KEPT % 8
_THREAD = _FILTER // 16 * 32 + _FILTER % 8 * 4 + _KEPT // 8
_BIT = _FILTER % 16 // 8 * 16 + _KEPT % 8 * 2


def on_hopper_or_emulated():
    if HAS_GPU and torch.cuda.get_device_capability() == (9, 0):
        return contextlib.nullcontext()
    return mock.patch.object(two_four, "_launch", emulate)


def emulate(packed, x, out, residual):
    a, boxes = describe_launch(packed.plan, (len(x), *x.shape[2:]))
    assert packed.plan.shared_bytes(packed.plan.slots) <= SHARED_BYTES
    assert all(n * step <= 256 for b in boxes for n, step in zip(b.box, b.steps, strict=True))
    blocks = [_decode(stages.cpu(), packed, x.dtype) for stages in packed.stages]
    pixels = packed.program.pixels
    results = torch.full_like(out, torch.nan, device="cpu")
    for place in range(a.tiles // a.filter_tiles):
        band, column = divmod(place, a.column_tiles)
        image, row = divmod(band, a.row_tiles)
        image, column, row = image * a.tile_images, column * a.tile_columns, row * a.tile_rows
        patches = []
        for channel in range(0, a.channels, 64):
            for top in a.patch_tops[: a.patches_down]:
                for left in a.patch_lefts[: a.patches_across]:
                    corner = (channel, image, column * a.stride_w + left, row * a.stride_h + top)
                    patch = _load(x.cpu(), boxes[0], corner)
                    assert len(patch) * 128 == a.patch_bytes
                    slack = torch.zeros(a.patch_slot_bytes // 128 - len(patch), 64)
                    patches.append(torch.cat([patch, slack]))
        for block, steps in enumerate(blocks):
            assert steps[-1][0] == len(patches) - 1
            sums = packed.bias[64 * block : 64 * block + 64].cpu().repeat(pixels, 1)
            for patch, offset, values, channels in steps:
                window = patches[patch][offset // 8 : offset // 8 + pixels, offset % 8 * 8 :]
                if window.isfinite().all():
                    sums += window[:, :32] @ torch.zeros(64, 32).scatter(1, channels, values).T
                else:
                    sums += (window[:, channels] * values).sum(-1)
            buffer = torch.full((a.result_block_bytes // 128, 64), torch.nan)
            if residual is not None:
                addend = _load(residual.cpu(), boxes[2], (64 * block, image, column, row))
                assert len(addend) * 128 == a.residual_bytes
                buffer[: len(addend)] = addend
                sums += buffer[:pixels]
            buffer[:pixels] = packed.activation(sums)
            for store in range(a.stores):
                corner = (64 * block, image, column, row + store)
                _store(buffer[store * a.store_bytes // 128 :], results, boxes[1], corner)
    out.copy_(results)


def _decode(stages, packed, dtype):
    """Each step's patch, offset, kept weights and their channels."""
    tile, steps, patch = packed.plan.tile, [], 0
    for stage in stages:
        count, flags, *offsets = stage[:128].view(torch.uint16).tolist()
        assert 1 <= count <= tile.stage_steps
        words = stage[128 : tile.values_start].view(torch.int32).view(-1, 128)
        values = stage[tile.values_start :].view(dtype).view(-1, 1024)
        for step in range(count):
            places = words[step // 2][_THREAD + 2 * (step % 2)] >> _BIT & 3
            assert (places[:, 0::2] < places[:, 1::2]).all()
            channels = _KEPT // 2 * 4 + places
            steps.append((patch, offsets[step], values[step][_VALUE].float(), channels))
        patch += bool(flags & ENDS_PATCH)
        if flags & ENDS_TILE:
            assert flags & ENDS_PATCH
            return steps
    raise AssertionError("no stage ends the tile")


def _addresses(boxes, corner):
    """For each element of a box, as [pixel][channel]: its offset, and whether it exists."""
    axes = [
        at + torch.arange(n) * s for at, n, s in zip(corner, boxes.box, boxes.steps, strict=True)
    ]
    h, w, n, c = (t.reshape(-1, 64) for t in torch.meshgrid(axes[::-1], indexing="ij"))
    channels, batch, width, height = boxes.sizes
    exists = (c < channels) & (n < batch) & (w >= 0) & (w < width) & (h >= 0) & (h < height)
    return ((n * height + h) * width + w) * channels + c, exists


def _memory(tensor):
    return tensor.permute(0, 2, 3, 1).view(-1)


def _load(tensor, boxes, corner):
    offsets, exists = _addresses(boxes, corner)
    return _memory(tensor)[offsets * exists].float().where(exists, 0.0)


def _store(buffer, tensor, boxes, corner):
    offsets, exists = _addresses(boxes, corner)
    _memory(tensor)[offsets[exists]] = buffer[: len(offsets)][exists].to(tensor.dtype)
