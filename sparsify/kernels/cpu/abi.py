"""The structures and functions that Python shares with the C source."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_int64, c_void_p

import numpy as np
import torch

from sparsify.ir import activations, primitives, quantisation
from sparsify.ir.quantisation import EIGHT_BITS, Quantisation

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
OPERATION_CODES = (
    *("add", "sub", "mul", "div", "maximum", "minimum", "select"),
    *("abs", "exp", "expm1", "log", "log1p", "sqrt", "multiply_add"),
    *("quantise", "dequantise", "activate"),
)
REDUCTION_CODES = ("sum", "mean", "amax", "standardize", "divide_by_rms", "softmax", "log_softmax")
STEP_FUNCTIONS = (
    *("convolve", "winograd", "depthwise", "resample"),
    *("pointwise", "reduce", "attend", "strips"),
)
ABSENT, OWN = -1, -2
STREAMED_OUTPUT = 3 << 19
MOST_AXES = 6
MOST_SLOTS = 32
BLOCK_FLOATS = 512
GROUP = 4
QUERY_VECTORS = 3
LINE = 16  # floats in a cache line, and in the widest vector
MOST_VECTORS = 14
MOST_SUMS = 12  # vectors of an 8-bit layer's
RESAMPLED_BYTES = 16
FILTERS_AT_ONCE = 4
OFFSET_UNIT = 8
SEGMENTS_AHEAD = 4
BUNDLE_VECTORS = 2
WINOGRAD_DEPTH = 32
OPENS, CLOSES, FLAG_BITS = 1, 2, 2
SEGMENT = np.dtype([("filter", np.uint16), ("flags", np.uint16), ("length", np.uint32)])
Function = str | activations.Activation | primitives.Quantise | primitives.Dequantise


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
        *_fields(c_int64, "residual_gap x_siblings out_siblings leading trailing odd_row"),
    ]


class Activation(ctypes.Structure):
    _fields_ = [("code", c_int64), *_fields(c_float, "alpha beta")]

    @staticmethod
    def of(activation: activations.Activation) -> "Activation":
        code = ACTIVATION_CODES.index(activation.name)
        return Activation(code, activation.alpha, activation.beta)


class Format(ctypes.Structure):
    _fields_ = [*_fields(c_int32, "is_byte flip zero"), ("scale", c_float)]

    @staticmethod
    def of(form: quantisation.Format | None) -> "Format":
        """A bare 8-bit dtype stands for its whole numbers."""
        if isinstance(form, torch.dtype) and form in EIGHT_BITS:
            form = Quantisation(1, 0, form)
        if not isinstance(form, Quantisation):
            return Format()
        flip = -form.limits[0]
        return Format(True, flip, form.zero_point + flip, form.scale)


class Epilogue(ctypes.Structure):
    _fields_ = [
        ("activation", Activation),
        ("adds_last", c_int64),
        *_fields(c_void_p, "scales shifts"),
        *_fields(Format, "input residual output"),
        ("is_bounded", c_int32),
    ]


class PatchShape(ctypes.Structure):
    _fields_ = _fields(c_int64, "across phases lines")


class Weights(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "starts segments offsets values bias"),
        *_fields(c_int64, "groups group_filters group_channels"),
        *_fields(c_int64, "chunk_filters block_channels row_vectors parts in_runs"),
        ("patches", PatchShape),
        ("epilogue", Epilogue),
    ]


class WinogradWeights(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "values bias"),
        *_fields(c_int64, "filters most_squares"),
        ("epilogue", Epilogue),
    ]


class DepthwiseWeights(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "values bias fours"),
        ("multiplier", c_int64),
        ("epilogue", Epilogue),
    ]


class Prologue(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "scale shift"),
        *_fields(c_int64, "scale_step shift_step"),
        *_fields(c_float, "low high"),
    ]


class Doubled(ctypes.Structure):
    _fields_ = [("sweep", Sweep), *_fields(c_int64, "first_channel odd_column"), ("x", c_void_p)]


class Tables(ctypes.Structure):
    _fields_ = [
        ("taps", c_int64),
        *_fields(c_void_p, "rows columns row_weights column_weights windows picks"),
    ]


class Operand(ctypes.Structure):
    _fields_ = [
        ("steps", c_int64 * MOST_AXES),
        *_fields(c_int64, "row_step column_step gap extent"),
        ("format", Format),
    ]


class Loop(ctypes.Structure):
    _fields_ = [
        ("axes", c_int64),
        ("sizes", c_int64 * MOST_AXES),
        *_fields(c_int64, "rows columns band block_rows block_columns blocks_in_task"),
        ("may_overshoot", c_int64),
        ("operands", c_void_p),
    ]


class Instruction(ctypes.Structure):
    _fields_ = [
        ("operation", c_int64),
        ("slots", c_int64 * 3),
        ("activation", Activation),
        ("format", Format),
    ]

    @staticmethod
    def of(function: Function, slots: list[int]) -> "Instruction":
        three = tuple((slots * 3)[:3])
        if isinstance(function, str):
            return Instruction(OPERATION_CODES.index(function), three)
        if isinstance(function, activations.Activation):
            return Instruction(OPERATION_CODES.index("activate"), three, Activation.of(function))
        code = OPERATION_CODES.index(type(function).__name__.lower())
        return Instruction(code, three, format=Format.of(function.quantisation))


class Pointwise(ctypes.Structure):
    _fields_ = [("loop", Loop), *_fields(c_int64, "operands length"), ("instructions", c_void_p)]


class Reduction(ctypes.Structure):
    _fields_ = [
        ("loop", Loop),
        *_fields(c_int64, "reduction spans_columns keeps_rows"),
        ("eps", c_float),
    ]


class Factor(ctypes.Structure):
    _fields_ = _fields(c_int64, "rows terms row_step term_step")


class Attention(ctypes.Structure):
    _fields_ = [
        ("loop", Loop),
        *_fields(Factor, "keys values"),
        ("has_mask", c_int64),
        ("scale", c_float),
    ]


class Place(ctypes.Structure):
    _fields_ = _fields(c_int64, "buffer offset")


class Step(ctypes.Structure):
    _fields_ = [
        ("function", c_int64),
        *_fields(c_void_p, "plan sweep places"),
        *_fields(c_int64, "operands residual_pitch is_small"),
        ("prologue", Prologue),
        ("doubled", c_void_p),
        ("clock", c_int64),
    ]


class Strips(ctypes.Structure):
    _fields_ = [("steps", c_void_p), *_fields(c_int64, "strips length own_floats")]


def declare(library: ctypes.CDLL) -> None:
    library.use_pool.argtypes, library.use_pool.restype = [c_void_p], None
    for function in (library.convolve, library.winograd, library.depthwise):
        function.argtypes, function.restype = [*[c_void_p] * 4, c_int64, c_void_p, c_int64], c_bool
    for function in (library.max_pool_planes, library.max_pool_pixels, library.relayout):
        function.argtypes, function.restype = [*[c_void_p] * 3, c_int64], c_bool
    library.max_pool_planes.argtypes = [*[c_void_p] * 3, c_int64, Format]
    library.play.argtypes = [c_void_p, c_int64, c_void_p, c_void_p, c_int64]
    library.play.restype = c_bool
