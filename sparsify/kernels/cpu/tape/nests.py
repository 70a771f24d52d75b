"""Orders the loops over values of one shape: outer axes, then rows, then columns."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sparsify.kernels.cpu import abi, host
from sparsify.kernels.cpu.tape.values import Factors, Value

_TRANSPOSED_COLUMNS = 32
_FEWEST_COLUMNS = 4


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each value, the output first

    @staticmethod
    def unit(values: int) -> "Dimension":
        return Dimension(1, (1,) * values)


class Nest(NamedTuple):
    outer: list[Dimension]
    rows: Dimension
    columns: Dimension
    block_columns: int  # the most; 0 keeps them all together, and so in one band
    block_rows: int = 0  # 0 for as many as fit in a pointwise block


def dimensions(values: Sequence[Value], axes: Iterable[int]) -> list[Dimension] | None:
    """As few as can be, outermost first; None if two values split an axis in clashing ways."""
    found = []
    for axis in axes:
        each = [value.axes[axis] for value in values]
        cuts = sorted({1, *(cut for factors in each for cut in _cuts(factors))})
        for inner, outer in itertools.pairwise(cuts):
            if outer % inner:
                return None
            found.append(Dimension(outer // inner, tuple(_stride_at(f, inner) for f in each)))
    result: list[Dimension] = []
    for size, strides in sorted(found, key=lambda dimension: dimension.strides, reverse=True):
        if result and result[-1].strides == tuple(size * stride for stride in strides):
            size *= result.pop().size
        result.append(Dimension(size, strides))
    return result


def _cuts(factors: Factors) -> Iterable[int]:
    return itertools.accumulate((size for size, _ in reversed(factors)), operator.mul)


def _stride_at(factors: Factors, index: int) -> int:
    for size, stride in reversed(factors):
        if index < size:
            return index * stride
        index //= size
    raise IndexError(index)


def pointwise_nest(values: Sequence[Value]) -> Nest | None:
    if (found := dimensions(values, range(len(values[0].shape)))) is None:
        return None
    left = [Dimension.unit(len(values))] * (2 - len(found)) + found
    columns = left.pop()
    if columns.size < _FEWEST_COLUMNS <= left[-1].size:  # as in a pixel shuffle
        return Nest(left[:-1], columns, left[-1], abi.BLOCK_FLOATS // _FEWEST_COLUMNS)
    for index, stride in enumerate(columns.strides):
        across = [d for d in left if d.strides[index] == 1 and d.size >= _FEWEST_COLUMNS]
        if stride > 2 and across:
            left.remove(across[0])
            return Nest(left, across[0], columns, _TRANSPOSED_COLUMNS)
    return Nest(left[:-1], left[-1], columns, abi.BLOCK_FLOATS)


def reduction_nest(out: Value, x: Value, axes: Sequence[int]) -> Nest | None:
    """Rows are reduced, and so are columns that stay together. `out` is expanded to `x`'s shape."""
    unit = Dimension.unit(2)
    reduced = dimensions((out, x), axes)
    kept = dimensions((out, x), (axis for axis in range(len(x.shape)) if axis not in axes))
    if reduced is None or kept is None:
        return None
    columns, width = unit, abi.GROUP * host.instruction_set().lanes
    if reduced and reduced[-1].strides in ((0, 1), (1, 1)):
        columns, width = reduced.pop(), 0
    elif kept and kept[-1].strides == (1, 1):
        columns = kept.pop()
    elif math.prod(dimension.size for dimension in kept) > _FEWEST_COLUMNS:
        return None
    rows = reduced.pop() if reduced else unit
    return None if reduced else Nest(kept, rows, columns, width, rows.size)
