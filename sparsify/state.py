"""Lets a model be run for sparsify's own purposes without advancing anything."""

import collections
import contextlib
import copy
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MUTABLE = (list, dict, set, collections.deque)
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_INTERCEPTED = ("forward", "_compiled_call_impl")  # sparsify replaces these itself
# How to read and write the state of each kind of generator that a module may own.
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}


class Snapshot:
    """The attributes, containers and tensors of some modules, as they are now."""

    def __init__(self, root: nn.Module) -> None:
        self._objects: list[tuple[nn.Module, Any, Any]] = []
        self._tensors: list[tuple[nn.Module, Tensor, int, Tensor]] = []
        self._generators: list[tuple[nn.Module, Any, Any]] = []
        seen: set[int] = set()
        for module in root.modules():
            self._objects.append((module, module, _contents(module)))
            for _, value in _contents(module):
                self._remember(module, value, seen, depth=3)

    def _remember(self, owner: nn.Module, value: Any, seen: set[int], depth: int) -> None:
        if id(value) in seen or isinstance(value, nn.Module | type) or callable(value):
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            if not value.is_inference() and value.layout == torch.strided:
                self._tensors.append((owner, value, value._version, value.detach().clone()))
        elif type(value) in _GENERATORS:
            self._generators.append((owner, value, _GENERATORS[type(value)][0](value)))
        elif isinstance(value, np.ndarray):
            self._objects.append((owner, value, value.copy()))
        elif depth and (isinstance(value, (*_MUTABLE, tuple)) or _is_plain_object(value)):
            contents = _contents(value)
            self._objects.append((owner, value, contents))
            for _, item in contents:
                self._remember(owner, item, seen, depth - 1)

    def restore(self) -> set[nn.Module]:
        """Undoes every change, and returns the modules that had any."""
        changed = set()
        for owner, value, contents in self._objects:
            if not _unchanged(value, contents):
                changed.add(owner)
                _refill(value, contents)
        for owner, generator, state in self._generators:
            read, write = _GENERATORS[type(generator)]
            if not _same_state(read(generator), state):
                changed.add(owner)
                write(generator, state)
        for index, (owner, tensor, version, saved) in enumerate(self._tensors):
            # Writes through `.data` leave no version.
            if tensor._version != version or not _same_values(tensor, saved):
                changed.add(owner)
                if tensor.shape == saved.shape:
                    tensor.data.copy_(saved)
                else:
                    tensor.data = saved.clone()
                self._tensors[index] = (owner, tensor, tensor._version, saved)
        return changed


@contextlib.contextmanager
def rehearsal(snapshot: Snapshot, device: torch.device) -> Iterator[None]:
    """Whatever runs inside leaves the modules and the random generators as it found them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        snapshot.restore()
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """The modes that compiling and loading need, whichever the caller is in."""
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.inference_mode(False), torch.no_grad(), current:
        yield


def _is_plain_object(value: Any) -> bool:
    """Counters and caches, but not the handles of libraries, such as loggers and files."""
    library = type(value).__module__.partition(".")[0]
    return hasattr(value, "__dict__") and library not in ("builtins", "logging", "_io", "torch")


def _contents(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, (*_MUTABLE, tuple)):
        return list(enumerate(value))
    skipped = _INTERCEPTED if isinstance(value, nn.Module) else ()
    return [(name, item) for name, item in vars(value).items() if name not in skipped]


def _unchanged(value: Any, contents: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.tobytes() == contents.tobytes()
    now = _contents(value)
    return len(now) == len(contents) and all(
        key == old_key and item is old
        for (key, item), (old_key, old) in zip(now, contents, strict=True)
    )


def _refill(value: Any, contents: Any) -> None:
    if isinstance(value, np.ndarray):
        value[...] = copy.copy(contents)
    elif isinstance(value, dict):
        value.clear()
        value.update(contents)
    elif isinstance(value, set):
        value.clear()
        value.update(item for _, item in contents)
    elif isinstance(value, list | collections.deque):
        value.clear()
        value.extend(item for _, item in contents)
    else:
        for name, _ in _contents(value):
            del vars(value)[name]
        vars(value).update(contents)


def _same_state(now: Any, then: Any) -> bool:
    return (
        torch.equal(now, then)
        if isinstance(now, Tensor)
        else pickle.dumps(now) == pickle.dumps(then)
    )


def _same_values(tensor: Tensor, saved: Tensor) -> bool:
    if tensor.shape != saved.shape:
        return False
    return torch.equal(tensor, saved) or bool((tensor.eq(saved) | saved.ne(saved)).all())
