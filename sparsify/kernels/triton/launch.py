"""Builds and launches Triton programs.

Triton's own launcher compiles again whenever a size changes its divisibility, cannot build
without a GPU, and runs a C compiler for each signature. Here a program depends only on its
constants, dtypes and pointer alignment.
"""

import ctypes
import functools
import hashlib
import importlib
import importlib.util
import linecache
import os
import struct
import threading
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.hardware import acting_capability, architecture_name, features_of
from sparsify.ir.layer import Target, own_capability
from sparsify.ir.quantisation import EIGHT_BITS
from sparsify.kernels.building import deferred
from sparsify.kernels.cuda.launch import Launch, load_function
from sparsify.kernels.cuda.store import remembered
from sparsify.support import private
from sparsify.support.cache import code_digest
from sparsify.support.cuda_driver import Context

# Leaves room for a whole tile past the end of the largest tensor that 32-bit offsets address.
NARROW_LIMIT = 2**31 - 2**24

DTYPES = (torch.float16, torch.bfloat16, torch.float32, *EIGHT_BITS)  # of activations

Argument = Tensor | int | tuple[float, ...] | None

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.uint32: "*u32",
    torch.int64: "*i64",
}
# Triton parses source with `ast`, which is not thread-safe before Python 3.11.8.
_compiling = threading.Lock()


@dataclass(frozen=True)
class _Fields:
    """A dataclass as a constant. Triton reads its attributes, but needs each to be a constexpr."""

    _owner: Any

    @staticmethod
    def around(value: Any) -> Any:
        return _Fields(value) if is_dataclass(value) else value

    def __getattr__(self, name: str) -> Any:
        from triton.language import constexpr

        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._owner, name)
        if isinstance(value, tuple):
            return tuple(constexpr(self.around(item)) for item in value)
        return constexpr(self.around(value))


class TritonProgram(NamedTuple):
    function: str  # "module:name", or the text of a module that defines `generated`
    arguments: tuple[tuple[Any, bool], ...]  # each one's type, and whether it is 16-byte aligned
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    capability: int
    chip: int = 0  # a newer GPU's capability, if that one runs the code

    def build(self) -> Any:
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, make_backend

        function = _resolve(self.function)
        constants = {name: _Fields.around(value) for name, value in self.constants}
        signature = dict.fromkeys(function.arg_names, "constexpr")
        aligned = {}
        for index, (kind, is_aligned) in enumerate(self.arguments):
            name = function.arg_names[index]
            if kind == "none":
                constants[name] = None
            else:
                signature[name] = kind
            if is_aligned:
                aligned[(index,)] = [["tt.divisibility", 16]]
        options = {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "launch_pdl": constants["OVERLAP"],
        }
        with _compiling:
            source = ASTSource(function, signature, constants, aligned)
            # Triton 3.6's key changes with what was built before, so it would miss a worker's code.
            source.hash = hashlib.sha256(repr((code_digest(), self)).encode()).hexdigest
            binary = triton.compile(source, GPUTarget("cuda", self.capability, 32), options)
        if self.chip:
            ptx, backend = binary.asm["ptx"], make_backend(GPUTarget("cuda", self.chip, 32))
            binary.asm["cubin"] = remembered(
                "cubins",
                f"{triton.__version__} {self.chip} {ptx}".encode(),
                lambda: backend.make_cubin(ptx, {}, backend.parse_options(options), self.chip),
            )
        return binary


