"""Made-up fusions for the Hopper kernels, in small integers so that results are exact."""

from dataclasses import dataclass

import torch

from sparsify.ir.epilogues import Epilogue, Pool, Step, Window
from sparsify.ir.layer import Geometry
from sparsify.ir.regions import Constants, ConvChain, ConvEpilogue, Region, TensorType
from sparsify.kernels.cuda.sm90.patch import KERNEL
from sparsify.kernels.layouts import NHWC, poisoned_allocations
from tests.kernels import harness
from tests.kernels.harness import GPU_OR_INTERPRETER, HOPPER, in_layout
from tests.kernels.hopper_emulator import on_hopper_or_emulated


def same(channels, filters, stride=1, dilation=1, taps=3):
    padding = (dilation * (taps // 2),) * 4
    return Geometry(channels, filters, (taps, taps), (stride,) * 2, padding, (dilation,) * 2)


def max_pool(side, padding=0, ceil_mode=False):
    return Pool(Window((side, side), (2, 2), (padding, padding), (1, 1), ceil_mode))


def make_problem(geometry, size, dtype=torch.float16, **options):
    options = {"integers": True, "target": HOPPER, "density": 1.0, **options}
    return harness.make_problem(KERNEL, geometry, size, dtype, **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), atol=0, rtol=0, equal_nan=True)


def channel_range(shape, dtype):
    """Room for `shape` in a wider tensor full of sevens, and the channels on both sides of it."""
    batch, channels, *image = shape
    like = torch.empty(0, dtype=dtype, device=GPU_OR_INTERPRETER)
    whole = NHWC.empty((batch, channels + 24, *image), like).fill_(7)
    return whole[:, 8:-16].fill_(torch.nan), [whole[:, :8], whole[:, -16:]]


@dataclass
class Case:
    region: Region
    constants: Constants

    def configs(self, kernel):
        return kernel.configs(self.region, [weight != 0 for weight, _ in self.constants.weights])

    def inputs(self, size=None):
        first, *others = self.region.inputs
        layer, shortcut = self.region.layers[0], getattr(self.region, "shortcut", None)
        batch, height, width = size or layer.input_size
        shapes = [(batch, first.shape[1], height, width)]
        if others:
            _, _, *image = layer.geometry.output_shape(batch, height, width)
            strides = shortcut.geometry.stride if shortcut else (1, 1)
            image = [
                n * stride - (stride > 1) * (n % 2)
                for n, stride in zip(image, strides, strict=True)
            ]
            shapes.append((batch, others[0].shape[1], *image))
        return [
            torch.randint(-2, 3, shape, device=GPU_OR_INTERPRETER).to(operand.dtype)
            for shape, operand in zip(shapes, self.region.inputs, strict=True)
        ]

    def run(self, kernel, config, inputs, out=None):
        with on_hopper_or_emulated(), poisoned_allocations():
            return kernel.run(kernel.pack(self.region, config, self.constants), inputs, out)

    def expected(self, inputs):
        """On the CPU, where a convolution spreads a NaN no further than it must."""
        weights = [(w.cpu(), b if b is None else b.cpu()) for w, b in self.constants.weights]
        vectors = self.constants.vectors
        constants = Constants(weights, vectors if vectors is None else vectors.cpu())
        return self.region.reference(constants, *[x.cpu() for x in inputs])

    def assert_exact(self, kernel, config, inputs, layout="NHWC", into_range=False):
        expected = self.expected(inputs)
        out, neighbours = None, []
        if into_range and expected[0].shape[1] % 8 == 0:
            out, neighbours = channel_range(expected[0].shape, self.region.out_dtype)
        results = self.run(kernel, config, [in_layout(x, layout) for x in inputs], out)
        assert results[0] is out if out is not None else NHWC.holds(results[0])
        assert all((neighbour == 7).all() for neighbour in neighbours)
        for result, wanted in zip(results, expected, strict=True):
            assert result.dtype == self.region.out_dtype
            assert_same(result.cpu(), wanted)


def finished(problem, steps=(), pool=None, keeps_unpooled=False, in_dtype=None, out_dtype=None):
    layer = problem.layer
    inputs = [TensorType(layer.input_shape, in_dtype or layer.dtype)]
    inputs += [TensorType(layer.output_shape, layer.dtype)] * (
        layer.has_residual or Step("add") in steps
    )
    epilogue = Epilogue(out_dtype or layer.dtype, tuple(steps), pool, keeps_unpooled or not pool)
    shape = (len(steps), layer.geometry.out_channels)
    vectors = torch.tensor([-2.0, -1.0, 0.5, 2.0])[torch.randint(4, shape)].to(GPU_OR_INTERPRETER)
    constants = Constants([(problem.weight, problem.bias)], vectors if steps else None)
    return Case(ConvEpilogue(tuple(inputs), layer.target, layer, epilogue), constants)


def stacked(body, head=None, shortcut=None, tail=None):
    """From a problem for each layer."""
    parts = (head, body, shortcut, tail)
    dtype = body.layer.dtype
    inputs = [TensorType((head or body).layer.input_shape, dtype)]
    if body.layer.has_residual:
        inputs.append(
            TensorType(shortcut.layer.input_shape if shortcut else body.layer.output_shape, dtype)
        )
    region = ConvChain(tuple(inputs), body.layer.target, *[part and part.layer for part in parts])
    return Case(region, Constants([(part.weight, part.bias) for part in parts if part]))


def shortcut_to(body, channels, stride, density=1.0):
    batch, filters, height, width = body.layer.output_shape
    size = (batch, height * stride[0], width * stride[1])
    return make_problem(
        Geometry(channels, filters, stride=stride), size, body.layer.dtype, density=density
    )
