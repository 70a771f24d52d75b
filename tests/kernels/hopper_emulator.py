"""Does in torch what the Hopper kernels do, from the same bytes and arguments.

The layouts are spelt out index by index, as the hardware reads them, and not by undoing the
packer's reshapes. Shared memory that nothing wrote holds NaN.
"""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import torch

from sparsify.ir.activations import Activation
from sparsify.kernels.cuda.sm90 import chain, pipeline, stem
from sparsify.kernels.cuda.sm90.arguments import describe_launch
from sparsify.kernels.cuda.sm90.stream import ENDS_PATCH, ENDS_SUMS, ENDS_TILE, IS_DENSE
from sparsify.kernels.cuda.sm90.tiling import SHARED_BYTES
from sparsify.kernels.triton.epilogue import pitch_of
from tests.kernels.harness import HAS_HOPPER

_FILTER, _KEPT = torch.meshgrid(torch.arange(64), torch.arange(16), indexing="ij")
_THREAD = _FILTER // 16 * 32 + _FILTER % 8 * 4 + _KEPT // 8
_BIT = _FILTER % 16 // 8 * 16 + _KEPT % 8 * 2
# The row of the product that a thread stores as each filter, where its two are neighbours.
_ROW_OF_FILTER = (_FILTER // 16 * 16 + _FILTER % 16 // 2 + _FILTER % 2 * 8)[:, 0]


@contextlib.contextmanager
def on_hopper_or_emulated():
    with contextlib.ExitStack() as stack:
        if not HAS_HOPPER:
            stack.enter_context(mock.patch.object(pipeline, "_launch", emulate_pipeline))
            stack.enter_context(mock.patch.object(stem, "_launch", emulate_stem))
            stack.enter_context(mock.patch.object(chain, "_launch", emulate_chain))
        yield


def emulate_pipeline(packed, x, addend, results):
    plan, program, pixels = packed.plan, packed.program, packed.program.pixels
    tensors = x, results[0], results[0] if addend is None else addend
    sizes = [(len(t), *t.shape[2:]) for t in tensors[::2]]
    a, boxes = describe_launch(plan, *sizes, list(map(pitch_of, tensors)), may_pace=True)
    assert plan.shared_bytes(plan.slots) <= SHARED_BYTES
    for tensor, b in zip(tensors, boxes, strict=True):
        assert all(n * step <= 256 for n, step in zip(b.box, b.steps, strict=True))
        assert b.itemsize == tensor.itemsize and b.pixel_stride * b.itemsize % 16 == 0
    assert program.splits or a.stores < 2 or a.store_bytes % 128 == 0
    dtype = torch.int8 if program.byte_inputs else x.dtype
    streams = [_decode(stages.cpu(), plan, dtype) for stages in packed.stages]
    shares, tile_pixels = plan.tile.shares, a.tile_rows * a.pitch * a.tile_images
    is_paired = program.splits or 1 in [tensor.itemsize for tensor in tensors]
    for corner in _corners(a):
        patches = [
            list(_patches(a, boxes, x, addend, corner, share, shares)) for share in range(shares)
        ]
        assert max(map(len, patches)) <= a.tile_patches
        for block in range(len(streams) // shares):
            sums = sum(
                _multiply(streams[block * shares + share], patches[share], pixels, dtype.itemsize)
                for share in range(shares)
            )
            buffer = torch.full((max(pixels, tile_pixels), 64), torch.nan)
            room = a.residual_start or a.result_block_bytes
            assert program.splits or len(buffer) * boxes[1].pixel_bytes <= room
            if program.recipe.residual != "none":
                residual = _load(addend, boxes[2], (64 * block, *corner))
                assert len(residual) * boxes[2].pixel_bytes == a.residual_bytes
                room = a.result_block_bytes - a.residual_start
                assert program.splits or len(buffer) * boxes[2].pixel_bytes <= room
                buffer[: len(residual)] = residual
            buffer[:pixels] = finished(
                program.recipe,
                packed.finish.numbers,
                packed.vectors[:, 64 * block : 64 * block + 64].cpu(),
                sums[
                    : max(1, len(program.byte_inputs)),
                    :,
                    _ROW_OF_FILTER if is_paired else _FILTER[:, 0],
                ],
                buffer[:pixels],
            )
            _store_tile(a, buffer, results[0], boxes[1], block, corner)
            if program.pools:
                _pool(a, buffer, results[-1][:, 64 * block : 64 * block + 64], *corner)


def finished(recipe, numbers, vectors, sums, residual):
    """As elementwise.cu has it. `sums` are [layer][pixel][filter]; bytes come back as numbers."""
    x, factor, *pairs = vectors
    for own, scale, offset in zip(sums, pairs[0::2], pairs[1::2], strict=False):
        x = (x + (own + offset.view(torch.int32) * recipe.has_offsets).float() * scale).float()
    if recipe.residual in ("u8", "s8"):
        residual = residual + (2**23 + 128 * (recipe.residual == "s8") - numbers.residual_zero)
    if recipe.residual != "none" and not recipe.adds_last:
        x = x + residual * factor
    x = Activation(recipe.activation, numbers.alpha, numbers.beta)(x)
    x = x * numbers.gain if recipe.has_gain else x
    x = x + residual * factor if recipe.adds_last else x
    if recipe.output == "half":
        return x
    x = x.round() + numbers.zero_point * recipe.has_zero_point
    return x.clamp(0, 255) if recipe.output == "u8" else x.clamp(-128, 127)


def emulate_chain(packed, inputs, results):
    plan, program = packed.plan, packed.program
    sizes = [(len(t), *t.shape[2:]) for t in (inputs[0], inputs[-1])]
    a, boxes = describe_launch(
        plan, *sizes, list(map(pitch_of, (inputs[0], results[0], inputs[-1])))
    )
    assert plan.shared_bytes(plan.slots) <= SHARED_BYTES
    assert a.stores < 2 or a.store_bytes % 128 == 0
    links, filters = chain.describe_chain(plan, packed.finishes), results[-1].shape[1]
    tail_boxes = replace(boxes[1], sizes=(filters, *boxes[1].sizes[1:]), pixel_stride=filters)
    products = (_SparseProducts if program.is_sparse else _DenseProducts)(packed, a, links)

    def finish(sums, layer, block, residual=None):
        first = (0, program["HEAD_BLOCKS"], program["HEAD_BLOCKS"] + links.body_blocks)[layer]
        vectors = torch.zeros(6, 64)
        vectors[2] = vectors[1] = 1
        own = packed.weights.vectors[first + block].cpu()
        vectors[: len(own)] = own[:, products.vector_order]
        x = finished(program.recipes[layer], links.numbers[layer], vectors, sums, residual)
        return x.to(results[-1 if layer == 2 else 0].dtype).float() if len(own) == 1 else x

    def store(values, tensor, boxes, block, corner):
        buffer = torch.full((a.result_block_bytes // boxes.pixel_bytes, 64), torch.nan)
        buffer[: len(values)] = values
        _store_tile(a, buffer, tensor, boxes, block, corner)

    for corner in _corners(a):
        patches = list(_patches(a, boxes, inputs[0], inputs[-1], corner, 0, 1))
        read = len(patches) - program["HELD_PATCHES"]
        head = products.head(patches[:read])
        operands = [finish(sums[None], 0, block) for block, sums in enumerate(head)]
        for patch in patches[read:]:
            operands += patch[: plan.tile.pixels].split(products.operand_channels, 1)
        tail = torch.zeros(program["TAIL_BLOCKS"], plan.tile.pixels, 64, dtype=torch.float64)
        waiting = []
        for block in range(links.body_blocks):
            residual = torch.full((plan.tile.pixels, 64), torch.nan)
            if program.recipes[1].residual != "none":
                loaded = _load(inputs[-1], boxes[2], (64 * block, *corner))[: len(residual)]
                residual[: len(loaded)] = loaded
            body = finish(products.body(block, operands), 1, block, residual)
            store(body, results[0], boxes[1], block, corner)
            waiting.append(body)
            lag, count = products.lag * (block + 1 < links.body_blocks), products.tail_slots
            while len(tail) and len(waiting) >= lag + count:
                tail += products.tail([waiting.pop(0) for _ in range(count)])
        for block, sums in enumerate(tail):
            store(finish(sums[None], 2, block), results[-1], tail_boxes, block, corner)
        assert all(next(stream, None) is None for stream in products.streams)


class _DenseProducts:
    """Of dense.cu. `head` starts a tile."""

    operand_channels, tail_slots = 64, 1

    def __init__(self, packed, a, links):
        self.program, stages = packed.program, packed.weights.stages.cpu()
        assert packed.plan.tile.pixels <= 64 * self.program["WARPGROUPS"]
        self.pixels, self.pixel_bytes = packed.plan.tile.pixels, packed.plan.pixel_bytes
        self.offsets, self.lag = links.tap_offsets[: links.taps] * a.chunks, self.program["LAGS"]
        # Thread t sums columns 2t, 2t + 1, 2t + 8 and 2t + 9 of 16, and has their constants.
        column, unit = torch.arange(64), 16 // stages.itemsize
        place = column // 16 * 16 + column % 8 // 2 * 4 + column % 16 // 8 * 2 + column % 2
        # It stores those columns as they are, or as bytes in the order of its constants.
        f, self.vector_order = (place.argsort(), column) if unit == 16 else (column, place)
        f, c = torch.meshgrid(f, torch.arange(64), indexing="ij")
        order = f // 8 * 512 + c // unit * 8 * unit + f % 8 * unit + c % unit
        self.panels = stages.view(-1, 4096)[:, order].double().mT

    def times_panel(self, x):
        return x.double() @ next(self.streams[0])

    def head(self, patches):
        self.streams = [iter(self.panels)]
        head = torch.zeros(self.program["HEAD_BLOCKS"], self.pixels, 64, dtype=torch.float64)
        for offset in self.offsets * bool(patches):
            ends_patch, offset = divmod(offset, 2**31)
            window = patches[0][16 * offset // self.pixel_bytes :][: self.pixels]
            for channels, sums in itertools.product(window.split(64, 1), head):
                sums += self.times_panel(channels)
            del patches[:ends_patch]
        assert not patches
        return head

    def body(self, block, operands):
        sums = torch.stack([self.times_panel(x) for x in operands])
        apart = self.program["SHORTCUT_PATCHES"] * self.program["CHUNK_BLOCKS"]
        own = len(sums) - apart * self.program["INTEGERS"]
        return [part.sum(0) for part in sums.split(own)[:1] + (sums[own:],) if len(part)]

    def tail(self, blocks):
        return torch.stack([self.times_panel(*blocks) for _ in range(self.program["TAIL_BLOCKS"])])


class _SparseProducts:
    """Of sparse.cu."""

    vector_order, operand_channels, lag = torch.arange(64), 128, 0

    def __init__(self, packed, a, links):
        self.program, self.a, self.pixels = packed.program, a, packed.plan.tile.pixels
        self.dtype, self.tail_slots = packed.region.body.dtype, self.program["TAIL_SLOTS"]
        self.runs = []
        for stages, counts in zip(*(t.cpu() for t in packed.weights[:2]), strict=True):
            runs = [[]]  # the steps that read each patch
            for stage in stages[: counts.count_nonzero()]:
                flags, steps = _decode_stage(stage, packed.plan, self.dtype)
                runs[-1] += steps
                runs += [[]] * (flags & ENDS_PATCH)
            assert counts.tolist() == [*stages[:, 0].tolist(), 0] and not runs.pop()
            self.runs.append(runs)

    def run(self, stream, slots, slot_bytes):
        width, size = slots[0].shape[1], self.dtype.itemsize
        assert self.program["PIXELS"] * width * size <= slot_bytes
        memory = torch.full((len(slots), slot_bytes // width // size, width), torch.nan)
        memory[:, : len(slots[0])] = torch.stack(slots)
        steps = [(0, 0, *step) for step in next(stream)]
        sums = _multiply(steps, [memory.flatten(0, 1)], self.pixels, size)[0]
        return sums[:, _ROW_OF_FILTER] if self.program["PAIRED"] else sums

    def end(self, blocks, *slots):
        ends = self.streams[self.program["BODY_GROUPS"] :]
        return torch.stack([self.run(own, *slots) for own in ends * -(-blocks // len(ends))])[
            :blocks
        ]

    def head(self, patches):
        self.streams, blocks = [iter(runs) for runs in self.runs], self.program["HEAD_BLOCKS"]
        return (
            sum(self.end(blocks, [x], self.a.patch_slot_bytes) for x in patches) if blocks else []
        )

    def body(self, block, operands):
        stream = self.streams[block % self.program["BODY_GROUPS"]]
        return [self.run(stream, operands, self.a.patch_slot_bytes)]

    def tail(self, blocks):
        return self.end(self.program["TAIL_BLOCKS"], blocks, self.a.result_block_bytes)


def _corners(a):
    for place in range(a.tiles // a.filter_tiles):
        band, column = divmod(place, a.column_tiles)
        image, row = divmod(band, a.row_tiles)
        yield image * a.tile_images, column * a.tile_columns, row * a.tile_rows


def _store_tile(a, buffer, tensor, boxes, block, corner):
    for store in range(a.stores):
        at = (64 * block, *corner[:2], corner[2] + store)
        _store(buffer[store * a.store_bytes // boxes.pixel_bytes :], tensor, boxes, at)


def _patches(a, boxes, x, addend, corner, share, shares):
    def own(chunks):
        chosen = range(chunks * share // shares, chunks * (share + 1) // shares)
        return [chunk * a.chunk_channels for chunk in chosen]

    (image, column, row), width = corner, boxes[0].pixel_bytes
    slack = torch.zeros((a.patch_slot_bytes - a.patch_bytes) // width, a.chunk_channels)
    tops, lefts = a.patch_tops[: a.patches_down], a.patch_lefts[: a.patches_across]
    for channel, top, left in itertools.product(own(a.chunks), tops, lefts):
        at = (channel, image, column * a.stride_w + left, row * a.stride_h + top)
        patch = _load(x, boxes[0], at)
        assert len(patch) * width == a.patch_bytes
        yield torch.cat([patch, slack])
    for channel in own(a.shortcut_chunks):
        at = (channel, image, column * a.shortcut_stride_w, row * a.shortcut_stride_h)
        patch = _load(addend, boxes[2], at)
        assert len(patch) * width == a.residual_bytes
        stale = torch.full((a.patch_bytes // width - len(patch), a.chunk_channels), torch.nan)
        yield torch.cat([patch, stale, slack])


def _multiply(steps, patches, pixels, size):
    assert steps[-1][1] == len(patches) - 1
    sums = torch.zeros(2, pixels, 64, dtype=torch.float64)
    for layer, patch, offset, values, channels in steps:
        (pixel, first), width = divmod(16 * offset // size, patches[patch].shape[1]), 64 // size
        window = patches[patch][pixel : pixel + pixels, first : first + width].double()
        if channels is None:
            sums[layer] += window[:, : values.shape[1]] @ values.T
        elif window.isfinite().all():
            sums[layer] += window @ values.new_zeros(64, width).scatter(1, channels, values).T
        else:
            sums[layer] += (window[:, channels] * values).sum(-1)
    return sums


def _decode_stage(stage, plan, dtype):
    """Its flags, and each step's offset, kept weights and, unless it keeps all, their channels."""
    tile, size = plan.tile, dtype.itemsize
    width, unit = tile.step_bytes // 64 // size, 16 // size
    filters, kept = torch.meshgrid(torch.arange(64), torch.arange(width), indexing="ij")
    order = filters // 8 * 8 * width + kept // unit * 8 * unit + filters % 8 * unit + kept % unit
    count, flags, *offsets = stage[:128].view(torch.uint16).tolist()
    assert 1 <= count <= tile.stage_steps
    values = stage[plan.values_start :].view(dtype).view(tile.stage_steps, -1)
    steps = []
    for step in range(count):
        channels = None
        if offsets[step] & IS_DENSE:
            offsets[step] -= IS_DENSE
        elif tile.is_sparse:
            words = stage[128 : plan.values_start].view(torch.int32).view(-1, 128)
            if size == 2:
                places = words[step // 2][_THREAD + 2 * (step % 2)] >> _BIT & 3
            else:
                thread = filters // 16 * 32 + filters % 8 * 4 + filters % 16 // 8
                places = words[step][thread + kept // 16 * 2] >> kept % 16 * 2 & 3
            assert (places[:, 0::2] < places[:, 1::2]).all()
            channels = kept // 2 * 4 + places
        steps.append((offsets[step], values[step][order].double(), channels))
    return flags, steps


def _decode(stages, plan, dtype):
    """The steps, each after its sums and its patch."""
    steps, layer, patch = [], 0, 0
    for number, stage in enumerate(stages, 1):
        flags, own = _decode_stage(stage, plan, dtype)
        steps += [(layer, patch, *step) for step in own]
        patch += bool(flags & ENDS_PATCH)
        layer += bool(flags & ENDS_SUMS)
        if flags & ENDS_TILE:
            assert flags & ENDS_PATCH and layer == 1 + plan.work.sums_twice
            assert stages[0, 124:128].view(torch.int32) == number
            assert plan.stages in (0, number)
            return steps
    raise AssertionError("no stage ends the tile")


def _pool(a, buffer, pooled, image, column, row):
    assert column % 2 == row % 2 == 0
    tile = buffer[: a.tile_rows * a.pitch * a.tile_images].view(
        a.tile_rows, a.pitch, a.tile_images, 64
    )
    windows = tile[:, : a.tile_columns // 2 * 2].unflatten(1, (-1, 2)).unflatten(0, (-1, 2))
    _write_clipped(
        windows.amax((1, 3)).permute(2, 3, 0, 1), pooled[image:, :, row // 2 :, column // 2 :]
    )


def _write_clipped(values, target):
    overlap = tuple(slice(min(sizes)) for sizes in zip(values.shape, target.shape, strict=True))
    target[overlap] = values[overlap]


def _addresses(boxes, corner):
    """For each element of a box, as [pixel][channel]: its offset, and whether it exists."""
    axes = [
        at + torch.arange(n) * s for at, n, s in zip(corner, boxes.box, boxes.steps, strict=True)
    ]
    h, w, n, c = (t.flatten(0, 2) for t in torch.meshgrid(axes[::-1], indexing="ij"))
    channels, batch, width, height = boxes.sizes
    exists = (c < channels) & (n < batch) & (w >= 0) & (w < width) & (h >= 0) & (h < height)
    return ((n * height + h) * width + w) * boxes.pixel_stride + c, exists


def _memory(tensor):
    """All of the storage from the tensor's first element on."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    return tensor.as_strided((length,), (1,))


def _load(tensor, boxes, corner):
    offsets, exists = _addresses(boxes, corner)
    return _memory(tensor)[offsets * exists].cpu().float().where(exists, 0.0)


def _store(buffer, tensor, boxes, corner):
    offsets, exists = _addresses(boxes, corner)
    _memory(tensor)[offsets[exists]] = buffer[: len(offsets)][exists].to(tensor)


def emulate_stem(packed, x, result):
    program = packed.program
    a, (_, filter_blocks) = stem.describe_launch(packed.region, program, x.shape)
    assert program.shared_bytes <= SHARED_BYTES
    if program.quantises:
        x = ((x.float() * a.in_gain).round() - a.in_zero).clamp(a.in_least, a.in_most)
    x = x.to(packed.weights.dtype).cpu().float()
    # A thread's 8 weights are rows g and g + 8 of the product, for the first unit and the second.
    thread, row = _FILTER // 16 * 32 + _FILTER % 8 * 4 + _KEPT % 8 // 2, _FILTER % 16 // 8
    weights = packed.weights.cpu().view(filter_blocks, program.filter_rows, -1, 128, 8).float()
    weights = weights[..., thread, _KEPT // 8 * 4 + row * 2 + _KEPT % 2][..., _ROW_OF_FILTER, :]
    units = (
        torch.tensor(program.units.places).view(-1, 1, 2) + torch.arange(program.pixels)[:, None]
    )
    for block, first in itertools.product(range(filter_blocks), range(a.column_tiles)):
        first *= a.tile_columns
        column = 2 * first - a.pool_left if program.pool else first
        planes = _planes(a, program, x, column)
        rows = planes.unfold(1, program.filter_rows, program.stride_h)[:, : a.sum_rows]
        taps = rows[:, :, units].flatten(4, 5)  # [image][row][step][pixel][16][filter row]
        sums = torch.einsum("nyspkr,rsfk->nfyp", taps, weights[block])
        if program.folds > 1:
            half = program.pixels // 2
            sums = torch.cat([sums[:, :32, :, :half], sums[:, 32:, :, half:]], 3)
        values, vectors = sums, packed.vectors[block, :, : sums.shape[1], None, None].cpu()
        for step, vector in zip(program.steps, vectors, strict=True):
            values = step(values, vector, None)
        if program.out_itemsize == 1:
            values = finished(program.recipe, a.numbers, [values, None], [], None)
        if program.pool:
            columns = column + torch.arange(program.pixels)
            values = values.where((columns >= 0) & (columns < a.sum_columns), -torch.inf)
            values = torch.nn.functional.pad(values, (0, 0, a.pool_top, 3), value=-torch.inf)
            values = torch.max_pool2d(values, program.pool, 2)
        _write_clipped(values[..., : a.tile_columns], result[:, 64 * block :, :, first:])


def _planes(a, program, x, first_column):
    """As [image][input row from the top of the padding][unit][8]."""
    units = program.units
    rows = torch.arange((a.sum_rows - 1) * program.stride_h + program.filter_rows) - a.top
    threads = torch.arange(128)
    pixels = []
    for phase in range(units.stride):
        columns = (first_column + threads) * units.stride - a.left + phase
        exists = (columns >= 0) & (columns < a.width) & (threads < program.pixels + units.halo)
        exists = exists & ((rows >= 0) & (rows < a.height))[:, None]
        loaded = x[:, :, rows[:, None] * exists, columns * exists].where(exists, 0.0)
        pixels.append(torch.nn.functional.pad(loaded.permute(0, 2, 3, 1), (0, 8 - x.shape[1])))
    if units.is_paired:
        pixels = [torch.cat([pixels[0][..., :4], pixels[1][..., :4]], -1), pixels[0]]
    return torch.cat([*pixels, torch.zeros_like(pixels[0])][: units.planes], 2)
