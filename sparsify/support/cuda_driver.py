"""NVIDIA's driver, through the `cuda-bindings` that a CUDA build of torch brings."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""


@functools.cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    """What the function returns through its first pointer, if anything."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status:
        raise DriverError(f"{name} failed: {status.name}")
    return results[0] if results else None


@functools.cache
def primary_context(device_index: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device_index))


@contextlib.contextmanager
def in_context(device_index: int) -> Iterator[None]:
    """A thread has no context until torch first calls the runtime on it."""
    call("cuCtxPushCurrent", primary_context(device_index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")
