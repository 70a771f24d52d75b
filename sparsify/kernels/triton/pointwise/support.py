"""What the passes share."""

from dataclasses import dataclass

from sparsify.errors import Refusal
from sparsify.ir.regions import Region
from sparsify.kernels.contract import Config
from sparsify.kernels.layouts import NHWC, Layout
from sparsify.kernels.triton.launch import DTYPES, next_power_of_two, require_triton


@dataclass(frozen=True)
class OnePass(Config):
    @property
    def layout(self) -> Layout:
        return NHWC

    def __str__(self) -> str:
        return "one pass"


def require_support(region: Region) -> None:
    require_triton("tiled", region.target.capability)
    if wide := {region.out_dtype, *(operand.dtype for operand in region.inputs)} - set(DTYPES):
        raise Refusal(f"tiled needs fp16, bf16, fp32 or 8 bits, got {wide.pop()}")


def channel_block(channels: int, widest: int = 64) -> int:
    """The widest power of two that leaves at most a fifth of the lanes idle."""
    block = min(next_power_of_two(channels), widest)
    while block > 8 and 4 * (-channels % block) > channels:
        block //= 2
    return block
