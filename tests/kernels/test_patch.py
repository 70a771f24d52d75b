"""`patch`, and the fusions that it shares with `two_four`, on a Hopper GPU or the emulator."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.epilogues import Step
from sparsify.ir.layer import Geometry
from sparsify.kernels.cuda import nvrtc
from sparsify.kernels.cuda.finishing import Recipe
from sparsify.kernels.cuda.sm90 import arguments, chain, patch, program, stem, two_four
from sparsify.kernels.cuda.sm90.patch.space import ranked_tiles
from sparsify.kernels.cuda.sm90.tiling import DenseTile, Plan, Tile
from sparsify.kernels.cuda.work import Work
from sparsify.kernels.layouts import poisoned_allocations
from tests.kernels import harness
from tests.kernels.harness import HAS_HOPPER, HOPPER, in_layout, run_layer
from tests.kernels.hopper_cases import (
    assert_same,
    channel_range,
    finished,
    make_problem,
    max_pool,
    same,
    shortcut_to,
    stacked,
)
from tests.kernels.hopper_emulator import on_hopper_or_emulated

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="needs torch's CUDA wheels")
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
both_families = pytest.mark.parametrize(
    ("family", "density"), [(patch, 1.0), (two_four, 0.05)], ids=["patch", "two_four"]
)
RELU, ADDS = Activation("relu"), Recipe("relu", "half")
DOMAIN = harness.Domain(widths=(64, 16, 19, 72, 131), groups=(1,))
dtypes = st.sampled_from([torch.float16, torch.bfloat16])
targets = st.sampled_from([HOPPER, replace(HOPPER, processors=2)])


def run(problem, tile, x, residual, out=None, kernel=patch.KERNEL):
    with on_hopper_or_emulated(), poisoned_allocations():
        return run_layer(kernel, problem.pack(kernel, tile), x, residual, out)


def assert_exact(problem, tile, size=None, layout="NHWC"):
    operands = problem.operands(size)
    out = run(problem, tile, *[in_layout(operand, layout) for operand in operands])
    assert_same(out, problem.expected(*operands))


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"warpgroups": 2},
        {"teams": 2},
        {"splits": 1},
        {"splits": 2},
        {"splits": 4},
        {"splits": 8},
    ],
    ids=str,
)
@settings(max_examples=6)
@given(data=st.data())
def test_each_kind_of_tile_is_exact_for_any_geometry_and_at_other_sizes(kind, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(harness.geometries(DOMAIN))
    extra = 64 * max(0, kind.get("splits", 0) - 1)
    geometry = replace(geometry, in_channels=geometry.in_channels + extra)
    problem = make_problem(
        geometry,
        data.draw(harness.input_sizes(geometry)),
        data.draw(dtypes),
        activation=data.draw(harness.exact_activations),
        has_bias=data.draw(st.booleans()),
        has_residual=data.draw(st.booleans()),
    )
    work = Work(geometry, problem.layer.has_residual)
    tiles = [
        replace(tile, **{"warpgroups": 1, "teams": 1, "splits": 0, **kind})
        for _, tile in ranked_tiles(work, problem.layer.input_size, 2)[:20]
    ]
    tiles = [tile for tile in tiles if Plan.of(work, tile).fits() and tile.pixels <= 128]
    assume(tiles)
    tile = data.draw(st.sampled_from(tiles))
    assert_exact(problem, tile, layout=data.draw(harness.layouts))
    assert_exact(problem, tile, data.draw(harness.input_sizes(geometry)))


@both_families
@settings(max_examples=12)
@given(data=st.data())
def test_a_shortcut_joins_the_sums_of_any_layer(family, density, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(st.just(Geometry(136, 72)) | harness.geometries(DOMAIN))
    body = make_problem(
        geometry,
        data.draw(harness.input_sizes(geometry)),
        data.draw(dtypes),
        density=density,
        activation=RELU,
        has_residual=True,
        target=data.draw(targets),
    )
    channels, stride = data.draw(st.sampled_from([64, 19, 200])), data.draw(harness.pairs(1, 2))
    case = stacked(body, shortcut=shortcut_to(body, channels, stride, density))
    tile = data.draw(st.sampled_from(case.configs(family.CONV_CHAIN)))
    case.assert_exact(family.CONV_CHAIN, tile, case.inputs(), data.draw(harness.layouts))
    inputs = case.inputs(data.draw(harness.input_sizes(geometry)))
    case.assert_exact(family.CONV_CHAIN, tile, inputs, into_range=True)


@both_families
@settings(max_examples=12)
@given(data=st.data())
def test_a_max_pool_follows_any_layer(family, density, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(
        st.sampled_from([same(64, 72), Geometry(16, 19)]) | harness.geometries(DOMAIN)
    )
    sizes = st.tuples(st.integers(1, 3), st.integers(10, 15), st.integers(10, 31))
    problem = make_problem(
        geometry,
        data.draw(sizes),
        data.draw(dtypes),
        density=density,
        activation=data.draw(harness.exact_activations),
        has_residual=data.draw(st.booleans()),
        target=replace(HOPPER, processors=2),
    )
    case = finished(problem, pool=max_pool(2), keeps_unpooled=data.draw(st.booleans()))
    tile = data.draw(st.sampled_from(case.configs(family.CONV_EPILOGUE)))
    case.assert_exact(family.CONV_EPILOGUE, tile, case.inputs(), data.draw(harness.layouts))
    inputs = case.inputs(data.draw(sizes))
    inputs[-1][0, 0, 0, 0] = torch.nan if family is patch or len(inputs) > 1 else 1
    case.assert_exact(family.CONV_EPILOGUE, tile, inputs, into_range=True)


@both_families
@settings(max_examples=8)
@given(data=st.data())
def test_a_scaled_sum_follows_the_activation(family, density, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(st.just(same(64, 72)) | harness.geometries(DOMAIN))
    size, dtype = data.draw(harness.input_sizes(geometry)), data.draw(dtypes)
    options = {"density": density, "activation": RELU, "target": data.draw(targets)}
    case = finished(make_problem(geometry, size, dtype, **options), [Step("add")])
    tile = data.draw(st.sampled_from(case.configs(family.CONV_EPILOGUE)))
    case.assert_exact(family.CONV_EPILOGUE, tile, case.inputs(), data.draw(harness.layouts))
    case.assert_exact(family.CONV_EPILOGUE, tile, case.inputs(), "pitched", into_range=True)


@pytest.mark.parametrize("size", [(2, 5, 6), (3, 1, 1), (1, 4, 1), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("geometry", [same(128, 72), Geometry(128, 24)], ids=["3x3", "1x1"])
@both_families
def test_out_receives_the_result_and_its_neighbours_stay(family, density, geometry, size):
    problem = make_problem(geometry, (2, 5, 6), density=density, has_residual=True)
    operands = problem.operands(size)
    expected = problem.expected(*operands)
    for tile in problem.configs(family.KERNEL):
        out, neighbours = channel_range(expected.shape, problem.layer.dtype)
        assert run(problem, tile, *operands, out, family.KERNEL) is out
        assert_same(out, expected)
        assert all((neighbour == 7).all() for neighbour in neighbours)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_is_right_in_each_epilogue_and_passes_nan(name):
    activation = Activation(name, -0.25, 1.5)
    problem = make_problem(Geometry(128, 64), (1, 4, 8), integers=False, activation=activation)
    x, _ = problem.operands()
    x[0, 5, 2, 3] = torch.nan
    results = [
        run(problem, DenseTile(1, 32, 1, 32, 1, 2, splits=splits), x, None) for splits in (0, 2)
    ]
    case = stacked(problem, tail=make_problem(Geometry(64, 8), (1, 4, 8)))
    results.append(case.run(patch.CONV_CHAIN, case.configs(patch.CONV_CHAIN)[0], [x])[0])
    expected = problem.expected(x, None)
    for out in results:
        torch.testing.assert_close(out.double(), expected, atol=3e-5, rtol=1e-3, equal_nan=True)


def test_fusions_that_it_cannot_run_are_refused():
    problem = make_problem(same(64, 64), (1, 8, 8))
    for options in ({"pool": max_pool(3)}, {"pool": max_pool(2), "steps": [Step("scale")]}, {}):
        with pytest.raises(Refusal, match="2x2 max-pool"):
            finished(problem, **options).configs(patch.CONV_EPILOGUE)


def test_long_tiles_go_out_row_by_row_where_others_follow():
    problem = make_problem(same(64, 8), (1, 4, 6))
    tile = DenseTile(2, 6, 1, 7, 1, 6)
    plan = Plan.of(Work(problem.layer.geometry), tile)
    assert plan.paces_stores((1, 270, 6)) and not plan.paces_stores((1, 4, 6))
    assert_exact(problem, tile, (1, 270, 6))


def test_tiling_counts_tiles_and_empty_cells():
    layer = make_problem(same(64, 128), (2, 8, 8)).layer
    mask = torch.zeros(128, 64, 3, 3, dtype=torch.bool)
    mask[70, 40] = True
    assert Tile(4, 8, 1, 9, 1, 6).tiling(layer, mask) == (8, 0.75)
    assert DenseTile(4, 8, 1, 9, 2, 6).tiling(layer, mask) == (4, 0.0)


@pytest.mark.parametrize(
    "variant",
    [
        program.Variant("patch", "bf16", 256, False, 1, 6, ADDS, teams=2, pools=True),
        program.Variant("patch", "f16", 128, False, 1, 6, Recipe("silu", "half"), splits=2),
        program.Variant("two_four", "bf16", 256, True, 2, 6, ADDS, has_dense_steps=True),
        program.Variant(
            "two_four", "f16", 256, True, 1, 6, Recipe("relu", "s8", "s8"), 2, byte_inputs=("u8",)
        ),
        program.Variant(
            "two_four", "f16", 176, True, 2, 6, Recipe(output="u8"), byte_inputs=("u8", "s8")
        ),
        stem.Variant.of(
            finished(make_problem(same(3, 64, 2, taps=7), (1, 9, 9)), pool=max_pool(3, 1)).region,
            120,
        ),
    ],
    ids=["teams", "splits", "sparse", "bytes", "two-sums", "stem"],
)
def test_the_largest_programs_neither_spill_nor_serialise_their_products(variant):
    _, log = nvrtc.compile_cubin(variant.source(), [*variant.options, "--ptxas-options=-v"])
    assert " 0 bytes spill stores" in log
    assert "serialized" not in log


def test_python_and_cuda_agree_on_arguments_and_activations():
    for struct, package, name in (
        (arguments.Arguments, program.__package__, "rings.cu"),
        (stem.arguments.Arguments, stem.__name__, "stem.cu"),
        (chain.arguments.Chain, chain.__name__, "chain.cu"),
    ):
        source = re.sub(r"//.*", "", program.read_source(package, name))
        body = re.search(rf"struct {struct.__name__} \{{(.*?)\}};", source, re.S)[1]
        assert re.findall(r"(\w+)(?:\[\w+\])?[,;]", body) == [name for name, _ in struct._fields_]
    source = program.read_source("sparsify.kernels.cuda", "elementwise.cu")
    listed = re.search(r"enum class Activation \{(.*?)\}", source, re.S)[1]
    assert set(re.findall(r"\w+", listed)) == set(ACTIVATIONS)


@needs_hopper
@pytest.mark.parametrize("size", [(1, 14, 14), (97, 28, 28)], ids=str)
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(
    "geometry", [same(64, 64), same(256, 192, stride=2), Geometry(64, 256), Geometry(1024, 128)]
)
def test_the_offered_tiles_are_exact_with_few_and_with_many(geometry, has_residual, size):
    problem = make_problem(geometry, size, has_residual=has_residual)
    for tile in problem.configs(patch.KERNEL):
        assert_exact(problem, tile)
        assert_exact(problem, tile, (40, 29, 27))


@needs_hopper
@pytest.mark.parametrize("size", [(1, 7, 7), (200, 14, 14)], ids=str)
def test_a_chain_of_layers_is_exact_under_graph_replay(size):
    clamp = Activation("hardtanh", -4.0, 4.0)
    problem = make_problem(same(256, 256), size, activation=clamp, has_residual=True)
    x = in_layout(problem.operands()[0], "NHWC")

    def chain(layer):
        previous, current = x, x
        for _ in range(8):
            previous, current = current, layer(current, previous)
        return current

    for tile in problem.configs(patch.KERNEL):
        packed = problem.pack(patch.KERNEL, tile)
        run_layer(patch.KERNEL, packed, x, x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = chain(
                lambda x, residual, packed=packed: run_layer(patch.KERNEL, packed, x, residual)
            )
        for _ in range(3):
            x.copy_(problem.operands()[0])
            graph.replay()
            assert_same(out, chain(problem.expected))


@needs_hopper
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB of free GPU memory")
    problem = make_problem(same(128, 128, taps=5), (4100, 64, 64))
    x = torch.empty(4100, 64, 64, 128, dtype=torch.float16, device="cuda").random_(-2, 3)
    x = x.permute(0, 3, 1, 2)
    out = run(problem, problem.configs(patch.KERNEL)[0], x, None)
    assert_same(out[-2:], problem.expected(x[-2:], None))
    assert not out.isnan().any()
