"""Reads the user's calibration data, as calls of the model."""

import contextlib
import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.calibration.progress import progress_bar
from sparsify.errors import SparsifyError, is_out_of_memory, one_line
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.support.example import Example
from sparsify.support.shelf import Shelf
from sparsify.support.structure import Structure, build, flatten, tensors_in

BATCH_SIZE = 16  # where the samples come in one piece
_LABELS = ("label", "labels", "target", "targets")
_FORMS = "pass a DataLoader, a list of batches or a tensor of samples"


class Batches:
    """`data`, read once, so that a generator will do and every pass sees the same crops.

    With `like`, a batch has that call's arguments; otherwise those that `forward` requires.
    """

    def __init__(
        self,
        data: Any,
        model: nn.Module,
        shelf: Shelf,
        like: Example | None = None,
        progress: bool | None = None,
    ) -> None:
        weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        self.device = weights[0].device if weights else torch.device("cpu")
        self.sizes: list[int] = []
        self._dtype = weights[0].dtype if weights else torch.float32
        self._shelf, self._likes = shelf, like.tensors if like else []
        self._structures: list[Structure] = []
        batches = as_batches(data)
        # A loader draws its seed and its crops from the global generators.
        with Rehearsal(None)(), progress_bar(progress, "Reading data", _length(batches)) as step:
            for index, batch in enumerate(batches):
                self._add(_as_call(batch, model, like, index), like, index)
                step()
        if not self.sizes:
            raise SparsifyError(f"data is empty, or is a generator that was used up; {_FORMS}")

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Example:
        """On the model's device, and the caller's to overwrite."""
        held = self._shelf.get((self, index))
        places = [x.device for x in self._likes] if len(held) == len(self._likes) else ()
        tensors = [
            t.to(d, copy=True)
            for t, d in zip(held, places or itertools.repeat(self.device), strict=False)
        ]
        args, kwargs = build(self._structures[index], tensors)
        return Example(args, kwargs, self.device)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @contextlib.contextmanager
    def blaming(self, index: int) -> Iterator[Example]:
        """Yields a batch, and names it if the model then fails."""
        batch = self[index]
        try:
            yield batch
        except Exception as error:
            if isinstance(error, SparsifyError) or is_out_of_memory(error):
                raise
            given = ", ".join(f"{tuple(t.shape)} {t.dtype}" for t in batch.tensors)
            raise SparsifyError(
                f"the model fails on batch {index} of data ({given}) with {one_line(error)}; each "
                "batch must be what the model takes, with a batch axis, and then any labels"
            ) from error

    def _add(self, call: Example, like: Example | None, index: int) -> None:
        structure, tensors = flatten((call.args, call.kwargs), strict=False)
        if not tensors:
            raise SparsifyError(f"batch {index} of data holds no tensor; {_FORMS}")
        if not call.batch_size:
            return
        for own, wanted in zip(tensors, like.tensors if like else (), strict=False):
            if own.dim() != wanted.dim():
                raise SparsifyError(
                    f"batch {index} of data has the shape {tuple(own.shape)}, and the example "
                    f"{tuple(wanted.shape)}; each batch must have the example's axes"
                )
        if any(tensor.is_meta for tensor in tensors):
            raise SparsifyError(f"batch {index} of data is on the meta device; pass real samples")
        dtypes = [self._dtype if t.is_floating_point() else t.dtype for t in tensors]
        for position, (own, wanted) in enumerate(zip(tensors, self._likes, strict=False)):
            if own.is_floating_point() and wanted.is_floating_point():
                dtypes[position] = wanted.dtype
        tensors = [t.detach().to("cpu", d, copy=True) for t, d in zip(tensors, dtypes, strict=True)]
        # Beside the first argument, minus infinity is how an attention mask is written.
        if not tensors[0].isfinite().all() or any(
            t.is_floating_point() and not (t < torch.inf).all() for t in tensors[1:]
        ):
            raise SparsifyError(
                f"batch {index} of data holds NaN or infinity as {self._dtype}; drop those "
                "samples, or check the preprocessing"
            )
        self._shelf.put((self, len(self)), tensors)
        self._structures.append(structure)
        self.sizes.append(call.batch_size)


def as_batches(data: Any) -> Iterable[Any]:
    if isinstance(data, Tensor) and data.dim():
        return data.split(BATCH_SIZE)
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        raise SparsifyError("data is a Dataset, which gives no batches; wrap it in a DataLoader")
    if not isinstance(data, Iterable) or isinstance(data, str | bytes | Mapping | Tensor):
        raise SparsifyError(f"data must give batches, got a {type(data).__name__}; {_FORMS}")
    return data


def _length(batches: Iterable[Any]) -> int | None:
    return operator.length_hint(batches) or None


def _as_call(batch: Any, model: nn.Module, like: Example | None, index: int) -> Example:
    """Without the labels."""
    parameters = inspect.signature(model.forward).parameters.values()
    device = torch.device("cpu")
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    takes_a_mapping = like and like.args and isinstance(like.args[0], Mapping)
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Mapping):
        has_keywords = not takes_a_mapping if like else any(p.name in batch[0] for p in parameters)
        batch = batch[0] if has_keywords else batch
    if isinstance(batch, Mapping) and not takes_a_mapping:
        first = [p.name for p in positional[: len(like.args)]] if like else []
        names = like.kwargs if like else [p.name for p in parameters if p.name not in _LABELS]
        kwargs = {name: batch[name] for name in names if name in batch}
        if not (kwargs or first) or any(name not in batch for name in first):
            raise SparsifyError(
                f"batch {index} of data has the keys {list(batch)}, and the model takes "
                f"{[*first, *names]}; rename them, or give each batch as a tuple of arguments"
            )
        return Example(tuple(batch[name] for name in first), _settings_of(like) | kwargs, device)
    items = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    if like is None:
        return Example(items[: max(1, sum(p.default is p.empty for p in positional))], {}, device)
    # A label must not take the place of a setting.
    count = max(
        (n for n, arg in enumerate(like.args, 1) if tensors_in(arg)), default=len(like.args)
    )
    args = items[:count] + (like.args[count:] if len(items) >= count else ())
    named = zip(
        (name for name, arg in like.kwargs.items() if tensors_in(arg)), items[count:], strict=False
    )
    return Example(args, _settings_of(like) | dict(named), device)


def _settings_of(like: Example | None) -> dict[str, Any]:
    """The example's keyword arguments that hold no tensor."""
    return {k: v for k, v in like.kwargs.items() if not tensors_in(v)} if like else {}
