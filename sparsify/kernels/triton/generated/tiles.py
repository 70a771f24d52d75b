"""How every generated kernel starts: each block takes a tile of rows and columns."""

import math
from collections.abc import Callable, Sequence

from sparsify.ir.primitives import Shape
from sparsify.kernels.triton.generated.indexing import Index, counter
from sparsify.kernels.triton.generated.source import Source
from sparsify.kernels.triton.generated.values import Position


def begin(source: Source, columns: int, rows: int | None = None) -> None:
    """Without `rows`, the caller makes its own from `block`."""
    count = source.size(columns, ["column"])
    source.write(f"across = tl.cdiv({count}, COLUMNS)")
    source.write("block = block_index(WIDE) // across")
    source.write("column = block_index(WIDE) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]")
    source.write(f"column_inside = column < {count}")
    if rows is not None:
        source.write("row = block * ROWS + tl.arange(0, ROWS)[:, None]")
        source.write(f"row_inside = row < {source.size(rows, ['row'])}")
    source.write("await_inputs(OVERLAP)")


def drafted(write: Callable[[Source], None], vector: int = 8) -> Source:
    """`vector` is the most elements of one access."""
    write(draft := Source())
    write(source := Source(frozenset(draft.found_runs), vector))
    return source


def position_in(shape: Shape, **counters: Sequence[int]) -> Position:
    """Where each named counter runs over its axes."""
    position = [Index()] * len(shape)
    for name, axes in counters.items():
        sizes = [shape[axis] for axis in axes]
        for axis, digit in zip(axes, counter(name, math.prod(sizes)).digits(sizes), strict=True):
            position[axis] = digit
    return tuple(position)
