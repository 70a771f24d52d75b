"""The CPU engine's steps between layers, and where a tape puts their results."""

import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from sparsify.ir import primitives as ir
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels.cpu import abi, csr, depthwise, host, library, panel
from sparsify.kernels.cpu.layout import padded_strides
from sparsify.kernels.cpu.tape import strips
from sparsify.kernels.cpu.tape.lowering import lower
from sparsify.kernels.cpu.tape.scratch import lay_out
from sparsify.kernels.cpu.tape.values import Buffer
from sparsify.kernels.layouts import poisoned_allocations
from tests import dataflows
from tests.helpers import assert_same
from tests.kernels import cpu_cases, tape_cases
from tests.kernels.tape_cases import Builder

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the CPU engine")
AWKWARD = [
    math.nan,
    math.inf,
    -math.inf,
    0.0,
    -0.0,
    1e-40,
    1e-20,
    1e-4,
    0.5,
    1,
    -1,
    3,
    -30,
    88,
    3e38,
]


def taped(function, inputs):
    body = dataflows.traced(function)
    description = dataflows.described(body, inputs)
    tape = lower(description.flow, description.constants, inputs, {})
    with poisoned_allocations():
        return description.assemble(tape(inputs), inputs), body(*inputs), functions_of(tape)


def functions_of(tape):
    return [
        name
        for piece in tape._pieces
        for name in (
            ["torch"]
            if isinstance(piece, tuple)
            else (abi.STEP_FUNCTIONS[s.function] for s in piece)
        )
    ]


def started(*shape):
    b = Builder(random.Random(0))
    return b, b.input(torch.randint(-2, 3, shape).float())


@pytest.mark.parametrize("is_exact", [True, False])
def test_random_dataflows_give_what_their_primitives_mean(is_exact):
    rng = random.Random(2)
    for _ in range(150):
        cpu_cases.check_tape(rng, is_exact)


@pytest.mark.parametrize("name", dataflows.FLOWS)
def test_every_spelling_runs_in_the_engine(name):
    for layout in ("own", "NHWC"):
        inputs = [cpu_cases.restride(x, layout) for x in dataflows.inputs_for(name)]
        actual, expected, functions = taped(dataflows.FLOWS[name], inputs)
        assert_same(actual, expected, 0 if name in dataflows.EXACT else 2e-5)
        assert "torch" not in functions or name == "cast"


@pytest.mark.parametrize("name", sorted(ir.FUNCTIONS.keys() - {"cast", "select"}))
def test_each_function_follows_torch_at_the_edges_of_its_range(name):
    x, y = torch.cartesian_prod(*[torch.tensor(AWKWARD)] * 2).T
    function = ir.FUNCTIONS[name]
    is_binary = name in ("add", "sub", "mul", "div", "maximum", "minimum")
    actual, expected, _ = taped(lambda x, y: function(*[x, y][: 1 + is_binary]), [x, y])
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_what_is_not_finite_stays_within_its_reduction(axis):
    x = torch.randn(19, 21)
    x[2, 3], x[5, 20], x[18, 7], x[9], x[:, 11] = math.nan, math.inf, *[-math.inf] * 3

    def reductions(x, y):
        norm = F.layer_norm(x.transpose(axis, 1), (x.shape[axis],))
        return x.softmax(axis), x.log_softmax(axis), x.amax(axis), x.mean(axis), norm

    assert_same(*taped(reductions, [x, x])[:2])


def test_attention_takes_masks_that_hide_all_of_a_querys_keys():
    allowed = torch.rand(12, 12) < 0.5
    allowed[3] = False
    hidden = torch.where(allowed, 0, -math.inf)

    def attend(x, y):
        return tuple(F.scaled_dot_product_attention(x, y, y, m) for m in (hidden, allowed))

    inputs = [torch.randn(2, 3, 12, 5), torch.randn(2, 3, 12, 5)]
    inputs[0][0, 1, 4, 2] = math.nan
    body = torch.fx.symbolic_trace(attend)
    for node in body.graph.nodes:
        node.meta[dataflows.CAPTURABLE] = True
    description = dataflows.described(body, inputs)
    tape = lower(description.flow, description.constants, inputs, {})
    assert functions_of(tape).count("attend") == 2
    for actual, mask in zip(tape(inputs), (hidden, hidden), strict=True):
        scores = inputs[0] @ inputs[1].mT / math.sqrt(5) + mask
        expected = scores.softmax(-1) @ inputs[1]
        expected[:, :, 3] = 0
        torch.testing.assert_close(actual, expected, equal_nan=True)


def test_a_dense_block_runs_nothing_but_its_layers():
    b, x = started(1, 8, 4, 8)
    parts = [x := b.layer(x, Geometry(8, 8))]
    for channels in (8, 12, 16):
        x = b.map(
            "add", b.map("mul", x, b.constant((channels, 1, 1))), b.constant((channels, 1, 1))
        )
        parts.append(b.layer(b.apply(Activation("relu"), x), Geometry(channels, 4)))
        x = b.apply(ir.Concat(1), *parts)
    assert functions_of(b.check([x])) == ["convolve"] * 4


