"""`patch` and `two_four` in 8 bits, bit for bit, on a Hopper GPU or the emulator."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.epilogues import Epilogue, Step
from sparsify.ir.layer import Geometry
from sparsify.ir.quantisation import Formats, Quantisation, dtype_of
from sparsify.ir.regions import Constants, ConvChain, ConvEpilogue, LoneLayer, TensorType
from sparsify.kernels.cuda import launch, nvrtc
from sparsify.kernels.cuda.sm90 import patch, pipeline, stem, two_four
from sparsify.kernels.layouts import NHWC
from sparsify.support import private
from tests.kernels import harness
from tests.kernels.harness import GPU_OR_INTERPRETER, HAS_HOPPER, HOPPER
from tests.kernels.hopper_cases import make_problem, max_pool, same
from tests.kernels.hopper_emulator import on_hopper_or_emulated
from tests.kernels.int8_cases import (
    QUANTISATIONS,
    SHIFTED,
    SIGNED,
    UNSIGNED,
    assert_exact,
    inputs_of,
    int8_layer,
    joined,
)

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="needs torch's CUDA wheels")
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
both_families = pytest.mark.parametrize("family", [patch, two_four], ids=["patch", "two_four"])
DEVICE, RELU = GPU_OR_INTERPRETER, Activation("relu")
DOMAIN = harness.Domain(widths=(64, 16, 19, 80, 131, 272), groups=(1,))
FEW = replace(HOPPER, processors=2)
quantisations = st.sampled_from(QUANTISATIONS)
formats = quantisations | st.just(torch.float16)


def make_layer(family, geometry, size, forms, target=FEW, **fields):
    """`two_four` gets a mask with empty cells, cells that keep 2:4, and conflicts."""
    mask = None
    if family is two_four:
        odds = torch.tensor([0.0, 0.01, 0.1])[torch.arange(geometry.in_channels) // 64 % 3 - 1]
        mask = torch.rand(geometry.weight_shape) < odds[:, None, None]
    return int8_layer(geometry, size, target, DEVICE, forms, mask, **fields)


def draw_input(data, geometry):
    return data.draw(st.sampled_from(QUANTISATIONS[: 2 if any(geometry.padding) else None]))


def with_epilogue(layer, epilogue, addend=None, in_dtype=None):
    x, *residual = LoneLayer.of(layer).inputs
    others = [TensorType(layer.output_shape, dtype_of(addend))] if addend else residual
    return ConvEpilogue(
        (replace(x, dtype=in_dtype or x.dtype), *others), layer.target, layer, epilogue
    )


def with_shortcut(body, shortcut):
    inputs = tuple(TensorType(layer.input_shape, layer.in_dtype) for layer in (body, shortcut))
    return ConvChain(inputs, body.target, None, body, shortcut, None)


def tiles_of(kernel, region, constants):
    return kernel.configs(region, [weight != 0 for weight, _ in constants.weights])


def run(kernel, region, tile, constants, inputs, out=None):
    assert kernel.validate(region, tile.to_dict()) == tile
    with on_hopper_or_emulated():
        return kernel.run(kernel.pack(region, tile, constants), inputs, out)


def check(kernel, region, tile, constants, extreme=False):
    """Where it may, the result goes into a range of a wider tensor, whose other bytes must stay."""
    inputs = inputs_of(region, DEVICE, extreme)
    batch, filters, *image = region.output_shapes(*[x.shape for x in inputs])[0]
    whole = NHWC.empty((batch, filters + 48, *image), inputs[0], region.out_dtype).fill_(7)
    out = None if filters % 16 else whole[:, 16:-32]
    results = run(kernel, region, tile, constants, inputs, out)
    assert all(result.dtype == region.out_dtype for result in results)
    assert_exact(region, constants, inputs, results)
    assert (whole[:, :16] == 7).all() and (whole[:, -32:] == 7).all()


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *[(patch, kind) for kind in ({}, {"warpgroups": 2}, {"teams": 2})],
        *[(patch, {"splits": splits}) for splits in (1, 2)],
        *[(two_four, kind) for kind in ({}, {"warpgroups": 2}, {"teams": 2})],
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else value.KERNEL.name,
)
@settings(max_examples=3)
@given(data=st.data())
def test_each_kind_of_tile_is_exact_for_any_geometry_and_formats(family, kind, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(harness.geometries(DOMAIN))
    geometry = replace(geometry, in_channels=geometry.in_channels + 128 * (kind == {"splits": 2}))
    forms = Formats(draw_input(data, geometry), data.draw(formats), data.draw(st.none() | formats))
    extreme, size = data.draw(st.booleans()), data.draw(harness.input_sizes(geometry))
    fields = {"activation": data.draw(harness.exact_activations), "extreme": extreme}
    layer, constants = make_layer(family, geometry, size, forms, **fields)
    region = LoneLayer.of(layer)
    tile = data.draw(st.sampled_from(tiles_of(family.KERNEL, region, constants)))
    plain = {"warpgroups": 1, "teams": 1} | ({"splits": 0} if family is patch else {})
    try:
        tile = family.KERNEL.validate(region, tile.to_dict() | plain | kind)
    except Refusal:
        assume(False)
    check(family.KERNEL, region, tile, constants, extreme)
    resized = LoneLayer.of(replace(layer, input_size=data.draw(harness.input_sizes(geometry))))
    check(family.KERNEL, resized, tile, constants, extreme)


@both_families
@settings(max_examples=5)
@given(data=st.data())
def test_a_shortcut_keeps_its_own_scales(family, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(st.just(Geometry(64, 80)) | harness.geometries(DOMAIN))
    forms = Formats(draw_input(data, geometry), data.draw(formats), torch.float32)
    size, target = (
        data.draw(harness.input_sizes(geometry)),
        data.draw(st.sampled_from([FEW, HOPPER])),
    )
    body, first = make_layer(family, geometry, size, forms, target, activation=RELU)
    batch, filters, height, width = body.output_shape
    stride = data.draw(harness.pairs(1, 2))
    shortcut, second = make_layer(
        family,
        Geometry(data.draw(st.sampled_from([64, 19, 200])), filters, stride=stride),
        (batch, height * stride[0], width * stride[1]),
        Formats(data.draw(quantisations), torch.float32),
    )
    region, constants = with_shortcut(body, shortcut), joined(first, second)
    tile = data.draw(st.sampled_from(tiles_of(family.CONV_CHAIN, region, constants)))
    check(family.CONV_CHAIN, region, tile, constants)


@both_families
@settings(max_examples=7)
@given(data=st.data())
def test_an_epilogue_pools_or_adds_and_ends_in_8_bits(family, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(st.just(same(64, 80)) | harness.geometries(DOMAIN))
    size = data.draw(st.tuples(st.integers(1, 3), st.integers(10, 13), st.integers(10, 21)))
    output, activation = data.draw(quantisations), data.draw(harness.exact_activations)
    ending = data.draw(st.sampled_from(["adds", "pools", "keeps and pools", "rounds"]))
    addend = data.draw(formats) if ending == "adds" else None
    is_rounded = "pools" in ending and data.draw(st.booleans())
    if is_rounded or data.draw(st.booleans()):
        forms = Formats(draw_input(data, geometry), output if is_rounded else torch.float32)
        layer, constants = make_layer(family, geometry, size, forms, activation=activation)
    else:
        problem = make_problem(geometry, size, density=0.05, activation=activation, target=FEW)
        layer, constants = problem.layer, Constants([(problem.weight, problem.bias)])
    epilogue = Epilogue(
        output.dtype,
        (Step("add"),) if addend else (),
        max_pool(2) if "pools" in ending else None,
        ending != "pools",
        addend if isinstance(addend, Quantisation) else None,
        None if is_rounded else output,
    )
    factors = torch.tensor([-1.0, 0.5, 2.0])[torch.randint(3, (1, geometry.out_channels))]
    constants = constants._replace(vectors=factors.to(DEVICE) if addend else None)
    region = with_epilogue(layer, epilogue, addend)
    tile = data.draw(st.sampled_from(tiles_of(family.CONV_EPILOGUE, region, constants)))
    check(family.CONV_EPILOGUE, region, tile, constants)


@pytest.mark.parametrize("pool", [None, max_pool(2), max_pool(3, 1)], ids=["unpooled", "2", "3"])
@settings(max_examples=5)
@given(data=st.data())
def test_a_stem_quantises_as_it_reads_or_as_it_writes(pool, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    channels, filters = (data.draw(st.sampled_from(n)) for n in ([3, 1, 8], [64, 19, 32, 80]))
    stride, taps = data.draw(st.sampled_from([(2, 7), (2, 3), (1, 3)]))
    geometry, size = same(channels, filters, stride, taps=taps), (2, 9, 40)
    steps = data.draw(st.sampled_from([(), (), (Step("slope"), Step("shift"))]))
    activation, extreme = data.draw(harness.exact_activations), data.draw(st.booleans())
    if data.draw(st.booleans()):
        first, output = data.draw(quantisations), data.draw(formats | st.just(torch.bfloat16))
        first = replace(first, scale=data.draw(st.sampled_from([2**-2, 2**-6])))  # ties, saturates
        forms = Formats(first, torch.float32 if steps else output)
        layer, constants = make_layer(
            patch, geometry, size, forms, activation=activation, extreme=extreme
        )
        in_dtype = data.draw(st.sampled_from([torch.float16, torch.float32, first.dtype]))
    else:
        problem, output = (
            make_problem(geometry, size, activation=activation),
            data.draw(quantisations),
        )
        layer, constants = problem.layer, Constants([(problem.weight, problem.bias)])
        in_dtype = layer.dtype
    rounds = isinstance(output, Quantisation) and layer.out_dtype.is_floating_point
    epilogue = Epilogue(dtype_of(output), steps, pool, not pool, output=output if rounds else None)
    vectors = torch.tensor([-1.0, 0.5, 2.0])[torch.randint(3, (len(steps), filters))]
    constants = constants._replace(vectors=vectors.to(DEVICE) if steps else None)
    region = with_epilogue(layer, epilogue, in_dtype=in_dtype)
    strip = data.draw(st.sampled_from(tiles_of(patch.CONV_EPILOGUE, region, constants)))
    check(patch.CONV_EPILOGUE, region, strip, constants, extreme)


@both_families
@pytest.mark.parametrize("zero_point", [0, 255])
def test_the_largest_sums_are_exact(family, zero_point):
    """They pass 2^24, and then cancel with the zero point's share or with the bias."""
    forms = Formats(Quantisation(1.0, zero_point, torch.uint8), Quantisation(1.0, 0, torch.int8))
    layer, constants = int8_layer(Geometry(2048, 16), (1, 1, 16), FEW, DEVICE, forms)
    weight, bias = constants.weights[0]
    weight.fill_(-128)[:, 1::4] = weight[:, 2::4] = 0
    weight[:, 0] = 1 if zero_point else 2  # fp32 holds multiples of 2 there
    x = torch.full(layer.input_shape, 255, dtype=torch.uint8, device=DEVICE)
    x[0, 0, 0] = 255 - 2 * torch.arange(16)
    bias.fill_(0 if zero_point else 1023 * 128 * 255 - 450)
    constants.scales[0].fill_(1)
    region = LoneLayer.of(layer)
    for tile in tiles_of(family.KERNEL, region, constants):
        (out,) = run(family.KERNEL, region, tile, constants, [x])
        assert_exact(region, constants, [x], [out])
        assert len(out.unique()) == 16


