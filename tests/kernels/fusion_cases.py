"""Made-up fusions of every kind, with small integers for weights and inputs."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Epilogue, Pool, Step, Window
from sparsify.ir.layer import Geometry
from sparsify.ir.regions import (
    Constants,
    ConvChain,
    ConvEpilogue,
    GlobalPool,
    Region,
    ShapeMismatch,
    SqueezeExcite,
    TensorType,
)
from sparsify.kernels.layouts import NHWC, poisoned_allocations
from sparsify.kernels.triton import tiled
from tests.kernels.harness import (
    GPU_OR_INTERPRETER,
    exact_activations,
    make_problem,
    pairs,
    triton_helpers,
)

WIDTHS = (3, 8, 16, 24, 64, 72)
VECTOR_STEPS = ("scale", "shift", "maximum", "minimum", "slope")


@dataclass
class Case:
    region: Region
    constants: Constants

    def inputs(self):
        return [
            torch.randint(-2, 3, operand.shape).to(GPU_OR_INTERPRETER, operand.dtype)
            for operand in self.region.inputs
        ]

    def configs(self, kernel):
        return kernel.configs(self.region, [weight != 0 for weight, _ in self.constants.weights])

    def run(self, kernel, config, inputs, out=None):
        with poisoned_allocations(), triton_helpers():
            return kernel.run(kernel.pack(self.region, config, self.constants), inputs, out)

    def expected(self, inputs):
        return self.region.reference(self.constants, *inputs)

    def fits(self):
        try:
            return bool(self.region.output_shapes(*(o.shape for o in self.region.inputs)))
        except ShapeMismatch:
            return False


def layer(geometry, shape, dtype=torch.float16, products=6, **options):
    """About `products` non-zeros to a filter, so that three layers stay exact in fp16."""
    size, density = (shape[0], *shape[2:]), min(0.5, products / geometry.filter_length)
    return make_problem(
        tiled.KERNEL, geometry, size, dtype, density=density, integers=True, **options
    )


def assemble(kind, shapes, problems, *fields, dtype=torch.float16, vectors=None):
    present = [problem for problem in problems if problem]
    target = (present[0] if present else layer(Geometry(1, 1), (1, 1, 1, 1))).layer.target
    operands = tuple(
        s if isinstance(s, TensorType) else TensorType(tuple(s), dtype) for s in shapes
    )
    region = kind(operands, target, *(p and p.layer for p in problems), *fields)
    return Case(region, Constants([(p.weight, p.bias) for p in present], vectors))


def finished(problem, shape, steps=(), pool=None, keeps_unpooled=False, **dtypes):
    dtype = problem.layer.dtype if problem else torch.float16
    epilogue = Epilogue(dtypes.get("out_dtype", dtype), steps, pool, keeps_unpooled or not pool)
    inner = problem.layer.output_shape if problem else shape
    others = (problem is not None and problem.layer.has_residual) + epilogue.has_addend
    shapes = [TensorType(shape, dtypes.get("in_dtype", dtype)), *[inner] * others]
    vectors = torch.randint(-2, 3, (len(steps), inner[1])).float().to(GPU_OR_INTERPRETER)
    return assemble(
        ConvEpilogue, shapes, [problem], epilogue, dtype=dtype, vectors=vectors if steps else None
    )


def window(kernel, stride, padding=0, ceil_mode=False):
    return Window((kernel,) * 2, (stride,) * 2, (padding,) * 2, (1, 1), ceil_mode)


def slice_for(shape, dtype):
    """A range of a poisoned tensor's channels, and the channels around it."""
    vector = 16 // dtype.itemsize
    spare = vector * (shape[1] % vector == 0)
    like = torch.empty(0, dtype=dtype, device=GPU_OR_INTERPRETER)
    whole = NHWC.empty((shape[0], shape[1] + 2 * spare, *shape[2:]), like).fill_(torch.nan)
    return whole[:, spare : spare + shape[1]], [whole[:, :spare], whole[:, spare + shape[1] :]]


widths = st.sampled_from(WIDTHS)
sizes = st.tuples(st.integers(1, 3), st.integers(5, 13), st.integers(5, 19))
options = st.fixed_dictionaries({"activation": exact_activations, "has_bias": st.booleans()})
steps = st.one_of(
    st.sampled_from(VECTOR_STEPS).map(Step),
    exact_activations.filter(bool).map(lambda activation: Step("activation", activation)),
)
pools = st.sampled_from(
    [
        Pool(window(2, 2)),
        Pool(window(3, 2, 1)),
        Pool(window(3, 2, ceil_mode=True)),
        Pool(window(2, 2, 1)),
        Pool(Window((2, 3), (1, 2), (1, 0), (2, 1), True)),
        Pool(window(1, 2)),
        Pool(window(2, 2), is_average=True),
        Pool(Window((4, 2), (3, 1), (0, 0), (1, 1), False), is_average=True),
    ]
)


