"""Random networks of all that lies between the layers of detectors, segmenters and transformers.

Each step takes the model and two earlier images, and returns one of the same shape at any size.
"""

import random

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import nn

from tests.cases import bn, conv, thin
from tests.helpers import module_of

C = 32  # wide enough that each half can lose channels
HALF = C // 2


def _parts():
    def uneven(norm):
        nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.uniform_(norm.bias, -0.5, 0.5)
        return norm

    parts = {
        **{name: conv(C, C, size) for name, size in zip("abc", (3, 1, 3), strict=True)},
        **{name: thin(nn.Linear(C, C), 0.5) for name in ("up", "down")},
        **{name: conv(C, HALF, 1) for name in ("left", "right")},
        **{name: bn(C) for name in ("norm", "other_norm")},
        "half_width": conv(HALF, HALF),
        "narrowing": conv(2 * C, C, 1),
        "widening": conv(C, 4 * C, 1),
        "unpadded": thin(nn.Conv2d(C, C, 3), 0.5),
        "halving": thin(nn.Conv2d(C, C, 3, 2, 1), 0.5),
        "doubling": thin(nn.ConvTranspose2d(C, C, 2, 2), 0.5),
        "overlapping": thin(nn.ConvTranspose2d(C, C, 3, 2, 1, 1), 0.5),
        "sized": thin(nn.ConvTranspose2d(C, C, 3, 2, 1), 0.5),
        "same": thin(Conv2dSame(C, C, 3, 2), 0.5),
        "grouped": thin(nn.Conv2d(C, C, 3, padding=1, groups=4), 0.5),
        "depthwise": nn.Conv2d(C, C, 5, padding=2, groups=C),
        "attention": nn.MultiheadAttention(C, 2, batch_first=True),
        "layer_norm": uneven(nn.LayerNorm(C)),
        "group_norm": uneven(nn.GroupNorm(2, C)),
        "instance_norm": uneven(nn.InstanceNorm2d(C, affine=True)),
        "slopes": nn.PReLU(C),
        "gamma": nn.Parameter(torch.rand(C) + 0.5),
        "head": nn.Linear(C, 3),
    }
    parts["a"].weight.data[::2] = parts["overlapping"].weight.data[:, ::2] = 0  # dead filters
    parts["b"].weight.data[4:28] = parts["c"].weight.data[:, 6:] = 0
    return parts


def rows(x):
    return x.permute(0, 2, 3, 1)


def planes(x):
    return x.permute(0, 3, 1, 2)


def shuffled(x):
    n, c, h, w = x.size()
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w)


def _dense_block(m, a, b):
    first = m.left(m.norm(a).relu())
    second = m.right(torch.cat([first, m.half_width(first)], 1))
    return m.narrowing(torch.cat([a, first, second], 1))


def _c2f(m, a, b):
    kept, passed = m.b(a).chunk(2, 1)
    inner = passed + F.silu(m.half_width(passed))
    return m.narrowing(torch.cat([kept, passed, inner, m.half_width(inner)], 1))


def _write_to_piece(m, a, b):
    pieces = a.chunk(2, 1)
    pieces[0].mul_(0.5)
    return torch.cat([pieces[1], m.half_width(pieces[0])], 1)


def _write_to_joined(m, a, b):
    first = m.left(a)
    whole = torch.cat([first, m.right(b)], 1)
    first.relu_()
    return whole + torch.cat([first, first], 1)


def _add_in_place(m, a, b):
    a += planes(m.up(rows(b)))
    return a


def _attend(m, a, b):
    queries, keys = (x.flatten(2).transpose(1, 2) for x in (a, b))
    keys = queries if a is b else keys
    tokens = queries + m.attention(queries, keys, keys, need_weights=False)[0]
    return m.layer_norm(tokens).transpose(1, 2).reshape(a.shape)


def _upsample_and_join(m, a, b):
    larger = F.interpolate(m.halving(a), scale_factor=2.0)[:, :, : b.shape[2], : b.shape[3]]
    return m.narrowing(torch.cat([larger, b], 1))


