"""Keeps track of the tensors that do not come from the inputs: who made them, and who writes."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from sparsify.capture.first_run import CHANGES_OUTSIDE, STATEFUL, written_by
from sparsify.capture.observer import Observer, Scope
from sparsify.capture.recording import Recording, leaves
from sparsify.capture.sizes import Untraceable
from sparsify.capture.subject import StartAgain, Subject
from sparsify.ir.layer import tf32_allowed
from sparsify.runtime.guard import Read
from sparsify.runtime.naming import free_name
from sparsify.runtime.rehearsal import is_draw
from sparsify.support.modes import autocast_dtype
from sparsify.support.storages import is_plain, same_tensor
from sparsify.support.structure import (
    tensors_in,
)

_HOST = torch.device("cpu")
_ALIASES = ("aten::view", "aten::alias", "aten::detach", "aten::lift_fresh")


class Constants(Recording):
    """Holds them for the graph, and has the observer guard those that the trace did not make."""

    def __init__(self, subject: Subject, is_warm: bool) -> None:
        super().__init__(subject.device)
        self.settles = False
        self._subject = subject
        self._is_warm = is_warm
        self._observer = Observer(subject.paths, subject.shared)
        self._modes = self._modes_now()
        self._stack: list[nn.Module] = []
        self._open: list[Scope] = []
        self._scopes: list[Scope] = []
        self._attributes: dict[str, Any] = {}
        self._constants: dict[int, tuple[str, Tensor]] = {}
        self._used: dict[torch.UntypedStorage, None] = {}  # by a constant of the graph
        self._noted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._fresh: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._aliases: dict[Any, fx.Node] = {}
        self._overwritten: dict[int, tuple[Tensor, Tensor, nn.Module]] = {}

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Runs code that is no part of the graph."""
        was = self.is_recording, self._observer.is_paused
        self.is_recording, self._observer.is_paused = False, True
        try:
            yield
        finally:
            self.is_recording, self._observer.is_paused = was

    def _before(self, name: str, constants: list[Tensor], args: Any, kwargs: Any) -> None:
        self._check_modes()
        for tensor in constants:
            if not is_plain(tensor):
                raise Untraceable("has a sparse or quantised weight, or one of a subclass")
            storage = tensor.untyped_storage()
            if (node := self._aliases.get(_place_of(tensor))) is not None:
                self.nodes[tensor] = node
            elif storage in self.memories:
                raise Untraceable("hands a tensor to code that cannot be traced")
            elif storage not in self._fresh and (
                storage not in self._noted or id(tensor) in self._observer.known
            ):
                self._observer.note_tensor(tensor)
                self._noted.add(storage)
        tensors = [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]
        self.hides_grad_mode |= len(tensors) > len(constants) and not torch.is_grad_enabled()
        if name == "data" and len(args) == 2 and constants:  # an assignment
            self._before_write(args[0])
        if (
            not tensors
            and callable(getattr(torch, name, None))
            and name[0] != "_"
            and name != "device"
        ):
            for option in {"dtype", "device"} - {k for k, v in kwargs.items() if v is not None}:
                self._observer.note_mode(f"default {option}")

    def _on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_recording:
            return func(*args, **kwargs)
        was_inside = self.is_inside
        with self._inside():
            given = [t for t in leaves((args, kwargs)) if isinstance(t, Tensor) and is_plain(t)]
            memories = [tensor.untyped_storage() for tensor in given]
            is_constant = self.memories.isdisjoint(memories)
            if not was_inside and func.name() not in _ALIASES:
                raise Untraceable("runs native code or TorchScript, which cannot be traced")
            if is_draw(func, args, kwargs) and is_constant and not self.is_emitting:
                raise Untraceable("draws random numbers that do not depend on its input")
            written = [
                t
                for t in written_by(func, args, kwargs)
                if t.untyped_storage() not in self.memories
            ]
            if self.is_emitting:  # a torch function may fill a tensor that it has just made
                written = [t for t in written if t.untyped_storage() not in self._fresh]
            if written and not is_constant:
                raise Untraceable("writes to a tensor that is no function of its inputs")
            before = [(tensor, self._before_write(tensor)) for tensor in written]
            result = func(*args, **kwargs)
            if any(old is not None and not same_tensor(new, old) for new, old in before):
                raise Untraceable("changes a constant after using it")
            for tensor in (t for t in tensors_in(result) if is_plain(t)):
                if tensor.untyped_storage() not in memories or func.name() == "aten::lift_fresh":
                    self._fresh.add(tensor.untyped_storage())
                if (
                    is_constant
                    and tensor.is_floating_point()
                    and given
                    and not any(t.is_floating_point() for t in given)
                ):
                    self._observer.note_mode("default dtype")
            if not was_inside and given and given[0] in self.nodes:
                # An autograd function has returned its input.
                self._aliases[_place_of(given[0])] = self.nodes[given[0]]
            return result

    def _before_write(self, tensor: Tensor) -> Tensor | None:
        """Its values, if the graph holds them."""
        storage = tensor.untyped_storage()
        if storage not in self._fresh and id(tensor) not in self._overwritten:
            if any(
                read.how == "content" and read.owner.untyped_storage() is storage
                for read in self._shared_tensors()
            ):
                raise Untraceable(CHANGES_OUTSIDE)
            if not any(
                t.untyped_storage() is storage and _place_of(t) == _place_of(tensor)
                for t, _, _ in self._overwritten.values()
            ):
                self._overwritten[id(tensor)] = tensor, tensor.clone(), self._stack[-1]
        return tensor.clone() if storage in self._used else None

    def _shared_tensors(self) -> Iterator[Read]:
        reads = (read for scope in (*self._open, *self._scopes) for read in scope.reads.values())
        return (read for read in reads if isinstance(read.owner, Tensor))

    def _judge_weights(self, root: nn.Module) -> None:
        writers = [
            m for tensor, old, m in self._overwritten.values() if not same_tensor(tensor, old)
        ]
        self.settles |= bool(writers)
        if writers and self._is_warm:
            self._subject.effects.untraceable |= {m: STATEFUL for m in writers if m is not root}
            raise Untraceable(STATEFUL) if root in writers else StartAgain

    def _constant(self, tensor: Tensor) -> fx.Node:
        held = self._constants.get(id(tensor))
        if held is None or _place_of(self._attributes[held[0]]) != _place_of(tensor):
            # An alias, since the source's own tensor may be watched later.
            name = self._hold(f"{self._subject.paths[self._stack[-1]]}_constant", tensor.detach())
            held = self._constants[id(tensor)] = name, tensor
            self._used[tensor.untyped_storage()] = None
        node = self.graph.get_attr(held[0])
        self.annotate(node, tensor)
        node.meta["origin"] = id(tensor)
        return node

    def _hold(self, wish: str, value: Any) -> str:
        with self._aside():
            name = free_name(wish, self._attributes.__contains__, self._subject.taken_names)
        self._attributes[name] = value
        return name

    def _annotations(self) -> dict[str, Any]:
        return {"module": self._subject.paths[self._stack[-1]]}

    def _modes_now(self) -> tuple[Any, ...]:
        autocast = autocast_dtype(self._device), autocast_dtype(_HOST)
        attention = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()
        return autocast, (
            tf32_allowed(False),
            tf32_allowed(True),
            torch.get_default_dtype(),
            attention,
        )

    def _check_modes(self) -> None:
        now = self._modes_now()
        if now != self._modes:
            what = "autocast" if now[0] != self._modes[0] else "torch's settings"
            raise Untraceable(f"changes {what} inside forward")


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return (
        tensor.untyped_storage(),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
    )
