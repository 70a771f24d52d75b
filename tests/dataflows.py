"""Small functions that use every primitive and every spelling, for each consumer of a dataflow."""

import torch
import torch.nn.functional as F
from torch import fx

from sparsify.ir.primitives import Constant, Input
from sparsify.runtime import functions
from sparsify.runtime.describing import describe
from sparsify.runtime.partition import CAPTURABLE

SHAPE = (2, 16, 6, 10)
_VECTORS = torch.rand(4, 16, generator=torch.Generator().manual_seed(0)) + 0.5
A, B, C, D = _VECTORS


def _call(function, *args):
    return args[0].tracer.create_proxy("call_function", function, args, {})


def _writes(x, y):
    z = x * 2
    kept = z.size(1)
    z.add_(y)
    F.relu(z, True)
    return z.sigmoid_() * kept


def _shuffled(x, y):
    z = torch.cat([x, y.relu()], 1)
    return z.view(2, 2, 16, 6, 10).transpose(1, 2).contiguous().view(2, -1, 6, 10)


def _boxes(x, y):
    both = torch.cat([x.reshape(2, 16, -1), y[..., ::2, ::2].flatten(2)], 2)
    parts = both.split([4, 12], 1)
    ends = parts[0].chunk(2, 1)
    return torch.cat([(ends[0] + ends[1]) / 2, ends[1] - ends[0], parts[1].sigmoid()], 1)


def _summed_and_normed(x, y):
    total = (x + y).permute(0, 2, 3, 1)
    return total, F.layer_norm(total, (16,), A, B)