def launch(
    function: str,
    blocks: int,
    arguments: tuple[Argument, ...],
    constants: Mapping[str, Any],
    *,
    warps: int = 4,
    stages: int = 1,
    overlap: bool = False,
) -> None:
    """Runs `function` on a one-dimensional grid, the only kind with room for any batch.

    The function takes `arguments` (a tensor first), then `constants` and two more: `WIDE`, set
    when offsets need 64 bits, and `OVERLAP`, set when it may start before its predecessor ends.
    """
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    device = tensors[0].device
    wide = any(t.untyped_storage().nbytes() > NARROW_LIMIT * t.element_size() for t in tensors)
    wide = wide or any(t.numel() > NARROW_LIMIT for t in tensors)
    capability, own = capability_of(device), own_capability(device)
    overlap = overlap and features_of(capability).overlaps_launches
    constants = {**constants, "WIDE": wide, "OVERLAP": overlap}
    kinds = tuple([_describe(argument, wide) for argument in arguments])
    gpu = capability, 0 if own == capability else own
    program = TritonProgram(function, kinds, tuple(constants.items()), warps, stages, *gpu)
    if deferred(program) or not blocks:
        return
    if interpreting():
        _resolve(function)[(blocks,)](*arguments, **constants)
        return
    values: list[int] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            values.append(argument.data_ptr())
        elif isinstance(argument, tuple):
            values += struct.unpack(
                f"{len(argument)}i", struct.pack(f"{len(argument)}f", *argument)
            )
        elif argument is not None:
            values.append(argument)
    with Context(index := device.index):
        _encode(program, blocks, tuple(values), index, private.current_raw_stream(index))()


def can_run_on(x: Tensor) -> bool:
    """Whether the helper programs (copies, pooling, epilogues) may stand in for torch's."""
    return x.dtype in DTYPES and x.numel() > 0 and can_launch_on(x.device)


def can_launch_on(device: torch.device) -> bool:
    return _works_on(device)


def require_triton(kernel: str, capability: int) -> None:
    if not has_triton():
        raise Refusal(f"{kernel} needs Triton, which is not installed; pip install triton")
    if not features_of(capability).has_sparse_cores:
        found = architecture_name(capability)
        raise Refusal(f"{kernel} needs an NVIDIA GPU of sm_80 or later, got {found}")


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def capability_of(device: torch.device) -> int:
    return acting_capability(own_capability(device))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.cache
def _works_on(device: torch.device) -> bool:
    return features_of(capability_of(device)).has_sparse_cores and has_triton()


def _describe(argument: Argument, wide: bool) -> tuple[Any, bool]:
    if isinstance(argument, Tensor):
        return _POINTER_TYPES[argument.dtype], argument.data_ptr() % 16 == 0
    if isinstance(argument, tuple):
        return ("fp32",) * len(argument), False
    return "none" if argument is None else "i64" if wide else "i32", False


@functools.cache
def _resolve(function: str) -> Any:
    if "\n" in function:
        # Triton reads a function's text through `inspect`.
        name = f"<generated {hashlib.sha256(function.encode()).hexdigest()[:16]}>"
        linecache.cache[name] = (len(function), None, function.splitlines(keepends=True), name)
        exec(compile(function, name, "exec"), scope := {"__name__": __name__})
        return scope["generated"]
    module, _, name = function.partition(":")
    return getattr(importlib.import_module(module), name)


# torch's allocator hands out the same addresses call after call. No tensor is kept alive here.
@functools.lru_cache(maxsize=2048)
def _encode(
    program: TritonProgram, blocks: int, values: tuple[int, ...], device_index: int, stream: int
) -> Launch:
    function, threads, shared_bytes = _load(program, device_index)
    # A 32-bit parameter reads the low half. Triton adds two pointers to scratch that we never use.
    parameters = [ctypes.c_int64(value) for value in (*values, 0, 0)]
    overlap = dict(program.constants)["OVERLAP"]
    return Launch(function, (blocks, 1), threads, shared_bytes, stream, overlap, parameters)


@functools.cache
def _load(program: TritonProgram, device_index: int) -> tuple[Any, int, int]:
    """The function, with the threads and the shared memory of each block."""
    binary = program.build()
    needs = binary.metadata
    if needs.shared > Target.of(torch.device("cuda", device_index)).shared_memory:
        raise Refusal("the tile needs more shared memory than this GPU has")
    assert not needs.global_scratch_size
    gpu = program.capability, program.chip
    function = load_function(binary.asm["cubin"], needs.name, needs.shared, *gpu)
    return function, 32 * needs.num_warps, needs.shared
