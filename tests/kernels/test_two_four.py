"""`two_four` on a Hopper GPU, or else through the emulator; and its build, which needs neither."""

import pickle
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sparsify.errors import Refusal
from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels import building
from sparsify.kernels.cuda import nvrtc, store
from sparsify.kernels.cuda.sm90.tiling import Tile
from sparsify.kernels.cuda.sm90.two_four import KERNEL
from sparsify.kernels.cuda.sm90.two_four.space import ranked_tiles
from sparsify.kernels.cuda.work import Work
from sparsify.kernels.layouts import poisoned_allocations
from tests.kernels import harness
from tests.kernels.harness import AMPERE, HAS_HOPPER, HOPPER, in_layout, random_mask, run_layer
from tests.kernels.hopper_cases import same
from tests.kernels.hopper_emulator import on_hopper_or_emulated

pytestmark = pytest.mark.skipif(nvrtc.version() is None, reason="needs torch's CUDA wheels")
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
DOMAIN = harness.domain_of(KERNEL)


def make_problem(geometry, size, dtype=None, **options):
    return harness.make_problem(
        KERNEL, geometry, size, dtype, **{"integers": True, "target": HOPPER, **options}
    )


def run(problem, tile, x, residual):
    with on_hopper_or_emulated(), poisoned_allocations():
        packed = problem.pack(KERNEL, tile)
        return run_layer(KERNEL, packed, x, residual)


def assert_exact(problem, tile, size=None, layout="NHWC"):
    operands = problem.operands(size)
    out = run(problem, tile, *[in_layout(operand, layout) for operand in operands])
    assert torch.equal(out, problem.expected(*operands).to(out.dtype))


