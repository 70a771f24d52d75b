"""A region on the test bench: made-up inputs, the right answer, and each candidate against it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsify.errors import Fault
from sparsify.ir.layer import Layer
from sparsify.ir.ops import Conv
from sparsify.ir.quantisation import EIGHT_BITS, Format, Quantisation
from sparsify.ir.reference import convolve, in_float64
from sparsify.ir.regions import (
    Constants,
    ConvChain,
    ConvEpilogue,
    Flow,
    LoneLayer,
    Region,
    SqueezeExcite,
    TensorType,
)
from sparsify.kernels.building import Buildable, dry_run
from sparsify.kernels.contract import Config, Kernel
from sparsify.kernels.layouts import LAYOUTS, NHWC, POISON_BYTES, Layout, poisoned_allocations
from sparsify.runtime.flows import computes_on_its_own_bytes, flow_mismatch, made_up
from sparsify.support.comparison import (
    FLIPS,
    ROUNDINGS_ALLOWED,
    rounding,
    steps_mismatch,
    tensor_mismatch,
)
from sparsify.support.storages import laid_over

_PIXELS_CHECKED = 1024  # in whole images; the rest are only searched for unwritten elements

Work = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Unfused:
    """A fused region's own nodes, which its kernels have to beat."""

    run: Callable[..., Sequence[Tensor]]  # from images to images
    sources: Sequence[int]  # for each input, the first that is the same value
    overwrites: bool  # it may write to an input
    layouts: tuple[Layout, ...]  # in which it leaves the results, and their readers want them
    region: Region | None = None  # what it computes, if it rounds where the fused region does not


@dataclass(frozen=True)
class AsItIs(Config):
    @property
    def layout(self) -> Layout:
        return NHWC


UNFUSED = Kernel(
    "unfused",
    "cuda",
    Region,
    skips_zeros=True,  # its layers may, so its time is never shared between masks
    configs=lambda region, masks: [AsItIs()],
    validate=lambda region, saved: AsItIs(),
    pack=lambda region, config, unfused: unfused,
    run=lambda unfused, inputs: unfused.run(*inputs),
)