@pytest.mark.parametrize(("name", "scale"), [*((n, 0.03) for n in ACTIVATIONS), ("silu", 0.003)])
def test_each_activation_is_within_a_step_at_any_scales(name, scale):
    forms = Formats(
        Quantisation(0.071, 3, torch.int8), Quantisation(scale, -70, torch.int8), SHIFTED
    )
    activation = Activation(name, -0.25, 1.5)
    layer, constants = make_layer(patch, Geometry(64, 64), (1, 4, 8), forms, activation=activation)
    region, constants = LoneLayer.of(layer), constants._replace(scales=[constants.scales[0] * 0.7])
    inputs = inputs_of(region, DEVICE)
    (out,) = run(
        patch.KERNEL, region, tiles_of(patch.KERNEL, region, constants)[0], constants, inputs
    )
    errors = (out - region.reference(constants, *inputs)[0]).abs()
    assert errors.max() <= 1 and errors.mean() < 0.02


@pytest.mark.parametrize(
    ("forms", "reason"),
    [
        (Formats(SHIFTED, SIGNED), "zero point is 0, got 37"),
        (Formats(SIGNED, torch.float32), "one 16-bit dtype here, not torch.float32"),
        (Formats(SIGNED, torch.float16, torch.bfloat16), "bfloat16 and torch.float16"),
    ],
)
def test_formats_that_it_cannot_run_are_refused(forms, reason):
    layer, constants = make_layer(patch, same(64, 64), (1, 8, 8), forms)
    with pytest.raises(Refusal, match=reason):
        tiles_of(patch.KERNEL, LoneLayer.of(layer), constants)


