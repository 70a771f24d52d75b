"""Kernels that are generated from a dataflow: on the GPU, or else in Triton's interpreter."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.regions import Constants, Flow, TensorType
from sparsify.kernels.building import build_all, dry_run
from sparsify.kernels.layouts import poisoned_allocations
from sparsify.kernels.triton import generated, launch
from sparsify.kernels.triton.generated.indexing import Digit, combine, counter, reshaped
from tests.dataflows import EXACT, FLOWS, described, inputs_for, traced
from tests.kernels.harness import (
    AMPERE,
    GPU_OR_INTERPRETER,
    HAS_GPU,
    HOPPER,
    in_layout,
    layouts,
    run_time_loop_bounds,
)

LAST = torch.channels_last


def run(body, inputs, config=0, places=None):
    description = described(body, inputs)
    kinds = tuple(TensorType(tuple(x.shape), x.dtype, None, x.stride()) for x in inputs)
    region = Flow(kinds, HOPPER, description.flow)
    chosen = generated.configs(region, [])[config]
    packed = generated.pack(region, chosen, Constants((), None, description.constants))
    with poisoned_allocations(), run_time_loop_bounds():
        return description.assemble(generated.run(packed, inputs, places), inputs)


def check(function, inputs, is_exact, config=0):
    body = traced(function, inputs[0].device, inputs[0].dtype)
    tolerance = 0 if is_exact else 2e-5 if inputs[0].dtype == torch.float32 else 3e-2
    for ours, theirs in zip(run(body, inputs, config), body(*inputs), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert ours.stride() == theirs.stride()


@pytest.mark.parametrize("name", FLOWS)
def test_every_primitive_in_both_layouts(name):
    for layout, config in ((torch.contiguous_format, 0), (LAST, -1)):
        inputs = inputs_for(name, GPU_OR_INTERPRETER, layout=layout)
        check(FLOWS[name], inputs, name in EXACT, config)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FLOWS)
def test_every_primitive_in_half_precision(name):
    check(FLOWS[name], inputs_for(name, "cuda", torch.float16, LAST), name in EXACT)


@pytest.mark.parametrize("name", ["bounds", "max_pool", "sums", "softmax", "activations", "gate"])
def test_nan_reaches_what_it_reaches_in_torch(name):
    inputs = inputs_for(name, GPU_OR_INTERPRETER, layout=LAST)
    inputs[0][1, 3, 2, 4] = inputs[1][0, 9, 5, 9] = torch.nan
    check(FLOWS[name], inputs, name in EXACT)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: F.group_norm(x, 2) + y,
        lambda x, y: F.instance_norm(x + y),
        lambda x, y: x.flatten(2).softmax(2),
        lambda x, y: x.mean((1, 2, 3)) - y.amax((1, 2, 3)),
        lambda x, y: x * y.mean((2, 3), keepdim=True) - y.amax((0, 2, 3), keepdim=True),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_reductions_that_no_tile_holds(function, layout):
    side = 97 if HAS_GPU or layout is not LAST else 25
    inputs = [torch.randn(2, 4, side, 91 if side > 25 else 23) + 3 for _ in range(2)]
    check(function, [x.to(GPU_OR_INTERPRETER, memory_format=layout) for x in inputs], False)


@pytest.mark.parametrize("groups", [3, 6])
@pytest.mark.parametrize("result", [torch.contiguous_format, LAST])
def test_a_channels_last_group_norm_that_no_tile_holds(groups, result):
    def function(x, y):
        return (F.group_norm(x, groups) + y).contiguous(memory_format=result)

    inputs = [torch.randn(2, 24, 9, 16) + torch.arange(24.0)[:, None, None] for _ in range(2)]
    check(function, [x.to(GPU_OR_INTERPRETER, memory_format=LAST) for x in inputs], False)


def test_a_transpose_reads_along_its_rows():
    def function(x, y):
        return (x + y).contiguous()

    x = torch.randint(-4, 5, (2, 32, 3, 8)).to(GPU_OR_INTERPRETER, torch.half, memory_format=LAST)
    check(function, [x, x * 2], True)
    with dry_run() as programs:
        run(traced(function), [x, x * 2])
    # Only with the pixels as its columns are the rows and their count marked as vectors.
    assert re.search(r"row_inside = row < \(n\d \* 8\)", programs[0].function)


def test_slices_are_read_and_written_where_they_lie():
    wide = torch.randint(-4, 5, (2, 40, 3, 5)).to(
        GPU_OR_INTERPRETER, torch.float16, memory_format=LAST
    )
    x, y, place = wide[:, :8], wide[:, 11:19], wide[:, 24:32]
    expected = wide.clone()
    expected[:, 24:32] = x * y
    run(traced(lambda x, y: x * y), [x, y], places=[place])
    assert torch.equal(wide, expected)


def test_a_sum_and_its_norm_are_one_kernel():
    body = traced(lambda x, y: (total := x + y, F.layer_norm(total, (10,))))
    with dry_run() as programs:
        run(body, inputs_for("layer_norm"))
    assert len(programs) == 1


def test_other_sizes_share_the_compiled_code():
    body = traced(lambda x, y: torch.cat([F.interpolate(x, scale_factor=2), y * 3], 1).relu())
    with dry_run() as programs:
        for batch, channels, side in ((2, 64, 5), (3, 192, 9)):
            shapes = [(batch, channels, n * side, n * side + 2 * n) for n in (1, 2)]
            run(body, [torch.zeros(shape).contiguous(memory_format=LAST) for shape in shapes])
    first, second = programs
    assert first == second


def test_what_has_no_primitive_is_refused():
    with pytest.raises(Refusal, match="no kernel is generated for"):
        run(traced(lambda x, y: x.cumsum(1) + y), inputs_for("cat"))


def test_kernels_build(monkeypatch):
    with dry_run() as programs:
        for name, target in (("upsample_cat", HOPPER), ("layer_norm", HOPPER), ("gate", AMPERE)):
            monkeypatch.setattr(launch, "capability_of", lambda _, own=target: own.capability)
            if target is AMPERE:  # with 64-bit offsets
                monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
            inputs = inputs_for(name, dtype=torch.float16, layout=LAST)
            run(traced(FLOWS[name], dtype=torch.float16), inputs)
    assert build_all(programs, always=True) == {}


def value_of(index, counters):
    def atom(a):
        if not isinstance(a, Digit):
            return counters[a.name]
        quotient = value_of(a.of, counters) // a.divisor
        return quotient % a.size if a.wraps else quotient

    return index.offset + sum(atom(a) * factor for a, factor in index.terms)


@settings(max_examples=150)
@given(st.data())
def test_simplified_indices_address_the_same_elements(data):
    """Through reshapes, permutations and slices in turn."""
    draw = data.draw
    factors = draw(st.lists(st.sampled_from([1, 2, 2, 3, 4, 5]), min_size=2, max_size=5))
    x = torch.arange(int(torch.tensor(factors).prod())).view(factors)
    start, undo = x, []
    for _ in range(draw(st.integers(1, 3))):
        order = draw(st.permutations(range(x.dim())))
        first = draw(st.integers(0, x.shape[order[0]] - 1))
        x, sizes = x.permute(order)[first:], []
        left = x.numel()
        while left > 1 and len(sizes) < 3:
            sizes.append(draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
            left //= sizes[-1]
        undo.append((order, first, x.shape, (*sizes, left)))
        x = x.reshape(*sizes, left)
    position = counter("flat", x.numel()).digits(x.shape)
    for order, first, before, after in reversed(undo):
        head, *rest = reshaped(position, after, tuple(before))
        moved = [head.shifted(first), *rest]
        position = [moved[order.index(axis)] for axis in range(len(order))]
    address = combine(position, start.stride())
    found = value_of(address, {"flat": torch.arange(x.numel())})
    assert torch.equal(x.flatten() * 0 + found, x.flatten())


def _some_step(draw, shape):
    """A function of one tensor of this shape, which has four axes."""
    axis, other = draw(st.integers(0, 3)), draw(st.integers(0, 3))
    size, small = shape[axis], draw(st.integers(1, 3))
    start, order = draw(st.integers(0, size - 1)), draw(st.permutations(range(4)))
    pads = [draw(st.integers(0, n - 1)) for n in (shape[3], shape[3], shape[2], shape[2])]
    mode = draw(st.sampled_from(["constant", "reflect", "replicate", "circular"]))
    resizing = draw(st.sampled_from(["nearest", "nearest-exact", "bilinear"]))
    sides = draw(st.integers(1, 9)), shape[3] * small
    window = (min(small, shape[2]), min(2, shape[3])), (draw(st.integers(1, 2)), small)
    steps = [
        lambda x: x.permute(order),
        lambda x: x[(slice(None),) * axis + (slice(start, None, small),)],
        lambda x: x.reshape([shape[a] for a in order]),
        lambda x: torch.cat([x.narrow(axis, start, size - start) * 2, x, x.relu()], axis),
        lambda x: F.pad(x, pads, mode),
        lambda x: F.interpolate(x, sides, mode=resizing),
        lambda x: F.avg_pool2d(x, *window, ceil_mode=bool(start % 2)),
        lambda x: x - x.amax(axis, keepdim=True),
        lambda x: x.mean(tuple({axis, other}), keepdim=True),
        lambda x: x.softmax(axis) * x.narrow(other, 0, 1),
        lambda x: F.rms_norm(x, shape[max(axis, 1) :], eps=0.5),
        lambda x: x.roll(small, axis) + x,
        lambda x: x.narrow(axis, start, 1).expand(shape) + 1,
    ]
    return draw(st.sampled_from(steps))


@settings(max_examples=25)
@given(st.data())
def test_any_chain_at_any_shape_and_strides(data):
    shape = [data.draw(st.sampled_from([1, 2, 3, 4, 5, 8])) for _ in range(4)]
    value, steps = torch.zeros(shape), []
    while len(steps) < 4 and value.numel() < 2000:
        steps.append(_some_step(data.draw, tuple(value.shape)))
        value = steps[-1](value)

    def chain(x, y):
        return functools.reduce(lambda z, step: step(z), steps, x * y) + 1

    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(GPU_OR_INTERPRETER) for _ in range(2)]
    check(chain, [in_layout(x, data.draw(layouts)) for x in inputs], False)
