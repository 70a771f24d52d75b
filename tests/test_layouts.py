"""Views, permutes and norms between layers: no conversion inside, and nothing shows outside."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsify
from sparsify.capture.chain import capture
from sparsify.capture.copying import baked_copy
from sparsify.options import check_example, check_options
from sparsify.passes import Context, rewrite
from sparsify.runtime.operations import operation
from sparsify.support.cache import Cache
from tests.cases import conv, thin
from tests.helpers import assert_same, compile_checked, compiled_layer, layer_named, module_of
from tests.random_networks import planes, rows, shuffled

pytestmark = pytest.mark.usefixtures("strict_fp32")
C = 8


def rewritten(model, x, **options):
    """After the passes alone. Without kernels, convolutions write channels-last."""
    device = next(model.parameters()).device
    example = check_example(x, None, device)
    given = {"batch_sizes": None, "dtype": None, "kernels": None, "cuda_graphs": False}
    checked = check_options(example, **{**given, "cache": False, "progress": False, **options})
    twin = baked_copy(model)
    with torch.no_grad():
        part = capture(twin, example, model).root
        rewrite(part, Context.of(twin, device, checked, Cache(checked.cache, device)))
    assert part.is_traced and not part.calls_python
    return part


def operations(part):
    return [name for name in map(operation, part.graph.nodes) if name]


def assert_matches(part, model, inputs, tolerance=1e-3):
    for x in inputs:
        ours, theirs = copy.deepcopy(x), copy.deepcopy(x)
        with torch.no_grad():
            actual, expected = part.run_graph(ours), model(theirs)
        actual = list(actual) if isinstance(actual, tuple) else [actual]
        expected = list(expected) if isinstance(expected, tuple | list) else [expected]
        if len(actual) < len(expected):  # a graph returns each tensor once
            expected = list({id(tensor): tensor for tensor in expected}.values())
        assert_same((actual, ours), (expected, theirs), tolerance)
        assert sharing([*actual, ours]) == sharing([*expected, theirs])


def sharing(tensors):
    memories = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [memories.index(memory) for memory in memories]


def images(device, sizes=((2, 4, 6), (1, 2, 2))):
    plain = [torch.randn(n, C, h, w, device=device) for n, h, w in sizes]
    last = [x.contiguous(memory_format=torch.channels_last) for x in plain]
    return [*plain, *last, plain[0].transpose(2, 3)]


def parts():
    norm = nn.LayerNorm(C)
    nn.init.uniform_(norm.weight, 0.5, 1.5)
    return {
        **{name: conv(C, C, size) for name, size in zip("abc", (3, 1, 3), strict=True)},
        **{name: thin(nn.Linear(C, C), 0.5) for name in ("up", "down")},
        "half_width": conv(C // 2, C // 2),
        "norm": norm,
        "groups": nn.GroupNorm(2, C),
        "slopes": nn.PReLU(C),
        "gamma": nn.Parameter(torch.rand(C) + 0.5),
    }


def c2f(m, x):
    kept, passed = x.chunk(2, 1)
    return torch.cat([kept, passed + F.silu(m.half_width(passed))], 1)


def convnext(m, x):
    out = planes(m.down(F.gelu(m.up(m.norm(rows(m.c(x)))))))
    out = m.gamma.view(-1, 1, 1) * F.dropout(out, 0.1, False)
    out += x
    return out


def shortcut_first(m, x):
    return x + planes(m.down(m.norm(rows(m.c(x)))) * m.gamma)


def transformer(m, x):
    tokens = x.flatten(2).transpose(1, 2)
    tokens = tokens + m.gamma * m.down(F.gelu(m.up(m.norm(tokens))))
    return planes(m.norm(tokens[:, None]))


MIDDLES = {
    "c2f": c2f,
    "split": lambda m, x: torch.cat([*x.split([2, 6], 1)][::-1], 1),
    "slices": lambda m, x: torch.cat([m.half_width(x[:, 4:]), x.narrow(1, 0, 4).relu()], 1),
    "convnext": convnext,
    "shortcut_first": shortcut_first,
    "transformer": transformer,
    "layer_norm_2d": lambda m, x: planes(m.norm(rows(x))),
    "group_norm": lambda m, x: m.groups(x),
    "instance_norm": lambda m, x: F.instance_norm(x),
    "softmax": lambda m, x: x * x.softmax(1),
    "prelu": lambda m, x: m.slopes(x),
    "pixel_shuffle": lambda m, x: F.pixel_shuffle(F.pixel_unshuffle(x, 2), 2),
    "channel_shuffle": lambda m, x: F.channel_shuffle(x, 2),
    "spelt_shuffle": lambda m, x: shuffled(x),
    "resize": lambda m, x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
}


def between_layers(name, device):
    torch.manual_seed(0)
    return module_of(lambda m, x: m.b(MIDDLES[name](m, m.a(x))), **parts()).to(device)


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
@pytest.mark.parametrize("name", MIDDLES)
def test_only_the_result_is_converted(name, dtype, device):
    model, inputs = between_layers(name, device), images(device)
    part = rewritten(model, inputs[0], dtype=dtype)
    assert operations(part).count("restore") == 1 and "contiguous" not in operations(part)
    assert_matches(part, model, inputs, 5e-2 if dtype else 1e-3)


@pytest.mark.parametrize("name", ["convnext", "shortcut_first", "transformer"])
def test_scales_and_residuals_move_into_the_linear(name, device):
    model, (x, *others) = between_layers(name, device), images(device)
    fast = compile_checked(model, x, kernels="csr")
    down = layer_named(fast, "down")
    assert down.fused_operations == ("affine", "residual")
    assert not {"add", "mul"} & set(operations(fast._root))
    assert torch.equal(
        compiled_layer(fast, "down").weight.flatten(1).cpu() == 0, model.down.weight.cpu() == 0
    )
    with torch.no_grad():
        assert_same([fast(x) for x in others], [model(x) for x in others], 1e-3)
    assert all(layer.rms_error < 1e-4 for layer in sparsify.verify(model, fast, x).layers)
    model.gamma.data[0] *= 2
    with pytest.raises(sparsify.SparsifyError, match="'down' is the first layer that differs"):
        sparsify.verify(model, fast, x)


@pytest.mark.parametrize(
    "compute",
    [lambda y: 2**y, lambda y: y.sum(0, keepdim=True) + y, lambda y: y.mean((0, 2), True) * y],
    ids=["power of a number", "sum over the batch", "mean over rows"],
)
def test_strides_that_the_whole_operand_does_not_decide(compute, device):
    model = module_of(lambda m, x: compute(m.a(x)), a=nn.Conv2d(C, C, 1)).to(device)
    x = torch.randn(2, C, 5, 6, device=device)
    assert_matches(rewritten(model, x), model, [x, x.contiguous(memory_format=torch.channels_last)])
