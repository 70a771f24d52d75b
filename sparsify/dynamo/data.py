"""Calibration data for a piece of dynamo's graph, which need not take what the model takes."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.calibration.data import as_batches
from sparsify.errors import SparsifyError
from sparsify.support.example import Example
from sparsify.support.structure import map_tensors

DATA = "data"
_BY_CALLS = 'pass options={"data": 16} to calibrate on the first 16 calls, with real samples'


def check_data(data: Any, is_int8: bool) -> None:
    if (data is not None) != is_int8:
        raise SparsifyError(
            f'"data" and "dtype": torch.int8 need each other; give batches, or {_BY_CALLS}'
        )
    if isinstance(data, Iterator):
        raise SparsifyError("each of dynamo's graphs reads data again; pass a list or a DataLoader")
    if data is not None and not (type(data) is int and data > 0):
        as_batches(data)


class PieceData:
    """`data` is the number of calls to gather, or the batches of the whole model."""

    def __init__(self, data: Any, has_dynamic_batch: bool) -> None:
        self._data, self._has_dynamic_batch = data, has_dynamic_batch
        self._calls: dict[Any, list[Any]] = {}

    def is_gathering(self, setting: Any, inputs: Sequence[Any]) -> bool:
        """Keeps the call if more are needed. They stay, for when the weights change."""
        if (
            type(self._data) is not int
            or len(own := self._calls.setdefault(setting, [])) >= self._data
        ):
            return False
        own.append(map_tensors(tuple(inputs), lambda x: x.detach().to("cpu", copy=True)))
        return True

    def batches(self, setting: Any, inputs: Sequence[Any], example: Example) -> Any:
        if self._data is None or type(self._data) is int:
            return self._calls.get(setting)
        given = _arguments_of_the_model()
        places = [next((n for n, arg in enumerate(given) if arg is x), None) for x in inputs]
        if any(n is None for n, x in zip(places, inputs, strict=True) if isinstance(x, Tensor)):
            raise SparsifyError(
                f"it does not take the model's own arguments, so data does not fit it; {_BY_CALLS}"
            )
        return self._fitted(places, inputs, example.batch_size)

    def _fitted(self, places: list[int | None], inputs: Sequence[Any], size: int) -> Iterable[Any]:
        for batch in as_batches(self._data):
            args = batch if isinstance(batch, tuple | list) else [batch]
            if not all(
                n is None or (n < len(args) and isinstance(args[n], Tensor)) for n in places
            ):
                raise SparsifyError(
                    "a batch of data lacks some of the model's positional arguments"
                )
            own = tuple(x if n is None else args[n] for n, x in zip(places, inputs, strict=True))
            count = Example(own, {}, torch.device("cpu")).batch_size
            if self._has_dynamic_batch:
                yield own
                continue
            for start in range(0, count, size):  # the graph holds for this batch size alone
                rows = torch.arange(start, start + size) % count
                yield tuple(
                    x[rows] if isinstance(x, Tensor) and x.shape[:1] == (count,) else x for x in own
                )


def _arguments_of_the_model() -> Sequence[Any]:
    """Of the innermost call of a module that `torch.compile` has wrapped."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        is_call = frame.f_code is nn.Module._call_impl.__code__
        if is_call and hasattr(frame.f_locals["self"], "_orig_mod"):
            return frame.f_locals["args"]  # type: ignore[no-any-return]
    return ()
