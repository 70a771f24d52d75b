"""The least time that some work could take, at this device's measured rates."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from sparsify.calibration.timer import Timer
from sparsify.ir.layer import Layer, Target
from sparsify.kernels.contract import Config
from sparsify.support.cache import Cache

# For a GPU and for a CPU: from inside the caches to well past them.
_COPIED_BYTES = {True: (2**24, 2**28), False: (2**19, 2**22, 2**25)}
# Enough work to keep every core busy.
_PRODUCT_SIDES = {True: 4096, False: 512}


@dataclass(frozen=True)
class Floor:
    microseconds: float
    limit: str  # "arithmetic" or "memory"


class Ceilings:
    def __init__(self, device: torch.device, cache: Cache) -> None:
        self._device = device
        self._cache = cache
        self._rate = functools.cache(self._find_rate)

    def floor(
        self, layers: Sequence[tuple[Layer, float]], activation_bytes: int, config: Config
    ) -> Floor | None:
        """Each layer comes with the share of its weights that its kernel cannot skip."""
        memory, arithmetic = float(activation_bytes), 0.0
        for layer, share in layers:
            weights = share * math.prod(layer.geometry.weight_shape)
            memory += weights * layer.dtype.itemsize
            # Few CPUs multiply 16-bit numbers faster than they can widen them.
            widens = layer.target.kind == "cpu" and layer.dtype.itemsize == 2
            dtypes, gain = (layer.dtype, *[torch.float32] * widens), 1
            if layer.formats:  # torch has no 8-bit product to time, and the hardware's is so wide
                dtypes, gain = (
                    ((torch.float16,), 2) if layer.target.kind == "cuda" else ((torch.float32,), 4)
                )
            rates = [
                self._rate(_products_rate, dtype, layer.is_linear, layer.allow_tf32)
                for dtype in dtypes
            ]
            if not all(rates):
                return None
            arithmetic += weights * layer.output_pixels / (gain * max(filter(None, rates)))
        if (moving := self.moving(memory)) is None:
            return None
        times = {"memory": moving, "arithmetic": arithmetic * config.product_share}
        limit = max(times, key=times.__getitem__)
        return Floor(times[limit], limit)

    def moving(self, size: float) -> float | None:
        """Microseconds to read or write `size` bytes, as many of them in the caches as fit."""
        *smaller, largest = _COPIED_BYTES[self._device.type == "cuda"]
        copies = [*(copy for copy in smaller if 4 * copy >= size), largest]
        rate = max(self._rate(_bytes_rate, copy) or 0 for copy in copies)
        return size / rate if rate else None

    def _find_rate(self, measure: Callable[..., float], *kind: object) -> float | None:
        target = Target.of(self._device)
        subject = measure.__name__, target, kind
        if type(rate := self._cache.get(subject)) is not float or not 0 < rate < math.inf:
            try:
                with torch.autocast(self._device.type, enabled=False):
                    self._cache.put(subject, rate := measure(self._device, target, *kind))
            except (RuntimeError, MemoryError):
                return None
        return rate


@functools.cache
def _bytes_rate(device: torch.device, target: Target, size: int) -> float:
    """Bytes read and written in a microsecond, by a copy of this size."""
    source, copy = torch.ones(2, size // 4, dtype=torch.float32, device=device)
    return 2 * size / _time(device, lambda: copy.copy_(source))


@functools.cache
def _products_rate(
    device: torch.device, target: Target, dtype: torch.dtype, is_linear: bool, tf32: bool
) -> float:
    """Multiply-adds in a microsecond, by the vendor's library under the user's precision flags."""
    side = _PRODUCT_SIDES[device.type == "cuda"]
    generator = torch.Generator(device).manual_seed(0)
    x, weight = torch.empty(2, side, side, dtype=dtype, device=device).normal_(generator=generator)
    images, filters = x.view(1, -1, 32, side).permute(0, 3, 1, 2), weight[:, :, None, None]
    works = [lambda: F.linear(x, weight), lambda: F.conv2d(images, filters)]
    if dtype.itemsize == 2:
        works = works[:1]
    elif device.type == "cuda":  # each has its own TF32 flag
        works = works[:1] if is_linear else works[1:]
    return side**3 / min(_time(device, work) for work in works)


def _time(device: torch.device, work: Callable[[], object]) -> float:
    work()
    timer = Timer(device, replayed=True)
    # The best of several, since it is a ceiling.
    return min(timer.interleaved([timer.sampler(work, 1000)] * 2, rounds=3))
