"""Small models for the 8-bit tests, and what those tests share."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sparsify.calibration import measuring
from sparsify.runtime.operations import operation
from sparsify.support.structure import flatten
from tests.cases import Net, block, bn, conv, thin
from tests.helpers import compile_checked, compiled_layers
from tests.kernels.harness import HAS_HOPPER

WIDTH = 16


class Residual(Net):
    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        x = F.relu(self.b(self.a(x)) + x)
        x = F.relu(self.c(x) + self.shortcut(x))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def residual():
    return Residual(
        stem=block(3, WIDTH, keep=1),
        a=block(WIDTH, WIDTH),
        b=nn.Sequential(conv(WIDTH, WIDTH, 1), bn(WIDTH)),
        c=conv(WIDTH, 32, stride=2),
        shortcut=conv(WIDTH, 32, 1, stride=2),
        fc=thin(nn.Linear(32, 10), 0.5),
    ).eval()


class Neck(Net):
    """A detector's: a split, a sum after an activation, resizing and joins."""

    def forward(self, x):
        wide = F.silu(self.stem(x))
        first, second = F.silu(self.down(wide)).chunk(2, 1)
        third = second + F.silu(self.inner(second))
        joined = F.silu(self.mix(torch.cat([first, second, third], 1)))
        return self.head(torch.cat([F.interpolate(joined, scale_factor=2), wide], 1))


def neck():
    return Neck(
        stem=conv(3, WIDTH, keep=1),
        down=conv(WIDTH, 32, stride=2),
        inner=conv(WIDTH, WIDTH),
        mix=conv(48, WIDTH, 1),
        head=conv(32, 8),
    ).eval()


def images(count, device="cpu", channels=3, size=12):
    return torch.randn(count, channels, size, size, device=device)


def quantised(model, x, **options):
    """With every layer in 8 bits that may be, however slow."""
    if "data" not in options:
        options["data"] = torch.randn(48, *x.shape[1:]).to(x)
    # A GPU's own kernels take seconds to build, so tests ask for them.
    options.setdefault("kernels", "dense" if x.is_cuda else ["csr", "depthwise"])
    return compile_checked(model, x, dtype=torch.int8, **options)


def with_fast_kernels(model, x):
    """On a GPU, one config for each region: the kernels have their own tests."""
    if not x.is_cuda:
        return quantised(model, x)
    offers = measuring.choices_for
    kernels = ["patch"] if HAS_HOPPER and isinstance(model, Residual) else ["tiled"]
    with mock.patch.object(measuring, "choices_for", lambda *args: offers(*args)[:1]):
        return quantised(model, x, kernels=kernels)


def spare_the_gpu(device, is_spared=True):
    if is_spared and device.type == "cuda":
        pytest.skip("each compile takes seconds there, and other cases cover it")


def precisions(fast):
    return {layer.name: layer.dtype for layer in compiled_layers(fast)}


def conversions(fast):
    names = (operation(node) for part in fast._root.parts for node in part.graph.nodes)
    return [name for name in names if name in ("quantise", "dequantise")]


def assert_near(actual, expected, tolerance=0.05):
    """Structure, dtypes and strides exactly, and values by their relative RMS error."""
    (structure, ours), (wanted, theirs) = (flatten(v, strict=False) for v in (actual, expected))
    assert structure == wanted
    for x, y in zip(ours, theirs, strict=True):
        long = [axis for axis, size in enumerate(y.shape) if size > 1]
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert [x.stride(axis) for axis in long] == [y.stride(axis) for axis in long]
        assert (x.float() - y.float()).norm() <= tolerance * y.float().norm()
