"""The Triton kernels on 8-bit tensors, bit for bit."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.epilogues import Epilogue, Pool
from sparsify.ir.layer import Geometry, Target
from sparsify.ir.quantisation import Formats, Quantisation, dtype_of
from sparsify.ir.regions import (
    Constants,
    ConvChain,
    ConvEpilogue,
    LoneLayer,
    SqueezeExcite,
    TensorType,
)
from sparsify.kernels.building import build_all, dry_run
from sparsify.kernels.layouts import CHWN, NCHW, NHWC
from sparsify.kernels.max_pool import max_pool
from sparsify.kernels.triton import block_sparse, depthwise, launch, tiled
from sparsify.kernels.triton.pointwise import one_pass, squeeze_excite
from sparsify.kernels.triton.tiled import bands, conv_chain, conv_epilogue, shortcut
from sparsify.runtime import functions
from tests.dataflows import SHAPE, traced
from tests.dataflows import _call as call
from tests.kernels import harness
from tests.kernels.fusion_cases import CASES, Case, convolutions, layer, window
from tests.kernels.harness import GPU_OR_INTERPRETER as DEVICE
from tests.kernels.harness import HAS_GPU, HOPPER, exact_activations, triton_helpers
from tests.kernels.int8_cases import (
    QUANTISATIONS,
    SHIFTED,
    SHIFTED_SIGNED,
    SIGNED,
    UNSIGNED,
    assert_exact,
    draw,
    inputs_of,
    int8_layer,
    joined,
)
from tests.kernels.test_generated import run as generate

TARGET = Target.of(DEVICE) if HAS_GPU else HOPPER
PADDED = (1, 1, 1, 1)
FUSED = (
    conv_epilogue.KERNEL,
    depthwise.CONV_EPILOGUE,
    one_pass.KERNEL,
    shortcut.KERNEL,
    conv_chain.KERNEL,
)

quantisations = st.sampled_from(QUANTISATIONS)
formats = st.sampled_from([*QUANTISATIONS, torch.float16])


def name_of(kernel):
    return kernel.run.__module__.rpartition(".")[2]


def lone(geometry, size, formats=None, **options):
    layer, constants = int8_layer(geometry, size, TARGET, DEVICE, formats, **options)
    return Case(LoneLayer.of(layer), constants)


@st.composite
def lone_cases(draw, kernel):
    domain = harness.domain_of(kernel)
    geometry = draw(harness.geometries(domain))
    if kernel is depthwise.KERNEL:
        geometry = draw(convolutions(*[draw(st.sampled_from([3, 16, 72]))] * 3))
    size = draw(harness.input_sizes(geometry))
    return lone(
        geometry,
        (min(size[0], 3), *size[1:]),
        Formats(draw(quantisations), draw(formats), draw(st.none() | formats)),
        mask=draw(harness.masks(geometry, domain)) if kernel.skips_zeros else None,
        extreme=draw(st.booleans()),
        activation=draw(exact_activations),
        has_bias=draw(st.booleans()),
    )


@st.composite
def fused_cases(draw, kernel):
    """A floating-point case, turned into 8 bits."""
    case = draw(CASES[kernel.takes](kernel))
    assume(case.fits())
    region, constants, forms = case.region, [], []

    def converted(layer, x, output, residual=None):
        residual = (residual or draw(formats)) if layer.has_residual else None
        layer, own = int8_layer(
            *(layer.geometry, layer.input_size, TARGET, DEVICE, Formats(x, output, residual)),
            activation=layer.activation,
            has_bias=layer.has_bias,
        )
        constants.append(own)
        return layer

    forms.append(x := draw(quantisations))
    if isinstance(region, ConvChain):
        head = region.head and converted(region.head, x, x := draw(quantisations))
        output = draw(quantisations if region.tail else formats)
        body = converted(region.body, x, output, region.shortcut and torch.float32)
        side = region.shortcut and converted(region.shortcut, draw(quantisations), torch.float32)
        tail = region.tail and converted(region.tail, output, draw(formats))
        forms += [head and head.formats.residual]
        forms += [side.formats.input if side else body.formats.residual]
        region = replace(region, head=head, body=body, shortcut=side, tail=tail)
    else:
        layer, epilogue = region.layer, region.epilogue
        output = torch.float16 if epilogue.pool and epilogue.pool.is_average else draw(formats)
        rounded = output if isinstance(output, Quantisation) else None
        if layer and draw(st.sampled_from([True, True, False])):
            is_own = not epilogue.steps and draw(st.booleans())
            layer = converted(layer, x, output if is_own else torch.float16)
            forms = [draw(st.sampled_from([x, x, torch.float16])), layer.formats.residual]
            rounded = None if is_own else rounded
        else:
            forms = [torch.float16, layer and layer.has_residual and torch.float16]
        addend = draw(quantisations) if epilogue.has_addend else None
        epilogue = replace(epilogue, dtype=dtype_of(output), addend=addend, output=rounded)
        forms.append(addend)
        region = replace(region, layer=layer, epilogue=epilogue)
    pairs = zip(region.inputs, filter(None, forms), strict=True)
    inputs = tuple(TensorType(x.shape, dtype_of(form)) for x, form in pairs)
    held = joined(*constants) if constants else case.constants
    return Case(replace(region, inputs=inputs), held._replace(vectors=case.constants.vectors))


def among_others(x):
    """As a range of a wider tensor's channels, and that tensor."""
    spare = 16 * (x.shape[1] % 16 == 0)
    whole = NHWC.empty((len(x), x.shape[1] + 2 * spare, *x.shape[2:]), x).fill_(77)
    return whole[:, spare : spare + x.shape[1]].copy_(x), whole


