"""A convolution's weights as compressed sparse rows, one row for each filter."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsify.errors import Refusal
from sparsify.ir.layer import Geometry


@dataclass(frozen=True)
class SparseFilters:
    geometry: Geometry
    row_starts: Tensor  # one more than there are filters
    columns: Tensor  # (channel * R + r) * S + s, where channels count across all groups
    values: Tensor

    @staticmethod
    def of(weight: Tensor, geometry: Geometry) -> "SparseFilters":
        matrix = weight.reshape(geometry.out_channels, -1)
        rows, columns = matrix.nonzero(as_tuple=True)
        lengths = torch.count_nonzero(matrix, dim=1)
        groups = rows // (geometry.out_channels // geometry.groups)
        return SparseFilters(
            geometry,
            F.pad(lengths.cumsum(0), (1, 0)),
            columns + groups * geometry.filter_length,
            matrix[rows, columns],
        )


def stretch(columns: Tensor, geometry: Geometry, channel_pitch: int, row_pitch: int) -> Tensor:
    """Each weight's distance from the corner of its window in the padded input."""
    rows, across = geometry.kernel_size
    channel, r, s = columns // (rows * across), columns // across % rows, columns % across
    down, right = r * geometry.dilation[0], s * geometry.dilation[1]
    return channel * channel_pitch + down * row_pitch + right


def require_zeros(mask: Tensor) -> None:
    if bool(mask.all()):
        raise Refusal("csr needs some weights to be zero, got 0% sparsity; prune the layer")
