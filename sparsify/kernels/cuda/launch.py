"""The few calls of the CUDA driver that load and launch kernels, through ctypes."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_ZEROS = 1, 0, 3, 2, 0
_TENSOR_MAP_BYTES = 128


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""


@dataclass(frozen=True)
class Boxes:
    """An NHWC tensor, cut into boxes. Every tuple runs (channels, images, columns, rows)."""

    sizes: tuple[int, int, int, int]
    pixel_stride: int  # more than the channels, in a range of a wider tensor's
    box: tuple[int, int, int, int]  # the elements copied
    steps: tuple[int, int, int, int] = (1, 1, 1, 1)


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Attribute(ctypes.Structure):
    _fields_ = [("id", c_int), ("padding", c_int), ("value", c_int * 16)]


class _LaunchConfig(ctypes.Structure):
    _fields_ = [
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    ]


class Launch:
    """A launch with all its arguments encoded. It never changes, so threads may share it."""

    def __init__(
        self,
        function: c_void_p,
        grid: tuple[int, int],
        threads: int,
        shared_bytes: int,
        stream: int,
        overlap: bool,
        parameters: Sequence[Any],
    ) -> None:
        attribute = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        config = _LaunchConfig(
            (*grid, 1), (threads, 1, 1), shared_bytes, stream, attribute, overlap
        )
        self._parameters = parameters  # keeps their addresses valid
        addresses = (c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
        self._call = (byref(config), function, addresses, None)

    def __call__(self) -> None:
        _call("cuLaunchKernelEx", *self._call)


def ensure_context(device_index: int) -> None:
    """A thread has no context until torch first calls the runtime on it."""
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    if not context:
        _call("cuCtxSetCurrent", _primary_context(device_index))


def load_function(cubin: bytes, name: str, shared_bytes: int) -> c_void_p:
    """Into the current context, for good: a captured graph may use it at any later time."""
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), cubin)
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return function


def tensor_map(address: int, boxes: Boxes) -> Any:
    _, _, width, height = boxes.sizes
    pixel = 2 * boxes.pixel_stride
    room = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    aligned = -ctypes.addressof(room) % _TENSOR_MAP_BYTES
    encoded = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(room, aligned)
    _call(
        "cuTensorMapEncodeTiled",
        encoded,
        _UINT16,
        4,
        c_void_p(address),
        (c_uint64 * 4)(*boxes.sizes),
        (c_uint64 * 3)(height * width * pixel, pixel, width * pixel),
        (c_uint32 * 4)(*[count * step for count, step in zip(boxes.box, boxes.steps, strict=True)]),
        (c_uint32 * 4)(*boxes.steps),
        _NO_INTERLEAVE,
        _SWIZZLE_128B,
        _L2_PROMOTION_128B,
        _FILL_ZEROS,
    )
    return encoded


@functools.cache
def _primary_context(device_index: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), device_index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    status = getattr(_library(), name)(*arguments)
    if status:
        reason = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(reason))
        raise DriverError(
            f"{name} failed: {(reason.value or b'unknown error').decode()} ({status})"
        )
