"""Random dataflows, each played from a tape and compared with its primitives' own meaning."""

import itertools
import math
from unittest import mock

import torch
import torch.nn.functional as F

from sparsify.ir import primitives as ir
from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.epilogues import Pool, Window
from sparsify.ir.layer import Geometry, Target
from sparsify.ir.quantisation import Formats, Quantisation, dtype_of
from sparsify.ir.regions import LoneLayer
from sparsify.kernels.cpu import csr, depthwise, panel, winograd
from sparsify.kernels.cpu.layout import padded_strides
from sparsify.kernels.cpu.tape import strips
from sparsify.kernels.cpu.tape.lowering import EngineLayer, lower
from sparsify.kernels.cpu.tiling import ByteTiling, Patches
from sparsify.kernels.layouts import poisoned_allocations
from tests.kernels import int8_cases
from tests.kernels.harness import make_problem

BOUND = Activation("hardtanh", -2, 6)
_LARGEST = 60_000  # elements


def packed_int8(rng, kernel, geometry, size, formats, target=None):
    """A layer with any zeros, activation and config; its constants; and those packed."""
    mask = torch.rand(geometry.weight_shape) < rng.choice([0, 0.03, 0.3, 0.3, 1, 1])
    kinds = [Activation(), Activation("relu"), BOUND, Activation("leaky_relu", 0.5)]
    layer, constants = int8_cases.int8_layer(
        geometry,
        size,
        target or Target.of(torch.device("cpu")),
        "cpu",
        formats,
        mask,
        extreme=rng.random() < 0.3,
        activation=rng.choice(kinds),
        has_bias=rng.random() < 0.8,
    )
    if rng.random() < 0.5:  # as trained ones are, mostly small
        weight = constants.weights[0][0]
        weight //= torch.randint_like(weight, 1, 9)
    in_runs = kernel is panel.KERNEL or rng.random() < 0.4
    tiling = ByteTiling(rng.randint(4, 12), rng.choice([1, 10, 100]), in_runs)
    config = depthwise.Rows() if kernel is depthwise.KERNEL else tiling
    return layer, constants, kernel.pack(LoneLayer.of(layer), config, constants)


