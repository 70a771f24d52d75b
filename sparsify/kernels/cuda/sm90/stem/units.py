"""How one row of a filter maps to the 16-byte units in which stem.cu keeps a row of the input.

A unit is one pixel of up to 8 channels, and there is a plane for each phase of the stride. With
up to 4 channels at stride 2, a unit is two pixels instead, and a second plane has only the first
of them. A last plane holds zeros. So the zeros that pad a filter only ever meet zeros, and never
a NaN that the true convolution would not read.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.kernels.cuda.work import BLOCK
from sparsify.kernels.triton.launch import ceil_div

MAX_CHANNELS = 8
PLANE_UNITS = 128


@dataclass(frozen=True)
class Units:
    channels: int
    taps: int
    stride: int

    @property
    def is_paired(self) -> bool:
        return self.stride == 2 and self.channels <= MAX_CHANNELS // 2

    @property
    def halo(self) -> int:
        return (self.taps - 1) // self.stride

    @property
    def places(self) -> list[int]:
        """Where the filter's units start in a row of planes. A step reads two."""
        if self.is_paired:
            taps = range(0, self.taps, 2)
            places = [(tap + 1 == self.taps) * PLANE_UNITS + tap // 2 for tap in taps]
        else:
            taps = range(self.taps)
            places = [tap % self.stride * PLANE_UNITS + tap // self.stride for tap in taps]
        return places + [self.stride * PLANE_UNITS] * (len(places) % 2)

    @property
    def planes(self) -> int:
        return max(self.stride, self.places[-1] // PLANE_UNITS + 1)

    @property
    def steps(self) -> int:
        return len(self.places) // 2

    def pack(self, weight: Tensor, folds: int) -> Tensor:
        """As [filter block][filter row][step][thread][8], the order of wgmma's registers."""
        filters, channels, rows, taps = weight.shape
        width = MAX_CHANNELS // (1 + self.is_paired)
        border = (0, width - channels, 0, 16 * self.steps // width - taps, 0, 0)
        padded = F.pad(weight.permute(0, 2, 3, 1), (*border, 0, -filters % (BLOCK // folds)))
        # Filters as [block][pair][2]; a step's weights as [unit][lane of four][2].
        shape = (ceil_div(filters, BLOCK), BLOCK // 2, 2, rows, self.steps, 2, 4, 2)
        return (
            torch.cat([padded] * folds).reshape(shape).permute(0, 3, 4, 1, 6, 5, 2, 7).contiguous()
        )