@pytest.mark.parametrize("dtype", DOMAIN.dtypes, ids=str)
@pytest.mark.parametrize("has_residual", [False, True])
@settings(max_examples=15)
@given(data=st.data())
def test_any_tile_is_exact_for_any_mask_and_at_other_sizes(dtype, has_residual, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    geometry = data.draw(harness.geometries(replace(DOMAIN, widths=(16, 19, 64, 72, 131))))
    size = data.draw(harness.input_sizes(geometry))
    problem = make_problem(
        geometry,
        size,
        dtype,
        density=data.draw(st.sampled_from([0.0, 0.0005, 0.05, 0.3, 1.0])),
        activation=Activation("relu"),
        has_bias=data.draw(st.booleans()),
        has_residual=has_residual,
    )
    ranked = ranked_tiles(Work(geometry, has_residual), size, data.draw(st.booleans()), 2)
    assume(ranked)
    _, tile = data.draw(st.sampled_from(ranked[:20]))
    assert_exact(problem, tile, layout=data.draw(harness.layouts))
    assert_exact(problem, tile, data.draw(harness.input_sizes(geometry)))


@pytest.mark.parametrize(
    ("geometry", "size"),
    [
        pytest.param(same(64, 128), (3, 14, 14), id="3x3"),
        pytest.param(same(32, 64), (1, 3, 301), id="wide"),
        pytest.param(same(32, 64), (1, 150, 2), id="tall"),
        pytest.param(same(32, 72, stride=2), (2, 15, 28), id="stride"),
        pytest.param(same(32, 16, dilation=12), (1, 17, 19), id="dilation"),
        pytest.param(same(16, 16, stride=2, taps=7), (1, 20, 20), id="7x7"),
        pytest.param(Geometry(136, 200), (3, 9, 11), id="1x1"),
        pytest.param(Geometry(64, 128, stride=(2, 2)), (2, 14, 14), id="1x1-stride"),
        pytest.param(Geometry(16, 24, (8, 8), (8, 8)), (1, 16, 40), id="patches"),
        pytest.param(Geometry(70, 10), (5, 1, 1), id="linear"),
    ],
)
def test_the_tiles_of_a_large_batch_are_exact(geometry, size):
    problem = make_problem(geometry, (64, *size[1:]), density=0.1, has_residual=True)
    for tile in problem.configs(KERNEL)[: None if HAS_HOPPER else 1]:
        assert_exact(problem, tile, size)
        assert_exact(problem, tile, (1, size[1] + 1, size[2] + 3))


def test_one_column_pads_both_sides_only_where_the_row_fits():
    problem = make_problem(same(16, 8), (2, 4, 7))
    tile = Tile(rows=4, columns=7, images=2, pitch=8, warpgroups=1, stage_steps=6)
    for width in (1, 6, 7, 8, 15):
        assert_exact(problem, tile, (3, 5, width))


def test_infinity_meets_no_zero_that_the_weight_does_not_have():
    mask = torch.ones(16, 16, 1, 1, dtype=torch.bool)
    mask[::2, 1::2] = False
    problem = make_problem(Geometry(16, 16), (1, 1, 8), mask=mask)
    x, _ = problem.operands()
    x[0, 0, 0, 3] = x[0, 2, 0, 4] = torch.inf
    out = run(problem, Tile(1, 16, 1, 16, 1, 2), x, None)
    assert out[0, :, 0, 3:5].isinf().all()
    assert out.isfinite().sum() == 16 * 6


def test_steps_are_one_for_two_four_two_for_a_conflict_and_none_for_an_empty_cell():
    mask = torch.zeros(64, 64, 3, 3, dtype=torch.bool)
    mask[:, ::2] = True
    mask[5, 1, 0, 0] = mask[9, 7, 0, 0] = mask[0, 33, 2, 1] = True
    mask[:, 32:, 1, 1] = False
    problem = make_problem(same(64, 64), (1, 8, 8), mask=mask)
    packed = problem.pack(KERNEL, Tile(8, 8, 1, 9, 1, 6))
    assert packed.step_counts.tolist() == [[5, 5, 5, 4, 0]]
    offsets = problem.pack(KERNEL, Tile(8, 8, 1, 9, 2, 6)).stages[0, :, 4:14].contiguous()
    assert (offsets.view(torch.int16) < 0).sum() == 4  # the halves of the two conflicts are dense


@pytest.mark.parametrize(
    ("geometry", "options", "reason"),
    [
        (same(64, 64), {"target": AMPERE}, "Hopper GPU .* got sm_80"),
        (same(64, 64), {"target": replace(HOPPER, capability=100)}, "got sm_100"),
        (same(64, 64), {"dtype": torch.float32}, "fp16 or bf16, got fp32"),
        (replace(same(64, 64), groups=2), {}, "groups=1, got 2"),
        (same(3, 64), {}, "16 input channels, got 3"),
        (same(64, 64, stride=9), {}, r"stride of at most 8, got \(9, 9\)"),
        (same(64, 64), {"density": 1.0}, "50% of the non-zeros break"),
    ],
)
def test_refusals_name_the_value(geometry, options, reason):
    with pytest.raises(Refusal, match=reason):
        make_problem(geometry, (1, 20, 20), **options).configs(KERNEL)


def test_a_tile_from_another_layer_is_refused_if_it_cannot_fit():
    problem = make_problem(same(128, 128), (2, 14, 14), has_residual=True)
    with pytest.raises(Refusal, match="shared memory"):
        problem.pack(KERNEL, Tile(7, 14, 2, 15, 2, 6))


def test_a_dry_run_lists_a_program_that_a_worker_can_build(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    problem = make_problem(same(64, 64), (1, 4, 4))
    packed = problem.pack(KERNEL, problem.configs(KERNEL)[0])
    with building.dry_run() as programs:
        run_layer(KERNEL, packed, in_layout(problem.operands()[0], "NHWC"), None)
    cubin = pickle.loads(pickle.dumps(programs[0])).build()
    assert cubin.startswith(b"\x7fELF")
    monkeypatch.setattr(nvrtc, "compile_cubin", None)
    assert programs[0].build() == cubin


def test_a_damaged_or_unwritable_store_only_costs_time(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.remembered("things", b"key", lambda: b"first") == b"first"
    assert store.remembered("things", b"key", lambda: b"second") == b"first"
    (entry,) = (tmp_path / "sparsify" / "things").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert store.remembered("things", b"key", lambda: b"third") == b"third"
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    assert store.remembered("things", b"key", lambda: b"fourth") == b"fourth"


@needs_hopper
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(
    "geometry", [same(128, 192), same(64, 64, stride=2), Geometry(64, 256), Geometry(512, 128)]
)
def test_blocks_that_take_many_tiles_are_exact(geometry, has_residual):
    problem = make_problem(geometry, (96, 28, 28), density=0.07, has_residual=has_residual)
    for tile in problem.configs(KERNEL):
        assert_exact(problem, tile)


@needs_hopper
def test_a_chain_of_layers_is_exact_under_graph_replay_and_from_a_new_thread():
    geometry = same(128, 128)
    mask = random_mask(geometry.weight_shape, 0.002)
    clamp = Activation("hardtanh", -4.0, 4.0)
    problem = make_problem(geometry, (32, 14, 14), mask=mask, activation=clamp, has_residual=True)
    packed = problem.pack(KERNEL, problem.configs(KERNEL)[0])
    x = in_layout(problem.operands()[0], "NHWC")

    def chain(layer):
        previous, current = x, x
        for _ in range(8):
            previous, current = current, layer(current, previous)
        return current

    outputs = []
    thread = threading.Thread(target=lambda: outputs.append(run_layer(KERNEL, packed, x, x)))
    thread.start()
    thread.join()
    assert torch.equal(outputs[0].double(), problem.expected(x, x))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda x, residual: run_layer(KERNEL, packed, x, residual))
    for _ in range(3):
        x.copy_(problem.operands()[0])
        graph.replay()
        assert torch.equal(out.double(), chain(problem.expected))
