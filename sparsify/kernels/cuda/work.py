"""What one launch of a convolution computes, and how its taps share patches of the input."""

import math
from dataclasses import dataclass
from functools import cached_property

from sparsify.ir.layer import Geometry
from sparsify.kernels.triton.launch import ceil_div

BLOCK = 64  # filters of a warpgroup, and 16-bit channels of a patch
CELL_CHANNELS = 32  # of a step, in 16 bits
CELL_BYTES = 2 * CELL_CHANNELS  # of one pixel, in any dtype


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


@dataclass(frozen=True)
class Work:
    """What one launch computes."""

    geometry: Geometry
    has_residual: bool = False
    shortcut: Geometry | None = None  # a 1x1 layer over a second input, into the same sums
    pools: bool = False  # a 2x2 max-pool follows
    keeps_unpooled: bool = True
    adds_last: bool = False  # the residual is scaled by filter, and comes after the activation
    in_itemsize: int = 2
    out_itemsize: int = 2
    addend_itemsize: int = 2  # of the residual or the shortcut's input; else the output's

    @property
    def has_bytes(self) -> bool:
        return 1 in (self.in_itemsize, self.out_itemsize, self.addend_itemsize)

    @property
    def sums_twice(self) -> bool:
        """An 8-bit shortcut has scales of its own, so it cannot join the layer's sums."""
        return self.shortcut is not None and self.in_itemsize == 1

    @property
    def cell_channels(self) -> int:
        return CELL_BYTES // self.in_itemsize

    @cached_property
    def widest_input(self) -> int:
        return max(part.in_channels for part in (self.geometry, self.shortcut) if part)

    @property
    def chunk_channels(self) -> int:
        """Of a patch: 128 bytes of each pixel, or 64 if no input has more 8-bit channels."""
        return BLOCK if self.widest_input <= BLOCK else 2 * self.cell_channels

    @property
    def chunk_cells(self) -> int:
        return self.chunk_channels // self.cell_channels

    @property
    def is_flat(self) -> bool:
        shortcut = self.shortcut or self.geometry
        return self.geometry.is_pointwise and shortcut.is_pointwise and not self.pools

    @property
    def chunks(self) -> int:
        return ceil_div(self.geometry.in_channels, self.chunk_channels)

    @property
    def shortcut_chunks(self) -> int:
        return ceil_div(self.shortcut.in_channels, self.chunk_channels) if self.shortcut else 0

    @cached_property
    def cells(self) -> int:
        """The steps of one block of filters, if each cell takes one."""
        return sum(
            ceil_div(part.in_channels, self.cell_channels) * math.prod(part.kernel_size)
            for part in (self.geometry, self.shortcut)
            if part
        )

    def tiled_size(self, batch: int, height: int, width: int) -> tuple[int, int, int]:
        """Pointwise work sees its whole input as one row, which tiles with no waste."""
        return (1, 1, batch * height * width) if self.is_flat else (batch, height, width)


@dataclass(frozen=True)
class Axis:
    """Output `i` reads, for a tap (patch, shift), input `starts[patch] + (i + shift) * stride`."""

    stride: int
    starts: tuple[int, ...]
    taps: tuple[tuple[int, int], ...]

    @staticmethod
    def of(geometry: Geometry, axis: int, shared: bool) -> "Axis":
        stride, padding = geometry.stride[axis], geometry.padding[2 * axis]
        reaches = [tap * geometry.dilation[axis] for tap in range(geometry.kernel_size[axis])]
        firsts = [
            min(other for other in reaches if (other - reach) % stride == 0) if shared else reach
            for reach in reaches
        ]
        starts = sorted(set(firsts))
        taps = tuple(
            (starts.index(first), (reach - first) // stride)
            for reach, first in zip(reaches, firsts, strict=True)
        )
        return Axis(stride, tuple(start - padding for start in starts), taps)

    @cached_property
    def halo(self) -> int:
        return max(shift for _, shift in self.taps)

    def fits_one_patch(self, inputs: int, outputs: int, pitch: int) -> bool:
        """Reads past the pitch land on the next row, which is right where both are padding."""
        return (
            self.halo < pitch
            and outputs <= pitch
            and all(
                self.starts[patch] + place * self.stride >= inputs
                and self.starts[patch] + (place - pitch) * self.stride < 0
                for patch, shift in self.taps
                for place in range(pitch, outputs + shift)
            )
        )
