"""The uncompiled forward, which answers the calls that a graph's assumptions do not cover."""

import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.runtime.spilling import spill
from sparsify.runtime.storages import memory_of


class Source:
    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module = module
        self.forward = forward
        self._parked: list[tuple[Tensor, torch.device]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._parked:
            self._unpark()
        return self.forward(*args, **kwargs)

    def park(self, in_use: Iterable[Tensor]) -> None:
        """Moves weights that the graph has replaced out of the way, until a call needs them."""
        kept = {memory_of(tensor) for tensor in in_use}
        spare = [
            tensor
            for tensor in itertools.chain(self.module.parameters(), self.module.buffers())
            if tensor.layout == torch.strided and memory_of(tensor) not in kept
        ]
        spill(spare)
        for tensor in spare:
            if tensor.is_cuda:
                self._parked.append((tensor, tensor.device))
                tensor.data = tensor.data.cpu()

    def _unpark(self) -> None:
        with _moving, torch.inference_mode(False):
            for tensor, device in self._parked:
                tensor.data = tensor.data.to(device)
            self._parked = []


_moving = threading.Lock()
