"""What the engine needs to know about this processor."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch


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
    return min(max(_l1_kilobytes() or 32, 16), 128) * 1024


def _l1_kilobytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index0/size").read_text()
        return int(size.strip().removesuffix("K"))
    except (OSError, ValueError):
        return 0
