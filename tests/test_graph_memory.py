"""The memory of CUDA graphs: their pool, and the caller's tensors that they use directly."""

import gc
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from sparsify.runtime.arena import arena_for
from sparsify.runtime.cuda_graphs import Pool
from sparsify.runtime.direct_replay import CALLS_TO_RECORD, LastRun, Results, writing_into
from sparsify.runtime.replay import BYTES_WORTH_A_LAUNCH, Lane, Lanes, Replayed
from tests.cases import block, image
from tests.helpers import (
    assert_same,
    compile_checked,
    in_another_thread,
)

pytestmark = pytest.mark.usefixtures("strict_fp32")


def with_every_kind_of_result(x):
    scratch = torch.empty_like(x).copy_(x + 1)
    own, whole = torch.empty_like(x).copy_(scratch * 2), x.new_empty(2, *x.shape).copy_(x)
    return own, scratch.clone(), whole[1, :, ::2], whole[0].t()


def test_results_are_made_where_the_caller_gets_them():
    x = torch.randn(4, 6)
    usual = Results(list(with_every_kind_of_result(x)))
    pieces, made = usual.new_pieces(), []
    owners = LastRun().prepare(None, with_every_kind_of_result, [x])
    writing_into(
        pieces, usual, owners, lambda x: made.append(with_every_kind_of_result(x)) or made[-1], [x]
    )()
    results = usual.held_in(pieces)
    assert_same(results, usual.tensors, 0)
    in_place = [
        ours.data_ptr() == own.data_ptr() for ours, own in zip(results, made[-1], strict=True)
    ]
    assert in_place == [True, False, True, True]


def test_a_capture_runs_first_unless_the_last_run_was_just_like_it():
    last, body, x = LastRun(), mock.Mock(side_effect=torch.empty_like), torch.ones(256)
    for signature, start, runs in [(0, 0, 1), (0, 64, 1), (0, 1, 2), (1, 1, 3), (1, 1, 3)]:
        assert last.prepare(signature, body, [x[start:][:64]]) == {0: 0}
        assert body.call_count == runs
    in_another_thread(lambda: last.prepare(1, body, [x[1:65]]))
    assert body.call_count == 4
    last.prepare(1, body, [x])
    last.forget()
    last.prepare(1, body, [x])
    assert body.call_count == 6


def test_an_arena_lets_later_tensors_use_the_inputs_memory():
    def boxed(values):
        wide = values.pop().repeat(3)
        return wide[: 2**22].clone() + weight[:1]

    weight, mebibytes = torch.ones(2**23), 2**20
    # 8 in, 24 from that, 16 from those and another 16 beside both.
    assert arena_for(boxed, [torch.ones(2**21)]) == 56 * mebibytes
    assert arena_for(lambda values: values[0] + 1, [torch.ones(8)]) == 0


@pytest.mark.gpu
def test_a_run_takes_one_segment_that_its_other_shapes_share():
    model = nn.Sequential(*(nn.Conv2d(32 * k, 32 * (k + 1), 1) for k in range(1, 5)))
    model, x = model.eval().cuda().requires_grad_(False), torch.randn(8, 32, 128, 128).cuda()
    fast = compile_checked(model, x.contiguous(memory_format=torch.channels_last), kernels="tiled")
    (run,) = (m for m in fast._root.runner_for([x]).__self__.children() if isinstance(m, Replayed))
    for batch in (8, 7, 6, 8, 7):
        own = x[:batch].contiguous(memory_format=torch.channels_last)
        assert_same([fast(own) for _ in range(3)][-1], model(own))
    assert run._lanes.serving(0).pool.reserved_bytes() < 13 * x.nbytes


