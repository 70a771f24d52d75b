"""The command line's pruning: what was asked for, its data, and what it cost."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sparsify.calibration.data import BATCH_SIZE, Batches
from sparsify.calibration.distance import distance, outputs_of
from sparsify.capture.copying import baked_copy
from sparsify.cli.images import Images, Preprocessing, image_files
from sparsify.cli.inputs import Call
from sparsify.cli.output import say
from sparsify.cli.tensor_files import read_file
from sparsify.errors import SparsifyError
from sparsify.pruning import prune
from sparsify.reporting.data import percent, plain
from sparsify.support.example import Example
from sparsify.support.files import write_for_user
from sparsify.support.shelf import Shelf
from sparsify.support.structure import map_tensors, tensors_in

_HELD_OUT = 8  # one sample in this many
_MOST_SAMPLES = 1024


@dataclass(frozen=True)
class Movement:
    """How far pruning moved the outputs."""

    relative_error: float
    agreement: float | None
    samples: int
    is_held_out: bool  # from the data; otherwise the samples are the command's input

    @staticmethod
    def on(pruned: nn.Module, dense: nn.Module, calls: Sequence[Call]) -> "Movement":
        return _movement(pruned, dense, [Example(*c, torch.device("cpu")) for c in calls], False)

    def to_dict(self) -> dict[str, Any]:
        return plain(asdict(self))

    def __str__(self) -> str:
        sentence = f"Pruning moved the outputs by {self.relative_error:.0%} of their size"
        if self.agreement is not None:
            sentence += f", and the top class is the same for {percent(self.agreement)}"
        count = f"{self.samples} sample{'s' * (self.samples > 1)}"
        if self.is_held_out:
            return f"{sentence}, on {count} held out of the data."
        return (
            f"{sentence}, on the input's {count}. By magnitude alone a trained model loses its "
            "accuracy; give compile --data, or fine-tune."
        )


class Data:
    """What `--data` names, split into samples to prune from and samples to judge by."""

    def __init__(self, path: Path) -> None:
        path = path.expanduser()
        self._files = image_files(path) if path.is_dir() else []
        self._content = None if self._files else read_file(path)
        sizes = {len(t) if t.dim() else 0 for t in tensors_in(self._content)} or {len(self._files)}
        if len(sizes) > 1 or min(sizes) < 2:
            raise SparsifyError(
                f"{path} must hold two samples or more, in a file along each tensor's first axis; "
                "a few hundred do best"
            )
        count = sizes.pop()
        used = min(count, _MOST_SAMPLES)
        if used < count:
            say("note", f"using {used:,} of the {count:,} samples, evenly spaced")
        rows = [index * count // used for index in range(used)]
        self._held_out = rows[1::_HELD_OUT]
        self._fitted = [row for index, row in enumerate(rows) if index % _HELD_OUT != 1]

    @property
    def is_of_images(self) -> bool:
        return bool(self._files)

    def prune(
        self,
        model: nn.Module,
        like: Example,
        preprocessing: Preprocessing | None,
        options: Mapping[str, Any],
    ) -> Movement:
        fitted: Iterable[Any]
        held_out: Iterable[Any]
        if preprocessing is None:
            fitted, held_out = self._batches(self._fitted), self._batches(self._held_out)
        else:
            files = [[self._files[row] for row in rows] for rows in (self._fitted, self._held_out)]
            fitted = Images.for_calibration(files[0], preprocessing)
            held_out = Images(files[1], preprocessing)
        dense = baked_copy(model)
        with Shelf() as shelf:
            judged = Batches(held_out, model, shelf, like, progress=False)
            prune(
                model, data=fitted, example_input=like.args, example_kwargs=like.kwargs, **options
            )
            return _movement(model, dense, list(judged), is_held_out=True)

    def whole(self, preprocessing: Preprocessing | None) -> Iterable[Any]:
        """For `compile`, which holds some out by itself."""
        rows = sorted(self._fitted + self._held_out)
        if preprocessing is None:
            return self._batches(rows)
        return Images([self._files[row] for row in rows], preprocessing)

    def _batches(self, rows: list[int]) -> list[Any]:
        content = self._content
        if isinstance(content, Mapping) and len(content) == 1:
            (content,) = content.values()
        count = -(-len(rows) // BATCH_SIZE)
        return [map_tensors(content, _picker(rows[start::count])) for start in range(count)]


def _picker(rows: list[int]) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor[rows]


def _movement(
    pruned: nn.Module, dense: nn.Module, calls: list[Example], is_held_out: bool
) -> Movement:
    dense = baked_copy(dense)
    calls[0].try_on(dense)

    def one_by_one(model: nn.Module) -> Iterable[list[Tensor]]:  # a segmenter's are large
        return (outputs_of(model, [call])[0] for call in calls)

    found = distance(one_by_one(baked_copy(pruned)), one_by_one(dense))
    samples = sum(call.batch_size for call in calls)
    return Movement(found.relative_error, found.agreement, samples, is_held_out)


def write_checkpoint(model: nn.Module, path: Path) -> None:
    """With the zeros in the weights, so that the model's own `load_state_dict` takes it."""
    state = baked_copy(model).cpu().state_dict()
    if path.suffix == ".safetensors":
        content = safetensors.torch.save({k: v.contiguous().clone() for k, v in state.items()})
    else:
        torch.save(state, buffer := io.BytesIO())
        content = buffer.getvalue()
    write_for_user(path, content)
