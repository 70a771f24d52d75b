"""The calls that ranges are taken from, and those that the result is judged on."""

import contextlib
import random
from collections.abc import Callable, Iterator

from sparsify.calibration.data import Batches
from sparsify.calibration.progress import progress_bar
from sparsify.errors import SparsifyError
from sparsify.runtime.part import TracedPart
from sparsify.support.example import Example
from sparsify.support.structure import map_tensors

_ONE_IN = 8  # samples is held out
_MOST_HELD_OUT = 64
SAMPLES_FOR_ERRORS = 32
_FEW = 4
_WHOLE = slice(None)

Piece = tuple[int, slice]  # a batch's index, and some of its rows


class Samples:
    """Without `batches`, the example stands in: it shows shapes and dtypes, but no ranges.

    Those are then the model's own, or come from an `earlier` compile of it.
    """

    def __init__(
        self,
        batches: Batches | None,
        example: Example,
        progress: bool | None,
        earlier: TracedPart | None,
    ) -> None:
        self._batches, self._example, self._progress = batches, example, progress
        self.has_data, self.earlier = batches is not None, None if batches else earlier
        self._sizes = batches.sizes if batches else [example.batch_size]
        self.seen: list[Piece] = []
        self.judged: list[Piece] = []

    def divide(self, root: TracedPart, run: Callable[[Example], object]) -> None:
        """Holds some out. A batch for which source code answers would seem to lose nothing."""
        order = random.Random(0).sample(range(len(self._sizes)), len(self._sizes))
        wanted = min(_MOST_HELD_OUT, max(1, sum(self._sizes) // _ONE_IN))
        may_fall_back = bool(root.nested or root.is_specialised)
        self.seen, others = [], list[Piece]()
        while order and self.count(self.seen) < wanted + SAMPLES_FOR_ERRORS:
            piece = order.pop(0), _WHOLE
            is_other = may_fall_back and self._falls_back(root, piece, run)
            (others if is_other else self.seen).append(piece)
        if not self.seen:
            part = next(part for part in root.parts if part.last_fallback)
            raise SparsifyError(
                f"every batch of data runs the source of {part.path or 'the model'!r}, because "
                f"{part.last_fallback}; compile with one of the batches as the example"
            )
        self.seen += [(index, _WHOLE) for index in order]
        held = self.first(wanted)[: len(self.seen) - 1]
        del self.seen[: len(held)]
        if not held and self._may_divide(index := self.seen[0][0]):
            cut = max(1, self._sizes[index] // _ONE_IN)
            self.seen, held = [(index, slice(cut, None))], [(index, slice(cut))]
        self.judged = held or self.seen[:1]
        self.seen += others

    @property
    def are_held_out(self) -> bool:
        return self.judged[0] not in self.seen

    def _falls_back(self, root: TracedPart, piece: Piece, run: Callable[[Example], object]) -> bool:
        for part in root.parts:
            part.last_fallback = None
        self.visit(root, [piece], run)
        return any(part.last_fallback for part in root.parts)

    def first(self, count: int) -> list[Piece]:
        """The fewest of the seen that have so many samples."""
        chosen: list[Piece] = []
        for piece in self.seen:
            if self.count(chosen) >= count:
                break
            chosen.append(piece)
        return chosen

    @property
    def few(self) -> list[Piece]:
        """For what has to be run many times."""
        index, rows = self.seen[0]
        start = rows.start or 0
        return [(index, slice(start, start + _FEW) if self._may_divide(index) else rows)]

    def count(self, pieces: list[Piece]) -> int:
        return sum(len(range(self._sizes[index])[rows]) for index, rows in pieces)

    def visit(
        self,
        root: TracedPart,
        pieces: list[Piece],
        run: Callable[[Example], object],
        title: str = "",
    ) -> None:
        """With a title, it shows its progress."""
        wanted = self._progress if title and self.has_data else False
        with progress_bar(wanted, title, len(pieces)) as step:
            for index, rows in pieces:
                with self._batch(index, rows) as batch:
                    _require_fit(root, batch, index)
                    run(batch)
                step()

    def _may_divide(self, index: int) -> bool:
        """Whether the first axis is seen to vary, and is likely to be every tensor's batch."""
        size = self._sizes[index]
        if self._batches is None or size < _FEW or size == self._example.batch_size:
            return False
        return all(x.dim() > 1 and len(x) == size for x in self._batches[index].tensors)

    @contextlib.contextmanager
    def _batch(self, index: int, rows: slice) -> Iterator[Example]:
        if self._batches is None:
            yield self._example
            return
        with self._batches.blaming(index) as batch:
            call = batch.args, batch.kwargs
            args, kwargs = call if rows == _WHOLE else map_tensors(call, lambda x: x[rows])
            yield Example(args, kwargs, batch.device)


def _require_fit(root: TracedPart, batch: Example, index: int) -> None:
    """The source model would answer it, and nothing would be learnt."""
    found = root.convention.match(batch.args, batch.kwargs) if root.convention else None
    if isinstance(found, str):
        raise SparsifyError(
            f"batch {index} of data is not like the example: {found}; give each batch the "
            "example's arguments, and then any labels"
        )