@pytest.mark.gpu
def test_recording_for_the_callers_addresses_takes_no_more_memory():
    model = nn.Sequential(nn.Conv2d(32, 256, 1), nn.ReLU(), nn.Conv2d(256, 32, 3), nn.ReLU())
    x = torch.randn(8, 32, 128, 128).to("cuda", memory_format=torch.channels_last)
    fast = compile_checked(model.eval().cuda().requires_grad_(False), x, kernels="tiled")
    other = x.clone()
    torch.cuda.empty_cache()
    fast(other)
    before = torch.cuda.memory_reserved()
    for _ in range(2 * CALLS_TO_RECORD):
        fast(other)
    assert copying_replays(lambda: fast(other))[1] == 0
    assert torch.cuda.memory_reserved() < before + x.nbytes


@pytest.mark.skipif(torch.version.cuda is None, reason="needs torch's CUDA wheels")
def test_measuring_a_pool_frees_nothing_of_pythons():
    def measure():
        assert not any(pool.reserved_bytes() for _ in range(50))
        return [sys.getrefcount(value) for value in (numbers[0], False, True, None)]

    pool, numbers = Pool(torch.device("cuda", 0)), [int("1000000")] * 200
    pool._handle = 0, numbers[0]  # Python never frees a number up to 256
    gc.collect()
    before, after = measure(), measure()
    assert all(old - new < 25 for old, new in zip(before, after, strict=True))


@pytest.mark.gpu
def test_a_process_may_make_hundreds_of_pools():
    for _ in range(300):
        pool = Pool(torch.device("cuda", 0))
        for _ in range(2):
            pool.capture(lambda: torch.zeros(1, device="cuda"))
            assert pool.reserved_bytes() == 2**21


def copying_replays(function):
    with mock.patch.object(Lane, "replay", autospec=True, side_effect=Lane.replay) as spy:
        result = function()
    direct = [call.args[4] for call in spy.call_args_list]
    spy.reset_mock()  # it holds their tensors
    return result, direct.count(None) if direct else None


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loop_around_a_python_part_stops_copying_and_keeps_what_it_is_given(mode):
    model, kept = nn.Sequential(block(), nn.Tanh(), block()).eval().cuda(), {"inputs": None}
    model[1].register_forward_pre_hook(
        lambda _, args: None if kept["inputs"] is None else kept["inputs"].append(args[0])
    )
    fast = compile_checked(model, image().cuda(), kernels=["tiled"])
    with mode():
        x = image().cuda()
        for _ in range(8 * CALLS_TO_RECORD):
            fast(x)
        assert copying_replays(lambda: fast(x))[1] == 0
        kept["inputs"], inputs = [], [image().cuda() for _ in range(4)]
        ours = [fast(x.copy_(values)) for values in inputs], kept["inputs"]
        kept["inputs"] = []
        assert_same(ours, (list(map(model, inputs)), kept["inputs"]))


@pytest.mark.gpu
def test_a_direct_graph_outlives_the_memory_that_it_was_recorded_for():
    run = Replayed(with_every_kind_of_result, Lanes(torch.device("cuda", 0)), steps=4)

    def call(step):
        torch.cuda.empty_cache()
        x = torch.full((4096, 2048), float(step), device="cuda")
        results, copying = copying_replays(lambda: run(x))
        assert_same(list(results), list(with_every_kind_of_result(x)), 0)
        return copying

    assert 0 in [call(step) for step in range(8 * CALLS_TO_RECORD)]


@pytest.mark.gpu
@pytest.mark.parametrize("extra", [0, 1])
@torch.no_grad()
def test_a_run_whose_copies_would_outlast_its_launches_takes_no_graph(extra):
    calls = []

    def body(x):
        calls.append(None)
        return (x + 1,)

    run = Replayed(body, Lanes(torch.device("cuda", 0)), steps=2)
    x = torch.zeros(BYTES_WORTH_A_LAUNCH + extra, dtype=torch.uint8, device="cuda")
    for _ in range(2):
        run(x)
    before = len(calls)
    assert (run(x)[0] == 1).all()
    assert len(calls) == before + extra
