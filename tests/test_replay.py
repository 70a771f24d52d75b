"""CUDA graphs: used where they are safe, and never seen from outside."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import sparsify
from sparsify.runtime import cuda_graphs, replay
from sparsify.runtime.cuda_graphs import Graph, release_workspaces
from sparsify.runtime.partition import with_replays
from sparsify.runtime.replay import CALLS_TO_EVICT, Lanes, Replayed
from tests.cases import block, image
from tests.helpers import (
    assert_same,
    compile_checked,
    compiled_layers,
    in_another_thread,
    module_of,
)

pytestmark = pytest.mark.usefixtures("strict_fp32")


@pytest.fixture
def pair():
    model = nn.Sequential(block(), nn.MaxPool2d(2), block()).eval().cuda().requires_grad_(False)
    return model, compile_checked(model, image().cuda(), kernels=["tiled"])


def count_replays(function):
    with mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay) as spy:
        function()
    return spy.call_count


def test_runs_end_at_python_parts_and_at_operations_that_wait():
    def forward(self, x):
        x = self.second(self.hooked(self.first(x)))
        return self.third(x[x.sum((1, 2, 3)) > 0])

    model = module_of(forward, first=block(), hooked=nn.Tanh(), second=block(), third=block())
    model.hooked.register_forward_hook(lambda *_: None)
    fast = sparsify.compile(model, image())
    twin = with_replays(fast._root, Lanes(torch.device("cpu")))
    runs = [child for child in twin.children() if isinstance(child, Replayed)]
    assert len(runs) == 3
    x = image()
    with mock.patch.object(Replayed, "_signature", return_value=None):
        assert_same(twin(x), model(x))
    assert_same(runs[0]._boxed(given := [x]), runs[0].body(x))
    assert not given


@pytest.mark.gpu
def test_graphs_are_the_default_and_can_be_turned_off(pair):
    model, fast = pair
    x = image().cuda()
    assert count_replays(lambda: fast(x)) == 1
    plain = compile_checked(model, x, kernels=["tiled"], cuda_graphs=False)
    assert count_replays(lambda: [plain(x) for _ in range(3)]) == 0
    assert_same(plain(x), model(x))


@pytest.mark.gpu
def test_threads_and_streams_share_a_model_and_keep_their_outputs(pair):
    model, fast = pair

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode(seed % 2 == 0):
            inputs = [torch.randn(2 + seed % 2, 32, 10, 8, device="cuda") for _ in range(40)]
            outputs = [fast(x) for x in inputs]
            torch.cuda.current_stream().synchronize()
            return inputs, outputs

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(4)))
    for inputs, outputs in results:
        assert_same(outputs, [model(x) for x in inputs])


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [("MOST_GRAPHS", 4), ("_SHARE_OF_MEMORY", 0)])
def test_memory_stays_bounded_and_a_busy_shape_takes_a_stale_ones_place(pair, limit, monkeypatch):
    model, fast = pair
    monkeypatch.setattr(replay, *limit)

    def call(widths, times):
        for width in widths:
            x = torch.randn(2, 32, 64, width, device="cuda")
            assert_same([fast(x) for _ in range(times)][-1], model(x))
        return count_replays(lambda: fast(x)), torch.cuda.memory_allocated()

    _, full = call(range(100, 95, -1), 3)
    assert call(range(20, 30), 3)[0] == 0
    replays, used = call(range(30, 50), CALLS_TO_EVICT)
    assert replays == 1 and used <= full


@pytest.mark.gpu
def test_a_worker_records_new_shapes_while_other_threads_wait_draw_and_multiply(pair):
    (model, fast), square = pair, torch.ones(64, 2**14, device="cuda")

    def serve(size):
        x = torch.randn(size, 32, 9 + size, 8, device="cuda")
        assert_same([fast(x), fast(x), fast(x)][-1], model(x))
        return x

    with ThreadPoolExecutor(2) as threads:
        served = [threads.submit(serve, size) for size in range(1, 13)]
        while not all(future.done() for future in served):
            torch.cuda.synchronize()
            assert torch.randn(4, device="cuda").isfinite().all()
            assert (square @ square.T).eq(2**14).all()
        inputs = [future.result() for future in served]
        assert threads.submit(count_replays, lambda: list(map(fast, inputs))).result() == 12


@pytest.mark.gpu
def test_an_old_driver_records_only_while_no_other_thread_works(pair, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_green_context", lambda _: None)
    fast, x = pair[1], image()[:1].cuda()
    assert in_another_thread(lambda: count_replays(lambda: [fast(x) for _ in range(3)])) == 0
    assert count_replays(lambda: fast(x)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("is_one_model", [False, True])
def test_a_stream_does_not_wait_for_another_streams_replay(pair, is_one_model):
    (model, first), x = pair, image().cuda()
    second = first if is_one_model else compile_checked(model, x, kernels=["tiled"])
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):  # the first round may allocate, which waits for the device
        torch.cuda.synchronize()
        with torch.cuda.stream(slow):
            torch.cuda._sleep(1_000_000_000)
            late = first(x)
        with torch.cuda.stream(quick):
            early = [second(x) for _ in range(3)]
            replays = count_replays(lambda: second(x))
        quick.synchronize()
        has_overtaken = not slow.query()
    torch.cuda.synchronize()
    assert has_overtaken and replays == 1
    assert_same([late, early[-1]], [model(x), model(x)])


@pytest.mark.gpu
def test_it_runs_inside_the_callers_own_graph(pair):
    model, fast = pair
    x = image().cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fast(x)
    x.normal_()
    graph.replay()
    assert_same(out, model(x))


@pytest.mark.gpu
def test_a_replay_writes_to_no_workspace_that_torch_has_freed():
    """cuBLAS splits a long, narrow product, and keeps the partial sums in its workspace."""
    model = nn.Linear(2**16, 16).eval().cuda().half().requires_grad_(False)
    x = torch.randn(8, 2**16, device="cuda").half()
    fast, expected = compile_checked(model, x, kernels=["dense"]), model(x)
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does when it records
    canaries = [x.new_ones(2**19) for _ in range(96)]
    torch.cuda.synchronize()
    assert count_replays(lambda: assert_same(fast(x), expected, 1e-2)) == 1
    assert all(canary.eq(1).all() for canary in canaries)


@pytest.mark.skipif(
    not torch.version.cuda or torch.__version__ < "2.14", reason="torch may lack it"
)
def test_other_streams_keep_their_workspaces():
    with mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces") as release_all:
        release_workspaces([mock.Mock(cuda_stream=0)])
    release_all.assert_not_called()


@pytest.mark.gpu
def test_a_hook_added_to_a_compiled_layer_fires(pair):
    _, fast = pair
    seen = []
    compiled_layers(fast)[0].register_forward_hook(lambda *_: seen.append(1))
    fast(image().cuda())
    assert seen == [1]


@pytest.mark.gpu
def test_forbidding_tf32_after_compiling_is_obeyed(monkeypatch):
    model, x = block().eval().cuda(), image().cuda()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    fast = compile_checked(model, x, kernels=["tiled"])
    assert_same(fast(x), model(x).detach(), 1e-2)
    torch.backends.cudnn.allow_tf32 = False
    assert_same(fast(x), model(x).detach(), 2e-5)


def replayed(interruption):
    """A run that calls `interruption` in the middle of each capture."""

    def body(x):
        y = x + 1
        if torch.cuda.is_current_stream_capturing():
            interruption()
        return (y * 2,)

    run, x = Replayed(body, Lanes(torch.device("cuda", 0))), torch.ones(4, device="cuda")
    replays = count_replays(lambda: [assert_same(run(x)[0], 4 * x) for _ in range(3)])
    assert torch.randn(4, device="cuda").isfinite().all()
    return replays


@pytest.mark.gpu
@pytest.mark.parametrize("where", [lambda function: function(), in_another_thread])
def test_the_collector_may_free_models_and_graphs_during_a_capture(where):
    x, graph = image().cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.relu()
    old = [compile_checked(block().eval().cuda(), x, kernels=["tiled"]), graph]
    del graph
    assert replayed(lambda: where(lambda: (old.clear(), gc.collect()))) == 2 and not old


@pytest.mark.gpu
def test_the_collector_may_free_a_model_during_the_callers_own_capture():
    x, graph = image().cuda(), torch.cuda.CUDAGraph()
    old = [compile_checked(block().eval().cuda(), x, kernels=["tiled"])]
    with torch.cuda.graph(graph):
        out = x.relu()
        old.clear()
        gc.collect()
    graph.replay()
    assert torch.equal(out, x.relu())


@pytest.mark.gpu
def test_other_threads_draw_and_use_torchs_streams_during_a_capture():
    drawn = []

    def work():
        for priority in (0, -1) * 32:  # all that torch's pool has
            with torch.cuda.stream(torch.cuda.Stream(priority=priority)):
                drawn.append(torch.randn(()).item() + torch.randn((), device="cuda").item())

    assert replayed(lambda: in_another_thread(work)) == 2 and len(set(drawn)) == 64


@pytest.mark.gpu
def test_another_thread_may_wait_for_the_device_during_a_capture():
    assert replayed(lambda: in_another_thread(torch.cuda.synchronize)) == 2


def wait():
    torch.cuda.current_stream().synchronize()


@pytest.mark.gpu
def test_a_spoilt_capture_is_tried_again_and_warns_if_it_stays_so():
    once = [wait]
    assert replayed(lambda: once and once.pop()()) == 2
    with pytest.warns(sparsify.SparsifyWarning, match="could not be recorded"):
        assert replayed(wait) == 0