def check(kernel, case, config, extreme=False, layout=NHWC):
    region, inputs = case.region, inputs_of(case.region, DEVICE, extreme)
    saved = kernel.validate(region, config.to_dict())
    results = case.run(kernel, saved, [layout.empty(x.shape, x).copy_(x) for x in inputs])
    assert results[0].dtype == region.out_dtype
    assert_exact(region, case.constants, inputs, results)
    return inputs, results


def check_drawn(kernel, cases, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    case = data.draw(cases(kernel))
    try:
        config = data.draw(st.sampled_from(case.configs(kernel)))
    except Refusal:
        assume(False)
    layout = data.draw(st.sampled_from([NHWC, NCHW, CHWN]))
    inputs, results = check(kernel, case, config, data.draw(st.booleans()), layout)
    if config.layout == NHWC and data.draw(st.booleans()):
        out, whole = among_others(torch.zeros_like(results[0]))
        case.run(kernel, config, [among_others(x)[0] for x in inputs], out)
        assert torch.equal(whole, among_others(results[0])[1])


@pytest.mark.parametrize(
    "kernel", [tiled.KERNEL, block_sparse.KERNEL, depthwise.KERNEL], ids=name_of
)
@settings(max_examples=3 if HAS_GPU else 12)
@given(data=st.data())
def test_lone_layers(kernel, data):
    check_drawn(kernel, lone_cases, data)


@pytest.mark.parametrize("kernel", FUSED, ids=name_of)
@settings(max_examples=3 if HAS_GPU else 12)
@given(data=st.data())
def test_fused_regions(kernel, data):
    check_drawn(kernel, fused_cases, data)


@pytest.mark.parametrize("x", [SHIFTED_SIGNED, Quantisation(2**-4, 200, torch.uint8)], ids=repr)
def test_padding_reads_as_a_zero_point_whose_top_bit_is_set(x):
    kernel, groups = (tiled.KERNEL, 1) if x.dtype == torch.uint8 else (depthwise.KERNEL, 32)
    geometry = Geometry(32, 32, (2, 2), padding=PADDED, groups=groups)
    case = lone(geometry, (1, 3, 4), Formats(x, SIGNED))
    check(kernel, case, case.configs(kernel)[0])


@pytest.mark.parametrize("x", [UNSIGNED, SHIFTED_SIGNED], ids=repr)
def test_the_greatest_sums_are_exact_when_split(x):
    """Every product has the greatest size and one sign, so a correction is as large as a sum."""
    case = lone(Geometry(512, 16, (1, 2)), (1, 2, 3), Formats(x, torch.float32), has_bias=False)
    case.constants.weights[0][0].fill_(-128)
    config = next(tile for tile in case.configs(tiled.KERNEL) if tile.splits > 1)
    inputs = [draw(case.region.inputs[0].shape, x.dtype, DEVICE)]
    inputs[0][:, :, 0], inputs[0][:, :, 1] = x.limits
    assert_exact(case.region, case.constants, inputs, case.run(tiled.KERNEL, config, inputs))


@pytest.mark.parametrize(("groups", "x"), [(1, UNSIGNED), (4, SHIFTED_SIGNED)])
def test_bands(groups, x):
    geometry = Geometry(32, 32, (3, 3), padding=PADDED, groups=groups)
    case = lone(geometry, (2, 6, 5), Formats(x, SIGNED, SHIFTED))
    check(tiled.KERNEL, case, bands.Band(64, 32, 32, 4, 3, merged_groups=groups, band=4))


def test_a_sum_that_could_overflow_is_refused():
    with pytest.raises(Refusal, match="at most 65793 products"):
        lone(Geometry(65794, 1), (1, 1, 1)).configs(tiled.KERNEL)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("channels", [24, 6])
def test_bytes_are_pooled_and_laid_out(dtype, channels):
    x, pool = draw((2, channels, 5, 6), dtype, DEVICE), Pool(window(3, 2, 1))
    x[0] = torch.iinfo(dtype).min
    with triton_helpers():
        laid = NHWC.convert(x)
        assert torch.equal(laid, x) and torch.equal(CHWN.convert(laid), x)
        assert torch.equal(max_pool(laid, pool.window), pool(x.float()).to(dtype))
        out, whole = among_others(torch.zeros_like(x[:, :16]))
        one_pass.sweep(laid[:, :16], Epilogue(dtype), out=out)
        assert torch.equal(whole, among_others(x[:, :16])[1])


@pytest.mark.parametrize("form", [UNSIGNED, SHIFTED_SIGNED], ids=repr)
def test_a_projection_rounds_what_it_has_gated(form):
    """Zero weights make each gate its bias."""
    first = lone(Geometry(32, 32, (3, 3), groups=32), (2, 5, 6), Formats(form, torch.float32))
    last = lone(Geometry(32, 24), (2, 3, 4), Formats(form, SIGNED, SHIFTED))
    gating = [
        layer(geometry, (2, geometry.in_channels, 1, 1), torch.float32, products=0)
        for geometry in (Geometry(32, 8), Geometry(8, 32))
    ]
    inputs = first.region.inputs[0], last.region.inputs[1]
    layers = first.region.layer, *(problem.layer for problem in gating), last.region.layer
    weights = [*first.constants.weights, *((p.weight, p.bias) for p in gating)]
    scales = [*first.constants.scales, None, None, *last.constants.scales]
    constants = Constants(weights + last.constants.weights, scales=scales)
    case = Case(SqueezeExcite(inputs, TARGET, *layers), constants)
    check(squeeze_excite.KERNEL, case, case.configs(squeeze_excite.KERNEL)[0])


def _called(function, form):
    return lambda x, dtype: call(function, x, form.scale, form.zero_point, dtype or form.dtype)


def flows_in(form):
    """Each takes bytes and floating values."""
    rounded, read = _called(functions.quantise, form), _called(functions.dequantise, form)
    window = (3, 3), (1, 1), (1, 1), (1, 1), False
    return {
        "sum": lambda q, y: rounded(read(q, torch.float32) * 0.5 + y, None),
        "both": lambda q, y: (z := read(q, torch.float32).relu() - y, rounded(z * 1e9, None)),
        "moves": lambda q, y: torch.cat([F.pixel_shuffle(q[..., :3, :5], 2), rounded(y, None)], 1),
        "pool": lambda q, y: F.pad(call(functions.max_pool, q, *window), (1, 0, 0, 2)),
        "transposed": lambda q, y: q.permute(0, 2, 1, 3).contiguous(),
        "reduced": lambda q, y: rounded(read(q, torch.float32).sum((2, 3)) / 64, None),
    }


@pytest.mark.parametrize("form", [SIGNED, SHIFTED], ids=repr)
@pytest.mark.parametrize("name", flows_in(SIGNED))
def test_generated_kernels(name, form):
    body = traced(flows_in(form)[name], DEVICE)
    inputs = [NHWC.convert(draw(SHAPE, dtype, DEVICE)) for dtype in (form.dtype, torch.float32)]
    for ours, theirs in zip(generate(body, inputs), body(*inputs), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("capability", [80, 90])
def test_programs_build(capability, monkeypatch):
    monkeypatch.setattr(launch, "capability_of", lambda device: capability)
    size, both = (1, 8, 8), Formats(UNSIGNED, SIGNED, SHIFTED)
    stem = lone(Geometry(3, 16, (3, 3), padding=PADDED), size, Formats(SIGNED, UNSIGNED))
    pooled = Epilogue(torch.uint8, (), Pool(window(2, 2)), keeps_unpooled=False)
    images = TensorType((1, 3, 8, 8), torch.float16)
    stem.region = ConvEpilogue((images,), TARGET, stem.region.layer, pooled)
    with dry_run() as programs:
        for kernel, case in (
            (tiled.KERNEL, lone(Geometry(32, 16), size, both)),
            (depthwise.KERNEL, lone(Geometry(16, 16, (2, 1), groups=16), size, both)),
            (conv_epilogue.KERNEL, stem),
        ):
            case.run(kernel, case.configs(kernel)[0], inputs_of(case.region, DEVICE))
        flow = [draw(SHAPE, dtype, DEVICE) for dtype in (torch.uint8, torch.float32)]
        generate(traced(flows_in(SHIFTED)["sum"]), flow)
    assert build_all(programs if capability == 90 else programs[:1], always=True) == {}


def test_layers_of_other_scales_share_a_program():
    with dry_run() as programs:
        for x in (UNSIGNED, Quantisation(0.37, 11, torch.uint8)):
            case = lone(Geometry(32, 16), (1, 8, 8), Formats(x, x, x))
            case.run(tiled.KERNEL, case.configs(tiled.KERNEL)[0], inputs_of(case.region, DEVICE))
    first, second = (program for program in programs if program.function.endswith("convolve"))
    assert first == second