# Each takes two tensors of `SHAPE`. Those in EXACT give whole numbers for whole numbers.
EXACT = {
    "arithmetic": lambda x, y: 3 - torch.add(x, y, alpha=2) * -y + x.abs() ** 2 - x.pow(3),
    "bounds": lambda x, y: torch.max(x.clamp(-2, 3), y.clamp_max(1)) + torch.minimum(x, y).relu(),
    "broadcast": lambda x, y: x * y[:, :, :1, :1] + y[:1, :1] - y[0, 0, 0],
    "cat": lambda x, y: torch.cat([x, y[:, 3:8], x[:, :3] * 2], 1),
    "cat_rows": lambda x, y: torch.cat([x, y[:, :, :2]], -2).relu(),
    "stack": lambda x, y: torch.stack([x, y], 2).flatten(1, 2) + 1,
    "upsample_cat": lambda x, y: torch.cat([F.interpolate(x[..., :3, :5], scale_factor=2), y], 1),
    "nearest": lambda x, y: (
        F.interpolate(x, (11, 7)) + F.interpolate(y, (11, 7), mode="nearest-exact")
    ),
    "pad": lambda x, y: F.pad(x + 1, (1, 2, 0, 1, 2, 0), value=3),
    "pad_modes": lambda x, y: sum(
        F.pad(x, (2, 1, 1, 3), mode) for mode in ("reflect", "replicate", "circular")
    ),
    "pixel_shuffle": lambda x, y: F.pixel_shuffle(x, 2).relu(),
    "pixel_unshuffle": lambda x, y: F.pixel_unshuffle(x + y, 2),
    "channel_shuffle": lambda x, y: torch.channel_shuffle(x + y, 4),
    "shuffled": _shuffled,
    "interleave": lambda x, y: _call(functions.interleave, x, (2, 2), (1, 0, 1, 2)) * 2,
    "roll": lambda x, y: torch.roll(x + y, (2, -3), (2, 3)),
    "max_pool": lambda x, y: _call(functions.max_pool, x - 9, (3, 2), (2, 1), (1, 1), (1, 2), True),
    "sums": lambda x, y: x.sum(1, keepdim=True) * y + x.amax((2, 3))[..., None, None],
    "view_out": lambda x, y: ((z := x + y)[:, 2:5], z.permute(0, 2, 3, 1), x[1]),
    "expand": lambda x, y: x[:, :1].expand_as(y).contiguous() + y.unfold(3, 1, 1).squeeze(-1),
}
ROUNDED = {
    "activations": lambda x, y: F.silu(x) + F.gelu(y) + F.hardswish(x) * F.relu6(y) + x.tanh(),
    "curves": lambda x, y: F.mish(x) + F.elu(y) + F.selu(x) + F.celu(y, 2) + F.softplus(x, 2, 3),
    "roots": lambda x, y: (x * x + 1).rsqrt() + (y.square() + 1).log() / (x.exp() + 2).sqrt(),
    "prelu_glu": lambda x, y: F.glu(F.prelu(x, A), 1) + F.leaky_relu(y[:, :8], 0.2),
    "writes": _writes,
    "boxes": _boxes,
    "cast": lambda x, y: x.half().float() + y.float(),
    "batch_norm": lambda x, y: F.batch_norm(torch.cat([x[:, 8:], y[:, :8]], 1), A, B, C, D).relu(),
    "layer_norm": _summed_and_normed,
    "layer_norm_2d": lambda x, y: F.layer_norm(x[:, :12], (6, 10)) + y[:, 4:],
    "rms_norm": lambda x, y: F.rms_norm(x, (10,), None, 1e-5) * y,
    "group_norm": lambda x, y: F.silu(F.group_norm(x + 3, 4, A, B)),
    "instance_norm": lambda x, y: F.instance_norm(x, weight=A, bias=B) + y,
    "softmax": lambda x, y: x.view(2, 4, 4, 6, 10).transpose(1, 2).softmax(1),
    "log_softmax": lambda x, y: F.log_softmax(x * 20, -1) + y,
    "gate": lambda x, y: x * F.adaptive_avg_pool2d(y, 1).sigmoid(),
    "response_norm": lambda x, y: x * ((n := x.norm(2, (2, 3), True)) / n.mean(1, True)),
    "avg_pool": lambda x, y: F.avg_pool2d(x.relu(), 3, 2, 1, True, False),
    "avg_pool_padded": lambda x, y: F.avg_pool2d(x, 3, 2, 1, True),
    "adaptive_pool": lambda x, y: F.adaptive_avg_pool2d(x + y, (3, 2)),
    "bilinear": lambda x, y: F.interpolate(x, (13, 7), mode="bilinear") * 2,
    "corners": lambda x, y: F.interpolate(x, None, 2, "bilinear", True) + 1,
}
FLOWS = EXACT | ROUNDED


def traced(function, device="cpu", dtype=torch.float32):
    """As a run of nodes, which returns a tuple."""

    def with_tuple(x, y):
        return result if isinstance(result := function(x, y), tuple) else (result,)

    body = fx.symbolic_trace(with_tuple)
    for node in body.graph.nodes:
        node.meta[CAPTURABLE] = True
        if node.op == "get_attr":
            setattr(body, node.target, getattr(body, node.target).to(device, dtype))
    return body


def inputs_for(name, device="cpu", dtype=torch.float32, layout=torch.contiguous_format):
    draw = (lambda: torch.randint(-4, 5, SHAPE)) if name in EXACT else (lambda: torch.randn(SHAPE))
    return [draw().to(device, dtype).contiguous(memory_format=layout) for _ in range(2)]


def described(body, inputs):
    _, description = describe(body, inputs)
    if isinstance(description, Exception):
        raise description
    return description


def interpreted(description, inputs):
    def source(op):
        held = {Input: inputs, Constant: description.constants}.get(type(op))
        return torch.tensor(op.value) if held is None else held[op.position]

    flow = description.flow
    values = flow.evaluate(source, lambda step, *xs: step.op(*xs).to(step.dtype))
    results = [
        x.new_empty_strided(x.shape, result.strides).copy_(x)
        for x, result in zip(values, flow.results, strict=True)
    ]
    return description.assemble(results, inputs)
