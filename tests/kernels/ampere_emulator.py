"""Runs the sm_80 kernels' own source on a CPU, with a call in place of each instruction of PTX."""

import contextlib
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from sparsify.kernels.cuda import sm80
from sparsify.kernels.cuda.sm80.arguments import Arguments, Operand, describe_launch
from tests.kernels.harness import HAS_GPU

_ASSEMBLY = re.compile(r'asm\s*(?:volatile)?\s*\(((?:\s*"[^"]*")+)([^;]*)\)\s*;')
_FAULTS = ("a bad shared address", "a bad global address", "unordered positions", "bank conflicts")
_ENTRY = """
#include "{machine}"
{source}
static_assert(sizeof(Arguments) == {size});
extern "C" word launch(const Arguments* given, word blocks, word bytes, const char** memory) {{
  static Arguments a;
  a = *given;
  return machine::run([] {{ {name}(a); }}, blocks, THREADS, bytes, memory);
}}
"""


def on_gpu_or_emulated():
    return contextlib.nullcontext() if HAS_GPU else mock.patch.object(sm80, "_launch", _emulate)


def _emulate(packed, x, addend, results):
    inputs = x, x if addend is None else addend
    operands = [Operand.of(tensor) for tensor in (*inputs, results[0], results[-1])]
    addresses = [tensor.data_ptr() for tensor in packed.constants]
    arguments, grid = describe_launch(packed.plan, packed.finish.numbers, operands, addresses)
    storages = [tensor.untyped_storage() for tensor in (*inputs, *packed.constants)]
    ends = [own.data_ptr() + end for own in storages for end in (0, own.nbytes())]
    shared_bytes = packed.plan.shared_bytes(packed.plan.stages)
    assert shared_bytes <= packed.plan.target.shared_memory
    memory = (ctypes.c_void_p * (len(ends) + 1))(*ends)
    faults = _built(packed.program).launch(
        ctypes.byref(arguments), grid.tiles, shared_bytes, memory
    )
    assert not faults, [fault for bit, fault in enumerate(_FAULTS) if faults >> bit & 1]


@functools.cache
def _built(program):
    if not shutil.which("g++"):
        pytest.skip("emulating the kernel needs g++")
    source = _ENTRY.format(
        machine=Path(__file__).with_name("ampere_machine.h"),
        source=_ASSEMBLY.sub(_as_calls, _compiler(program.source(), "-E", "-P")),
        size=ctypes.sizeof(Arguments),
        name=program.entry_point,
    )
    with tempfile.TemporaryDirectory() as folder:
        _compiler(source, "-Og", "-fno-strict-aliasing", "-shared", "-fPIC", "-o", f"{folder}/k.so")
        return ctypes.CDLL(f"{folder}/k.so")


def _compiler(source, *options):
    command = ["g++", "-std=c++17", "-w", "-x", "c++", *options, "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr[:3000]
    return done.stdout


def _as_calls(match):
    text = "".join(re.findall(r'"([^"]*)"', match[1]))
    operands = re.findall(
        r'"[=+]?\w"\s*(\(.*?\))\s*(?=[,:]\s*(?::\s*)?"|$)', match[2].strip(), re.S
    )
    calls = []
    for statement in filter(str.strip, re.sub(r"[][{}]", " ", text).split(";")):
        guard, name, rest = re.fullmatch(r"\s*(?:@(\w+) )?(\S+)(.*)", statement).groups()
        rest = re.sub(r"(?<![.\w])[a-z]+\b", r"\g<0>_", rest)  # registers hide no variable
        rest = re.sub(r"%(\d+)", lambda number: operands[int(number[1])], rest)
        if name == ".reg":
            calls.append(rest.replace(".pred", "bool").replace(".s32", "int") + ";")
        else:
            calls.append(
                f"{f'if ({guard}_) ' if guard else ''}ptx::{re.sub(r'[.:]+', '_', name)}({rest});"
            )
    return f"[&] {{ {' '.join(calls)} }}();"
