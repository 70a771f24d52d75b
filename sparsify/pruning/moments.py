"""Sums up what a layer sees and should give, in memory that does not depend on how much."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LEAST_ROWS = 32_768  # pixels or tokens that are sampled from all the data
_ROWS_FOR_EACH_TERM = 16
_CHUNK = 1 << 23  # elements of patches at a time
_BAND = 768


def sample_outputs(
    args: Sequence[Any], output: Tensor, share: float, generator: torch.Generator
) -> list[Tensor]:
    """Random places in the output of `linear` or `convolution`, and its values less the bias."""
    is_linear = len(args) <= 3
    rows = output.reshape(-1, output.shape[-1]) if is_linear else output.movedim(1, -1)
    terms = args[1].numel() // rows.shape[-1]
    wanted = math.ceil(share * max(_LEAST_ROWS, _ROWS_FOR_EACH_TERM * terms))
    order = torch.randperm(rows.shape[:-1].numel(), generator=generator, device="cpu")
    flat = order[:wanted].sort().values.to(output.device)
    places = []
    for size in reversed(rows.shape[:-1]):
        places.append(flat % size)
        flat = flat // size
    places.reverse()
    targets = rows[tuple(places)].float()
    bias = args[2] if len(args) > 2 else None
    return [torch.stack(places), targets if bias is None else targets - bias.float()]


def patches(args: Sequence[Any], x: Tensor, places: Tensor) -> Tensor:
    """What the filters multiply at each place: (places, channels * taps)."""
    if len(args) <= 3:
        return x.reshape(-1, x.shape[-1])[places[0]].float()
    kernel, (stride, padding, dilation, is_transposed) = args[1].shape[2:], args[3:7]
    taps = torch.cartesian_prod(*(torch.arange(size, device=x.device) for size in kernel))
    taps = taps.reshape(-1, len(kernel))
    index, inside = [places[0, :, None]], torch.tensor(True, device=x.device)
    for axis, size in enumerate(x.shape[2:]):
        step, pad, gap = (own[axis % len(own)] for own in (stride, padding, dilation))
        at, reach = places[axis + 1, :, None], taps[:, axis] * gap - pad
        if is_transposed:
            inside, at = inside & ((at - reach) % step == 0), (at - reach) // step
        else:
            at = at * step + reach
        inside = inside & (at >= 0) & (at < size)
        index.append(at.clamp(0, size - 1))
    values = x.movedim(1, -1)[tuple(index)].masked_fill_(~inside[..., None], 0)
    return values.transpose(1, 2).flatten(1).float()


class Moments:
    """Of patches x and targets y, for each group of filters."""

    def __init__(self, groups: int) -> None:
        self.groups, self.count = groups, 0

    def add(self, args: Sequence[Any], x: Tensor, places: Tensor, targets: Tensor) -> None:
        rows = max(256, _CHUNK * targets.shape[1] // (args[1].numel() * self.groups))
        for own, y in zip(places.split(rows, 1), targets.split(rows), strict=True):
            pair = patches(args, x, own), y
            self._add(*(t.unflatten(1, (self.groups, -1)).transpose(0, 1) for t in pair))

    def _add(self, x: Tensor, y: Tensor) -> None:
        terms = x.shape[2]
        if not self.count:
            # Sums about a rough mean, since float32 could not take a large one out afterwards.
            self._origins = x.mean(1, keepdim=True), y.mean(1, keepdim=True)
            self._x, self._y = map(torch.zeros_like, self._origins)
            self._yy = torch.zeros_like(self._y)
            self._xx = x.new_zeros(self.groups, terms, terms)
            self._yx = x.new_zeros(self.groups, y.shape[2], terms)
        x, y = x - self._origins[0], y - self._origins[1]
        self.count += x.shape[1]
        self._x += x.sum(1, keepdim=True)
        self._y += y.sum(1, keepdim=True)
        self._yy += y.square().sum(1, keepdim=True)
        self._yx.baddbmm_(y.mT, x)
        for start in range(0, terms, _BAND):  # the upper triangle
            band = slice(start, start + _BAND)
            self._xx[:, band, start:] += x[:, :, band].mT @ x[:, :, start:]

    def means(self) -> tuple[Tensor, Tensor]:
        """Each is (groups, 1, width)."""
        return self._origins[0] + self._x / self.count, self._origins[1] + self._y / self.count

    def products(self, is_centred: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The means of x x', of y x' and of each y squared."""
        x, y = self._x / self.count, self._y / self.count
        xx = self._xx.triu().add_(self._xx.triu(1).mT).div_(self.count).baddbmm_(x.mT, x, alpha=-1)
        yx = self._yx / self.count - y.mT * x
        yy = self._yy / self.count - y.square()
        if not is_centred:
            x, y = self.means()
            xx, yx, yy = xx.baddbmm_(x.mT, x), yx + y.mT * x, yy + y.square()
        return xx, yx, yy.clamp_min(0).mT