class Builder:
    """Keeps each step's value. While it is exact, those are small whole numbers."""

    def __init__(self, rng, is_exact=True):
        self.rng, self.is_exact = rng, is_exact
        self.steps, self.values, self.inputs, self.constants, self.layers = [], [], [], [], {}
        self.more_results = []

    def _note(self, op, operands, value):
        self.steps.append(ir.Step(op, operands, tuple(value.shape), value.dtype))
        self.values.append(value)
        return len(self.steps) - 1

    def shape(self, x):
        return self.steps[x].shape

    def input(self, x):
        self.inputs.append(x)
        return self._note(ir.Input(len(self.inputs) - 1), (), x)

    def constant(self, shape):
        self.constants.append(torch.randint(-2, 3, shape).float())
        return self._note(ir.Constant(len(self.constants) - 1), (), self.constants[-1])

    def apply(self, op, *operands):
        return self._note(op, operands, op(*(self.values[x] for x in operands)))

    def map(self, function, *operands):
        return self.apply(ir.Elementwise(function), *operands)

    def permute(self, x, *order):
        return self.apply(ir.View.permuting(self.shape(x), order), x)

    def narrow(self, x, axis, start, length):
        return self.apply(ir.View.narrowing(self.shape(x), axis, start, length), x)

    def reshape(self, x, *shape):
        return self.apply(ir.Reshape(shape), x)

    def layer(self, x, geometry, kernel=csr.KERNEL, residual=None, activation=BOUND):
        shape = self.shape(x)
        size = shape[0], *shape[2:]
        problem = make_problem(kernel, geometry, size, integers=True, activation=activation)
        patches = [Patches(self.rng.randint(8, 224), 100, 16)] if kernel is csr.KERNEL else []
        packed = problem.pack(kernel, self.rng.choice([*problem.configs(kernel), *patches]))
        op = ir.Opaque("layer", lambda x, residual=None: problem.expected(x, residual).float())
        index = self.apply(op, x, *([] if residual is None else [residual]))
        self.layers[index] = EngineLayer(packed, shape, self.shape(index))
        return index

    def quantise(self, x, form):
        return self._note(ir.Quantise(form), (x,), form.quantise(self.values[x]))

    def form(self, x):
        """Any that its bytes could have."""
        dtype = self.steps[x].dtype
        return self.rng.choice([form for form in int8_cases.QUANTISATIONS if form.dtype is dtype])

    def int8_layer(self, x, geometry, kernel, output, residual=None):
        shape = self.shape(x)
        formats = Formats(self.form(x), output, residual and self.form(residual))
        layer, constants, packed = packed_int8(
            self.rng, kernel, geometry, (shape[0], *shape[2:]), formats
        )

        def meaning(*operands):
            return LoneLayer.of(layer).reference(constants, *operands)[0].to(dtype_of(output))

        index = self.apply(ir.Opaque("layer", meaning), x, *filter(None, [residual]))
        self.layers[index] = EngineLayer(packed, shape, self.shape(index))
        return index

    def tape(self, wanted, strides=None):
        strides = strides or [self.values[x].contiguous().stride() for x in wanted]
        flow = ir.Dataflow(tuple(self.steps), tuple(map(ir.Result, wanted, strides)))
        return lower(flow, self.constants, self.inputs, self.layers)

    def check(self, wanted, strides=None):
        tape = self.tape(wanted, strides)
        with poisoned_allocations():
            results = tape(self.inputs)
        tolerance = 0 if self.is_exact else 5e-3  # each layer magnifies the rounding before it
        for position, (result, x) in enumerate(zip(results, wanted, strict=True)):
            assert strides is None or result.stride() == strides[position]
            torch.testing.assert_close(result, self.values[x], rtol=tolerance, atol=tolerance)
        return tape

    def alike(self, x, free_axis=None):
        """Any value of the same shape, but for one axis."""

        def key(index):
            return [n for axis, n in enumerate(self.shape(index)) if axis != free_axis]

        rank = len(self.shape(x))
        found = [y for y in self.pool if len(self.shape(y)) == rank and key(y) == key(x)]
        return self.rng.choice(found or [x])


def _pair(rng, low, high):
    return rng.randint(low, high), rng.randint(low, high)


