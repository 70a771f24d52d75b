"""Random small programs of layers, branches, views and in-place writes, against eager."""

import collections
import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sparsify.calibration.bench import Bench
from tests.cases import bn, conv
from tests.fusing import as_on_a_gpu, compile_fused, groups
from tests.helpers import assert_same, compile_checked, python_parts
from tests.kernels.harness import GPU_OR_INTERPRETER
from tests.random_networks import STEPS, C, random_network
from tests.test_layouts import assert_matches, rewritten

WIDTH = 16


def augmented_add(a, b):
    a += b
    return a


def write_through_view(a, b):
    a[:, :2].mul_(0.5)
    return a


def assign_items(a, b):
    a[:, 3] = b[:, 1] * 2
    return b


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: torch.add(a, b, alpha=0.5),
    lambda a, b: a + b.mean((2, 3), keepdim=True),
    lambda a, b: F.relu(a),
    lambda a, b: F.relu(a, inplace=True),
    lambda a, b: F.hardtanh_(a, -1.0, 2.0),
    lambda a, b: F.silu(a) * 0.5 + 0.25,
    lambda a, b: F.dropout(a, training=False),
    lambda a, b: a.contiguous(),
    lambda a, b: a.flatten(2).reshape(a.shape),
    lambda a, b: torch.cat([a[:, :4], b[:, 4:]], 1),
    lambda a, b: torch.cat([a, b], 1)[:, 4:20],
    lambda a, b: F.max_pool2d(a, 3, 1, 1),
    augmented_add,
    write_through_view,
    assign_items,
]


class Program(nn.Module):
    def __init__(self, seed, operations=OPERATIONS):
        super().__init__()
        self.operations = operations
        draw = random.Random(seed)
        self.layers = nn.ModuleList(conv(WIDTH, WIDTH, k) for k in (1, 3, 3))
        self.norms = nn.ModuleList(bn(WIDTH) for _ in range(2))
        self.layers[seed % 3].weight.data[::2] = 0
        self.hooked = nn.Identity()
        self.hooked.register_forward_hook(lambda module, args, out: out.mul_(0.9))
        self.steps = [("layers", 1, 0, 0)]
        for count in range(2, draw.randint(6, 14)):
            kind = draw.choices(["layers", "norms", "operation", "hooked"], [10, 4, 16, 1])[0]
            choice = draw.randrange(len(operations))
            if kind == "operation" and draw.random() < 0.35:
                choice = draw.choice([0, OPERATIONS.index(augmented_add)])
            operands = [
                count - 1 if draw.random() < 0.7 else draw.randrange(count),
                draw.randrange(count),
            ]
            draw.shuffle(operands if kind == "operation" else [])
            self.steps.append((kind, choice, *operands))
        self.results = [-1, *draw.sample(range(len(self.steps)), draw.randint(0, 2))]

    def forward(self, x):
        values = [x]
        for kind, choice, a, b in self.steps:
            if kind == "operation":
                values.append(self.operations[choice](values[a], values[b]))
            elif kind == "hooked":
                values.append(self.hooked(values[a]))
            else:
                modules = getattr(self, kind)
                values.append(modules[choice % len(modules)](values[a]))
        return [values[index] for index in self.results]


@torch.no_grad()
@pytest.mark.usefixtures("strict_fp32")
@pytest.mark.parametrize("seeds", [range(start, start + 15) for start in range(0, 60, 15)], ids=str)
def test_random_programs_match_eager(seeds, device):
    for seed in seeds:
        torch.manual_seed(seed)
        model = Program(seed).eval().to(device)
        example = torch.randn(2, WIDTH, 5, 6, device=device)
        fast = compile_checked(model, example, kernels=["csr", "dense"][: 1 + seed % 2])
        assert "" not in python_parts(fast), seed
        assert_later_calls_match(fast, model, example, seed)


def assert_later_calls_match(fast, model, example, seed, tolerance=1e-3):
    later = [torch.randn(3, example.shape[1], 4, 7).to(example), torch.randn_like(example)]
    later.append(example.contiguous(memory_format=torch.channels_last))
    # A shape's second call is the one that plays a tape or a CUDA graph.
    later += [x.clone() for x in later] if not fast._root.programs else []
    ours, theirs = copy.deepcopy(later), copy.deepcopy(later)
    try:
        results = [fast(x) for x in ours], [model(x) for x in theirs]
        assert_same((results[0], ours), (results[1], theirs), tolerance)
    except AssertionError as error:
        raise AssertionError(f"seed {seed}:{fast.code}") from error


