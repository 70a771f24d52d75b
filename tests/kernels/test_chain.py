"""`patch` and `two_four` on stacks with a head or a tail, on a Hopper GPU or the emulator."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.calibration.screening import how_many
from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry
from sparsify.ir.quantisation import Formats
from sparsify.ir.regions import ConvChain, TensorType
from sparsify.kernels.cuda import nvrtc
from sparsify.kernels.cuda.sm90 import chain, patch, two_four
from tests.kernels import harness, int8_cases
from tests.kernels.harness import GPU_OR_INTERPRETER, HAS_HOPPER, HOPPER, in_layout
from tests.kernels.hopper_cases import Case, assert_same, make_problem, same, shortcut_to, stacked
from tests.kernels.int8_cases import QUANTISATIONS, SHIFTED, SIGNED, UNSIGNED

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="needs torch's CUDA wheels")
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
DENSE, SPARSE = patch.CONV_CHAIN, two_four.CONV_CHAIN
RELU = Activation("relu")
# They keep each intermediate an integer that bf16 holds.
INNER, OUTER = Activation("hardtanh", -3.0, 4.0), Activation("hardtanh", 0.0, 9.0)


def block(first, size, filters, tail, addend, dtype=torch.float16, **options):
    """`first` is a head's geometry or the body's channels. `addend` may describe a shortcut."""
    head = None
    if isinstance(first, Geometry):
        head = make_problem(first, size, dtype, activation=INNER, **options)
        first, size = first.out_channels, (size[0], *head.layer.output_shape[2:])
    body = make_problem(
        Geometry(first, filters),
        size,
        dtype,
        activation=OUTER,
        has_residual=bool(addend),
        **options,
    )
    density = options.get("density", 1.0)
    shortcut = shortcut_to(body, *addend, density) if isinstance(addend, tuple) else None
    tail = tail and make_problem(Geometry(filters, tail), size, dtype, activation=RELU, **options)
    return stacked(body, head, shortcut, tail)


def block_of_bytes(
    first, size, filters, tail, addend, forms=(UNSIGNED,) * 5, target=HOPPER, density=1.0, **fields
):
    """As `block`. `forms` are of the input, the addend, and what head, body and tail write."""

    def layer(geometry, size, *formats):
        mask = torch.rand(geometry.weight_shape) < density
        own = fields if formats[1] != torch.float32 else {}
        return int8_cases.int8_layer(
            geometry, size, target, GPU_OR_INTERPRETER, Formats(*formats), mask, **own
        )

    x, other, inner, out, last = forms
    head = shortcut = None
    if isinstance(first, Geometry):
        head = layer(first, size, x, inner)
        x, first, size = inner, first.out_channels, (size[0], *head[0].output_shape[2:])
    if isinstance(addend, tuple):
        channels, stride = addend
        wider = size[0], size[1] * stride[0], size[2] * stride[1]
        shortcut = layer(Geometry(channels, filters, stride=stride), wider, other, torch.float32)
    residual = torch.float32 if shortcut else other if addend else None
    body = layer(Geometry(first, filters), size, x, out, residual)
    parts = head, body, shortcut, tail and layer(Geometry(filters, tail), size, out, last)
    start = (head or body)[0]
    inputs = [TensorType(start.input_shape, start.in_dtype)]
    if addend:
        shape = shortcut[0].input_shape if shortcut else body[0].output_shape
        inputs.append(TensorType(shape, getattr(other, "dtype", other)))
    region = ConvChain(tuple(inputs), target, *[part and part[0] for part in parts])
    return Case(region, int8_cases.joined(*[part[1] for part in parts if part]))


def draw_shape(data, has_head, has_tail, addend, heads=(64, 128)):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(harness.geometries(harness.Domain(widths=(64, 19, 136), groups=(1,))))
    geometry = replace(geometry, out_channels=data.draw(st.sampled_from(heads)))
    return (
        geometry if has_head else geometry.in_channels,
        data.draw(sizes),
        data.draw(st.sampled_from([128, 64, 320] if has_tail else [128, 19, 200])),
        data.draw(st.sampled_from([64, 19, 128, 192, 256])) if has_tail else None,
        addend,
    )


def draw_density(data, kernel):
    """Some cells in conflict, most empty, or all in conflict."""
    return 1.0 if kernel is DENSE else data.draw(st.sampled_from([0.07, 0.001, 0.25]))


def draw_tile(data, case, kernel):
    try:
        tile = data.draw(st.sampled_from(case.configs(kernel)))
    except Refusal:
        assume(False)
    assert kernel.validate(case.region, tile.to_dict()) == tile
    return tile


def assert_bytes_exact(case, kernel, tile, extreme=False):
    inputs = int8_cases.inputs_of(case.region, GPU_OR_INTERPRETER, extreme)
    results = case.run(kernel, tile, inputs)
    layers = case.region.body, case.region.tail
    assert [r.dtype for r in results] == [layer.out_dtype for layer in layers if layer]
    int8_cases.assert_exact(case.region, case.constants, inputs, results)


sizes = st.tuples(st.integers(1, 3), st.integers(7, 13), st.integers(7, 20))
targets = st.sampled_from([replace(HOPPER, processors=1), HOPPER])
ADDENDS = [False, True, (72, (1, 1)), (64, (2, 1))]
ends = pytest.mark.parametrize(
    ("has_head", "has_tail"), [(True, True), (True, False), (False, True)]
)


@pytest.mark.parametrize("addend", ADDENDS, ids=str)
@ends
@pytest.mark.parametrize("kernel", [DENSE, SPARSE], ids=["patch", "two_four"])
@settings(max_examples=2)
@given(data=st.data())
def test_any_stack_is_exact_at_any_size(kernel, has_head, has_tail, addend, data):
    case = block(
        *draw_shape(data, has_head, has_tail, addend),
        data.draw(st.sampled_from([torch.float16, torch.bfloat16])),
        has_bias=data.draw(st.booleans()),
        target=data.draw(targets),
        density=draw_density(data, kernel),
    )
    tile = draw_tile(data, case, kernel)
    case.assert_exact(kernel, tile, case.inputs(), data.draw(harness.layouts))
    inputs = case.inputs(data.draw(sizes))
    if kernel is DENSE:  # they need not cross a pruned weight
        inputs[0][0, 0, 0, 0], inputs[-1][-1, -1, -1, -1] = torch.nan, torch.inf
    case.assert_exact(kernel, tile, inputs, into_range=True)


@pytest.mark.parametrize(
    ("kernel", "addend"),
    [*[(DENSE, addend) for addend in ADDENDS], (SPARSE, False), (SPARSE, True)],
    ids=lambda value: getattr(value, "name", str(value)),
)
@ends
@settings(max_examples=2)
@given(data=st.data())
def test_any_stack_of_bytes_is_exact(kernel, has_head, has_tail, addend, data):
    heads = (64, 128, 192, 256) if kernel is DENSE else (64, 128)
    shape = draw_shape(data, has_head, has_tail, addend, heads)
    forms = [data.draw(st.sampled_from(QUANTISATIONS)) for _ in range(5)]
    if has_head and any(shape[0].padding):
        forms[0] = replace(forms[0], zero_point=0)
    extreme, activation = data.draw(st.booleans()), data.draw(harness.exact_activations)
    target, density = data.draw(targets), draw_density(data, kernel)
    case = block_of_bytes(*shape, forms, target, density, extreme=extreme, activation=activation)
    assert_bytes_exact(case, kernel, draw_tile(data, case, kernel), extreme)


@pytest.mark.parametrize(
    ("first", "size", "filters", "tail"),
    [(same(128, 128), (1, 7, 28), 256, 128), (256, (1, 3, 16), 384, 256)],
    ids=["two products to a step", "two blocks to a warpgroup"],
)
def test_each_sparse_tile_of_a_bottleneck_is_exact(first, size, filters, tail):
    torch.manual_seed(0)
    shape = first, size, filters, tail, True
    options = {"density": 0.07, "target": replace(HOPPER, processors=1)}
    case = block(*shape, **options)
    assert sorted(tile.warpgroups for tile in case.configs(SPARSE)) == [1, 2]
    for tile in case.configs(SPARSE):
        case.assert_exact(SPARSE, tile, case.inputs())
    case = block_of_bytes(*shape, extreme=True, **options)
    assert_bytes_exact(case, SPARSE, case.configs(SPARSE)[0], extreme=True)


def test_calibration_times_the_sparse_form_only_where_it_has_won():
    def count(filters, addend, rivals):
        case = block(same(128, 128), (8, 28, 28), filters, 128, addend, density=0.07)
        return how_many("two_four", rivals, case.region, [])

    assert count(512, True, {"patch", "two_four"}) == 1
    for filters, addend in ((256, True), (512, (256, (2, 2)))):
        assert count(filters, addend, {"two_four"}) is None
        with pytest.raises(Refusal, match="force it with kernels="):
            count(filters, addend, {"patch", "two_four"})


@pytest.mark.parametrize(
    ("first", "filters", "tail", "reason"),
    [
        (same(64, 96), 64, None, "multiples of 64, got 96"),
        (same(64, 64, taps=9), 64, None, "at most 49 taps"),
        (64, 72, 64, "multiples of 64, got 72"),
        (64, 64, 512, "up to 256 filters on chip, got 512"),
        (same(64, 192), 64, None, "up to 128 filters on chip, got 192"),
        (1024, 64, 64, "on chip"),
    ],
)
@pytest.mark.parametrize("kernel", [DENSE, SPARSE], ids=["patch", "two_four"])
def test_refusals_name_the_cause(kernel, first, filters, tail, reason):
    with pytest.raises(Refusal, match=f"{kernel.name}.*{reason}"):
        block(first, (1, 9, 9), filters, tail, False, density=0.05).configs(kernel)


@pytest.mark.parametrize(
    ("kernel", "forms", "reason"),
    [
        (DENSE, (SHIFTED, *[SIGNED] * 4), "zero point is 0, got 37"),
        (DENSE, (SIGNED, torch.float16, *[SIGNED] * 3), "all of a stack in 8 bits or none"),
        (DENSE, (*[SIGNED] * 4, torch.float16), "all of a stack in 8 bits or none"),
        (SPARSE, (SIGNED,) * 5, "no 8-bit shortcut"),
    ],
)
def test_formats_that_it_cannot_run_are_refused(kernel, forms, reason):
    addend = True if kernel is DENSE else (64, (1, 1))
    with pytest.raises(Refusal, match=reason):
        block_of_bytes(same(64, 64), (1, 9, 9), 64, 64, addend, forms).configs(kernel)


@needs_hopper
@pytest.mark.parametrize(
    ("first", "side", "filters", "tail", "addend"),
    [
        (same(64, 64), 56, 256, 64, (64, (1, 1))),
        (same(128, 128, stride=2), 56, 512, 128, (256, (2, 2))),
        (same(128, 128), 28, 512, 256, True),
        (256, 14, 1024, 256, True),
    ],
)
@pytest.mark.parametrize("kernel", [DENSE, SPARSE], ids=["patch", "two_four"])
def test_blocks_that_take_many_tiles_are_exact(kernel, first, side, filters, tail, addend):
    shape = first, (40_000 // side**2, side, side), filters, tail, addend
    density = 1 if kernel is DENSE else 0.07
    if kernel is DENSE or addend is True:
        case = block_of_bytes(*shape, density=density, activation=RELU)
        for tile in case.configs(kernel):
            assert_bytes_exact(case, kernel, tile)
    case = block(*shape, density=density)
    inputs = [in_layout(x, "NHWC") for x in case.inputs()]
    expected = case.region.reference(case.constants, *inputs)
    for tile in case.configs(kernel) * 3:
        for result, wanted in zip(case.run(kernel, tile, inputs), expected, strict=True):
            assert_same(result, wanted)


@pytest.mark.parametrize(
    ("kernel", "make", "addend"),
    [(DENSE, block, True), (DENSE, block_of_bytes, (256, (2, 2))), (SPARSE, block, True)],
    ids=["dense", "bytes", "sparse"],
)
def test_the_largest_programs_neither_spill_nor_serialise_their_products(kernel, make, addend):
    options = {"density": 0.07} if kernel is SPARSE else {}
    case = make(
        same(128, 128), (64, 28, 28), 512, 256 if addend is True else 128, addend, **options
    )
    tile = max(case.configs(kernel), key=lambda tile: tile.pixels)
    variant = chain.Variant.of(case.region, chain.plan_of(case.region, tile))
    _, log = nvrtc.compile_cubin(variant.source(), [*variant.options, "--ptxas-options=-v"])
    assert " 0 bytes spill stores" in log
    assert "serialized" not in log
