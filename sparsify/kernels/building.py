"""Lets calibration find what a kernel would compile, so that workers can compile it first."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Protocol

from sparsify.support.workers import running


class Buildable(Protocol):
    """A picklable, hashable recipe for machine code."""

    def build(self) -> object:
        """Compiles into a cache on disk. Needs no device."""


_built: set[Buildable] = set()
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


def is_dry_run() -> bool:
    return _collected.get() is not None


def deferred(program: Buildable) -> bool:
    """True in a dry run, where the caller must skip building and launching `program`."""
    programs = _collected.get()
    if programs is not None:
        programs.append(program)
    return programs is not None


@contextlib.contextmanager
def building(
    programs: Iterable[Buildable], always: bool = False
) -> Iterator[Callable[[Buildable], str | None]]:
    """Builds in the background, in order. Yields what waits for one, and says why it failed.

    Unless `always`, a handful is left to be built on first use.
    """
    waiting = [program for program in dict.fromkeys(programs) if program not in _built]
    failures: dict[Buildable, str] = {}
    with running([functools.partial(_build, program) for program in waiting], always) as replies:

        def wait_for(program: Buildable) -> str | None:
            while program not in _built and program not in failures and (r := next(replies, None)):
                if r.failure:
                    failures[waiting[r.position]] = r.failure
                else:
                    _built.add(waiting[r.position])
            return failures.get(program)

        yield wait_for


def build_all(programs: Iterable[Buildable], always: bool = False) -> dict[Buildable, str]:
    """Why each program that failed did so."""
    with building(listed := list(programs), always) as wait_for:
        return {program: failure for program in listed if (failure := wait_for(program))}


def _build(program: Buildable) -> None:
    program.build()
