"""Loads and launches machine code, from NVRTC and from Triton alike."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparsify.ir.hardware import shared_percent
from sparsify.support.cuda_driver import DriverError, bindings, call

_TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class Boxes:
    """An NHWC tensor, cut into boxes. Every tuple runs (channels, images, columns, rows)."""

    sizes: tuple[int, int, int, int]
    pixel_stride: int  # more than the channels, in a range of a wider tensor's
    box: tuple[int, int, int, int]  # the elements copied
    steps: tuple[int, int, int, int] = (1, 1, 1, 1)
    itemsize: int = 2

    @property
    def pixel_bytes(self) -> int:
        """In shared memory, which is swizzled by that width: 64 or 128."""
        return self.box[0] * self.itemsize


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Divisor(ctypes.Structure):
    """Mirrors `Divisor` in elementwise.cu."""

    _fields_ = fields(ctypes.c_uint32, "value multiplier shift")

    @staticmethod
    def of(value: int) -> "Divisor":
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, -(-(1 << shift) // value), shift)


class Launch:
    """A launch with all its arguments encoded. It never changes, so threads may share it."""

    def __init__(
        self,
        function: Any,
        grid: tuple[int, int],
        threads: int,
        shared_bytes: int,
        stream: int,
        overlap: bool,
        parameters: Sequence[Any],
    ) -> None:
        driver = bindings()
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared_bytes, stream
        if overlap:
            attribute, ids = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
            attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        addresses = (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
        self._held = parameters, addresses  # keeps the addresses valid
        self._arguments = config, function, ctypes.addressof(addresses), 0

    def __call__(self) -> None:
        call("cuLaunchKernelEx", *self._arguments)


def load_function(cubin: bytes, name: str, shared_bytes: int, capability: int, chip: int) -> Any:
    """Into the current context, for good: a captured graph may use it at any later time.

    On a newer `chip`, no more blocks are resident than that `capability` has shared memory for.
    """
    function = call("cuModuleGetFunction", call("cuModuleLoadData", cubin), name.encode())
    names = bindings().CUfunction_attribute
    limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call("cuFuncSetAttribute", function, limit, shared_bytes)
    if chip:
        share = names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        call("cuFuncSetAttribute", function, share, shared_percent(capability, chip))
    return function


def tensor_map(address: int, boxes: Boxes) -> Any:
    driver, (_, _, width, height) = bindings(), boxes.sizes
    pixel = boxes.itemsize * boxes.pixel_stride
    element = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * boxes.itemsize}"
    spans = [count * step for count, step in zip(boxes.box, boxes.steps, strict=True)]
    room = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    aligned = -ctypes.addressof(room) % _TENSOR_MAP_BYTES
    encoded = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(room, aligned)
    status = _encode_tiled()(
        encoded,
        int(getattr(driver.CUtensorMapDataType, element)),
        4,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 4)(*boxes.sizes),
        (ctypes.c_uint64 * 3)(height * width * pixel, pixel, width * pixel),
        (ctypes.c_uint32 * 4)(*spans),
        (ctypes.c_uint32 * 4)(*boxes.steps),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{boxes.pixel_bytes}B")),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    if status:
        raise DriverError(f"cuTensorMapEncodeTiled failed: {driver.CUresult(status).name}")
    return encoded


@functools.cache
def _encode_tiled() -> Any:
    """By its address, since the bindings' own map lacks the alignment that the driver asks for."""
    address = call("cuGetProcAddress", b"cuTensorMapEncodeTiled", 12_000, 0)
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)
