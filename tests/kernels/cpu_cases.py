"""Random cases for the CPU engine. Also a script, to run them on another build of it."""

import functools
import random
import sys
from dataclasses import replace
from unittest import mock

import torch

from sparsify.ir.activations import Activation
from sparsify.ir.epilogues import Pool
from sparsify.ir.layer import Geometry, Target
from sparsify.ir.quantisation import EIGHT_BITS, Formats
from sparsify.ir.regions import LoneLayer
from sparsify.kernels.cpu import bands, buffers, depthwise, library, panel, winograd
from sparsify.kernels.cpu import csr as cpu_csr
from sparsify.kernels.cpu.layout import CNHW
from sparsify.kernels.cpu.tiling import Patches, Tiling
from sparsify.kernels.layouts import allocate, poisoned_allocations
from sparsify.kernels.max_pool import Window, max_pool
from tests.kernels import int8_cases, tape_cases
from tests.kernels.harness import in_layout, make_problem

LAYOUTS = ["NCHW", "NHWC", "CHWN", "sliced", "own", "dense CNHW", "spaced", "expanded"]
INT8_KERNELS = cpu_csr.KERNEL, panel.KERNEL, depthwise.KERNEL


def restride(x, name):
    """What lies between the elements is poisoned. "expanded" changes the values too."""
    if x is None:
        return None
    if name == "own":
        with poisoned_allocations():
            return CNHW.empty(x.shape, x).copy_(x)
    if name == "dense CNHW":
        return x.transpose(0, 1).contiguous().transpose(0, 1)
    if name == "spaced":
        with poisoned_allocations():
            return allocate([*x.shape[:3], 2 * x.shape[3]], x)[..., 1::2].copy_(x)
    if name == "expanded":
        return x[:, :1].clone().expand(x.shape)
    return in_layout(x, name)


def pair(rng, low, high):
    return rng.randint(low, high), rng.randint(low, high)


def with_any_bands(check):
    """Plans for more threads than the pool may have, and cuts even small images into bands."""

    @functools.wraps(check)
    def wrapped(rng, *arguments):
        with (
            mock.patch("torch.get_num_threads", return_value=rng.choice([1, 2, 2, 3, 7, 40])),
            mock.patch.object(bands, "_FEWEST_BAND_PIXELS", rng.choice([1, 1, 30, 96])),
        ):
            return check(rng, *arguments)

    return wrapped


def random_geometry(rng):
    groups = rng.choice([1, 1, 1, 3])
    sizes = (groups * rng.choice([1, 3, 4, 9, 37]) for _ in range(2))
    kind = rng.choice(["pointwise", "same", "any", "any"])
    if kind == "pointwise":
        return Geometry(*sizes, groups=groups)
    if kind == "same":
        return Geometry(*sizes, (3, 3), (rng.randint(1, 2),) * 2, (1, 1, 1, 1), groups=groups)
    padding = pair(rng, 0, 4) + pair(rng, 0, 4)
    return Geometry(*sizes, pair(rng, 1, 4), pair(rng, 1, 3), padding, pair(rng, 1, 3), groups)


def random_size(rng, geometry):
    while True:
        height = rng.randint(1, rng.choice([12, 12, 12, 45]))
        size = rng.choice([1, 1, 2, 5]), height, rng.choice([1, 2, 7, 8, 14, 19, 37, 70])
        if min(geometry.output_size(*size[1:])) > 0:
            return size


def random_3x3(rng):
    sizes = (rng.choice([1, 3, 8, 16, 32, 37, 70]) for _ in range(2))
    padding = rng.choice([(1, 1, 1, 1), pair(rng, 0, 2) + pair(rng, 0, 2), pair(rng, 0, 9) * 2])
    return Geometry(*sizes, (3, 3), padding=padding)


