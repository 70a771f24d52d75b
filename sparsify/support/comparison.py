"""Decides whether two results agree to within rounding."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsify.support.structure import Container, Frozen, Structure, flatten

_ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float64: 2.0**-45}
_FP32_ROUNDING = 2.0**-17  # wider than one rounding: sums are reordered, and cuDNN uses Winograd
ROUNDINGS_ALLOWED = 3  # for one kernel
FLIPS = 2.0**-6  # the relative error that is left where a few bytes were rounded the other way
_PEAK_OVER_RMS = 10
_ROUNDINGS_IN_A_MODEL = 64
_LEAST_MODEL_TOLERANCE = 1e-3
_MOST_AT_ONCE = 2**26


def rounding(dtype: torch.dtype, tf32: bool = False) -> float:
    """The relative error that one layer adds when it computes in `dtype`."""
    if tf32 and dtype == torch.float32:
        return _ROUNDING[torch.float16]
    return _ROUNDING.get(dtype, _FP32_ROUNDING)


def model_tolerance(dtypes: Iterable[torch.dtype], tf32: bool) -> float:
    """The RMS error allowed in the result of a whole model that computes in these."""
    coarsest = max((rounding(dtype, tf32) for dtype in dtypes), default=0.0)
    return max(_ROUNDINGS_IN_A_MODEL * coarsest, _LEAST_MODEL_TOLERANCE)


def last_bit(tolerance: float) -> float:
    """The relative size of a value's last bit, in a model that has this tolerance."""
    return 2 * tolerance / _ROUNDINGS_IN_A_MODEL


def errors(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The largest and the RMS error, each scaled by the larger of the element and the RMS."""
    wide = torch.promote_types(expected.dtype, torch.float32)

    def slices() -> Iterator[tuple[Tensor, Tensor]]:
        """The expected sizes and the errors' sizes, a part at a time, since each is a copy."""
        count = -(-expected.numel() // _MOST_AT_ONCE)
        sides = (torch.atleast_1d(t).chunk(max(1, count)) for t in (actual, expected))
        for pair in zip(*sides, strict=True):
            ours, theirs = (torch.where(pair[1].isfinite(), t, 0).to(wide) for t in pair)
            yield theirs.abs(), (ours - theirs).abs()

    parts = slices if expected.numel() > _MOST_AT_ONCE else list(slices()).__iter__
    peak = torch.stack([size.max() for size, _ in parts()]).max().clamp_min(1e-30)
    energy = sum((size / peak).square().sum() for size, _ in parts())
    floor = ((energy / expected.numel()) ** 0.5 * peak).clamp_min(1e-30)
    scaled = ((e / size.maximum(floor)).nan_to_num(torch.inf, torch.inf) for size, e in parts())
    figures = torch.stack([torch.stack([e.max(), e.square().sum()]) for e in scaled]).tolist()
    return max(f[0] for f in figures), (sum(f[1] for f in figures) / expected.numel()) ** 0.5


def tensor_mismatch(
    actual: Tensor, expected: Tensor, tolerance: float, saturates: bool = False
) -> str | None:
    """Why the values differ by an RMS error over `tolerance`, or None if they agree.

    Where `actual` `saturates`, as 8 bits do at rare large values, one element may be far off.
    """
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if expected.numel() == 0 or expected.layout != torch.strided:
        return None
    if not (expected.is_floating_point() or expected.is_complex()):
        # Rounding may tip a close argmax or threshold, but not most of them.
        wrong = (actual != expected).float().mean().item()
        return (
            f"differs in {wrong:.1%} of its elements" if wrong > min(0.3, 10 * tolerance) else None
        )
    largest, rms = errors(actual, expected)
    if rms > tolerance or (largest > _PEAK_OVER_RMS * tolerance and not saturates):
        return (
            f"is off by {largest:.2g} at most and {rms:.2g} RMS, where {tolerance:.2g} is allowed"
        )
    return None


def steps_mismatch(actual: Tensor, expected: Tensor, most: int = 1, rms: float = 0.3) -> str | None:
    """For 8-bit values. By default a few may have been rounded the other way, and no more."""
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    steps = (actual.float() - expected.float()).abs()
    largest, energy = float(steps.max()), float(steps.square().sum())
    if largest > most or energy > rms**2 * steps.numel() + most**2:
        return (
            f"is off by {largest:.0f} steps at most and {(energy / steps.numel()) ** 0.5:.2g} RMS, "
            f"where {most} and {rms} are allowed"
        )
    return None


def mismatch(actual: Any, expected: Any, tolerance: float, saturates: bool = False) -> str | None:
    """Compares nested results: their structure, dtypes, strides and values."""
    (structure, tensors), (wanted, references) = (
        flatten(value, (Tensor, np.ndarray), strict=False) for value in (actual, expected)
    )
    if not _alike(structure, wanted, tolerance):
        return "has another structure"
    for tensor, reference in zip(tensors, references, strict=True):
        tensor, reference = torch.as_tensor(tensor), torch.as_tensor(reference)
        if tensor.dtype != reference.dtype:
            return f"is {tensor.dtype}, not {reference.dtype}"
        if problem := tensor_mismatch(tensor, reference, tolerance, saturates):
            return problem
        if _telling_strides(tensor) != _telling_strides(reference):
            return f"has strides {tensor.stride()}, not {reference.stride()}"
    return None


def _alike(actual: Structure, expected: Structure, tolerance: float) -> bool:
    if isinstance(actual, Container) and isinstance(expected, Container):
        ours, theirs = (c.items + tuple(a for _, a in c.attributes) for c in (actual, expected))
        return (
            (actual.kind, actual.keys, len(ours)) == (expected.kind, expected.keys, len(theirs))
        ) and all(_alike(a, b, tolerance) for a, b in zip(ours, theirs, strict=True))
    if isinstance(actual, Frozen) and isinstance(expected, Frozen):
        if actual.kind is not expected.kind:
            return False
        if isinstance(expected.value, float):
            pair = actual.value, expected.value
            is_close = math.isclose(*pair, rel_tol=10 * tolerance, abs_tol=1e-8)
            return is_close or all(map(math.isnan, pair))
        return not isinstance(expected.value, int | str) or actual.value == expected.value
    return type(actual) is type(expected) and actual == expected


def _telling_strides(tensor: Tensor) -> list[int]:
    if tensor.numel() == 0 or tensor.layout != torch.strided:
        return []
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
