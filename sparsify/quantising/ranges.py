"""Chooses what the bytes of a tensor, and of a weight, stand for."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsify.ir.quantisation import Quantisation
from sparsify.support.storages import axis_order

_BINS = 2**16
_AT_ONCE = 2**24  # elements
_CLIPPINGS = 2 ** -torch.linspace(0, 4, 49, dtype=torch.float64, device="cpu")
_TAIL = 16  # values
_WORTH_A_ZERO_POINT = 2.0  # it must cut the squared error by this, since it may cost speed
_LEAST_SCALE = 2.0**-60  # the product of two is still a normal number in fp32
_WEIGHTS_TRIED = 48  # of each filter


class Histogram:
    """Has a bin for each bf16 number, so it needs no range beforehand, and only one pass."""

    def __init__(self, device: torch.device) -> None:
        self.counts = torch.zeros(_BINS, dtype=torch.int64, device=device)

    def add(self, x: Tensor) -> None:
        rounded = x.to(torch.bfloat16)
        flat = rounded.permute(axis_order(rounded)).reshape(-1)
        for piece in flat.view(torch.int16).split(_AT_ONCE):
            self.counts += torch.bincount(piece.int() + _BINS // 2, minlength=_BINS)

    @functools.cached_property
    def is_usable(self) -> bool:
        """Once it is complete. All zeros say nothing of a range."""
        values, _ = _filled([self])
        return bool(values.isfinite().all() and values.any())


def best_quantisation(histograms: Sequence[Histogram], may_shift: bool) -> Quantisation:
    """With the least squared error. Unless it `may_shift`, its zero point is 0."""
    values, counts = _filled(histograms)
    # Later samples will pass the ends. One value more at each gives room where there are few.
    least, most = -_next_record(-values, counts), _next_record(values, counts)
    values = torch.cat([values, values.new_tensor([least, most])])
    counts = torch.cat([counts, counts.new_ones(2)])
    zeros = torch.zeros_like(_CLIPPINGS)
    if not least:
        return _best(values, counts, most * _CLIPPINGS / 255, zeros, torch.uint8)[1]
    error, signed = _best(values, counts, max(most, -least) * _CLIPPINGS / 127, zeros, torch.int8)
    if not may_shift:
        return signed
    lows, highs = torch.cartesian_prod(least * _CLIPPINGS[::2], most * _CLIPPINGS[::2]).T
    scales = (highs - lows) / 255
    own, shifted = _best(values, counts, scales, (-lows / scales).round(), torch.uint8)
    return shifted if own * _WORTH_A_ZERO_POINT < error else signed


def _next_record(values: Tensor, counts: Tensor) -> float:
    """Where the next value past all of these is expected, if their tail is exponential; or 0."""
    values, order = values.clamp(min=0).sort(descending=True)
    taken = counts[order].cumsum(0).clamp(max=_TAIL)
    shares = taken.diff(prepend=taken.new_zeros(1)) / taken[-1]
    return float(values[0] + 2**0.5 * (shares @ values - values[shares > 0][-1]))


def _filled(histograms: Sequence[Histogram]) -> tuple[Tensor, Tensor]:
    """The values that occur, and how often."""
    counts = torch.stack([histogram.counts for histogram in histograms]).sum(0).cpu()
    bins = counts.nonzero().flatten()
    return (bins - _BINS // 2).short().view(torch.bfloat16).double(), counts[bins].double()


def _best(
    values: Tensor, counts: Tensor, scales: Tensor, zero_points: Tensor, dtype: torch.dtype
) -> tuple[float, Quantisation]:
    """A bin may be as wide as a step, so rounding counts at its mean, and clipping as it is."""
    scales, limits = scales.clamp(min=_LEAST_SCALE)[:, None], torch.iinfo(dtype)
    low, high = ((limit - zero_points[:, None]) * scales for limit in (limits.min, limits.max))
    rounding = torch.where(values.abs() < scales / 2, values.square(), scales.square() / 12)
    errors = (rounding + (values - values.clamp(low, high)).square()) @ counts
    best = int(errors.argmin())
    scale = float(scales[best].float())
    return float(errors[best]), Quantisation(scale, int(zero_points[best]), dtype)


def quantised_weight(weight: Tensor, is_on_steps: bool) -> tuple[Tensor, Tensor]:
    """In int8, and each filter's scale. A zero stays zero."""
    wide = weight.float()
    peaks = wide.abs().amax((1, 2, 3))
    steps = _own_steps(wide.flatten(1), peaks) if is_on_steps else 127
    scales = (peaks / steps).clamp(min=_LEAST_SCALE)
    return (wide / scales.view(-1, 1, 1, 1)).round().clamp(-128, 127).to(torch.int8), scales


def _own_steps(filters: Tensor, peaks: Tensor) -> Tensor:
    """The steps that a fake quantiser gave each filter's peak.

    They are read from the values, since folding and reordering have changed their scales.
    """
    sizes = filters.abs().sort(1, descending=True).values / peaks.clamp(min=_LEAST_SCALE)[:, None]
    spread = torch.linspace(0, 0.999, _WEIGHTS_TRIED, device=filters.device)
    tried = sizes.gather(1, (sizes.count_nonzero(1)[:, None] * spread).long())
    counts = torch.arange(1, 129, device=filters.device)[:, None, None]
    errors = ((tried * counts).round() / counts - tried).square().sum(2)
    return errors.argmin(0) + 1
