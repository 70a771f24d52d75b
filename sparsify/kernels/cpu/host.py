"""What the engine needs to know about this processor."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sparsify.ir.layer import Target


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # floats in a vector
    flags: tuple[str, ...] = ()


# The tuning stops older GCCs from splitting unaligned loads in two.
AVX512 = InstructionSet(
    "AVX-512", 16, ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mfma", "-mtune=skylake")
)
AVX2 = InstructionSet("AVX2", 8, ("-mavx2", "-mfma", "-mtune=skylake"))
BASELINE = InstructionSet("128-bit", 4)  # NEON on Arm and SSE2 on x86 need no flags


# For 8-bit products: torch's name for the feature, ours, and the compiler's.
_DOT_PRODUCTS = {
    AVX512: ("avx512_vnni", "AVX-512 VNNI", "-mavx512vnni"),
    AVX2: ("avx_vnni", "AVX-VNNI", "-mavxvnni"),
    BASELINE: ("dot", "NEON with dot products", "-march=armv8.2-a+dotprod"),
}


def instruction_set() -> InstructionSet:
    """The one that torch itself uses, so `ATEN_CPU_CAPABILITY` lowers both."""
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": AVX512, "AVX2": AVX2}.get(capability, BASELINE)


def with_dot_products(instructions: InstructionSet) -> InstructionSet:
    _, name, flag = _DOT_PRODUCTS[instructions]
    return replace(instructions, name=name, flags=(*instructions.flags, flag))


def instruction_sets() -> list[InstructionSet]:
    """To build for, best first. An old compiler may not know this processor's dot products."""
    plain = instruction_set()
    has_them = torch.cpu.get_capabilities().get(_DOT_PRODUCTS[plain][0])
    return [with_dot_products(plain), plain] if has_them else [plain]


@functools.cache
def l1_bytes() -> int:
    """The size of a core's data cache, or the commonest size where the system does not say."""
    return min(max(_kilobytes(0) or 32, 16), 128) * 1024


@functools.cache
def l2_bytes() -> int:
    return min(max(_kilobytes(2) or 1024, 256), 2048) * 1024


@functools.cache
def is_l3_near() -> bool:
    """AMD's serves a few cores, and streams as fast as the engine reads."""
    return "AMD" in Target.of(torch.device("cpu")).name


def _kilobytes(cache: int) -> int:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{cache}/size").read_text()
        return int(size.strip().removesuffix("K"))
    except (OSError, ValueError):
        return 0
