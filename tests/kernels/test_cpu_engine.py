"""The CPU engine's results, layout and buffers."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from sparsify.ir.activations import ACTIVATIONS, Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels.cpu import csr as cpu_csr
from sparsify.kernels.cpu import depthwise, library, panel, winograd
from sparsify.kernels.cpu.buffers import Pool
from sparsify.kernels.cpu.layout import CNHW
from sparsify.kernels.cpu.tiling import Tiling
from sparsify.kernels.layouts import NCHW, NHWC
from sparsify.kernels.max_pool import Window, max_pool
from tests.kernels import cpu_cases
from tests.kernels.harness import make_problem

SAME_3X3 = Geometry(16, 16, (3, 3), padding=(1, 1, 1, 1))
POOL_3X3 = Window((3, 3), (2, 2), (1, 1), (1, 1), ceil_mode=False)
FLOATS = 1 << 16


@pytest.fixture(autouse=True)
def engine():
    try:
        library.find_compiler()
    except library.BuildError as error:
        pytest.skip(str(error))
    library.load()


@pytest.fixture(params=[cpu_csr.KERNEL, panel.KERNEL], ids=lambda kernel: kernel.name)
def kernel(request):
    return request.param


@pytest.fixture(params=[cpu_csr.KERNEL, panel.KERNEL, winograd.KERNEL], ids=lambda k: k.name)
def kernel_3x3(request):
    return request.param


def packed(kernel, problem):
    return problem.pack(kernel, problem.configs(kernel)[0])


def test_any_geometry_blocking_and_strides_are_exact(kernel_3x3):
    rng = random.Random(1)
    for _ in range(200):
        cpu_cases.check_convolution(rng, kernel_3x3)


def test_any_depthwise_window_and_strides_are_exact():
    rng = random.Random(1)
    for _ in range(200):
        cpu_cases.check_convolution(rng, depthwise.KERNEL)


def test_no_panel_outgrows_the_offsets_that_address_it():
    problem = make_problem(
        cpu_csr.KERNEL, Geometry(4000, 4), (1, 8, 8), density=0.05, integers=True
    )
    operands = problem.operands()
    out = problem.run(cpu_csr.KERNEL, Tiling(64, 10_000), *operands)
    assert torch.equal(out.double(), problem.expected(*operands))


def test_max_pool_and_conversion_match_torch():
    rng = random.Random(1)
    for _ in range(200):
        cpu_cases.check_max_pool(rng)
        cpu_cases.check_conversion(rng)


@pytest.mark.parametrize("layout", [CNHW, NCHW, NHWC], ids=lambda layout: layout.name)
def test_max_pool_keeps_the_layout(layout):
    assert layout.holds(max_pool(layout.convert(torch.randn(2, 5, 9, 9)), POOL_3X3))


def test_max_pool_leaves_errors_to_torch():
    with pytest.raises(RuntimeError, match="pad"):
        max_pool(torch.randn(1, 2, 9, 9), Window((2, 2), (1, 1), (2, 2), (1, 1), False))


def test_tensors_large_enough_to_stream_and_prefetch_are_exact(kernel):
    problem = make_problem(
        kernel, Geometry(150, 170), (3, 59, 61), integers=True, has_residual=True
    )
    operands = [CNHW.convert(t) for t in problem.operands()]
    for config in problem.configs(kernel):
        out = problem.run(kernel, config, *operands)
        assert torch.equal(out.double(), problem.expected(*operands))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("layout", ["own", "NCHW", "NHWC"])
def test_nan_reaches_only_the_windows_that_hold_it(kernel, stride, layout):
    geometry = Geometry(5, 4, (3, 3), (stride, stride), (1, 1, 1, 1))
    mask = torch.ones(geometry.weight_shape, dtype=torch.bool)
    mask[:, 0] = False
    problem = make_problem(kernel, geometry, (3, 7, 7), mask=mask, activation=Activation("relu"))
    for row, column in [(0, 0), (3, 0), (3, 6), (6, 6)]:
        x, _ = problem.operands()
        x[1, 2, row, column] = torch.nan
        out = packed(kernel, problem)(cpu_cases.restride(x, layout), None)
        assert torch.equal(out.isnan(), problem.expected(x, None).isnan())


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_accurate_over_the_whole_range(name):
    activation = Activation(name, -0.25, 1.5)
    problem = make_problem(cpu_csr.KERNEL, Geometry(1, 2), (1, 1, 64), activation=activation)
    problem.weight, problem.bias = torch.tensor([1.0, 0.0]).view(2, 1, 1, 1), None
    sizes = torch.cat([torch.logspace(-30, 30, 500), torch.linspace(0, 100, 5000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    out = packed(cpu_csr.KERNEL, problem)(x.view(1, 1, 1, -1), None)[0, 0, 0]
    absolute = 1e-30 if name in ("tanh", "sigmoid", "silu") else 3e-7
    expected = activation(x.double())
    if name == "gelu":  # torch's own answer for +inf depends on the code path
        expected[-3] = torch.inf
    torch.testing.assert_close(out.double(), expected, rtol=2e-6, atol=absolute, equal_nan=True)


def test_torch_operations_may_come_between_layers(kernel_3x3):
    problem = make_problem(kernel_3x3, SAME_3X3, (2, 30, 30), integers=True)
    x, _ = problem.operands()

    def network(layer):
        y = layer(x).add_(1)
        y[:, 3] = 2
        y = layer(torch.cat([y[:, 8:], -y[:, :8]], 1))
        return layer(F.relu(y)[:, :, 1:, :-1])

    convolution = packed(kernel_3x3, problem)
    expected = network(lambda x: problem.expected(x, None))
    assert torch.equal(network(lambda x: convolution(x, None)).double(), expected)


def test_operands_that_do_not_fit_raise(kernel_3x3):
    problem = make_problem(kernel_3x3, Geometry(8, 4, (3, 3)), (1, 5, 5), has_residual=True)
    convolution, (x, residual) = packed(kernel_3x3, problem), problem.operands()
    for operands in [
        (x[:, :3], residual),
        (x[:, :, :2], residual),
        (x.to("meta"), residual),
        (x, residual[:, :3]),
        (x, residual.to("meta")),
    ]:
        with pytest.raises(RuntimeError):
            convolution(*operands)


def test_copies_outlive_the_original(kernel_3x3):
    problem = make_problem(kernel_3x3, SAME_3X3, (1, 5, 5), integers=True)
    original, (x, _) = packed(kernel_3x3, problem), problem.operands()
    copies = [copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    original.filters.values.fill(0)
    del original
    for convolution in copies:
        assert torch.equal(convolution(x, None).double(), problem.expected(x, None))


def test_threads_share_a_layer_and_keep_their_outputs(kernel_3x3):
    problem = make_problem(kernel_3x3, SAME_3X3, (1, 40, 40), integers=True)
    convolution = packed(kernel_3x3, problem)
    inputs = [problem.operands((1, 40, 40 + i % 3))[0] for i in range(48)]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda x: convolution(convolution(x, None), None), inputs))
    for x, out in zip(inputs, outputs, strict=True):
        assert torch.equal(out.double(), problem.expected(problem.expected(x, None), None))


@pytest.mark.parametrize(
    "keep", [lambda t: t[5:], torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage]
)
def test_a_buffer_is_reused_only_when_nothing_can_reach_it(keep):
    pool = Pool()
    tensor = pool.take(FLOATS)
    address, alias = tensor.data_ptr(), keep(tensor)
    del tensor
    other = pool.take(FLOATS)
    assert other.data_ptr() != address
    del alias
    assert pool.take(FLOATS).data_ptr() == address


def test_idle_buffers_do_not_pile_up():
    pool = Pool()
    for step in range(50):
        pool.take(FLOATS + 1000 * step)
    assert pool.idle_bytes == 4 * (FLOATS + 49_000)
    pool.release()
    assert pool.idle_bytes == 0


def test_any_idle_buffer_is_lent_briefly():
    pool = Pool()
    address = pool.take(10 * FLOATS).data_ptr()
    assert pool.take(FLOATS, briefly=True).data_ptr() == address


def test_a_buffer_is_not_lent_to_a_tensor_a_quarter_its_size():
    """Or a bottleneck's narrow layers take the wide buffers, and the pool grows another."""
    pool = Pool()
    pool.take(4 * FLOATS)
    narrow = pool.take(FLOATS)
    assert pool.idle_bytes == 4 * narrow.nbytes


def test_the_pool_keeps_only_what_a_living_model_was_tuned_for():
    pool, owner, floats = Pool(), torch.nn.Module(), 2**26
    pool.take(floats)
    assert pool.idle_bytes == 0
    pool.reserve(owner, 4 * floats)
    pool.take(floats)
    assert pool.idle_bytes == 4 * floats
    del owner
    assert pool.idle_bytes == 0
