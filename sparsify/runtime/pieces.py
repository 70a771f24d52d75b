"""Sends a large batch through a graph a few samples at a time, so that it stays in the cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsify.runtime.independence import keeps_samples_apart
from sparsify.runtime.layers import hook_tables, nearest

if TYPE_CHECKING:
    from sparsify.runtime.module import CompiledModule


def may_run_in_pieces(part: "CompiledModule") -> bool:
    if part.convention is None or part.device.type != "cpu" or not part.is_pure:
        return False
    return keeps_samples_apart(part, [rank for rank, _, _ in part.convention.tensors])


def read_piece_sizes(part: "CompiledModule", saved: list[list[int]]) -> dict[tuple[int], int]:
    """A file's sizes are only hints, so the graph is proved again."""
    sizes = {(batch,): size for batch, size in saved if type(batch) is type(size) is int}
    sizes = {key: size for key, size in sizes.items() if 0 <= size < key[0]}
    return sizes if any(sizes.values()) and may_run_in_pieces(part) else {}


def piece_size(
    part: "CompiledModule", sizes: Mapping[tuple[int], int], tensors: Sequence[Tensor]
) -> int:
    """How many samples of this call go at a time, or 0 for all. `sizes` is by batch size."""
    if not any(sizes.values()):
        return 0
    batch = len(tensors[0])
    size = sizes[nearest(sizes, (max(1, batch),))]
    if not 0 < size < batch or not all(_may_be_cut(tensor, batch) for tensor in tensors):
        return 0
    return 0 if any(hook_tables(region for _, region in part.regions())) else size


def run_in_pieces(run: Callable[..., Any], size: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Only for a graph that `may_run_in_pieces`."""
    batch, outputs = len(tensors[0]), None
    for start in range(0, batch, size):
        results = run(*(tensor[start : start + size] for tensor in tensors))
        results = results if isinstance(results, list | tuple) else (results,)
        outputs = outputs or tuple(_room_for(batch, result) for result in results)
        for index, output in enumerate(outputs):
            output[start : start + size] = results[index]
        del results  # so that the next piece reuses the same, warm buffers
    assert outputs is not None
    return outputs


def _may_be_cut(tensor: Tensor, batch: int) -> bool:
    """Results follow an input's strides, and only these are sure to keep the batch outermost."""
    is_usual = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return len(tensor) == batch and is_usual and not needs_grad


def _room_for(batch: int, piece: Tensor) -> Tensor:
    order = [0, *sorted(range(1, piece.dim()), key=piece.stride, reverse=True)]
    shape = (batch, *piece.shape[1:])
    return torch.empty_permuted(shape, order, dtype=piece.dtype, device=piece.device)
