"""Finds the largest parts of a model that graphs reproduce.

The model runs once. Whenever Python code calls a module, that module is traced with the arguments
at hand. A child that cannot be traced becomes one node of the graph, and when that node runs,
its own children get the same chance.
"""

import contextlib
import functools
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from sparsify.capture.attributes import watching_writes
from sparsify.capture.copying import has_hooks, stale_weights
from sparsify.capture.proxy import Untraceable
from sparsify.capture.tracer import Tracer
from sparsify.comparison import mismatch, rounding
from sparsify.errors import SparsifyError, SparsifyWarning, one_line
from sparsify.example import Example
from sparsify.runtime.module import CompiledModule
from sparsify.runtime.operations import LAYER_OPERATIONS, operation
from sparsify.runtime.python_part import PythonPart
from sparsify.runtime.source import Source
from sparsify.state import Snapshot, rehearsal
from sparsify.structure import cloned, map_tensors, tensors_in

HAS_HOOKS = "has hooks"
_STATEFUL = "changes its own state when it runs"
_tracing = threading.Lock()  # tracing replaces builtins, and two threads would restore each other's


@dataclass(frozen=True)
class Captured:
    root: CompiledModule
    python_parts: dict[str, str]  # each one's path, and why it stays Python


def capture(model: nn.Module, example: Example, original: nn.Module) -> Captured:
    """`model` is the copy of `original`. Traced parts inside Python code replace its forwards."""
    snapshot, untouched = Snapshot(model), Snapshot(original)
    with _tracing:
        with rehearsal(snapshot, example.device), watching_writes() as written:
            try:
                example.try_on(model)
            finally:
                reaches_original = untouched.restore()
            stateful = snapshot.restore() | written
        if reaches_original:
            raise SparsifyError(
                "sparsify works on a copy of the model, but running the copy changed the model "
                "itself, as a hook that names it by a global does; make the hook a method"
            )
        del untouched
        chain = _Chain(model, example.device, stateful)
        with rehearsal(snapshot, example.device), chain.intercepting():
            example.run(model)
    if stale := stale_weights(original) & chain.bypassed_modules():
        warnings.warn(
            f"{min(stale)!r} is used without being called, so the source model never refreshes its "
            "pruned weight, while the compiled one uses weight_orig * weight_mask; call "
            "torch.nn.utils.prune.remove on it to make them agree",
            SparsifyWarning,
            stacklevel=4,
        )
    return chain.assemble()


class _Chain:
    def __init__(self, model: nn.Module, device: torch.device, stateful: set[nn.Module]) -> None:
        self._model = model
        self._device = device
        self._paths = {module: path for path, module in model.named_modules()}
        self._forwards: dict[nn.Module, Callable[..., Any]] = {m: m.forward for m in self._paths}
        # A hooked module stays Python anyway, and its hook, not its forward, may be what writes.
        self._untraceable = {module: _STATEFUL for module in stateful if not has_hooks(module)}
        self._parts: dict[nn.Module, CompiledModule | None] = {}
        self._called: dict[nn.Module, None] = {}
        self._hooks_ran: set[nn.Module] = set()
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
        self._hooks_ran.add(module)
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
        if self._untraceable.get(module) == _STATEFUL or not (is_root or _may_hold_a_layer(module)):
            return None
        # A lone layer that depends on shapes (TensorFlow's "same" padding) has no children to
        # compile instead, so it gets a graph for shapes like the example's.
        is_lone = not any(map(_may_hold_a_layer, module.children()))
        for may_specialise in [False] * (module not in self._untraceable) + [True] * is_lone:
            self._is_busy = True
            try:
                with torch.no_grad():
                    snapshot = Snapshot(module)
                    part = self._trace(module, snapshot, (args, kwargs), may_specialise)
                    self._verify(part, module, snapshot, (args, kwargs))
            except Untraceable as cause:
                self._untraceable.setdefault(module, str(cause))
                continue
            finally:
                self._is_busy = False
            has_layer = any(operation(node) in LAYER_OPERATIONS for node in part.graph.nodes)
            part.source = Source(module, self._forwards[module])
            return part if has_layer or (is_root and not may_specialise) else None
        return None

    def _trace(
        self, module: nn.Module, snapshot: Snapshot, call: Any, may_specialise: bool
    ) -> CompiledModule:
        known = (self._paths, self._forwards, self._untraceable)
        self._tracer = Tracer(*known, self._device, may_specialise)
        try:
            with rehearsal(snapshot, self._device):
                return self._tracer.trace(module, *cloned(call))
        finally:
            self._tracer = None

    def _verify(
        self, part: CompiledModule, module: nn.Module, snapshot: Snapshot, call: Any
    ) -> None:
        """Two calls in a row, with different values, must do what they do in eager."""

        def outcome(forward: Callable[..., Any]) -> tuple[Any, Any, set[nn.Module]]:
            calls = [cloned(call), map_tensors(call, _other_values)]
            with rehearsal(snapshot, self._device):
                results = [cloned(forward(*args, **kwargs)) for args, kwargs in calls]
                return (results, calls), _generators(self._device), snapshot.restore()

        try:
            actual, drawn, changed = outcome(part)
            expected, should_draw, should_change = outcome(self._forwards[module])
        except Exception as error:
            raise Untraceable(f"could not be checked once traced ({one_line(error)})") from None
        if drawn != should_draw:
            raise Untraceable("draws random numbers that do not depend on its input")
        if changed != should_change:
            raise Untraceable("changes a module's state when it runs")
        dtypes = [tensor.dtype for tensor in tensors_in(expected)]
        tolerance = 4 * max((rounding(dtype) for dtype in dtypes), default=0.0)
        if problem := mismatch(actual, expected, tolerance):
            raise Untraceable(f"behaves differently when traced: the result {problem}")

    def bypassed_modules(self) -> set[str]:
        """Those whose weights a graph reads, although nothing calls them."""
        guards = [part.guard for part in self._parts.values() if part and part.guard]
        read = {module for guard in guards for module, _, _ in guard.reads}
        return {self._paths[module] for module in read - self._hooks_ran}

    def assemble(self) -> Captured:
        parts = {module: part for module, part in self._parts.items() if part is not None}
        model = self._model
        if type(model).__call__ is not nn.Module.__call__ and not isinstance(model, fx.GraphModule):
            self._untraceable.setdefault(model, "has its own __call__")
        root = None if has_hooks(model) or model in self._untraceable else parts.pop(model, None)
        if root is None:
            root = CompiledModule.around(self._model)
            root.device = self._device
        root.nested = tuple(parts.values())
        if root.calls_python:
            root.keep_python_model(model)
        else:
            root.guard = None  # no Python runs that could change anything
        for module, part in parts.items():
            install(part, module)
        opaque = [m.module for p in root.parts for m in p.children() if isinstance(m, PythonPart)]
        causes = {
            self._paths[module]: HAS_HOOKS if has_hooks(module) else self._untraceable[module]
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
    """Different even for zeros and token ids, and within the range that the example shows."""
    other = tensor.detach().clone()
    if not other.dim() or not other.numel() or other.layout != torch.strided:
        return other
    rolled = other.roll(1, -1)
    if not other.is_floating_point():
        return other.copy_(rolled)
    ramp = torch.linspace(0, 0.25, other.shape[-1], device=other.device)
    return other.copy_(0.75 * rolled + ramp)


def _generators(device: torch.device) -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state()
    states = [
        torch.get_rng_state(),
        *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else []),
    ]
    return (
        random.getstate(),
        np.asarray(key).tobytes(),
        position,
        [s.numpy().tobytes() for s in states],
    )
