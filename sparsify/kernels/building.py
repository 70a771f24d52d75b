"""Lets calibration find what a kernel would compile, so that workers can compile it first."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol


class Buildable(Protocol):
    """A picklable, hashable recipe for machine code."""

    def build(self) -> object:
        """Compiles into a cache on disk. Needs no device."""


_collected: ContextVar[list[Buildable] | None] = ContextVar("collected", default=None)


@contextlib.contextmanager
def dry_run() -> Iterator[list[Buildable]]:
    """Inside, kernels launch none of their own code, and list it instead."""
    programs: list[Buildable] = []
    token = _collected.set(programs)
    try:
        yield programs
    finally:
        _collected.reset(token)


def deferred(program: Buildable) -> bool:
    """True in a dry run, where the caller must skip building and launching `program`."""
    programs = _collected.get()
    if programs is not None:
        programs.append(program)
    return programs is not None
