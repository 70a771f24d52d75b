"""Checks and times candidates on one made-up layer."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsify.calibration.bench import Bench
from sparsify.calibration.timer import Timer
from sparsify.cli.targets import Offers
from sparsify.errors import Fault, Refusal, why_failed
from sparsify.ir.layer import DTYPE_NAMES
from sparsify.kernels.building import build_all
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.layouts import NHWC, poisoned_allocations
from sparsify.kernels.triton import tiled
from sparsify.kernels.vendor import cudnn
from sparsify.kernels.vendor.cudnn import CudaCall
from sparsify.support.comparison import ROUNDINGS_ALLOWED, errors, rounding, tensor_mismatch

_DRIFT = 2.0**-26  # for each term of a sum: tensor cores truncate as they add
_PIXELS_COMPARED = 4096


@dataclass(frozen=True)
class Result:
    kernel: Kernel
    config: Config
    microseconds: float | None = None
    max_error: float | None = None
    rms_error: float | None = None
    rejected: str | None = None
    is_faulty: bool = False  # it took the layer, and then failed or was wrong


class Race:
    def __init__(self, bench: Bench, out_dtype: torch.dtype) -> None:
        self.bench, self._out_dtype = bench, out_dtype
        (layer,), ((weight, _),) = bench.region.layers, bench.constants.weights
        self._is_widened = out_dtype != layer.out_dtype
        generator = torch.Generator(weight.device).manual_seed(1)
        x = NHWC.empty(layer.input_shape, weight, torch.float32 if layer.formats else None)
        x.permute(NHWC.order).normal_(generator=generator)
        self._x = layer.formats.input.quantise(x) if layer.formats else x
        batch, _, height, width = layer.output_shape
        self._sample = slice(None, None, max(1, batch * height * width // _PIXELS_COMPARED))
        (self._expected,) = bench.region.reference(bench.constants, self._x[self._sample])

    def run(self, offers: Offers) -> list[Result]:
        candidates = [(kernel, config) for kernel in offers for config in offers[kernel]]
        if self._x.is_cuda and not self._is_widened:
            self._build(candidates)
        timer = Timer(self._x.device, replayed=True)
        timer.warm_up()
        results, samplers = [], {}
        for kernel, config in candidates:
            result, work = self.check(kernel, config)
            results.append(result)
            if work is not None:
                samplers[result] = timer.sampler(work)
        times = timer.interleaved(list(samplers.values()), rounds=15, seconds=1.0)
        found = dict(zip(samplers, times, strict=True))
        return [replace(result, microseconds=found.get(result)) for result in results]

    def check(self, kernel: Kernel, config: Config) -> tuple[Result, Callable[[], Tensor] | None]:
        """With the work to time, if the candidate is right."""
        try:
            work = self._prepare(kernel, config)
        except Refusal as refusal:
            return Result(kernel, config, rejected=str(refusal)), None
        try:
            out = self._checked(kernel, config, work)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            why, is_faulty = why_failed(kernel.name, error), not isinstance(error, Refusal)
            return Result(kernel, config, rejected=why, is_faulty=is_faulty), None
        return Result(kernel, config, None, *errors(out[self._sample], self._expected)), work

    def _build(self, candidates: list[tuple[Kernel, Config]]) -> None:
        programs = []
        for kernel, config in candidates:
            # What goes wrong here goes wrong again, and is reported, in the check.
            with contextlib.suppress(Exception):
                programs += self.bench.programs(kernel, config) if kernel.name != "dense" else []
        build_all(dict.fromkeys(programs))

    def _checked(self, kernel: Kernel, config: Config, work: Callable[[], Tensor]) -> Tensor:
        (layer,) = self.bench.region.layers
        if not self._is_widened:
            self.bench.checked(kernel, config)
            return work()
        with poisoned_allocations():
            out = work()
        drift = layer.geometry.filter_length * _DRIFT
        tolerance = max(ROUNDINGS_ALLOWED * rounding(self._out_dtype), drift)
        problem = tensor_mismatch(out[self._sample], self._expected, tolerance)
        if problem or out.isnan().any():
            raise Fault(f"{kernel.name} gave a wrong result: it {problem or 'has gaps'}")
        return out

    def _prepare(self, kernel: Kernel, config: Config) -> Callable[[], Tensor]:
        x = config.layout.convert(self._x)
        return prepare(self.bench, kernel, config, x, self._out_dtype)


def prepare(
    bench: Bench, kernel: Kernel, config: Config, x: Tensor, out_dtype: torch.dtype
) -> Callable[[], Tensor]:
    """The candidate as a function of nothing, or raises `Refusal`."""
    (layer,), ((weight, _),) = bench.region.layers, bench.constants.weights
    if out_dtype == layer.out_dtype:
        packed = kernel.pack(bench.region, config, bench.constants)
        addends = [NHWC.empty(other.shape, x, other.dtype) for other in bench.region.inputs[1:]]
        return lambda: kernel.run(packed, [x, *addends])[0]
    if kernel is tiled.KERNEL:
        packed = kernel.pack(bench.region, config, bench.constants)
        return lambda: kernel.run(packed, [x], NHWC.empty(layer.output_shape, x, out_dtype))[0]
    if kernel is cudnn.KERNEL and config == CudaCall("matmul"):
        batch, channels, height, width = x.shape
        rows, columns = x.permute(NHWC.order).reshape(-1, channels), weight.flatten(1).T

        def multiply() -> Tensor:
            out = torch.mm(rows, columns, out_dtype=out_dtype)
            return out.view(batch, height, width, -1).permute(0, 3, 1, 2)

        return multiply
    limit = ", except in a matrix product on a GPU" if kernel.name == "dense" else ""
    given, wanted = DTYPE_NAMES[layer.dtype], DTYPE_NAMES[out_dtype]
    raise Refusal(f"{kernel.name} cannot write {wanted} from {given} inputs{limit}")
