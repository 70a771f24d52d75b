"""The Triton kernels compile for real GPUs, whether or not there is one here."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsify.ir.activations import Activation
from sparsify.ir.layer import Geometry
from sparsify.kernels import building
from sparsify.kernels.building import build_all, dry_run
from sparsify.kernels.max_pool import Window, max_pool
from sparsify.kernels.triton import csr as triton_csr
from sparsify.kernels.triton import depthwise, launch, tiled
from sparsify.support.workers import keeping_the_worker, running
from tests.kernels.harness import AMPERE, HOPPER, in_layout, make_problem, triton_helpers
from tests.kernels.test_fused import IN_TRITON, draw_case

LAYERS = [
    (Geometry(3, 64, (7, 7), (2, 2), (3, 3, 3, 3)), torch.float16, "relu", False),
    (Geometry(256, 64, (3, 3), padding=(1, 1, 1, 1)), torch.bfloat16, "silu", False),
    (Geometry(64, 72), torch.float32, "gelu", True),
    (Geometry(6, 10, (2, 3), dilation=(2, 1), groups=2), torch.float32, "tanh", False),
]


@pytest.fixture(scope="module", autouse=True)
def one_worker():
    with keeping_the_worker():
        yield


@pytest.mark.parametrize("target", [AMPERE, HOPPER], ids=lambda target: f"sm_{target.capability}")
def test_programs_build(target, monkeypatch):
    monkeypatch.setattr(launch, "capability_of", lambda device: target.capability)
    with dry_run() as programs:
        for geometry, dtype, name, tf32 in LAYERS:
            for kernel in (tiled.KERNEL, triton_csr.KERNEL):
                options = {"activation": Activation(name), "allow_tf32": tf32, "target": target}
                problem = make_problem(
                    kernel, geometry, (2, 8, 8), dtype, has_residual=True, **options
                )
                x, residual = problem.operands()
                problem.run(kernel, problem.configs(kernel)[-1], x, residual)
            # The rest are built with 64-bit offsets.
            if dtype == torch.bfloat16:
                monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
        with triton_helpers():
            max_pool(in_layout(x, "NHWC"), Window((3, 3), (2, 2), (1, 1), (1, 1), False))
    names = {program.function.rpartition(":")[2] for program in programs}
    assert names == {"convolve", "finish", "copy_padded", "sweep"}
    distinct = dict.fromkeys(programs)
    assert build_all(distinct, always=True) == {}
    assert building._built.issuperset(distinct)


@pytest.mark.parametrize("target", [AMPERE, HOPPER], ids=lambda target: f"sm_{target.capability}")
def test_fused_programs_build(target, monkeypatch):
    """One variant of each."""
    monkeypatch.setattr(launch, "capability_of", lambda device: target.capability)
    kinds = {}
    for kernel in IN_TRITON:

        @settings(max_examples=12)
        @given(data=st.data(), kernel=st.just(kernel))
        def collect(data, kernel):
            case, config = draw_case(kernel, data)
            with dry_run() as programs:
                case.run(kernel, config, case.inputs())
            kinds.update({program.function: program for program in programs})

        collect()
    names = {function.rpartition(":")[2] for function in kinds}
    assert names >= {"convolve_and_pool", "stack", "sweep", "average", "classify", "excite"}
    assert build_all(kinds.values(), always=True) == {}


def key_of_the_last(programs):
    return [program.build() for program in programs][-1].hash


def test_a_program_is_found_in_the_cache_whatever_was_built_before(monkeypatch):
    monkeypatch.setattr(launch, "capability_of", lambda device: 90)
    with dry_run() as programs, triton_helpers():
        problem = make_problem(tiled.KERNEL, Geometry(64, 72), (2, 8, 8), torch.half, target=HOPPER)
        x, _ = problem.operands()
        max_pool(in_layout(x, "NHWC"), Window((3, 3), (2, 2), (1, 1), (1, 1), False))
        problem.run(tiled.KERNEL, problem.configs(tiled.KERNEL)[0], x, None)
    pool, *_, product = programs
    unaligned = product._replace(arguments=(("*fp16", False), *product.arguments[1:]))
    keys = []
    for own in ([product], [pool, product], [unaligned]):
        with running([functools.partial(key_of_the_last, own)], always=True) as replies:
            keys += [reply.result for reply in replies]
    assert all(keys) and keys[0] == keys[1] != keys[2]


def test_bands_and_wide_strips_build(monkeypatch):
    monkeypatch.setattr(launch, "capability_of", lambda device: 90)
    with dry_run() as programs:
        for kernel, size, groups in ((tiled.KERNEL, 3, 8), (depthwise.KERNEL, 7, 32)):
            geometry = Geometry(32, 32, (size, size), groups=groups)
            problem = make_problem(kernel, geometry, (64, 56, 56), torch.float16, target=HOPPER)
            problem.run(kernel, problem.configs(kernel)[0], *problem.operands((1, 8, 8)))
    assert any(program.function.endswith("convolve_band") for program in programs)
    assert build_all(programs, always=True) == {}


def test_a_program_that_cannot_build_is_reported():
    broken = launch.TritonProgram(
        "sparsify.kernels.triton.tiled.programs:missing", (), (), 4, 1, 90
    )
    assert "missing" in build_all([broken], always=True)[broken]
