"""On a CPU, a model plays from a tape, with the same results as node by node."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import sparsify
from sparsify.kernels.cpu import abi, library
from sparsify.kernels.cpu.tape.player import Tape
from sparsify.runtime import taping
from sparsify.runtime.layers import FusedLayer
from tests import int8_models
from tests.cases import bn, conv
from tests.helpers import assert_same, compile_checked, module_of
from tests.kernels.cpu_cases import LAYOUTS, restride

pytestmark = pytest.mark.skipif(bool(library.why_unavailable()), reason="needs the CPU engine")


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def played(fast, *inputs):
    """The result once any tapes exist, and how many layers Python still calls."""
    for _ in range(taping._CALLS_FOR_A_TAPE):
        fast(*inputs)
    with mock.patch.object(FusedLayer, "_run", autospec=True, side_effect=FusedLayer._run) as run:
        return fast(*inputs), run.call_count


def block(self, x):
    y = F.max_pool2d(self.stem(x).relu(), 3, 2, 1)
    return self.last(self.middle(self.first(y).relu()).relu()).add(y).relu()


def block_model():
    sizes = {"stem": (8, 16, 3), "first": (16, 8, 1), "middle": (8, 8, 3), "last": (8, 16, 1)}
    return module_of(block, **{name: conv(*size) for name, size in sizes.items()})


def images(batch=2, size=(9, 11)):
    return torch.randn(batch, 8, *size)


@pytest.fixture(scope="module")
def pair():
    model = block_model()
    return model, compile_checked(model, images(), kernels=["csr"])


@pytest.mark.parametrize("kernels", [["csr"], ["panel"], ["winograd", "panel"]], ids="+".join)
def test_a_resnet_is_one_tape(kernels):
    model = sparsify.prune(torchvision.models.resnet18(num_classes=10), 0.9).eval()
    fast = compile_checked(model, torch.randn(1, 3, 32, 32), kernels=kernels)
    x = torch.randn(1, 3, 32, 32)
    if kernels[0] == "winograd":
        assert "winograd" in {layer.kernel for layer in sparsify.report(fast).layers}
    result, calls = played(fast, x)
    assert calls == 0
    assert_same(result, model(x))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_size_and_strides_get_their_own_tape(pair, layout):
    model, fast = pair
    for x in (images(), images(3, (5, 4)), images(1, (1, 1))):
        x = restride(x, layout)
        result, calls = played(fast, x)
        assert calls == 0 and torch.equal(result, fast._root.run_graph(x))
        torch.testing.assert_close(result, model(x), atol=1e-4, rtol=1e-4)


def test_linear_layers_share_a_tape_at_any_rank():
    model = nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 7)).eval()
    for x in (torch.randn(5, 12), torch.randn(3, 12, 5).mT):
        result, calls = played(compile_checked(model, x, kernels=["panel"]), x)
        assert calls == 0
        assert_same(result, model(x))


def test_a_border_map_is_played_at_any_size():
    model = nn.Sequential(conv(8, 64, 3), bn(64), nn.ReLU(), conv(64, 8, 3)).eval()
    model[0].weight.data[::2] = 0
    model[1].bias.data.fill_(2)
    fast = compile_checked(model, images(), kernels=["csr", "panel"])
    assert any(layer.border is not None for _, layer in fast._root.layers())
    for x in (images(), images(3), images(2, (4, 5))):
        result, calls = played(fast, x)
        assert calls == 0
        assert_same(result, model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_8_bit_layer_reads_a_border_map_of_any_dtype(dtype):
    model = nn.Sequential(conv(8, 64, 3), nn.ReLU(), conv(64, 8, 3), nn.ReLU(), conv(8, 8, 1))
    model[0].weight.data[::2] = 0
    model[0].bias.data.fill_(2)
    fast = int8_models.quantised(model.eval().to(dtype), x := images().to(dtype), kernels=["csr"])
    assert any(layer.formats and layer.border is not None for _, layer in fast._root.layers())
    int8_models.assert_near(played(fast, x)[0], model(x))


@pytest.mark.parametrize("make", [int8_models.residual, int8_models.neck])
def test_an_8_bit_network_is_one_call_of_the_engine(make):
    model, x = make(), int8_models.images(2)
    fast = int8_models.quantised(model, x, kernels=["csr", "panel"])
    with mock.patch.object(Tape, "__call__", autospec=True, side_effect=Tape.__call__) as play:
        result = fast(x)
    ((tape, _),) = (call.args for call in play.call_args_list)
    (steps,) = tape._pieces
    # One quantises the input, two carry its NaNs, and a classifier converts around its pool.
    assert sum(abi.STEP_FUNCTIONS[step.function] == "pointwise" for step in steps) <= 5
    int8_models.assert_near(result, model(x))


def test_a_residual_may_come_from_the_caller_and_broadcast_later():
    model = module_of(
        lambda self, x, y: self.b(self.a(x).relu()) + y, a=conv(8, 8, 3), b=conv(8, 8, 1)
    )
    fast = compile_checked(model, (images(), images()), kernels=["csr"])
    for y, expected in ((images(), 0), (restride(images(), "NHWC"), 0), (images(1), 1)):
        result, calls = played(fast, x := images(), y)
        assert calls == expected
        assert_same(result, model(x, y))


def test_each_batch_size_tapes_the_layers_that_its_own_kernels_allow():
    model = block_model()
    fast = compile_checked(model, images(), batch_sizes=[1, 8], kernels=["csr"])
    dense = compile_checked(model, images(8), kernels=["dense"])
    fast.last_layer.plans.update(dense.last_layer.plans)
    fast.last_layer._routes.clear()
    loaded = copy.deepcopy(fast)
    for x, expected in ((images(1), 0), (images(8), 1)):
        result, calls = played(loaded, x)
        assert calls == expected
        assert_same(result, model(x))


def test_results_outlive_later_calls_from_any_thread(pair):
    model, fast = pair
    inputs = [images(2, (64, 64)) for _ in range(24)]
    with ThreadPoolExecutor(4) as threads:
        assert_same(list(threads.map(fast, inputs)), [model(x) for x in inputs])


def test_gradients_hooks_and_errors_go_past_the_tape(pair):
    model, fast = pair
    played(fast, x := images())
    with torch.enable_grad():
        x.requires_grad_()
        assert_same(*(torch.autograd.grad(side(x).sum(), x) for side in (fast, model)))
    seen = []
    with fast.middle_layer.register_forward_hook(lambda *_: seen.append(1)):
        fast(images())
    assert seen == [1]
    for _ in range(3):
        with pytest.raises(RuntimeError, match="channels"):
            fast(torch.randn(2, 5, 9, 11))


def test_the_first_call_gives_the_bits_of_later_ones():
    model = nn.Sequential(conv(8, 8, 3), nn.GroupNorm(2, 8), nn.Mish(), conv(8, 8, 1)).eval()
    fast, x = compile_checked(model, images(), kernels=["csr"]), images(3)
    assert torch.equal(fast(x), played(fast, x)[0])


def with_strangers(self, x):
    y = self.a(x)
    order = y.argmax(1, keepdim=True)
    z = self.b(y.gather(1, order.expand_as(y)).cumsum(2) * (order > 2))
    return z, order.flatten(1), z.shape[2], z.double().mean(1)


def test_torch_runs_what_the_engine_lacks_between_the_pieces_of_a_tape():
    model = module_of(with_strangers, a=conv(8, 8, 3), b=conv(8, 8, 1))
    result, calls = played(compile_checked(model, images(), kernels=["csr"]), x := images())
    assert calls == 0
    assert_same(result, model(x))


def test_making_a_tape_draws_no_random_numbers():
    def forward(self, x):
        y = F.rrelu(self.a(x).tanh(), 0.1, 0.3, True)
        return self.b(F.scaled_dot_product_attention(y, y, y, None, 0.5)).tanh()

    model = module_of(forward, a=conv(8, 8, 1), b=conv(8, 8, 1))
    fast, x = compile_checked(model, images(), kernels=["csr"]), images(3)
    assert_same(*((torch.manual_seed(0) and side(x), torch.rand(1)) for side in (fast, model)))


def writes_through_a_view(self, x):
    y = self.b(self.a(x).tanh())
    y[:, :2].mul_(3)
    return self.c(y.sigmoid())


def test_a_run_that_cannot_be_described_is_played_in_pieces():
    model = module_of(writes_through_a_view, **{name: conv(8, 8, 1) for name in "abc"})
    result, calls = played(compile_checked(model, images(), kernels=["csr"]), x := images())
    assert calls == 0
    assert_same(result, model(x))


def test_ever_new_shapes_do_not_pile_up(pair):
    for width in range(1, taping._MOST_TAPES + 5):
        played(pair[1], images(1, (2, width)))
    (twin,) = pair[1]._root.runners.values()
    (run,) = (child for child in twin.__self__.children() if isinstance(child, taping.Taped))
    assert len(run._runners) <= taping._MOST_TAPES