@pytest.mark.parametrize("channels", [3, 64])
def test_a_launch_is_encoded_in_bytes(channels, monkeypatch):
    """The host's half, which the emulator skips, down to the driver's two calls."""
    pytest.importorskip("cuda.bindings")
    layer, constants = make_layer(patch, same(channels, 80), (1, 8, 8), Formats(SIGNED, UNSIGNED))
    region = with_epilogue(layer, Epilogue(torch.uint8, (), max_pool(2), False))
    kernel = patch.CONV_EPILOGUE
    packed = kernel.pack(region, tiles_of(kernel, region, constants)[0], constants)
    inputs, maps, calls = inputs_of(region, DEVICE), [], []  # a GPU's inputs take a launch
    monkeypatch.setattr(launch, "_encode_tiled", lambda: lambda *given: maps.append(given))
    monkeypatch.setattr(launch, "call", lambda name, *_: calls.append(name))
    monkeypatch.setattr(private, "current_raw_stream", lambda device: 0)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: Mock(multi_processor_count=2)
    )
    for module in (pipeline, stem):
        monkeypatch.setattr(module, "Context", nullcontext)
        monkeypatch.setattr(module, "load", lambda *_: None)
        monkeypatch.setattr(module, "_encode", module._encode.__wrapped__)
    kernel.run(packed, inputs)
    assert calls == ["cuLaunchKernelEx"]
    _, element, _, _, sizes, strides, box, _, _, swizzle, *_ = maps[-1]
    assert (element, sizes[0], strides[1], box[0], swizzle) == (0, 80, 80, 64, 2)


@needs_hopper
@both_families
@pytest.mark.parametrize(
    ("geometry", "residual"),
    [(same(64, 64), None), (same(256, 192, stride=2), None), (Geometry(256, 256), SIGNED)],
)
def test_blocks_that_take_many_tiles_are_exact(family, geometry, residual):
    forms = Formats(UNSIGNED, UNSIGNED, residual)
    layer, constants = make_layer(family, geometry, (97, 28, 28), forms, HOPPER, activation=RELU)
    region = LoneLayer.of(layer)
    for tile in tiles_of(family.KERNEL, region, constants):
        check(family.KERNEL, region, tile, constants)
