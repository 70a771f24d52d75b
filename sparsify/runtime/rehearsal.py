"""Lets a model be run for sparsify's own purposes without advancing anything."""

import contextlib
import functools
import pickle
import random
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsify.runtime.state import Snapshot
from sparsify.support.modes import Dispatched


class Rehearsal:
    """Whatever runs inside a call of it leaves the model and the random generators as they were.

    torch's operators draw from a generator of the rehearsal's own, the same numbers each time.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self.snapshot = Snapshot(nn.Module() if model is None else model)
        self.draws: bool | None = None  # unknown until the model has run
        self._generators: dict[torch.device, torch.Generator] = {}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self._generators = {}
        # A mode would distort timings, so a model that draws nothing is spared it.
        mode = contextlib.nullcontext() if self.draws is False else Dispatched(self._redirect)
        try:
            with _rewinding_if_alone(), mode:
                yield
            self.draws = bool(self.draws)
        finally:
            self.snapshot.restore()

    def drawn(self) -> dict[torch.device, bytes]:
        """Equal for two runs that have drawn alike."""
        return {place: g.get_state().numpy().tobytes() for place, g in self._generators.items()}

    def _redirect(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_draw(func, args, kwargs):
            return func(*args, **kwargs)
        self.draws = True
        first = args[0].device if isinstance(args[0], Tensor) else "cpu"
        device = torch.device(kwargs.get("device") or first)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        generator = self._generators[device]
        if func is torch.ops.aten.native_dropout.default:
            kept = torch.empty_like(args[0]).bernoulli_(1 - args[1], generator=generator)
            return args[0] * kept / ((1 - args[1]) or 1), kept.bool()
        return _with_generator(func)(*args, **{**kwargs, "generator": generator})


def is_draw(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operator draws from torch's default generator."""
    if func is torch.ops.aten.native_dropout.default:
        return args[2] is not False
    has_own = any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))
    if has_own or _with_generator(func) is None:
        return False
    return "rrelu" not in func.name() or any(args[4:5])


@functools.cache
def _with_generator(func: Any) -> Any:
    """The overload that takes the same arguments and a generator, if there is one."""
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return None

    def parameters(overload: Any) -> set[tuple[str, str]]:
        return {(argument.name, str(argument.type)) for argument in overload._schema.arguments}

    wanted = parameters(func) | {("generator", "Optional[Generator]")}
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next((overload for overload in overloads if parameters(overload) == wanted), None)


@contextlib.contextmanager
def _rewinding_if_alone() -> Iterator[None]:
    """For draws that cannot be redirected. Another thread must never draw a number twice."""
    activity = _activity_of_other_threads()
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        undo = [
            (random.getstate() != python, random.setstate, python),
            (
                pickle.dumps(np.random.get_state()) != pickle.dumps(numpy),
                np.random.set_state,
                numpy,
            ),
            (not torch.equal(torch.get_rng_state(), host), torch.set_rng_state, host),
        ]
        for has_moved, rewind, state in undo:
            # If those threads all slept, any newer one is this run's own.
            if (
                has_moved
                and activity is not None
                and activity.items() <= (_activity_of_other_threads() or {}).items()
            ):
                rewind(state)  # type: ignore[operator]


def _activity_of_other_threads() -> dict[int, bytes] | None:
    """Changes whenever one of them runs. None if the system does not tell."""
    others = sys._current_frames().keys() - {threading.get_ident()}
    tasks = {thread.ident: thread.native_id for thread in threading.enumerate()}
    try:
        return {i: Path(f"/proc/self/task/{tasks[i]}/schedstat").read_bytes() for i in others}
    except (KeyError, OSError):
        return None
