"""`patch` on stacks with a head or a tail, on a Hopper GPU or else through the emulator."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels.cuda import nvrtc
from sparsify.kernels.cuda.sm90.patch import CONV_CHAIN
from tests.kernels import harness
from tests.kernels.harness import HAS_HOPPER, HOPPER, in_layout
from tests.kernels.hopper_cases import assert_same, make_problem, same, shortcut_to, stacked

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="needs torch's CUDA wheels")
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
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
    shortcut = shortcut_to(body, *addend) if isinstance(addend, tuple) else None
    relu = Activation("relu")
    tail = tail and make_problem(Geometry(filters, tail), size, dtype, activation=relu, **options)
    return stacked(body, head, shortcut, tail)


@pytest.mark.parametrize("addend", [False, True, (72, (1, 1)), (64, (2, 1))], ids=str)
@pytest.mark.parametrize(("has_head", "has_tail"), [(True, True), (True, False), (False, True)])
@settings(max_examples=4)
@given(data=st.data())
def test_any_stack_is_exact_at_any_size(has_head, has_tail, addend, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(harness.geometries(harness.Domain(widths=(64, 19, 136), groups=(1,))))
    geometry = replace(geometry, out_channels=data.draw(st.sampled_from([64, 128])))
    sizes = st.tuples(st.integers(1, 3), st.integers(7, 13), st.integers(7, 20))
    case = block(
        geometry if has_head else geometry.in_channels,
        data.draw(sizes),
        data.draw(st.sampled_from([128, 64, 320] if has_tail else [128, 19, 200])),
        data.draw(st.sampled_from([64, 19, 128, 192, 256])) if has_tail else None,
        addend,
        data.draw(st.sampled_from([torch.float16, torch.bfloat16])),
        has_bias=data.draw(st.booleans()),
        target=replace(HOPPER, processors=data.draw(st.sampled_from([1, 132]))),
    )
    try:
        tile = data.draw(st.sampled_from(case.configs(CONV_CHAIN)))
    except Refusal:
        assume(False)
    case.assert_exact(CONV_CHAIN, tile, case.inputs(), data.draw(harness.layouts))
    inputs = case.inputs(data.draw(sizes))
    inputs[0][0, 0, 0, 0], inputs[-1][-1, -1, -1, -1] = torch.nan, torch.inf
    case.assert_exact(CONV_CHAIN, tile, inputs, into_range=True)


@pytest.mark.parametrize(
    ("first", "filters", "tail", "reason"),
    [
        (same(64, 96), 64, None, "64 or 128 filters in registers, got 96"),
        (same(64, 64, taps=9), 64, None, "at most 49 taps"),
        (64, 72, 64, "multiples of 64, got 72"),
        (64, 64, 512, "on chip"),
        (1024, 64, 64, "on chip"),
    ],
)
def test_refusals_name_the_cause(first, filters, tail, reason):
    with pytest.raises(Refusal, match=reason):
        block(first, (1, 9, 9), filters, tail, False).configs(CONV_CHAIN)


@needs_hopper
@pytest.mark.parametrize(
    ("first", "side", "filters", "tail", "addend"),
    [
        (same(64, 64), 56, 256, 64, (64, (1, 1))),
        (same(64, 64), 56, 256, 128, True),
        (same(128, 128, stride=2), 56, 512, 128, (256, (2, 2))),
        (same(128, 128), 28, 512, 256, True),
        (same(128, 128), 28, 512, None, True),
        (256, 14, 1024, 256, True),
    ],
)
def test_blocks_that_take_many_tiles_are_exact(first, side, filters, tail, addend):
    case = block(first, (101, side, side), filters, tail, addend)
    inputs = [in_layout(x, "NHWC") for x in case.inputs()]
    expected = case.region.reference(case.constants, *inputs)
    for tile in case.configs(CONV_CHAIN) * 3:
        for result, wanted in zip(case.run(CONV_CHAIN, tile, inputs), expected, strict=True):
            assert_same(result, wanted)