STEPS = {
    "dense block": _dense_block,
    "c2f": _c2f,
    "split": lambda m, a, b: m.b(torch.cat([*a.split([12, C - 12], 1)][::-1], 1)),
    "slices": lambda m, a, b: torch.cat([m.half_width(a[:, HALF:]), b.narrow(1, 0, HALF)], 1),
    "slice of a join": lambda m, a, b: torch.cat([m.b(a), b], 1)[:, 4 : 4 + C],
    "every other channel": lambda m, a, b: torch.cat([a, b], 1)[:, ::2],
    "normed join": lambda m, a, b: F.silu(m.norm(torch.cat([m.left(a), m.right(b)], 1))),
    "write to a piece": _write_to_piece,
    "write to what was joined": _write_to_joined,
    "shuffle": lambda m, a, b: m.c(F.channel_shuffle(m.grouped(a), 4)),
    "spelt shuffle": lambda m, a, b: shuffled(torch.cat([a[:, :HALF], m.left(b)], 1)),
    "upsample": _upsample_and_join,
    "bilinear": lambda m, a, b: F.interpolate(m.halving(a), b.shape[2:], mode="bilinear"),
    "zero pad": lambda m, a, b: m.unpadded(F.pad(a, (0, 2, 1, 1))),
    "same pad": lambda m, a, b: F.interpolate(m.same(a), b.shape[2:]),
    "output size": lambda m, a, b: m.sized(m.halving(a), b.shape),
    "flip": lambda m, a, b: m.c(m.depthwise(a.flip(1))),
    "reflecting pad": lambda m, a, b: m.unpadded(F.pad(a, (1, 1, 1, 1), "reflect")),
    "pixel shuffle": lambda m, a, b: m.halving(F.pixel_shuffle(m.widening(a), 2)),
    "pixel unshuffle": lambda m, a, b: F.pixel_unshuffle(m.doubling(a), 2)[:, C : 2 * C],
    "permute": lambda m, a, b: a + planes(m.down(F.gelu(m.up(rows(m.depthwise(b))))) * m.gamma),
    "transpose": lambda m, a, b: m.c(a.transpose(2, 3)).tanh().transpose(2, 3),
    "add in place": _add_in_place,
    "layer norm": lambda m, a, b: planes(m.layer_norm(rows(a))),
    "group norm": lambda m, a, b: F.silu(m.group_norm(a)),
    "instance norm": lambda m, a, b: m.instance_norm(m.c(a) + b),
    "pre-activation": lambda m, a, b: m.c(m.slopes(m.norm(a))) + b,
    "softmax": lambda m, a, b: b * a.softmax(1),
    "spatial softmax": lambda m, a, b: a.flatten(2).softmax(-1).reshape(b.shape) * b,
    "max-pool": lambda m, a, b: F.max_pool2d(a, 5, 1, 2),
    "average pool": lambda m, a, b: F.avg_pool2d(a, 3, 1, 1, count_include_pad=False) - b,
    "squeeze-excite": lambda m, a, b: a * m.b(F.adaptive_avg_pool2d(a, 1)).sigmoid(),
    "spatial gate": lambda m, a, b: a * b.mean(1, keepdim=True).sigmoid(),
    "transposed": lambda m, a, b: F.max_pool2d(m.norm(m.doubling(a)).relu(), 2),
    "overlapping transposed": lambda m, a, b: m.halving(m.overlapping(a).sigmoid()),
    "grouped": lambda m, a, b: (m.grouped(a) + b).relu_(),
    "branches": lambda m, a, b: (m.norm(m.c(a)) + m.other_norm(m.b(a)) + m.norm(a)).relu(),
    "attention": _attend,
    "self-attention": lambda m, a, b: _attend(m, a, a),
}
_FILLERS = [
    lambda m, a, b: m.a(a),
    lambda m, a, b: a + m.c(b),
    lambda m, a, b: a + b,
    lambda m, a, b: a.relu_(),
    lambda m, a, b: a.contiguous(),
]


def random_network(seed, length=3):
    """`length` steps and some fillers. Successive seeds deal out all of `STEPS`, round by round."""
    draw, (rounds, dealt) = random.Random(seed), divmod(seed * length, len(STEPS))
    deck = random.Random(rounds).sample(list(STEPS.values()), len(STEPS))
    chosen = deck[dealt : dealt + length] + draw.choices(_FILLERS, k=draw.randint(0, 2))
    draw.shuffle(chosen)
    steps = [
        (step, count if draw.random() < 0.8 else draw.randint(0, count), draw.randint(0, count))
        for count, step in enumerate(chosen, 1)
    ]
    # Behind a classifier, no strides show, and more may fold.
    classifies, shown = draw.random() < 0.4, draw.sample(range(len(steps)), draw.randint(0, 1))

    def forward(m, x):
        values, unread = [x, m.a(x)], {1}
        for step, a, b in steps:
            values.append(step(m, values[a], values[b]))
            unread = unread - {a} | {len(values) - 1}
        if classifies:
            return [m.head(values[index].mean((2, 3))) for index in sorted(unread)]
        return [values[index] for index in sorted({*unread, *shown})]

    torch.manual_seed(seed)
    return module_of(forward, **_parts())
