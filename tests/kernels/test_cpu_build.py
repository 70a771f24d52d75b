"""Building the CPU engine: its cache, its stand-in, other processors and AddressSanitizer."""

import functools
import importlib.util
import os
import platform
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparsify
from sparsify.errors import Refusal
from sparsify.ir.layer import Geometry
from sparsify.kernels.cpu import csr as cpu_csr
from sparsify.kernels.cpu import host, library, panel
from tests.cases import block, image
from tests.kernels import cpu_cases
from tests.kernels.harness import make_problem

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture
def quick_build(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return [*library.build_command([shutil.which("gcc")], host.BASELINE), "-O0"]


@pytest.fixture
def forgotten_engine(monkeypatch):
    monkeypatch.setattr(library, "_outcome", functools.cache(library._outcome.__wrapped__))


@needs_gcc
def test_the_cache_is_reused_and_a_damaged_entry_is_rebuilt(quick_build, tmp_path, monkeypatch):
    library.open_library(quick_build)
    (entry,) = tmp_path.glob("cache/sparsify/cpu/*")
    intact = entry.read_bytes()
    entry.unlink()  # this process has it mapped
    entry.write_bytes(intact[:5000])
    library.open_library(quick_build)
    monkeypatch.setattr(library, "build", lambda *_: pytest.fail("built again"))
    assert library.open_library(quick_build).lanes() == 4


@needs_gcc
def test_an_unwritable_cache_is_done_without(quick_build, tmp_path):
    (tmp_path / "cache").write_text("a file, so no folder can be made here")
    assert library.open_library(quick_build).lanes() == 4


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "was not found"), ("false", "could not build")]
)
def test_torch_stands_in_and_says_why(compiler, reason, forgotten_engine, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    geometry = Geometry(6, 8, (3, 2), (2, 1), (1, 0, 2, 1), groups=2)
    problem = make_problem(cpu_csr.KERNEL, geometry, (2, 6, 5), integers=True, has_residual=True)
    (config,) = problem.configs(cpu_csr.KERNEL)
    assert "torch.sparse" in str(config) and reason in str(config)
    operands = problem.operands()
    out = problem.run(cpu_csr.KERNEL, config, *operands)
    assert torch.equal(out.double(), problem.expected(*operands))
    with pytest.raises(Refusal, match=reason):
        problem.configs(panel.KERNEL)
    rng = random.Random(0)
    for _ in range(10):
        cpu_cases.check_max_pool(rng)
        cpu_cases.check_conversion(rng)


def test_a_wheel_builds_only_where_the_system_has_no_compiler(tmp_path, monkeypatch):
    zig, cc = tmp_path / "ziglang" / "zig", tmp_path / "cc"
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(library.BuildError, match="pip install ziglang"):
        library.find_compiler()
    zig.parent.mkdir()
    importlib.invalidate_caches()
    for program in (zig, cc):
        program.touch(0o755)
        assert library.find_compiler()[0] == str(program)


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs ziglang")
def test_the_wheels_build_is_exact():
    run_cases(30, CC="", PATH="")


@pytest.mark.parametrize(
    ("compiler", "instructions"),
    [
        ("gcc", host.with_dot_products(host.AVX512)),
        ("clang", host.AVX2),
        ("aarch64-linux-gnu-gcc", host.with_dot_products(host.BASELINE)),
    ],
    ids=["AVX-512", "clang", "NEON"],
)
def test_the_source_builds_without_warnings(compiler, instructions, tmp_path):
    if not shutil.which(compiler) or platform.machine() != "x86_64":
        pytest.skip(f"needs {compiler} on x86-64")
    command = library.build_command([compiler, "-Wall", "-Werror"], instructions)
    library.build(command, tmp_path / "engine.so")


def run_cases(cases, *flags, **environment):
    result = subprocess.run(
        [sys.executable, "-m", cpu_cases.__name__, str(cases), *flags],
        env={**os.environ, **environment},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@needs_gcc
def test_the_narrowest_vectors_are_exact():
    assert "4 lanes" in run_cases(60, ATEN_CPU_CAPABILITY="default")


@pytest.mark.skipif(host.instruction_set() != host.AVX512, reason="needs AVX-512, to step down")
def test_vectors_of_256_bits_are_exact():
    assert "8 lanes" in run_cases(30, ATEN_CPU_CAPABILITY="avx2")


def test_a_compiler_that_does_not_know_the_dot_products_builds_without(
    forgotten_engine, monkeypatch
):
    best = host.instruction_sets()[0]
    unknown = host.InstructionSet("new", best.lanes, ("-mno-such-feature",))
    monkeypatch.setattr(host, "instruction_sets", lambda: [unknown, best])
    assert library.why_unavailable() is None


@needs_gcc
def test_clean_under_address_sanitizer():
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip("needs AddressSanitizer")
    # CUDA's driver cannot start under the sanitizer, which needs libstdc++ to see torch's throw.
    cxx = subprocess.check_output(["gcc", "-print-file-name=libstdc++.so.6"], text=True).strip()
    environment = {"LD_PRELOAD": f"{runtime} {cxx}", "CUDA_VISIBLE_DEVICES": ""}
    options = "detect_leaks=0:protect_shadow_gap=0"
    flags = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Og"
    run_cases(80, *flags, CC="gcc", ASAN_OPTIONS=options, **environment)


@needs_gcc
def test_a_cached_engine_needs_no_compiler(forgotten_engine, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    library.open_library(library.build_command(library.find_compiler(), host.instruction_set()))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(library, "_zig_from_wheel", lambda: None)
    assert library.why_unavailable() is None


def test_compiling_and_loading_without_the_engine_say_why(monkeypatch, tmp_path):
    model, x = block().eval(), image()
    sparsify.save(sparsify.compile(model, x, kernels=["csr"]), tmp_path / "model")
    monkeypatch.setattr(library, "_outcome", lambda: "no C compiler was found")
    with pytest.warns(sparsify.SparsifyWarning, match="far slower, because no C compiler"):
        sparsify.compile(model, x)
    with pytest.warns(sparsify.SparsifyWarning, match="give way.*no C compiler"):
        sparsify.load(tmp_path / "model")
