"""Compiles CUDA C++ with the NVRTC that torch's wheels bring, so that no toolkit is needed."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch


class CompileError(RuntimeError):
    """NVRTC is missing, or rejected the source."""


def version() -> tuple[int, int] | None:
    """None where no NVRTC can be loaded."""
    library = _library()
    if library is None:
        return None
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@functools.cache
def capabilities() -> tuple[int, ...]:
    """Those that it can compile for."""
    if (library := _library()) is None:
        return ()
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count := ctypes.c_int()))
    library.nvrtcGetSupportedArchs(found := (ctypes.c_int * count.value)())
    return tuple(found)


def compile_cubin(source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The machine code and the compiler's log."""
    return _compile(source, options, "CUBIN")


def compile_ptx(source: str, options: Sequence[str]) -> str:
    return _compile(source, options, "PTX")[0].rstrip(b"\0").decode()


def _compile(source: str, options: Sequence[str], product: str) -> tuple[bytes, str]:
    library = _library()
    if library is None:
        raise CompileError("NVRTC was not found; it comes with torch's CUDA wheels")
    program = ctypes.c_void_p()
    status = library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    if status:
        raise CompileError(f"NVRTC could not start: error {status}")
    try:
        flags = (ctypes.c_char_p * len(options))(*[option.encode() for option in options])
        status = library.nvrtcCompileProgram(program, len(options), flags)
        log = _read(library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog, program)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(text or f"NVRTC failed with error {status}")
        getter = f"nvrtcGet{product}"
        return _read(getattr(library, f"{getter}Size"), getattr(library, getter), program), text
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _read(get_size: Any, get_content: Any, program: ctypes.c_void_p) -> bytes:
    size = ctypes.c_size_t()
    get_size(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    get_content(program, content)
    return content.raw


@functools.cache
def _library() -> ctypes.CDLL | None:
    for path in _candidates():
        with contextlib.suppress(OSError):
            # NVRTC opens its builtins by bare name, which finds them only if they are loaded.
            if path.is_absolute():
                for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    return None


def _candidates() -> Iterator[Path]:
    """Only torch's own major version of CUDA is sure to suit the driver."""
    major = torch.version.cuda.partition(".")[0] if torch.version.cuda else "*"
    name = f"libnvrtc.so.{major}"
    for folder in (Path(torch.__file__).parents[1], *map(Path, sys.path)):
        yield from sorted(folder.absolute().glob(f"nvidia/*/lib/{name}"))
    yield Path(name)