def random_depthwise(rng):
    channels = rng.choice([2, 3, 9, 37])
    filters, taps = channels * rng.choice([1, 1, 1, 3]), rng.choice([3, 5, 7])
    window = (taps, taps), (rng.randint(1, 2),) * 2, (taps // 2,) * 4, (1, 1)
    if rng.random() < 0.6:
        padding = pair(rng, 0, 4) + pair(rng, 0, rng.choice([4, 20]))
        window = pair(rng, 1, 7), pair(rng, 1, 3), padding, pair(rng, 1, rng.choice([1, 2]))
    return Geometry(channels, filters, *window, channels)


@with_any_bands
def check_convolution(rng, kernel):
    is_winograd = kernel is winograd.KERNEL
    geometries = {winograd.KERNEL: random_3x3, depthwise.KERNEL: random_depthwise}
    geometry = geometries.get(kernel, random_geometry)(rng)
    problem = make_problem(
        kernel,
        geometry,
        random_size(rng, geometry),
        density=rng.choice([0, 0.03, 0.3, 1]),
        integers=True,
        activation=rng.choice([Activation(), Activation("relu"), Activation("hardtanh", -2, 6)]),
        has_bias=rng.random() < 0.7,
        has_residual=rng.random() < 0.5,
        target=replace(Target.of(torch.device("cpu")), processors=rng.choice([1, 2, 16])),
    )
    tiling = Tiling(rng.randint(1, 15 * library.load().lanes()), rng.choice([1, 10, 100]))
    if kernel is cpu_csr.KERNEL and rng.random() < 0.5:
        tiling = Patches(tiling.pixels, tiling.panel_percent, rng.choice([1, 16, 40]))
    elif is_winograd:
        tiling = winograd.Squares(rng.randint(1, 60))
    elif kernel is depthwise.KERNEL:
        tiling = depthwise.Rows()
    for size in (None, random_size(rng, geometry)):
        operands = [restride(t, rng.choice(LAYOUTS)) for t in problem.operands(size)]
        out = problem.run(kernel, tiling, *operands)
        assert torch.equal(out.double(), problem.expected(*operands)), (problem.layer, tiling)


@with_any_bands
def check_int8(rng, kernel):
    geometry = (random_depthwise if kernel is depthwise.KERNEL else random_geometry)(rng)
    target = replace(Target.of(torch.device("cpu")), processors=rng.choice([1, 2, 16]))
    forms = [*int8_cases.QUANTISATIONS, torch.float32]
    formats = Formats(rng.choice(forms[:-1]), rng.choice(forms), rng.choice([*forms, None, None]))
    layer, constants, packed = tape_cases.packed_int8(
        rng, kernel, geometry, random_size(rng, geometry), formats, target
    )
    for size in (layer.input_size, random_size(rng, geometry)):
        region = LoneLayer.of(replace(layer, input_size=size))
        inputs = int8_cases.inputs_of(region, "cpu", rng.random() < 0.3)
        inputs = [restride(x, rng.choice(LAYOUTS)) for x in inputs]
        with poisoned_allocations():
            int8_cases.assert_exact(region, constants, inputs, kernel.run(packed, inputs))


def check_winograd_off_the_finite(rng):
    """NaN and Inf land where they would directly, and large numbers do not overflow early."""
    geometry, kernel = random_3x3(rng), winograd.KERNEL
    size = random_size(rng, geometry)
    problem = make_problem(kernel, geometry, size, density=0.9, integers=True, has_residual=True)
    x, residual = problem.operands()
    if rng.random() < 0.3:
        x *= 2.0**117
        residual *= 2.0**117
        problem.bias *= 2.0**117
    else:
        for spoiled in (x, x, residual):
            place = tuple(rng.randrange(n) for n in spoiled.shape)
            spoiled[place] = rng.choice([torch.nan, torch.inf, -torch.inf])
    operands = [restride(t, rng.choice(LAYOUTS)) for t in (x, residual)]
    out = problem.run(kernel, winograd.Squares(rng.randint(1, 60)), *operands)
    expected = problem.expected(*operands)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=0, equal_nan=True)


@with_any_bands
def check_max_pool(rng):
    taps = pair(rng, 1, 4)
    padding = tuple(rng.randint(0, n // 2) for n in taps)
    window = Window(taps, pair(rng, 1, 3), padding, pair(rng, 1, 2), rng.random() < 0.5)
    x = torch.randn(rng.randint(1, 3), rng.choice([1, 3, 21]), *pair(rng, 7, 45))
    x[torch.rand(x.shape) < 0.01] = torch.nan
    x[torch.rand(x.shape) < 0.2] = -torch.inf
    if dtype := rng.choice([None, None, *EIGHT_BITS]):
        x = int8_cases.draw(x.shape, dtype, "cpu")
    x = restride(x, rng.choice(LAYOUTS))
    with poisoned_allocations():
        out = max_pool(x, window)
    expected = Pool(window)(x)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def check_conversion(rng):
    x = torch.randn(rng.randint(1, 3), rng.choice([1, 3, 8, 261]), *pair(rng, 1, 9))
    x = restride(x, rng.choice(["NHWC", rng.choice(LAYOUTS)]))
    with poisoned_allocations():
        out = CNHW.convert(x)
    assert CNHW.holds(out) and torch.equal(out, x)


@with_any_bands
def check_tape(rng, is_exact=True, moves=()):
    tape_cases.check_tape(rng, lambda x: restride(x, rng.choice(LAYOUTS)), is_exact, moves)


def check_everything(cases):
    rng = random.Random(0)
    for _ in range(cases):
        check_convolution(rng, cpu_csr.KERNEL)
        check_convolution(rng, panel.KERNEL)
        check_convolution(rng, winograd.KERNEL)
        check_convolution(rng, depthwise.KERNEL)
        check_int8(rng, rng.choice([cpu_csr.KERNEL, *INT8_KERNELS]))
        check_winograd_off_the_finite(rng)
        check_max_pool(rng)
        check_conversion(rng)
        check_tape(rng)
        check_tape(rng, False)
        check_tape(rng, True, [tape_cases.upsampled_layer, tape_cases.upsampled_bytes])


if __name__ == "__main__":
    buffers._SMALLEST_POOLED = sys.maxsize  # a sanitizer watches only what malloc returns
    library._FLAGS += tuple(sys.argv[2:])
    print(library.load().lanes(), "lanes")
    torch.manual_seed(0)
    check_everything(int(sys.argv[1]))
