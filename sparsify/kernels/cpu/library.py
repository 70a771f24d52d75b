"""Builds the C source on first use, and caches the result."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import torch

from sparsify.errors import one_line
from sparsify.kernels.cpu import abi, host
from sparsify.support import private
from sparsify.support.files import default_cache, write_atomically

SOURCE = Path(__file__).with_name("source")
_ARITHMETIC = ("-ffp-contract=fast", "-fno-math-errno")
_FLAGS = ("-O2", "-std=gnu11", *_ARITHMETIC, "-fPIC", "-fvisibility=hidden")
# Or it would use all of this processor's instructions, and caches may be shared.
_ZIG_ARGUMENTS = ("cc", "-mcpu=baseline", "-g0")
_BUILD_SECONDS = 300
_building = threading.Lock()


class BuildError(Exception):
    """The engine cannot run here. The message says why."""


def load() -> ctypes.CDLL:
    """The engine, or raises `BuildError`. A process tries only once."""
    outcome = _outcome()
    if isinstance(outcome, str):
        raise BuildError(outcome)
    return outcome


def why_unavailable() -> str | None:
    outcome = _outcome()
    return outcome if isinstance(outcome, str) else None


@functools.cache
def _outcome() -> ctypes.CDLL | str:
    if os.name != "posix":
        return "the engine is written for Linux and macOS"
    try:
        with _building:
            *better, plain = host.instruction_sets()
            for instructions in better:
                with contextlib.suppress(BuildError):
                    return _open(instructions)
            return _open(plain)
    except BuildError as error:
        return str(error)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return f"the engine could not be built ({one_line(error)})"


def _open(instructions: host.InstructionSet) -> ctypes.CDLL:
    try:
        return open_library(build_command(find_compiler(), instructions))
    except (BuildError, OSError):
        # As in an image that was built with a compiler, and is deployed without.
        if (library := _cached(_source_key(build_command(["cc"], instructions)))) is None:
            raise
        return library


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for name, *arguments in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            return [path, *arguments]
    if not chosen and (zig := _zig_from_wheel()):
        return [zig, *_ZIG_ARGUMENTS]
    missing = f"CC names {chosen[0]}, which was not found" if chosen else "no C compiler was found"
    raise BuildError(f"{missing}; install gcc or clang, or pip install ziglang")


def _zig_from_wheel() -> str | None:
    """Clang, for those who cannot install a compiler."""
    package = importlib.util.find_spec("ziglang")
    folders = (package and package.submodule_search_locations) or ()
    return shutil.which("zig", path=os.pathsep.join(folders))


def build_command(compiler: Sequence[str], instructions: host.InstructionSet) -> list[str]:
    return [*compiler, *_FLAGS, *instructions.flags, f"-DLANES={instructions.lanes}"]


def build(command: Sequence[str], output: Path) -> None:
    """Compiles the translation units side by side, into the folder of `output`, and links them."""
    objects = {unit: output.with_name(f"{unit.stem}.o") for unit in sorted(SOURCE.glob("unit_*.c"))}
    _run_together([*command, "-c", unit, "-o", made] for unit, made in objects.items())
    _run_together([[*command, "-shared", *objects.values(), "-o", output]])


def _run_together(commands: Iterable[Sequence[str | Path]]) -> None:
    pipes: dict[str, Any] = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": PIPE}
    with contextlib.ExitStack() as stack:
        started = {}
        for command in commands:
            process = stack.enter_context(subprocess.Popen(command, errors="replace", **pipes))
            stack.callback(process.kill)
            started[process] = Path(command[0]).name
        for process, name in started.items():
            lines = process.communicate(timeout=_BUILD_SECONDS)[1].splitlines()
            if status := process.returncode:
                errors = [line for line in lines if "error" in line]
                detail = (errors or lines or [f"status {status}"])[0][-200:]
                raise BuildError(f"{name} could not build the engine ({detail})")


def open_library(command: Sequence[str]) -> ctypes.CDLL:
    """Loads what `command` builds, from the cache if an intact copy is there."""
    key = _source_key(command) + _compiler_key(command)
    if (library := _cached(key)) is not None:
        return library
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = Path(scratch, "engine.so")
        build(command, built)
        try:
            path = default_cache() / "cpu" / _file_name(key, built)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, built.read_bytes())
            return _connect(path)
        except (OSError, RuntimeError):
            return _connect(built)


def _cached(key: str) -> ctypes.CDLL | None:
    """A library whose key starts with `key`."""
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: there is no home folder
        for path in sorted(default_cache().glob(f"cpu/{key}*-*.so")):
            # Loading a truncated library kills the process, so its name holds its checksum.
            with contextlib.suppress(OSError):
                if path.name == _file_name(path.name.partition("-")[0], path):
                    return _connect(path)
    return None


def _source_key(command: Sequence[str]) -> str:
    flags = [flag for flag in command[1:] if flag not in _ZIG_ARGUMENTS]
    sources = b"".join(path.read_bytes() for path in sorted(SOURCE.glob("*.c")))
    return _digest(repr((flags, platform.system(), platform.machine())).encode() + sources)


def _compiler_key(command: Sequence[str]) -> str:
    compiler = Path(command[0]).resolve()
    status = compiler.stat()
    facts = str(compiler), status.st_size, status.st_mtime_ns, platform.libc_ver()
    return _digest(repr(facts).encode())


def _file_name(key: str, library: Path) -> str:
    return f"{key}-{_digest(library.read_bytes())}.so"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _connect(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path.absolute()))
    abi.declare(library)
    library.use_pool(_torch_parallel_for())
    return library


def _torch_parallel_for() -> ctypes.c_void_p:
    """`at::parallel_for` by its stable C name: the engine links to no OpenMP of its own."""
    try:
        return ctypes.cast(ctypes.CDLL(private.extension_path).torch_parallel_for, ctypes.c_void_p)
    except AttributeError:
        raise BuildError(f"torch {torch.__version__} does not export its thread pool") from None
