"""Independent branches, recorded side by side in a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from sparsify.runtime.cuda_graphs import has_graphs
from sparsify.runtime.replay import lane_of


class SideBySide(nn.Module):
    """Gives every branch all the values, and returns each one's result.

    Memory is safe without `record_stream`: the inputs outlive the join, and a side stream reuses
    what it freed only after the next fork. That needs one forking stream, so anywhere but on the
    lane's the branches take turns.
    """

    def __init__(self, branches: Sequence[Callable[..., Any]], device: torch.device) -> None:
        super().__init__()
        self._branches = branches
        self._device = device

    def forward(self, *values: Any) -> list[Any]:
        lane = lane_of(self._device) if has_graphs(self._device) else None
        if lane is None or not lane.is_aside():
            return [branch(*values)[0] for branch in self._branches]
        main, sides = lane.capture_stream, lane.side_streams[: len(self._branches)]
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