@st.composite
def convolutions(draw, channels, filters, groups=1):
    window = draw(pairs(1, 3)), draw(pairs(1, 2)), draw(pairs(0, 1)) + draw(pairs(0, 2))
    return Geometry(channels, filters, *window, draw(pairs(1, 2)), groups)


def _shape(draw, channels):
    batch, height, width = draw(sizes)
    return batch, channels, height, width


@st.composite
def finished_cases(draw, kernel):
    is_depthwise = kernel.name == "depthwise"
    channels = draw(widths)
    shape = _shape(draw, channels)
    geometry = draw(convolutions(channels, *((channels,) * 2 if is_depthwise else (draw(widths),))))
    problem = layer(geometry, shape, has_residual=draw(st.booleans()), **draw(options))
    chain = draw(st.lists(steps, max_size=3))
    if draw(st.booleans()):
        chain.insert(draw(st.integers(0, len(chain))), Step("add"))
    is_pass = kernel.run.__module__.startswith("sparsify.kernels.triton.pointwise")
    return finished(
        None if is_pass else problem,
        shape,
        tuple(chain),
        None if is_depthwise else draw(st.none() | pools | pools),
        draw(st.booleans()) and not is_pass,
        in_dtype=draw(st.sampled_from([torch.float16, torch.float32])),
        out_dtype=draw(st.sampled_from([torch.float16, torch.float32])),
    )


@st.composite
def stacked_cases(draw, kernel):
    merges = not kernel.run.__module__.endswith("conv_chain")
    has_head, has_tail = (False, False) if merges else draw(pairs(0, 1).filter(any))
    has_shortcut = merges or draw(st.booleans())
    shape = inner = _shape(draw, draw(widths))
    shapes, head, shortcut, tail = [shape], None, None, None
    if has_head:
        geometry = draw(convolutions(shape[1], draw(widths)))
        head = layer(geometry, shape, has_residual=draw(st.booleans()), **draw(options))
        inner = head.layer.output_shape
        shapes += [inner] * head.layer.has_residual
    filters = draw(widths) * draw(st.sampled_from([1, 2]))
    geometry = draw(convolutions(inner[1], filters)) if merges else Geometry(inner[1], filters)
    has_residual = has_shortcut or draw(st.booleans())
    body = layer(geometry, inner, has_residual=has_residual, **draw(options))
    batch, _, height, width = out = body.layer.output_shape
    if has_shortcut:
        stride = draw(st.integers(1, 2))
        side = (batch, draw(widths), height * stride, (width - 1) * stride + 1)
        geometry = Geometry(side[1], filters, stride=(stride, stride))
        shortcut = layer(geometry, side, has_bias=draw(st.booleans()))
    shapes += [side if has_shortcut else out] * has_residual
    if has_tail:
        tail = layer(Geometry(filters, draw(widths)), out, **draw(options))
    return assemble(ConvChain, shapes, [head, body, shortcut, tail])


@st.composite
def excited_cases(draw, kernel):
    channels, hidden = draw(st.sampled_from([8, 24, 72, 520])), draw(st.sampled_from([1, 6, 40]))
    shape = inner = _shape(draw, channels) if channels < 512 else (2, channels, 5, 5)
    depthwise = project = None
    if draw(st.booleans()):
        depthwise = layer(draw(convolutions(channels, channels, channels)), shape, **draw(options))
        inner = depthwise.layer.output_shape
    reduce = layer(Geometry(channels, hidden), (shape[0], channels, 1, 1), **draw(options))
    gate = Activation("sigmoid")
    expand = layer(Geometry(hidden, channels), reduce.layer.output_shape, activation=gate)
    shapes = [shape]
    if draw(st.booleans()):
        has_residual = draw(st.booleans())
        project = layer(Geometry(channels, draw(widths)), inner, has_residual=has_residual)
        shapes += [project.layer.output_shape] * has_residual
    return assemble(SqueezeExcite, shapes, [depthwise, reduce, expand, project])


@st.composite
def averaged_cases(draw, kernel):
    channels = draw(st.sampled_from([3, 24, 200]))
    shape = (draw(st.integers(1, 3)), channels, *draw(st.sampled_from([(1, 1), (7, 9), (25, 27)])))
    classifier = None
    if draw(st.booleans()):
        geometry = Geometry(channels, draw(st.sampled_from([1, 10, 130])))
        classifier = layer(geometry, (*shape[:2], 1, 1), **draw(options))
    return assemble(GlobalPool, [shape], [classifier])


CASES = {
    ConvEpilogue: finished_cases,
    ConvChain: stacked_cases,
    SqueezeExcite: excited_cases,
    GlobalPool: averaged_cases,
}
