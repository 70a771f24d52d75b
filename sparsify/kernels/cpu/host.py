"""What the engine needs to know about this processor."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

from sparsify.ir.layer import Target


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # floats in a vector
    flags: tuple[str, ...] = ()


# The tuning stops older GCCs from splitting unaligned loads in two.
AVX512 = InstructionSet("AVX-512", 16, ("-mavx512f", "-mavx512dq", "-mfma", "-mtune=skylake"))
AVX2 = InstructionSet("AVX2", 8, ("-mavx2", "-mfma", "-mtune=skylake"))
BASELINE = InstructionSet("128-bit", 4)  # NEON on Arm and SSE2 on x86 need no flags


def instruction_set() -> InstructionSet:
    """The one that torch itself uses, so `ATEN_CPU_CAPABILITY` lowers both."""
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": AVX512, "AVX2": AVX2}.get(capability, BASELINE)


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
