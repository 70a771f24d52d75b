"""Independent branches, recorded side by side in a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from sparsify.runtime.cuda_graphs import capturing


class SideBySide(nn.Module):
    """Gives every branch all the values, and returns each one's result.

    Memory is safe without `record_stream`: the inputs outlive the join, and a side stream reuses
    what it freed only after the next fork. That needs one forking stream, so anywhere but in a
    capture the branches take turns.
    """

    def __init__(self, branches: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        self._branches = branches

    def forward(self, *values: Any) -> list[Any]:
        if (streams := capturing.get()) is None:
            return [branch(*values)[0] for branch in self._branches]
        main, *sides = streams[: 1 + len(self._branches)]
        results = []
        for side in sides:
            side.wait_stream(main)
        try:
            for index, branch in enumerate(self._branches):
                with torch.cuda.stream(sides[index % len(sides)]):
                    results.append(branch(*values)[0])
        finally:
            for side in sides:
                main.wait_stream(side)
        return results
