"""CUDA graphs: used where they are safe, and never seen from outside."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import sparsify
from sparsify.runtime.cuda_graphs import Graph, release_workspaces
from sparsify.runtime.partition import with_replays
from sparsify.runtime.replay import MOST_GRAPHS, Pool, Replayed, lane_of
from tests.cases import block, image
from tests.helpers import assert_same, compile_checked, compiled_layers, module_of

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
    twin = with_replays(fast._root, torch.device("cpu"), Pool())
    runs = [child for child in twin.children() if isinstance(child, Replayed)]
    assert len(runs) == 3
    x = image()
    with mock.patch.object(Replayed, "_signature", return_value=None):
        assert_same(twin(x), model(x))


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
def test_memory_stays_bounded_under_new_shapes(pair):
    model, fast = pair

    def call(widths):
        for width in widths:
            x = torch.randn(2, 32, 64, width, device="cuda")
            assert_same([fast(x) for _ in range(3)], [model(x) for _ in range(3)])
        return torch.cuda.memory_allocated()

    full = call(range(100, 100 - MOST_GRAPHS - 1, -1))
    assert call(range(20, 50)) <= full


@pytest.mark.gpu
def test_a_new_shape_is_recorded_only_while_no_other_thread_works(pair, tmp_path):
    sparsify.save(pair[1], tmp_path / "model")
    loaded, tuned = sparsify.load(tmp_path / "model"), image().cuda()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(count_replays, lambda: loaded(tuned)).result() == 1
        assert (
            thread.submit(count_replays, lambda: [loaded(tuned[:1]) for _ in range(3)]).result()
            == 0
        )
    assert count_replays(lambda: loaded(tuned[:1])) == 1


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
    with torch.cuda.stream(lane_of(x.device).capture_stream):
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

    run, x = Replayed(body, torch.device("cuda", 0), Pool()), torch.ones(4, device="cuda")
    replays = count_replays(lambda: [assert_same(run(x)[0], 4 * x) for _ in range(3)])
    assert torch.randn(4, device="cuda").isfinite().all()
    return replays


def in_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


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
def test_a_spoilt_capture_is_tried_again_and_warns_if_it_stays_so():
    once = [torch.cuda.synchronize]
    assert replayed(lambda: once and once.pop()()) == 2
    with pytest.warns(sparsify.SparsifyWarning, match="could not be recorded"):
        assert replayed(torch.cuda.synchronize) == 0
