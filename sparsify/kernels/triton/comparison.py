"""Compares many tensors with a copy of them, in one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsify.kernels.triton.launch import launch

_WORDS = 2048  # of 8 bytes, in a block
_BYTES = 1024  # in a block of what is not aligned to words


class Comparison:
    """Holds the tensors' addresses and not the tensors, so they must be there at each `start`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        spans = [span for span in map(_bytes_of, tensors) if len(span)]
        self._copy = spans[0].new_empty(sum(len(span) + -len(span) % 8 for span in spans))
        blocks, place = [], 0
        for span in spans:
            self._copy[place : place + len(span)] = span
            aligned = 0 if span.data_ptr() % 8 else len(span) // 8 * 8
            for first, end, step in ((0, aligned, 8 * _WORDS), (aligned, len(span), _BYTES)):
                blocks += [
                    (span.data_ptr() + start, place + start, min(step, end - start), step)
                    for start in range(first, end, step)
                ]
            place += len(span) + -len(span) % 8
        self._blocks = torch.tensor(blocks, device=self._copy.device)
        # On the host, where reading it does not wait for the work that is queued after.
        self._flag = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=self._copy.is_cuda)
        self._seen = self._flag.numpy()

    def start(self) -> None:
        """On the current stream."""
        launch(
            "sparsify.kernels.triton.programs:compare",
            len(self._blocks),
            (self._copy, self._blocks, self._flag),
            {"WORDS": _WORDS, "BYTES": _BYTES},
        )

    @property
    def has_differed(self) -> bool:
        """In any run that has ended."""
        return bool(self._seen[0])


def _bytes_of(tensor: Tensor) -> Tensor:
    """A flat view of the memory from its first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)
