"""Tensors that follow from sizes alone, such as anchors, computed once for each size."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.support import private
from sparsify.support.modes import is_being_transformed

MOST_ENTRIES = 64
_MOST_BYTES = 64 << 20  # not counting the newest entry

_adding = threading.Lock()


@dataclass
class _Entry:
    values: tuple[Any, ...]
    tensors: list[Tensor]
    stream: int | None  # on which a GPU computed them


class Memo(nn.Module):
    """`body` is a traced part that takes shapes. No graph returns its results or writes to them."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        vars(self)["body"] = body  # not a child, which users could reach
        self.training = False
        self._device: torch.device = body.device
        self._entries: dict[tuple[torch.Size, ...], _Entry] = {}
        self._captured: dict[int, _Entry] = {}  # by a user's own CUDA graph, which reads them

    body: Any

    def __deepcopy__(self, _: Any) -> "Memo":
        return Memo(self.body)

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        shapes = tuple([tensor.shape for tensor in tensors])
        if is_being_transformed():
            return self._under_a_tracer(shapes)
        entry = self._entries.get(shapes) or self._add(shapes)
        if entry.stream is not None:
            self._keep_alive(entry)
        return entry.values

    def _under_a_tracer(self, shapes: tuple[torch.Size, ...]) -> Any:
        if not all(type(size) is int for shape in shapes for size in shape):
            return self.body.run_graph(*shapes)
        with private.without_dispatch_modes(), private.without_torch_function():
            return self.body.run_graph(*shapes)

    def _add(self, shapes: tuple[torch.Size, ...]) -> _Entry:
        with torch.inference_mode(False), torch.no_grad():
            values = self.body.run_graph(*shapes)
        entry = _Entry(values, [value for value in values if isinstance(value, Tensor)], None)
        if self._device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return entry  # nothing has been computed yet
            entry.stream = private.current_raw_stream(self._device.index)
            torch.cuda.current_stream(self._device).synchronize()  # other streams will not wait
        with _adding:
            entries = self._entries
            while len(entries) >= MOST_ENTRIES or _bytes_in(list(entries.values())) > _MOST_BYTES:
                del entries[next(iter(entries))]
            return entries.setdefault(shapes, entry)

    def _keep_alive(self, entry: _Entry) -> None:
        """For work that is still to run when the entry is dropped."""
        if torch.cuda.is_current_stream_capturing():
            self._captured[id(entry)] = entry
        elif private.current_raw_stream(self._device.index) != entry.stream:
            for tensor in (tensor for tensor in entry.tensors if tensor.is_cuda):
                tensor.record_stream(torch.cuda.current_stream(self._device))


def _bytes_in(entries: list[_Entry]) -> int:
    return sum(t.untyped_storage().nbytes() for entry in entries for t in entry.tensors)


def recall(memo: Memo, *tensors: Tensor) -> tuple[Any, ...]:
    return memo.forward(*tensors)


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Has no elements. A memo runs the model's operations on these, to learn later shapes."""
    return torch.empty(shape, dtype=dtype, device="meta")


def on_host(like: Tensor, is_batch: bool) -> Tensor:
    """For a real operation that has nothing to compute, since a batch has lost its rows."""
    if is_batch:
        return torch.empty((0, *like.shape[1:]), dtype=like.dtype, device="cpu")
    return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)


def with_rows(result: Tensor, *batches: Tensor) -> Tensor:
    """A blank for what that operation gives with the rows of `batches`, which broadcast."""
    if result.shape[0]:
        raise ValueError("its first axis is no batch")
    rows = torch.broadcast_tensors(*(blank(batch.shape[:1], batch.dtype) for batch in batches))[0]
    dtype = torch.float32 if result.is_floating_point() else result.dtype  # despite any autocast
    return blank((rows.shape[0], *result.shape[1:]), dtype)
