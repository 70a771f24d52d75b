"""The calls that ranges are taken from, and those that the result is judged on."""

import contextlib
from collections.abc import Callable, Iterator

from sparsify.calibration.data import Batches
from sparsify.calibration.progress import progress_bar
from sparsify.errors import SparsifyError
from sparsify.runtime.part import TracedPart
from sparsify.support.example import Example
from sparsify.support.structure import map_tensors

_HELD_OUT_SHARE = 1 / 8
_MOST_HELD_OUT = 64  # samples
_FEWEST_TO_DIVIDE = 4  # in a lone batch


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
        total, whole = sum(self._sizes), slice(None)
        order = batches.some(total)[0] if batches else [0]
        held = (
            batches.some(min(_MOST_HELD_OUT, max(1, int(total * _HELD_OUT_SHARE))))[0]
            if batches
            else []
        )
        held = held[: len(order) - 1]
        self._seen = [(index, whole) for index in order[len(held) :]]
        self._held = [(index, whole) for index in held]
        if batches and not held and total >= _FEWEST_TO_DIVIDE and _has_rows(batches[0]):
            cut = max(1, int(total * _HELD_OUT_SHARE))
            self._seen, self._held = [(0, slice(cut, None))], [(0, slice(cut))]
        self.are_held_out = bool(self._held)
        self._held = self._held or self._seen

    @property
    def counts(self) -> tuple[int, int]:
        """Of the samples that calibrate, and of those that judge."""
        return self._count(self._seen) if self.has_data else 0, self._count(self._held)

    def calibrate(
        self, root: TracedPart, title: str, run: Callable[[Example], object], most: int = 0
    ) -> None:
        """With `most`, stops after about so many samples."""
        chosen = list(self._seen)
        while most and self._count(chosen[:-1]) >= most:
            chosen.pop()
        with progress_bar(self._progress if self.has_data else False, title, len(chosen)) as step:
            for index, rows in chosen:
                with self._batch(index, rows) as batch:
                    _require_fit(root, batch, index)
                    run(batch)
                step()

    def held_out(self, root: TracedPart, run: Callable[[Example], object]) -> None:
        for index, rows in self._held:
            with self._batch(index, rows) as batch:
                _require_fit(root, batch, index)
                run(batch)

    def _count(self, pieces: list[tuple[int, slice]]) -> int:
        return sum(len(range(self._sizes[index])[rows]) for index, rows in pieces)

    @contextlib.contextmanager
    def _batch(self, index: int, rows: slice) -> Iterator[Example]:
        if self._batches is None:
            yield self._example
            return
        with self._batches.blaming(index) as batch:
            call = batch.args, batch.kwargs
            args, kwargs = call if rows == slice(None) else map_tensors(call, lambda x: x[rows])
            yield Example(args, kwargs, batch.device)


def _has_rows(batch: Example) -> bool:
    """Whether every tensor's first axis is likely to be the batch."""
    return all(x.dim() > 1 and len(x) == batch.batch_size for x in batch.tensors)


def _require_fit(root: TracedPart, batch: Example, index: int) -> None:
    """The source model would answer it, and nothing would be learnt."""
    found = root.convention.match(batch.args, batch.kwargs) if root.convention else None
    if isinstance(found, str):
        raise SparsifyError(
            f"batch {index} of data is not like the example: {found}; give each batch the "
            "example's arguments, and then any labels"
        )
