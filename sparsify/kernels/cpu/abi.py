"""The structures and functions that Python shares with the C source."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int64, c_void_p

import numpy as np

from sparsify.ir import activations

ACTIVATION_CODES = (
    "identity",
    "relu",
    "hardtanh",
    "leaky_relu",
    "silu",
    "hardswish",
    "hardsigmoid",
    "sigmoid",
    "tanh",
    "gelu",
    "gelu_tanh",
)
STEP_FUNCTIONS = ("convolve", "winograd", "max_pool_planes", "depthwise")
LINE = 16  # floats in a cache line, and in the widest vector
MOST_VECTORS = 14
FILTERS_AT_ONCE = 4
OFFSET_UNIT = 8
SEGMENTS_AHEAD = 4
BUNDLE_VECTORS = 2
WINOGRAD_DEPTH = 32
OPENS, CLOSES = 1, 2
SEGMENT = np.dtype([("filter", np.uint16), ("flags", np.uint16), ("length", np.uint32)])


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Axis(ctypes.Structure):
    _fields_ = _fields(c_int64, "size step out_size taps stride dilation padding")


class Bands(ctypes.Structure):
    _fields_ = _fields(c_int64, "pixels gap")


class Sweep(ctypes.Structure):
    _fields_ = [
        *_fields(c_int64, "batch image_step channels channel_step"),
        *_fields(Axis, "y x"),
        *_fields(c_int64, "extent out_pitch out_image_step"),
        *_fields(Bands, "bands out_bands"),
        ("residual_gap", c_int64),
    ]


class Activation(ctypes.Structure):
    _fields_ = [("code", c_int64), *_fields(c_float, "alpha beta")]

    @staticmethod
    def of(activation: activations.Activation) -> "Activation":
        code = ACTIVATION_CODES.index(activation.name)
        return Activation(code, activation.alpha, activation.beta)


class Epilogue(ctypes.Structure):
    _fields_ = [("activation", Activation), ("adds_last", c_int64)]


class Weights(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "starts segments offsets values bias"),
        *_fields(c_int64, "groups group_filters group_channels"),
        *_fields(c_int64, "chunk_filters block_channels row_vectors"),
        ("epilogue", Epilogue),
    ]


class WinogradWeights(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "values bias"),
        *_fields(c_int64, "filters most_squares"),
        ("epilogue", Epilogue),
    ]


class DepthwiseWeights(ctypes.Structure):
    _fields_ = [*_fields(c_void_p, "values bias"), ("multiplier", c_int64), ("epilogue", Epilogue)]


class Place(ctypes.Structure):
    _fields_ = _fields(c_int64, "buffer offset")


class Step(ctypes.Structure):
    _fields_ = [
        ("function", c_int64),
        *_fields(c_char_p, "weights sweep"),
        *_fields(Place, "x residual out"),
        *_fields(c_int64, "residual_pitch is_small"),
    ]


def declare(library: ctypes.CDLL) -> None:
    library.use_pool.argtypes, library.use_pool.restype = [c_void_p], None
    for function in (library.convolve, library.winograd, library.depthwise):
        function.argtypes, function.restype = [*[c_void_p] * 4, c_int64, c_void_p, c_int64], c_bool
    for function in (library.max_pool_planes, library.max_pool_pixels, library.relayout):
        function.argtypes, function.restype = [*[c_void_p] * 3, c_int64], c_bool
    library.play.argtypes, library.play.restype = [c_void_p, c_int64] * 2, c_bool