FUSIBLE = [
    lambda a, b: 0.5 * a - b * 0.25,
    lambda a, b: a.clamp(-1, 0.5).neg_(),
    lambda a, b: a.tanh().mul_(2).add_(b),
    lambda a, b: F.interpolate(F.max_pool2d(a.relu(), 2), a.shape[2:]),
    lambda a, b: F.interpolate(F.avg_pool2d(a, 2), b.shape[2:]),
    lambda a, b: torch.cat([a, b.relu()], 1).relu_()[:, 8:24],
    lambda a, b: torch.cat([b, a], 1)[:, 8:24] + F.max_pool2d(b, 3, 1, 1),
    lambda a, b: a * F.adaptive_avg_pool2d(b, 1),
]


def check_fused_program(seed):
    """Without calibration's own check, which would turn a wrong description down unseen."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    model = Program(seed, OPERATIONS + 2 * FUSIBLE).eval().to(GPU_OR_INTERPRETER)
    example = torch.randn(2, WIDTH, 5, 6, device=GPU_OR_INTERPRETER)
    savings = collections.defaultdict(lambda: draw.uniform(-0.2, 1))
    with mock.patch.object(Bench, "checked"):
        fast = compile_fused(model, example, lambda v: savings[v] if v.best else 0.0)
    assert_later_calls_match(fast, model, example, seed)
    return len(groups(fast))


@torch.no_grad()
@pytest.mark.usefixtures("strict_fp32")
@pytest.mark.parametrize("seeds", [range(start, start + 6) for start in (0, 6)], ids=str)
def test_random_programs_match_eager_whatever_fuses(seeds):
    with as_on_a_gpu():
        assert sum(map(check_fused_program, seeds)) > 0


ROUND = len(STEPS) // 3  # of so many networks, which hold each step once


def check_rewritten_network(seed, device):
    model = random_network(seed).to(device)
    plain = [torch.randn(n, C, h, w, device=device) for n, h, w in ((2, 4, 6), (1, 3, 2))]
    last = [x.contiguous(memory_format=torch.channels_last) for x in plain]
    inputs = [*plain, *last, plain[0].transpose(2, 3)]
    part = rewritten(model, inputs[seed % len(inputs)].clone())
    try:
        assert_matches(part, model, inputs)
    except AssertionError as error:
        raise AssertionError(f"seed {seed}:{part.code}") from error


@torch.no_grad()
def check_compiled_network(seed, device):
    model, example = random_network(seed).to(device), torch.randn(2, C, 4, 6, device=device)
    fast = compile_checked(model, example, kernels="csr")
    assert not python_parts(fast), seed
    assert_later_calls_match(fast, model, example, seed)


@torch.no_grad()
def check_fused_network(seed):
    model = random_network(seed).to(GPU_OR_INTERPRETER)
    example, draw = torch.randn(1, C, 2, 4, device=GPU_OR_INTERPRETER), random.Random(seed)
    savings = collections.defaultdict(lambda: draw.uniform(-0.2, 1))
    with as_on_a_gpu(), mock.patch.object(Bench, "checked"):
        fast = compile_fused(model, example, lambda v: savings[v] if v.best else 0.0)
        assert_later_calls_match(fast, model, example, seed)


@pytest.mark.usefixtures("strict_fp32")
def test_the_passes_keep_any_network_s_strides_sharing_and_effects(device):
    for seed in range(2 * ROUND):
        check_rewritten_network(seed, device)


@pytest.mark.usefixtures("strict_fp32")
def test_any_network_matches_eager_with_sparse_kernels(device):
    for seed in range(2 * ROUND, 3 * ROUND):
        check_compiled_network(seed, device)


@pytest.mark.usefixtures("strict_fp32")
def test_any_network_matches_eager_whatever_fuses():
    for seed in range(3 * ROUND, 4 * ROUND):
        check_fused_network(seed)
