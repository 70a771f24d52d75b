"""NVIDIA's driver, through the `cuda-bindings` that a CUDA build of torch brings."""

import functools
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


class Context:
    """Makes a device current. A thread has no context until torch first calls the runtime on it."""

    def __init__(self, device_index: int) -> None:
        self._context = primary_context(device_index)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent")
