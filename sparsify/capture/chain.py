"""Finds the largest parts of a model that graphs reproduce.

The model runs once. Whenever Python code calls a module, that module is traced with the arguments
at hand. A child that cannot be traced becomes one node of the graph, and when that node runs,
its own children get the same chance.
"""

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsify.capture.copying import has_hooks
from sparsify.capture.proxy import Untraceable
from sparsify.capture.tracer import Tracer
from sparsify.comparison import mismatch, rounding
from sparsify.errors import one_line
from sparsify.example import Example
from sparsify.runtime.module import CompiledModule
from sparsify.runtime.operations import LAYER_OPERATIONS, operation
from sparsify.runtime.python_part import PythonPart
from sparsify.runtime.source import Source
from sparsify.state import Snapshot, rehearsal
from sparsify.structure import cloned, map_tensors, tensors_in

_STATEFUL = "changes its own state when it runs"
_tracing = threading.Lock()  # tracing replaces builtins, and two threads would restore each other's


@dataclass(frozen=True)
class Captured:
    root: CompiledModule
    python_parts: dict[str, str]  # each one's path, and why it stays Python


def capture(model: nn.Module, example: Example) -> Captured:
    """`model` is sparsify's own copy. Traced parts inside Python code replace its forwards."""
    snapshot = Snapshot(model)
    with rehearsal(snapshot, example.device):
        example.try_on(model)
        stateful = snapshot.restore()
    chain = _Chain(model, example.device, dict.fromkeys(stateful, _STATEFUL))
    with _tracing, rehearsal(snapshot, example.device), chain.intercepting():
        example.run(model)
    return chain.assemble()


class _Chain:
    def __init__(
        self, model: nn.Module, device: torch.device, untraceable: dict[nn.Module, str]
    ) -> None:
        self._model = model
        self._device = device
        self._paths = {module: path for path, module in model.named_modules()}
        self._forwards: dict[nn.Module, Callable[..., Any]] = {m: m.forward for m in self._paths}
        self._untraceable = untraceable
        self._parts: dict[nn.Module, CompiledModule | None] = {}
        self._called: dict[nn.Module, None] = {}
        self._is_busy = False
        self._tracer: Tracer | None = None

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Catches each module's call before its hooks, and its forward after them."""
        own_forwards = {m: vars(m)["forward"] for m in self._paths if "forward" in vars(m)}
        for module, forward in self._forwards.items():
            vars(module)["_compiled_call_impl"] = functools.partial(self._on_call, module)
            on_forward = functools.partial(self._on_forward, module)
            vars(module)["forward"] = functools.update_wrapper(on_forward, forward, updated=())
        try:
            yield
        finally:
            for module in self._paths:
                del vars(module)["_compiled_call_impl"], vars(module)["forward"]
            for module, forward in own_forwards.items():
                vars(module)["forward"] = forward

    def _on_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._tracer is not None and self._tracer.is_recording:
            return self._tracer.call_module(module, args, kwargs)
        return module._call_impl(*args, **kwargs)

    def _on_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_busy:
            return self._forwards[module](*args, **kwargs)
        self._called[module] = None
        if module not in self._parts:
            self._parts[module] = self._attempt(module, args, kwargs)
        part = self._parts[module]
        if part is not None and part.convention is not None:
            if not isinstance(part.convention.match(args, kwargs), str):
                return part(*args, **kwargs)
            self._parts[module] = None
            self._untraceable[module] = "is called with arguments of more than one kind"
        return self._forwards[module](*args, **kwargs)

    def _attempt(self, module: nn.Module, args: Any, kwargs: Any) -> CompiledModule | None:
        is_root = module is self._model
        if module in self._untraceable or not (is_root or _may_hold_a_layer(module)):
            return None
        snapshot = Snapshot(module)
        self._is_busy = True
        try:
            with torch.no_grad():
                part = self._trace(module, snapshot, args, kwargs)
                self._verify(part, module, snapshot, (args, kwargs))
        except Untraceable as cause:
            self._untraceable[module] = str(cause)
            return None
        finally:
            self._is_busy = False
        has_layer = any(operation(node) in LAYER_OPERATIONS for node in part.graph.nodes)
        part.source = Source(module, self._forwards[module])
        return part if has_layer or is_root else None

    def _trace(
        self, module: nn.Module, snapshot: Snapshot, args: Any, kwargs: Any
    ) -> CompiledModule:
        self._tracer = Tracer(self._paths, self._forwards, self._untraceable, self._device)
        try:
            with rehearsal(snapshot, self._device):
                generators = _python_generators()
                part = self._tracer.trace(module, *cloned((args, kwargs)))
                if _python_generators() != generators:
                    raise Untraceable("draws random numbers in Python")
                return part
        finally:
            self._tracer = None

    def _verify(
        self, part: CompiledModule, module: nn.Module, snapshot: Snapshot, call: Any
    ) -> None:
        """Two calls in a row, with different values, must do what they do in eager."""

        def outcome(forward: Callable[..., Any]) -> tuple[Any, set[nn.Module]]:
            calls = [cloned(call), map_tensors(call, _other_values)]
            with rehearsal(snapshot, self._device):
                results = [cloned(forward(*args, **kwargs)) for args, kwargs in calls]
                return (results, calls), snapshot.restore()

        try:
            (actual, changed), (expected, should_change) = map(
                outcome, (part, self._forwards[module])
            )
        except Exception as error:
            raise Untraceable(f"could not be checked once traced ({one_line(error)})") from None
        dtypes = [tensor.dtype for tensor in tensors_in(expected)]
        tolerance = 4 * max((rounding(dtype) for dtype in dtypes), default=0.0)
        if problem := mismatch(actual, expected, tolerance):
            raise Untraceable(f"behaves differently when traced: the result {problem}")
        if changed != should_change:
            raise Untraceable("changes another module's state when it runs")

    def assemble(self) -> Captured:
        parts = {module: part for module, part in self._parts.items() if part is not None}
        root = None if has_hooks(self._model) else parts.pop(self._model, None)
        if root is None:
            root = CompiledModule.around(self._model)
            root.device = self._device
        root.nested = tuple(parts.values())
        for module, part in parts.items():
            install(part, module)
        opaque = [m.module for p in root.parts for m in p.children() if isinstance(m, PythonPart)]
        causes = {
            self._paths[module]: self._untraceable.get(module, "has hooks")
            for module in dict.fromkeys([*self._called, *opaque])
            if module in self._untraceable or has_hooks(module)
        }
        return Captured(root, causes)


def install(part: CompiledModule, module: nn.Module) -> None:
    """The module keeps its class, attributes and hooks, which Python code may rely on."""
    vars(module)["forward"] = part.forward


def _may_hold_a_layer(module: nn.Module) -> bool:
    plain = (v for m in module.modules() for v in vars(m).values() if isinstance(v, Tensor))
    return any(t.dim() >= 2 for t in (*module.parameters(), *module.buffers(), *plain))


def _other_values(tensor: Tensor) -> Tensor:
    other = tensor.detach().clone()
    is_plain = other.is_floating_point() and other.dim() and other.layout == torch.strided
    return other.copy_(0.75 * other.roll(1, -1)) if is_plain else other


def _python_generators() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