def test_chunks_that_are_joined_again_are_never_copied():
    b, x = started(2, 8, 5, 5)
    x = b.layer(x, Geometry(8, 16))
    parts = [b.narrow(x, 1, 0, 8), b.narrow(x, 1, 8, 8)]
    for _ in range(2):
        parts.append(b.map("add", parts[-1], b.layer(parts[-1], Geometry(8, 8))))
    x = b.layer(b.apply(ir.Concat(1), *parts), Geometry(32, 8))
    assert functions_of(b.check([x], [(25, 80, 5, 1)])) == ["convolve"] * 4


def test_a_layer_writes_straight_into_a_shuffle_and_reads_through_a_pad():
    b, x = started(1, 8, 4, 4)
    both = b.apply(ir.Concat(1), *(b.layer(x, Geometry(8, 6)) for _ in range(2)))
    x = b.reshape(b.permute(b.reshape(both, 1, 2, 6, 4, 4), 0, 2, 1, 3, 4), 1, 12, 4, 4)
    x = b.apply(ir.Pad(((0, 0), (0, 0), (0, 2), (2, 0))), x)
    assert functions_of(b.check([b.layer(x, Geometry(12, 4, (3, 3)))])) == ["convolve"] * 3


def test_a_layer_reads_through_upsampling_a_concatenation_and_a_pixel_shuffle():
    b, x = started(2, 8, 6, 10)
    small = b.layer(x, Geometry(8, 5, stride=(2, 2)))
    skip, large = b.layer(x, Geometry(8, 3)), b.apply(ir.Resize((6, 10), "nearest"), small)
    x = b.layer(b.apply(ir.Concat(1), skip, large), Geometry(8, 12, (3, 3), padding=(1, 1, 1, 1)))
    x = b.reshape(b.permute(b.reshape(x, 2, 3, 2, 2, 6, 10), 0, 1, 4, 2, 5, 3), 2, 3, 12, 20)
    x = b.layer(x, Geometry(3, 4, (3, 3), padding=(1, 1, 1, 1)))
    assert functions_of(b.check([x], [padded_strides(b.shape(x))])) == ["convolve"] * 4


@pytest.mark.parametrize("move", [tape_cases.upsampled_layer, tape_cases.upsampled_bytes])
def test_any_layer_reads_doubled_images_exactly(move):
    rng = random.Random(2)
    for _ in range(120):
        cpu_cases.check_tape(rng, True, [move])


@pytest.mark.parametrize("threads", [1, 2])
def test_the_wide_middle_of_a_block_is_never_whole_in_memory(threads, monkeypatch):
    monkeypatch.setattr(host, "l2_bytes", lambda: 2**20)
    monkeypatch.setattr(host, "is_l3_near", lambda: False)
    b, x = started(1, 8, 200, 28)
    y = b.layer(x, Geometry(8, 96))
    y = b.layer(y, Geometry(96, 96, (3, 3), padding=(1, 1, 1, 1), groups=96), depthwise.KERNEL)
    with mock.patch("torch.get_num_threads", return_value=threads):
        tape = b.check([b.layer(y, Geometry(96, 8), residual=x)])
    assert functions_of(tape) == ["strips"]
    assert tape.scratch_floats < b.values[y].numel()


def test_a_strip_of_several_images_adds_its_residual_where_the_last_row_is_never_read():
    b, x = started(4, 8, 3, 8)
    y = b.layer(b.layer(x, Geometry(8, 8), residual=x), Geometry(8, 8, (2, 1), (2, 1)))
    halves = [strips.Strip(images, (0, 1)) for images in ((0, 2), (2, 4))]
    with mock.patch.object(strips, "best_cut", return_value=(1, halves)):
        assert "strips" in functions_of(b.check([y]))


@pytest.mark.parametrize("kernel", [csr.KERNEL, panel.KERNEL], ids=["csr", "panel"])
def test_threads_that_divide_the_channels_of_a_small_image_add_up_their_parts(kernel):
    with mock.patch("torch.get_num_threads", return_value=3):
        b, x = started(1, 700, 7, 7)
        y = b.layer(x, Geometry(700, 62), kernel, b.narrow(x, 1, 3, 62))
        assert b.layers[y].convolution.filters.blocking.parts == 3
        b.check([y])


def test_each_thread_has_memory_of_its_own_for_large_results():
    large, small = Buffer(8, 392), Buffer(8, 49)
    lifetimes = {large: (0, 2), small: (1, 2)}
    sites, _ = lay_out(lifetimes, [], 2, 0)
    _, _, pitch, bands, extent = sites[large]
    assert (bands.pixels, pitch, sites[small].bands.gap) == (208, 208, 0)
    assert 8 * pitch <= bands.pixels + bands.gap < extent <= sites[small].start
    assert not lay_out(lifetimes, [], 1, 0)[0][large].bands.gap


def test_huge_results_share_memory_whether_or_not_they_could_be_banded():
    first, second = Buffer(64, 2**18), Buffer(64, 2**18)
    _, size = lay_out({first: (0, 1), second: (2, 3)}, [first], 2, 0)
    assert size < 1.01 * 4 * first.elements


def test_a_banded_result_large_enough_to_stream_is_exact():
    b, x = started(3, 8, 59, 61)
    with mock.patch("torch.get_num_threads", return_value=3):
        b.check([b.layer(b.layer(x, Geometry(8, 170)), Geometry(170, 8))])
