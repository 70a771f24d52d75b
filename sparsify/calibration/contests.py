"""A fusion on the test bench, against its own nodes run one after another."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsify.calibration.bench import ROUNDINGS_ALLOWED, require_right, sampled_images
from sparsify.calibration.measuring import Measurer, Offer, Outcome, screened
from sparsify.errors import Fault
from sparsify.ir.regions import Constants, Region
from sparsify.kernels import FUSED_KERNELS
from sparsify.kernels.building import Buildable, dry_run
from sparsify.kernels.contract import Config, FusedKernel
from sparsify.kernels.layouts import LAYOUTS, NHWC, Layout, poisoned_allocations
from sparsify.support.comparison import rounding


@dataclass(frozen=True)
class Contest:
    """All that the outcome depends on, and so the cache's key."""

    fusion: Region
    apart: str  # what the nodes do, and by which kernels
    layouts: tuple[Layout, ...] = ()  # in which the nodes leave the results, and readers want them

    def without_mask(self) -> "Contest":
        return replace(self, fusion=self.fusion.without_mask())


@dataclass(frozen=True)
class Entry:
    constants: Constants
    device: torch.device
    apart: Callable[..., Sequence[Tensor]] | None = None  # from images to images
    sources: Sequence[int] = ()  # for each input, the first that is the same value
    overwrites: bool = False  # `apart` may write to an input


@dataclass(frozen=True)
class AsItIs(Config):
    @property
    def layout(self) -> Layout:
        return NHWC


APART = FusedKernel(
    "apart",
    Region,
    skips_zeros=True,  # its layers may, so its time is never shared between masks
    configs=lambda fusion, masks: [AsItIs()],
    validate=lambda fusion, saved: AsItIs(),
    pack=lambda fusion, config, entry: entry,
    run=lambda apart, inputs: apart(*inputs),
)


class FusionBench:
    def __init__(self, contest: Contest, entry: Entry) -> None:
        self.layer = contest  # what is measured, under the name that `Bench` has for it
        self._fusion = contest.fusion
        self._entry = entry

    def programs(self, kernel: FusedKernel, config: Config) -> list[Buildable]:
        with dry_run() as programs:
            self._work(kernel, config, self._empty_inputs())()
        return programs

    def checked(self, kernel: FusedKernel, config: Config) -> Callable[[], Sequence[Tensor]]:
        """The candidate, ready to time, or raises `Fault` if a result is wrong."""
        fusion, work = self._fusion, self._work(kernel, config, self._inputs)
        with poisoned_allocations():
            results = work()
        dtypes = {fusion.out_dtype, fusion.inputs[0].dtype, *(k.dtype for k in fusion.layers)}
        tf32 = any(layer.allow_tf32 for layer in fusion.layers)
        tolerance = ROUNDINGS_ALLOWED * max(rounding(dtype, tf32) for dtype in dtypes)
        for result, expected in zip(results, self._expected, strict=True):
            if result.dtype != fusion.out_dtype:
                raise Fault(f"{kernel.name} gave {result.dtype}, not {fusion.out_dtype}")
            stages = max(1, len(fusion.layers))
            require_right(kernel.name, result, self._sample, expected, stages * tolerance)
        del results
        if kernel is APART:  # its layers have had their own checks
            return work
        for result, is_nan in zip(self._spoiled_work(work), self._expected_nan, strict=True):
            if (is_nan & ~result[:1].isnan()).any():
                raise Fault(f"{kernel.name} drops NaN")
        return work

    def _spoiled_work(self, work: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """With NaN all over the first image of the first input."""
        image = self._inputs[0][0]
        kept = image.clone()
        image.fill_(torch.nan)
        try:
            return [result[:1].clone() for result in work()]
        finally:
            image.copy_(kept)

    def _work(
        self, kernel: FusedKernel, config: Config, inputs: list[Tensor]
    ) -> Callable[[], Sequence[Tensor]]:
        if kernel is APART:
            own = [x.clone() for x in inputs] if self._entry.overwrites else inputs
            own = [own[source] for source in self._entry.sources]
            return functools.partial(kernel.run, self._entry.apart, own)
        packed = kernel.pack(self._fusion, config, self._entry.constants)

        def work() -> list[Tensor]:
            results = kernel.run(packed, inputs)
            wanted = self.layer.layouts or [NHWC] * len(results)
            return [layout.convert(x) for layout, x in zip(wanted, results, strict=True)]

        return work

    def _empty_inputs(self) -> list[Tensor]:
        like = torch.empty(0, device=self._entry.device)
        return [LAYOUTS[o.layout].empty(o.shape, like, o.dtype) for o in self._fusion.inputs]

    @functools.cached_property
    def _inputs(self) -> list[Tensor]:
        generator = torch.Generator(self._entry.device).manual_seed(0)
        inputs = [x.normal_(generator=generator) for x in self._empty_inputs()]
        return [inputs[source] for source in self._entry.sources] or inputs

    @functools.cached_property
    def _sample(self) -> Tensor:
        return sampled_images(self._fusion.inputs[0].shape, self._entry.device)

    @functools.cached_property
    def _expected(self) -> list[Tensor]:
        inputs = [x[self._sample] for x in self._inputs]
        results = self._fusion.reference(self._entry.constants, *inputs)
        return [result.to(self._fusion.out_dtype) for result in results]

    @functools.cached_property
    def _expected_nan(self) -> list[Tensor]:
        """Where that image's NaN must arrive: wherever non-zero weights lead."""
        first, *others = (x[:1] for x in self._inputs)
        masks = [(weight != 0, None) for weight, _ in self._entry.constants.weights]
        reached = self._fusion.bare().reference(
            Constants(masks), torch.ones_like(first), *map(torch.zeros_like, others)
        )
        return [count > 0 for count in reached]


def fused_offers(
    fusion: Region, constants: Constants, names: Sequence[str], outcome: Outcome
) -> list[Offer]:
    """A pass that takes over no layer is nobody's kernel, so `names` do not bind it."""
    masks = [weight != 0 for weight, _ in constants.weights]
    offers: list[Offer] = []
    for kernel in FUSED_KERNELS:
        if isinstance(fusion, kernel.fuses) and (kernel.name in names or not fusion.layers):
            if kernel.skips_zeros and not any(layer.mask_digest for layer in fusion.layers):
                continue
            try:
                offers += [(kernel, config) for config in kernel.configs(fusion, masks)]
            except Exception as error:
                outcome.refuse(kernel.name, error)
    return offers


class FusionMeasurer(Measurer):
    title = "Measuring fusions"

    def _bench(self, layer: Contest, tensors: Entry) -> Any:
        return FusionBench(layer, tensors)

    def _offers(self, layer: Contest, tensors: Entry, outcome: Outcome) -> list[Offer]:
        offers = fused_offers(layer.fusion, tensors.constants, self._kernels, outcome)
        offers = screened(offers, layer.fusion.layers, [], outcome, is_fused=True)
        return [(APART, AsItIs()), *offers] if offers else []
