"""The compiled model's own copy of the source, which answers what a graph does not cover."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.runtime import settings
from sparsify.runtime.guard import Guard
from sparsify.runtime.state import reachable
from sparsify.runtime.watched import Memory, unwatch
from sparsify.support.spilling import spill
from sparsify.support.storages import is_plain, memory_of

_exposing = threading.RLock()


class SourceModel:
    """Until it is exposed, only sparsify can reach it, so nothing in it needs checking."""

    def __init__(self, model: nn.Module, has_weights: bool = True) -> None:
        self.model = model
        self.has_weights = has_weights  # False if only its Python parts are as compiled
        self.guards: list[Guard] = []
        self.made_by_forward: settings.MadeByForward = {}
        self.is_exposed = False
        self._parked: list[tuple[Tensor, torch.device]] = []
        self._watched: list[Tensor] = []
        self._settings = settings.settings_of(model)

    def changed_settings(self) -> settings.Settings:
        """Numbers and the like, containers, children, functions and hooks."""
        return settings.changes(settings.settings_of(self.model), self._settings)

    def inherit_settings(self, changed: Iterable[tuple[str, str]]) -> None:
        """For a copy, in which these count as changed too."""
        self._settings |= dict.fromkeys(changed, settings.UNKNOWN)

    def expose(self) -> nn.Module:
        """The model, for code that may change it. From now on the guards look out for that."""
        if not self.is_exposed:
            with _exposing:
                if not self.is_exposed:
                    self.unpark()
                    self._watch()
                    self.is_exposed = True
        return self.model

    def _watch(self) -> None:
        guarded = [read.value for guard in self.guards for read in guard.private_tensors]
        sharers = _by_memory([*guarded, *_tensors_of(self.model)])
        suspects: set[Memory] = set()
        memories: dict[int, Memory] = {}
        for address in {memory_of(tensor) for tensor in guarded if is_plain(tensor)} - {0}:
            memory = Memory(sharers[address], suspects)
            memories |= dict.fromkeys(map(id, memory.tensors), memory)
            self._watched += memory.tensors
        for guard in self.guards:
            guard.expose(memories, suspects)

    def release(self) -> None:
        """Before the model passes to other graphs."""
        self.unpark()
        for tensor in self._watched:
            unwatch(tensor)
        self._watched, self.is_exposed = [], False

    def park(self, in_use: Iterable[Tensor]) -> None:
        """Moves weights that the graph has replaced out of the way, until a call needs them."""
        if was_exposed := self.is_exposed:
            self.release()
        kept = {memory_of(tensor) for tensor in in_use if is_plain(tensor)}
        weights = set(map(id, itertools.chain(self.model.parameters(), self.model.buffers())))
        spare = [
            tensor
            for address, (tensor, *others) in _by_memory(_tensors_of(self.model)).items()
            if id(tensor) in weights and address not in kept and not others
        ]
        spill(spare)
        if was_exposed:  # Python code may use them at any time, so they keep their device
            self.expose()
            return
        for tensor in spare:
            if tensor.is_cuda:
                self._parked.append((tensor, tensor.device))
                tensor.data = tensor.data.cpu()

    def unpark(self) -> None:
        if self._parked:
            with _exposing, torch.inference_mode(False):
                for tensor, device in self._parked:
                    tensor.data = tensor.data.to(device)
                self._parked = []


@dataclass
class Source:
    """One graph's module in that copy, and its uncompiled forward."""

    whole: SourceModel
    module: nn.Module
    forward: Callable[..., Any]


def _tensors_of(model: nn.Module) -> list[Tensor]:
    return [value for _, value in reachable(model) if isinstance(value, Tensor)]


def _by_memory(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    groups = collections.defaultdict(list)
    for tensor in {id(tensor): tensor for tensor in tensors if is_plain(tensor)}.values():
        groups[memory_of(tensor)].append(tensor)
    return groups