def _layer(b, x, activation=BOUND):
    rng, (batch, channels, *size) = b.rng, b.shape(x)
    filters, taps = rng.choice([channels, 8, 12]), rng.choice([1, 1, 3])
    kernel = rng.choice([csr.KERNEL, csr.KERNEL, panel.KERNEL, winograd.KERNEL, depthwise.KERNEL])
    window = (taps, taps), (1, 1), (taps // 2,) * 4, (1, 1)
    if rng.random() < 0.3:
        stride = rng.choice([(2, 2), (1, 5), _pair(rng, 1, 3)])
        other = _pair(rng, 1, 3), stride, _pair(rng, 0, 1) + _pair(rng, 0, 4), _pair(rng, 1, 2)
        window = other if min(Geometry(1, 1, *other).output_size(*size)) > 0 else window
    geometry = Geometry(channels, filters, *window)
    if kernel is depthwise.KERNEL and channels > 1:
        geometry = Geometry(channels, channels, *window, channels)
    elif kernel is winograd.KERNEL and channels >= 8:
        geometry = Geometry(channels, filters, (3, 3), padding=(1, 1, 1, 1))
    elif kernel is not panel.KERNEL:
        kernel = csr.KERNEL
    if not b.is_exact and kernel is winograd.KERNEL:
        kernel = panel.KERNEL
    same = [y for y in b.pool if b.shape(y) == geometry.output_shape(batch, *size)]
    return b.layer(x, geometry, kernel, rng.choice([None, rng.choice(same or [None])]), activation)


def _layer_and_more(b, x):
    y = _layer(b, x, b.rng.choice([Activation(), Activation("relu")]))
    if b.rng.random() < 0.7:
        y = b.map("add", *b.rng.sample([y, b.alike(y)], 2))
    return b.apply(BOUND, y)


def _prologue(b, x):
    for function in ("mul", "add"):
        if b.rng.random() < 0.8:
            x = b.map(function, x, b.constant((b.shape(x)[1], 1, 1)))
    return _layer(b, b.apply(b.rng.choice([BOUND, Activation("relu")]), x))


def _gate(b, x):
    gates = _layer(b, b.apply(BOUND, b.apply(ir.Reduce("sum", (2, 3)), x)))
    return _layer(b, b.map("mul", x, gates)) if b.shape(gates)[1:] == (b.shape(x)[1], 1, 1) else x


def _inverted_residual(b, x):
    rng, channels = b.rng, b.shape(x)[1]
    wide, taps, stride = rng.choice([8, 19]), rng.choice([3, 5]), rng.choice([1, 1, 2])
    y = b.layer(x, Geometry(channels, wide)) if rng.random() < 0.8 or channels == 1 else x
    wide = b.shape(y)[1]
    window = (taps, taps), (stride, stride), (taps // 2,) * 4
    y = b.layer(y, Geometry(wide, wide, *window, groups=wide), depthwise.KERNEL)
    if rng.random() < 0.2:
        return y
    kernel, residual = rng.choice([csr.KERNEL, panel.KERNEL]), x if stride == 1 else None
    return b.layer(y, Geometry(wide, channels), kernel, residual)


def _stack(b, x):
    for _ in range(b.rng.randint(2, 4)):
        x = b.rng.choice([_layer, _layer, _pool, _inverted_residual])(b, x)
    return x


def _pointwise(b, x):
    for _ in range(b.rng.choice([1, 2, 3, 25])):
        shape = b.shape(x)
        other = b.alike(x)
        if b.rng.random() < 0.4:
            other = b.constant([b.rng.choice([1, n]) for n in shape][b.rng.randrange(len(shape)) :])
        smooth = ["add", "sub", "mul", "maximum", "minimum"]
        function = b.rng.choice([*smooth, "select"] if b.is_exact else smooth)
        operands = [x, other, b.map("abs", x)] if function == "select" else [x, other]
        x = b.apply(BOUND, b.map(function, *b.rng.sample(operands, len(operands))))
    return x


def _join(b, x):
    axis = b.rng.choice([1 % len(b.shape(x)), b.rng.randrange(len(b.shape(x)))])
    parts = [x, *(b.alike(x, axis) for _ in range(b.rng.randint(1, 3)))]
    return b.apply(ir.Concat(axis), *b.rng.sample(parts, len(parts)))


def _dense_block(b, x):
    parts = [x]
    if (channels := b.shape(x)[1]) > 1 and b.rng.random() < 0.5:
        parts = [b.narrow(x, 1, 0, channels // 2), b.narrow(x, 1, channels // 2, -(-channels // 2))]
    for _ in range(3):
        source = b.rng.choice([x, parts[-1]])
        parts.append(b.layer(source, Geometry(b.shape(source)[1], 4)))
        x = b.apply(ir.Concat(1), *parts)
        b.pool.append(x)
    return x


def _shuffle(b, x):
    batch, channels, *size = b.shape(x)
    both = b.apply(ir.Concat(1), x, b.layer(x, Geometry(channels, channels)))
    groups = b.rng.choice([n for n in (2, 2, 3, 4) if 2 * channels % n == 0])
    split = b.reshape(both, batch, groups, 2 * channels // groups, *size)
    return b.reshape(b.permute(split, 0, 2, 1, 3, 4), *b.shape(both))


def _slice(b, x):
    axis = b.rng.randrange(len(shape := b.shape(x)))
    start, step = b.rng.randrange(shape[axis]), b.rng.choice([1, 1, 2, 3])
    view = ir.View.narrowing(shape, axis, start, b.rng.randint(1, -((start - shape[axis]) // step)))
    steps = tuple(
        tuple(step * s for s in own) if k == axis else own for k, own in enumerate(view.steps)
    )
    return b.apply(ir.View(view.shape, view.starts, steps), x)


def _permute(b, x):
    return b.permute(x, *b.rng.sample(range(len(b.shape(x))), len(b.shape(x))))


def _reshape(b, x):
    left, shape = math.prod(b.shape(x)), []
    for _ in range(b.rng.choice([1, 2, 3, 3, 3, 4])):
        shape.append(b.rng.choice([n for n in range(1, 17) if left % n == 0]))
        left //= shape[-1]
    return b.reshape(x, *shape, left)


def _pad(b, x):
    shape = b.shape(x)
    mode = b.rng.choice(["constant", "constant", "reflect", "replicate", "circular"])
    amounts = ((0, 0), (0, 0), *(_pair(b.rng, 0, min(3, n - 1)) for n in shape[2:]))
    if mode == "constant" and b.rng.random() < 0.4:
        return b.apply(ir.Pad(tuple(_pair(b.rng, 0, 1) for _ in shape), mode, 3.0), x)
    return b.rng.choice([_layer, _pointwise])(b, b.apply(ir.Pad(amounts, mode), x))


def _resize(b, x):
    mode = b.rng.choice(["nearest", "nearest-exact"] if b.is_exact else ["bilinear"])
    size = b.rng.choice([_pair(b.rng, 1, 40), tuple(2 * n for n in b.shape(x)[2:])])
    return b.apply(ir.Resize(size, mode, mode == "bilinear" and b.rng.random() < 0.5), x)


def upsampled_layer(b, x):
    """As in a decoder: nearest or a pixel shuffle, perhaps joined to others, and then a layer."""
    rng, (batch, channels, height, width) = b.rng, b.shape(x)
    if b.values[x].numel() > _LARGEST // 8:
        return x
    size = 2 * height, 2 * width
    y = b.apply(ir.Resize(size, "nearest"), x)
    if channels % 4 == 0 and rng.random() < 0.5:
        by_phase = rng.random() < 0.5
        split = (2, 2, channels // 4) if by_phase else (channels // 4, 2, 2)
        order = (0, 3, 4, 1, 5, 2) if by_phase else (0, 1, 4, 2, 5, 3)
        y = b.permute(b.reshape(x, batch, *split, height, width), *order)
        y = b.reshape(y, batch, channels // 4, *size)
    if rng.random() < 0.6:
        modes = rng.choices(["nearest", "replicate"], k=rng.randint(1, 2))
        wider = ir.Pad(((0, 0), (0, 0), (0, height), (width, 0)), "replicate")
        others = [b.apply(ir.Resize(size, m) if m == "nearest" else wider, x) for m in modes]
        y = b.apply(ir.Concat(1), *rng.sample([y, *others], 1 + len(others)))
    return (_layer if b.steps[x].dtype is torch.float32 else _int8_layer)(b, y)


def _pool(b, x):
    taps = tuple(b.rng.randint(1, min(3, n)) for n in b.shape(x)[2:])
    padding = tuple(b.rng.randint(0, n // 2) for n in taps)
    window = Window(taps, _pair(b.rng, 1, 3), padding, (1, 1), b.rng.random() < 0.5)
    return b.apply(Pool(window) if b.is_exact else ir.AveragePool(window, b.rng.random() < 0.5), x)


def _reduce(b, x):
    rank = len(b.shape(x))
    axes = tuple(sorted(b.rng.sample(range(rank), b.rng.randint(1, rank))))
    if b.is_exact:
        return b.apply(BOUND, b.apply(ir.Reduce(b.rng.choice(["sum", "amax"]), axes), x))
    norm, softmax = ir.Normalize(axes, 0.1, b.rng.random() < 0.7), ir.Softmax(axes[0])
    return b.apply(
        b.rng.choice([norm, softmax, ir.Softmax(axes[0], True), ir.Reduce("mean", axes)]), x
    )


def _product(b, x):
    if (rank := len(b.shape(x))) < 2:
        return x
    other = b.permute(b.alike(x, rank - 2), *range(rank - 2), rank - 1, rank - 2)
    if b.rng.random() < 0.3:
        other = b.constant((b.shape(x)[-1], b.rng.choice([3, 17])))
    if math.prod(b.shape(x)[:-1]) * b.shape(other)[-1] > _LARGEST or b.shape(x)[-1] > 200:
        return x
    op = ir.Opaque("matmul", torch.matmul, arguments=((ir.Input(0), ir.Input(1)), {}))
    return b.apply(BOUND, b.apply(op, x, other))


def _attention(b, x):
    if len(shape := b.shape(x)) < 2 or max(shape) > 100:
        return x
    keys = b.alike(x, len(shape) - 2)
    operands = [x, keys, b.alike(keys, len(shape) - 1)]
    options = b.rng.choice([{}, {"is_causal": True}, {}]) | {"scale": 0.05}
    if len(options) == 1 and b.rng.random() < 0.5:
        operands.append(b.constant((b.rng.choice([1, shape[-2]]), b.shape(keys)[-2])))

    def attend(*tensors):
        return F.scaled_dot_product_attention(*(t.contiguous() for t in tensors), **options)

    arguments = tuple(map(ir.Input, range(len(operands)))), options
    return b.apply(ir.Opaque("scaled_dot_product_attention", attend, None, arguments), *operands)


def _curve(b, x):
    if b.rng.random() < 0.5:
        return b.apply(Activation(b.rng.choice(list(ACTIVATIONS)[1:]), 0.1, 2), x)
    positive = b.map("exp", b.apply(BOUND, x))
    function = b.rng.choice(["log", "log1p", "sqrt", "expm1"])
    y = b.map(function, b.apply(BOUND, x) if function == "expm1" else positive)
    return b.apply(BOUND, b.map("div", y, positive))


def _in_torch(b, x):
    if b.rng.random() < 0.5:
        return b.apply(ir.Opaque("flip", lambda x: x.flip(-1)), x)
    y = b.apply(ir.Opaque("double", lambda x: x.double()), x)
    y = b.rng.choice([_slice, _reshape, _permute])(b, b.map("add", y, y))
    return b.apply(BOUND, b.apply(ir.Opaque("float", lambda x: x.float()), y))


def _int8_layer(b, x, output=None):
    rng, (batch, channels, *size) = b.rng, b.shape(x)
    taps, stride = rng.choice([1, 1, 3]), rng.choice([1, 1, 2])
    window = (taps, taps), (stride, stride), (taps // 2,) * 4
    kernel = rng.choice([csr.KERNEL, panel.KERNEL, depthwise.KERNEL][: 1 + min(2, channels)])
    geometry = Geometry(channels, rng.choice([channels, channels, 12]), *window)
    if kernel is depthwise.KERNEL:
        geometry = Geometry(channels, channels, *window, groups=channels)
    same = [y for y in b.pool if b.shape(y) == geometry.output_shape(batch, *size)]
    residual = rng.choice([None, rng.choice(same or [None])])
    return b.int8_layer(x, geometry, kernel, output or b.form(x), residual)


def _int8_stack(b, x):
    for _ in range(b.rng.randint(2, 4)):
        x = b.rng.choice([_int8_layer, _int8_layer, _pool])(b, x)
    return x


def _through_floats(b, x):
    """A layer of either kind ends in floats, which meet an 8-bit addend and are quantised."""
    if b.rng.random() < 0.5:
        y = _int8_layer(b, x, torch.float32)
    else:
        y, channels = b.apply(ir.Dequantise(b.form(x)), x), b.shape(x)[1]
        kernel = b.rng.choice([csr.KERNEL, panel.KERNEL, depthwise.KERNEL][: 1 + min(2, channels)])
        groups = channels if kernel is depthwise.KERNEL else 1
        geometry = Geometry(channels, channels, (3, 3), padding=(1, 1, 1, 1), groups=groups)
        y = b.layer(y, geometry, kernel, None, b.rng.choice([Activation(), BOUND]))
    if (same := [z for z in b.pool if b.shape(z) == b.shape(y)]) and b.rng.random() < 0.7:
        addend = b.rng.choice(same)
        y = b.map("add", *b.rng.sample([y, b.apply(ir.Dequantise(b.form(addend)), addend)], 2))
    return b.quantise(y, b.form(x))


def _pad_bytes(b, x):
    mode, value = b.rng.choice([("constant", 0), ("constant", 37), ("replicate", 0)])
    amounts = ((0, 0), (0, 0), _pair(b.rng, 0, 2), _pair(b.rng, 0, 2))
    return _int8_layer(b, b.apply(ir.Pad(amounts, mode, value), x))


def upsampled_bytes(b, x):
    floats, b.pool = b.pool, []
    x = upsampled_layer(b, _int8_layer(b, b.quantise(x, b.rng.choice(int8_cases.QUANTISATIONS))))
    b.pool = floats
    return x


def in_bytes(b, x):
    """Some steps between a quantiser and a dequantiser, with a pool of their own."""
    floats, rng = b.pool, b.rng
    b.pool = [x := b.quantise(x, rng.choice(int8_cases.QUANTISATIONS))]
    if len(b.shape(x)) == 4 and b.shape(x)[1] <= 64:
        b.pool = [_int8_layer(b, x)]  # which spreads the bytes over their range
    for _ in range(rng.randint(1, 6)):
        small = [x for x in b.pool if b.values[x].numel() <= _LARGEST // 3] or [x]
        x, moves = rng.choice([small[-1], rng.choice(small)]), [_join, _slice, _permute, _reshape]
        if len(b.shape(x)) == 4 and b.shape(x)[1] <= 64:
            moves += [_int8_layer, _int8_stack, _through_floats, _join] * 2
            moves += [_pool, _resize, _pad_bytes, upsampled_layer]
        b.pool.append(rng.choice(moves)(b, x))
    b.more_results += rng.sample(b.pool, rng.randint(0, 1))
    x, b.pool = b.pool[-1], floats
    whole = b.apply(ir.Dequantise(Quantisation(1, 3, b.steps[x].dtype)), x)
    b.more_results.append(whole)
    return b.apply(BOUND, whole)


_FOR_ANY = [_pointwise, _join, _slice, _permute, _reshape, _reduce, _product, _in_torch]
_FOR_IMAGES = [_layer, _layer, _layer_and_more, _prologue, _gate, _inverted_residual, _dense_block]
_FOR_IMAGES += [_stack, _shuffle, _pad, _resize, _pool, upsampled_layer]


def check_tape(rng, lay_out, is_exact=True, moves=()):
    """Any values may feed later steps, so lifetimes in the scratch memory overlap in any way."""
    b = Builder(rng, is_exact)
    shape = rng.choice([1, 1, 3]), 8, rng.choice([1, 4, 9, 16]), rng.choice([1, 4, 7, 16, 41])
    b.pool = [b.input(lay_out(torch.randint(-2, 3, shape).float())) for _ in range(2)]
    for _ in range(1 if moves else rng.randint(1, 8)):
        small = [x for x in b.pool if b.values[x].numel() <= _LARGEST // 3]
        x = rng.choice([small[-1], rng.choice(small)])
        own = _FOR_ANY + ([in_bytes] if is_exact else [_reduce, *[_attention, _curve] * 2])
        is_image = len(b.shape(x)) == 4 and b.shape(x)[1] <= 64
        b.pool.append(rng.choice(moves or own + (_FOR_IMAGES if is_image else []))(b, x))
    wanted = [b.pool[-1], *rng.sample(b.pool, rng.randint(0, 2)), *b.more_results]

    def any_cut(run, threads):
        return rng.random(), rng.choice([None, *itertools.islice(strips.cuts(run[-1], threads), 5)])

    with mock.patch.object(strips, "best_cut", any_cut):
        b.check(wanted, [_strides(rng, b.shape(x), b.steps[x].dtype) for x in wanted])


def _strides(rng, shape, dtype):
    if len(shape) == 4 and rng.random() < 0.3:
        return padded_strides(shape, dtype)
    order = rng.choice([range(len(shape)), rng.sample(range(len(shape)), len(shape))])
    return torch.empty_permuted(shape, list(order), device="meta").stride()