class Bench:
    def __init__(
        self,
        region: Region,
        constants: Constants,
        device: torch.device,
        unfused: Unfused | None = None,
    ) -> None:
        self.region, self.constants, self.device, self.unfused = region, constants, device, unfused
        self._inputs: dict[tuple[Layout, ...], list[Tensor]] = {}

    @staticmethod
    def of(
        layer: Layer, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None
    ) -> "Bench":
        constants = Constants([(weight, bias)], scales=() if scales is None else [scales])
        return Bench(LoneLayer.of(layer), constants, weight.device)

    def fresh(self) -> "Bench":
        """A bench keeps its inputs and answers, so work on one that is soon dropped."""
        return type(self)(self.region, self.constants, self.device, self.unfused)

    def programs(self, kernel: Kernel, config: Config) -> list[Buildable]:
        """What running this candidate would compile."""
        like = torch.empty(0, device=self.device)
        kinds = zip(self.region.inputs, self._layouts(config), strict=True)
        with dry_run() as programs:
            self._prepared(kernel, config)([k.empty(x.shape, like, x.dtype) for x, k in kinds])
        return programs

    def checked(self, kernel: Kernel, config: Config) -> Work:
        """The candidate, ready to time, or raises `Fault` if a result is wrong."""
        region, run, inputs = self.region, self._prepared(kernel, config), self._inputs_for(config)
        if kernel is UNFUSED and self.unfused and self.unfused.overwrites:
            copies = {id(x): x.clone() for x in inputs}
            inputs = [copies[id(x)] for x in inputs]
        expected = self._expected
        with poisoned_allocations():
            results = run(inputs)
        if region.has_int8:
            with poisoned_allocations(POISON_BYTES[1]):
                self._check_int8(kernel, results, run(inputs))
            return functools.partial(run, inputs)
        dtypes = {region.out_dtype, region.inputs[0].dtype, *(k.dtype for k in region.layers)}
        tf32 = any(layer.allow_tf32 for layer in region.layers)
        tolerance = max(rounding(dtype, tf32) for dtype in dtypes) * max(1, len(region.layers))
        for result, wanted in zip(results, expected, strict=True):
            if result.dtype != region.out_dtype:
                raise Fault(f"{kernel.name} gave {result.dtype}, not {region.out_dtype}")
            sample = result[self._sample]
            if problem := tensor_mismatch(sample, wanted, ROUNDINGS_ALLOWED * tolerance):
                raise Fault(f"{kernel.name} gave a wrong result: it {problem}")
            if result.isnan().any():
                raise Fault(f"{kernel.name} left part of its output unwritten")
        del results, result
        is_bare = isinstance(region, LoneLayer) and not region.layer.activation
        if not (is_bare or kernel is UNFUSED):  # whose layers have had their own checks
            self._require_nan(kernel, run, inputs)
        return functools.partial(run, inputs)

    def _check_int8(
        self, kernel: Kernel, results: Sequence[Tensor], again: Sequence[Tensor]
    ) -> None:
        """A byte that is rounded the other way moves all that later layers make of it."""
        # Gates are rounded to their dtype, as unfused nodes round.
        is_apart = kernel is UNFUSED or isinstance(self.region, SqueezeExcite)
        is_alone = len(self.region.layers) < 2
        steps = (20, 2.0) if is_apart else (1, 0.3) if is_alone else (10, 0.3)
        own = self.unfused.region if self.unfused and kernel is UNFUSED else None
        expected = self._results_of(own) if own else self._expected
        for result, other, wanted in zip(results, again, expected, strict=True):
            if result.dtype != wanted.dtype:
                raise Fault(f"{kernel.name} gave {result.dtype}, not {wanted.dtype}")
            if result.dtype in EIGHT_BITS:
                is_unwritten = (result == POISON_BYTES[0]) & (other == POISON_BYTES[1])
                problem = steps_mismatch(result[self._sample], wanted, *steps)
            else:
                is_unwritten = result.isnan()
                flips = 4 * FLIPS if is_apart else 0 if is_alone else FLIPS
                tolerance = (
                    ROUNDINGS_ALLOWED * max(map(rounding, (result.dtype, torch.float32))) + flips
                )
                problem = tensor_mismatch(result[self._sample], wanted, tolerance)
            if is_unwritten.any():
                raise Fault(f"{kernel.name} left part of its output unwritten")
            if problem:
                raise Fault(f"{kernel.name} gave a wrong result: it {problem}")

    def _require_nan(
        self, kernel: Kernel, run: Callable[..., Sequence[Tensor]], inputs: list[Tensor]
    ) -> None:
        """With NaN all over the first image of the first input."""
        image = inputs[0][0]
        kept = image.clone()
        image.fill_(torch.nan)
        try:
            # A GPU's kernel may be built for its batch; a CPU's runs the same code for one image.
            results = run([x[:1] for x in inputs] if kernel.device == "cpu" else inputs)
            pairs = zip(results, self._reached, strict=True)
            if any((is_reached & ~result[:1].isnan()).any() for result, is_reached in pairs):
                raise Fault(f"{kernel.name} drops NaN")
        finally:
            image.copy_(kept)

    def _prepared(self, kernel: Kernel, config: Config) -> Callable[..., Sequence[Tensor]]:
        held = self.unfused if kernel is UNFUSED else self.constants
        run = functools.partial(kernel.run, kernel.pack(self.region, config, held))
        if self.unfused is None or kernel is UNFUSED:
            return run
        layouts = self.unfused.layouts
        return lambda inputs: [k.convert(x) for k, x in zip(layouts, run(inputs), strict=True)]

    def _layouts(self, config: Config) -> tuple[Layout, ...]:
        return tuple(LAYOUTS[x.layout] if x.layout else config.layout for x in self.region.inputs)

    def _inputs_for(self, config: Config) -> list[Tensor]:
        if (layouts := self._layouts(config)) not in self._inputs:
            pairs = zip(self._values, layouts, strict=True)
            laid = {id(x): layout.convert(x) for x, layout in pairs}
            self._inputs[layouts] = [laid[id(x)] for x in self._values]
        return self._inputs[layouts]

    @functools.cached_property
    def _values(self) -> list[Tensor]:
        generator = torch.Generator(self.device).manual_seed(0)
        takes_rows = any(layer.is_linear for layer in self.region.layers[:1])

        def draw(kind: TensorType, form: Format | None) -> Tensor:
            batch, channels, height, width = kind.shape
            dtype = kind.dtype if kind.dtype.is_floating_point else torch.float32
            values = torch.empty((batch, height, width, channels), dtype=dtype, device=self.device)
            values.normal_(generator=generator)
            if kind.dtype in EIGHT_BITS or isinstance(form, Quantisation):
                values = _as_activations(values, form, kind.dtype)
            # torch chooses by strides, so a Linear's rows get those that they have in a model.
            is_rows = takes_rows and height == width == 1
            return values.view(kind.shape) if is_rows else values.permute(0, 3, 1, 2)

        values = list(map(draw, self.region.inputs, _formats_of_inputs(self.region)))
        return values if self.unfused is None else [values[i] for i in self.unfused.sources]

    @functools.cached_property
    def _sample(self) -> Tensor:
        batch, _, *image = self.region.inputs[0].shape
        count = min(batch, max(2, _PIXELS_CHECKED // math.prod(image)))
        return torch.linspace(0, batch - 1, count, dtype=torch.float64).long().to(self.device)

    @functools.cached_property
    def _expected(self) -> list[Tensor]:
        return self._results_of(self.region)

    def _results_of(self, region: Region) -> list[Tensor]:
        results = region.reference(self.constants, *(x[self._sample] for x in self._values))
        dtypes = [region.out_dtype] * len(results)
        for position, op in enumerate(region.outputs):
            if isinstance(op, Conv) and op.layer.formats:
                dtypes[position] = op.layer.out_dtype
        return [x.to(dtype).to(self.device) for x, dtype in zip(results, dtypes, strict=True)]

    @functools.cached_property
    def _reached(self) -> list[Tensor]:
        """Where that image's NaN must arrive: wherever non-zero weights lead."""
        masks = [weight != 0 for weight, _ in self.constants.weights]
        first, *others = (x[:1] for x in self._values)
        if isinstance(self.region, LoneLayer):  # one channel for each group is enough
            geometry, taps = self.region.layer.geometry, in_float64(masks[0].any(1, keepdim=True))
            ones = taps.new_ones((1, geometry.groups, *first.shape[2:]))
            counts = [convolve(ones, taps, None, geometry)]
        else:
            constants = Constants([(mask, None) for mask in masks])
            inputs = torch.ones_like(first), *map(torch.zeros_like, others)
            counts = self.region.bare().reference(constants, *inputs)
        return [(count > 0).to(self.device) for count in counts]


def _formats_of_inputs(region: Region) -> list[Format | None]:
    """As far as a made-up value needs to know: the first is the first layer's input."""
    first = region.layers[0].formats if region.layers else None
    reads_input = first and isinstance(region, LoneLayer | ConvEpilogue | ConvChain)
    return [first.input if first and reads_input else None, *[None] * (len(region.inputs) - 1)]


def _as_activations(normal: Tensor, form: Format | None, dtype: torch.dtype) -> Tensor:
    """Mostly small, so that few sums saturate, with some at each end of the range.

    Floating values lie on the steps, so that no kernel rounds one the other way.
    """
    own = form if isinstance(form, Quantisation) else Quantisation(1.0, 0, dtype)
    steps = (normal.float() * normal.abs()).mul_(24)
    steps = replace(own, scale=1.0).quantise(steps)
    return own.dequantise(steps, dtype) if dtype.is_floating_point else steps


class FlowBench(Bench):
    """For a `Flow`, whose tensors have any rank and strides, and whose results may hold NaN."""

    region: Flow

    def programs(self, kernel: Kernel, config: Config) -> list[Buildable]:
        with dry_run() as programs:
            if kernel is not UNFUSED:
                self._prepared(kernel, config)(made_up(self.region.inputs, self.device))
        return programs

    def checked(self, kernel: Kernel, config: Config) -> Work:
        run, is_fused = self._prepared(kernel, config), kernel is not UNFUSED

        def own(inputs: list[Tensor]) -> list[Tensor]:
            if is_fused or not (self.unfused and self.unfused.overwrites):
                return inputs
            return [laid_over(x.untyped_storage().clone(), x) for x in inputs]

        for has_nan, (inputs, expected) in enumerate(self._cases[: 2 if is_fused else 1]):
            with poisoned_allocations():
                results = run(own(inputs))
            for result, wanted in zip(results, expected, strict=True):
                if result.dtype != wanted.dtype:
                    raise Fault(f"{kernel.name} gave {result.dtype}, not {wanted.dtype}")
                if has_nan and not wanted.is_floating_point():
                    continue
                if problem := flow_mismatch(self.region.flow, is_fused, result, wanted):
                    raise Fault(f"{kernel.name} gave a wrong result: it {problem}")
                if (wanted.isnan() & ~result.isnan()).any():
                    raise Fault(f"{kernel.name} drops NaN")
        return functools.partial(run, own(self._cases[0][0]))

    def _prepared(self, kernel: Kernel, config: Config) -> Callable[..., Sequence[Tensor]]:
        held = self.unfused if kernel is UNFUSED else self.constants
        return functools.partial(kernel.run, kernel.pack(self.region, config, held))

    @functools.cached_property
    def _cases(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        """Inputs and results: of plain numbers, and with a NaN at the start of each input."""
        region, flow = self.region, self.region.flow
        plain, marked = made_up(region.inputs, self.device), made_up(region.inputs, self.device)
        for x in filter(Tensor.is_floating_point, marked):
            x.as_strided((1,), (1,)).fill_(torch.nan)
        dtypes = [flow.steps[result.step].dtype for result in flow.results]

        def results(inputs: list[Tensor]) -> list[Tensor]:
            exact = region.reference(self.constants, *inputs)
            return [x.to(dtype) for x, dtype in zip(exact, dtypes, strict=True)]

        # What reads a byte that was made of NaN may be anything.
        is_plain = computes_on_its_own_bytes(flow) or not any(map(Tensor.is_floating_point, marked))
        return [(x, results(x)) for x in ([plain] if is_plain else [plain, marked])]
