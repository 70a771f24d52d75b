"""Turns a floating model's graphs into 8-bit ones: watch, choose, rewrite, and judge."""

import collections
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.calibration.distance import Distance, distance, outputs_of
from sparsify.calibration.survey import Call
from sparsify.calibration.whole_model import (
    all_source,
    differs_from_source,
    unforgiving,
)
from sparsify.errors import SparsifyWarning
from sparsify.ir.layer import mask_digest
from sparsify.ir.quantisation import Quantisation
from sparsify.options import Options
from sparsify.quantising.drafting import Drafter
from sparsify.quantising.losses import MOST_LAYER_ERROR, Losses, culprits
from sparsify.quantising.nans import MixingProbe, carry_nans
from sparsify.quantising.observing import Statistics, Watch, watching
from sparsify.quantising.placing import Placer
from sparsify.quantising.rewriting import convert_values
from sparsify.quantising.samples import SAMPLES_FOR_ERRORS, Piece, Samples
from sparsify.quantising.speeds import Speeds
from sparsify.reporting.data import LayerReport, QuantisationReport
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.part import TracedPart
from sparsify.runtime.rehearsal import Rehearsal
from sparsify.support.cache import Cache
from sparsify.support.example import Example

WORRYING_ERROR = 0.3  # of the whole model
_LONGEST_FILTER = 2**31 // (255 * 128)


class TooNarrow(Exception):
    """The floating parts need more than fp16."""


class Quantiser:
    """Making one watches the data."""

    @staticmethod
    def of(
        root: TracedPart, example: Example, samples: Samples, rehearse: Rehearsal, is_narrow: bool
    ) -> "Quantiser | None":
        """None for graphs that are wrong already."""
        quantiser = Quantiser(root, samples, rehearse)
        problem = None if quantiser.is_trained else differs_from_source(root, example, rehearse)
        if is_narrow and (problem or not quantiser._statistics.fits_fp16):
            raise TooNarrow
        if problem:
            _warn(f"the model is not quantised, because before any rounding its result {problem}")
        return None if problem else quantiser

    def __init__(self, root: TracedPart, samples: Samples, rehearse: Rehearsal) -> None:
        self._root, self._samples, self._rehearse = root, samples, rehearse
        earlier = samples.earlier
        self._is_borrowed = earlier is not None
        self._reasons: dict[fx.Node, str] = {}
        self._errors: dict[fx.Node, float] = {}
        layers = {
            Placer(part): [node for node, layer in part.layers() if isinstance(layer, FusedLayer)]
            for part in root.parts
        }
        placements = {placer: placer.place(own, own) for placer, own in layers.items()}
        samples.divide(root, self._run)
        self._statistics = Statistics(placements, root.device)
        self._watch(self._statistics, samples.seen, "Finding ranges")
        lent = _ranges_of(earlier, root) if earlier else {}
        self._layers = {
            Drafter(placer, self._statistics, lent, samples.has_data): own
            for placer, own in layers.items()
        }
        for drafter, own in self._layers.items():
            self._reasons |= {node: why for node in own if (why := _unfit(drafter, node))}
        if earlier:
            were_floating = (new for old, new in _pairs(earlier, root) if not (old and old.formats))
            self._reasons |= dict.fromkeys(
                were_floating, "it did before the refit, which had no data"
            )

    @property
    def is_trained(self) -> bool:
        """With fake quantisers, some of which the graphs have left out."""
        return any(drafter.is_trained for drafter in self._layers)

    def choose(
        self, surveys: Mapping[int, list[Call]], example: Example, options: Options, cache: Cache
    ) -> None:
        """Leaves out the layers that lose too much, or gain nothing."""
        if self._samples.has_data:
            self._leave_out_losers()
        for drafter, own in self._chosen().items():
            for node in own:
                name = cache.mask_names.get(mask_digest(drafter.placer.layer(node).weight))
                if name is not None:  # rounding adds a few zeros
                    cache.mask_names.setdefault(mask_digest(drafter.weights(node).weight), name)
        if not (options.is_forced or self._is_borrowed):
            speeds = Speeds(surveys, example.batch_size, example.device, options, cache)
            with torch.autocast(example.device.type, enabled=False):
                self._reasons |= speeds.slower(self._chosen())

    def rewrite(self) -> None:
        probe = MixingProbe()
        with self._root.run_by(probe.run):
            self._samples.visit(self._root, self._samples.few, self._run)
        for drafter, own in self._chosen().items():
            draft, part = drafter.draft(own), drafter.placer.part
            convert_values(drafter.placer, draft.placement, draft.ranges, self._statistics.dtypes)
            for node, formats in draft.formats.items():
                drafter.placer.layer(node).quantise(formats, *drafter.weights(node))
            carry_nans(part, probe.mixed)
            part.graph.lint()
            part.recompile()

    def judge(self) -> QuantisationReport:
        """Before the layers have kernels: torch's operations give the same bytes."""
        root, samples = self._root, self._samples
        with all_source(root):
            expected = self._outputs(samples.judged)
        with unforgiving(root):
            found = _at_worst(self._outputs(samples.judged), expected)
        counts = (
            samples.count(samples.seen) if samples.has_data else 0,
            samples.count(samples.judged),
        )
        judged_on: Any = (
            "held out" if samples.are_held_out else "data" if samples.has_data else "example"
        )
        report = QuantisationReport(
            min(found.relative_error, 1e9), found.agreement, *counts, judged_on
        )
        if self._reasons and not any(self._chosen().values()):
            node, reason = next(iter(self._reasons.items()))
            name = next(k.name for p in root.parts for own, k in p.layers() if own is node)
            _warn(f"no layer runs in 8 bits: {name!r} stays floating, because {reason}")
        elif found.relative_error > WORRYING_ERROR and not self._is_borrowed:
            _warn(
                f"in 8 bits the model's results differ from the source's by "
                f"{report.relative_error:.0%}; check the data's preprocessing, or leave out dtype="
            )
        return report

    def explained(self, reports: list[LayerReport], calls: list[Call]) -> list[LayerReport]:
        return [
            replace(
                report,
                int8_error=self._errors.get(call.node),
                why_floating=self._reasons.get(call.node),
            )
            for report, call in zip(reports, calls, strict=True)
        ]

    def _chosen(self) -> dict[Drafter, list[fx.Node]]:
        return {d: [n for n in own if n not in self._reasons] for d, own in self._layers.items()}

    def _leave_out_losers(self) -> None:
        """A range that the model was trained with is not questioned."""
        samples, chosen = self._samples, self._chosen()
        losses = Losses({drafter: drafter.draft(own) for drafter, own in chosen.items()})
        self._watch(losses, samples.first(SAMPLES_FOR_ERRORS), "Measuring errors")
        self._errors = losses.errors
        tried = [
            n for d, own in chosen.items() for n in own if not d.is_known(n.all_input_nodes[0])
        ]
        for node in tried:
            if (error := self._errors.get(node, 0.0)) > MOST_LAYER_ERROR:
                self._reasons[node] = f"8 bits would change its result by {error:.0%}"

        def error_with(layers: Sequence[fx.Node]) -> float:
            with watching(self._root, losses.rounding(set(layers))):
                return distance(self._outputs(samples.few), expected).relative_error

        expected = self._outputs(samples.few)
        for node, error in culprits(
            [n for n in tried if n not in self._reasons], error_with
        ).items():
            self._reasons[node] = (
                f"8 bits in it alone would change the model's results by {error:.0%}"
            )

    def _watch(self, watch: Watch, pieces: list[Piece], title: str = "") -> None:
        with watching(self._root, watch):
            self._samples.visit(self._root, pieces, self._run, title)

    def _run(self, batch: Example) -> None:
        with self._rehearse():
            batch.run(self._root)

    def _outputs(self, pieces: list[Piece]) -> list[list[Tensor]]:
        root, found = self._root, []
        self._samples.visit(
            root, pieces, lambda x: found.extend(outputs_of(root, [x], self._rehearse))
        )
        return found


def _unfit(drafter: Drafter, node: fx.Node) -> str | None:
    layer = drafter.placer.layer(node)
    if layer.geometry.filter_length > _LONGEST_FILTER:
        return "its sums could overflow 32 bits"
    if not layer.weight.float().isfinite().all():
        return "its weight is not finite"
    return drafter.why_no_range(node.all_input_nodes[0])


def _pairs(earlier: TracedPart, root: TracedPart) -> Iterator[tuple[FusedLayer | None, fx.Node]]:
    """Each layer of `root`, after the earlier one that has its name and place."""
    namesakes = collections.defaultdict[tuple[str, str], list[FusedLayer]](list)
    for part in earlier.parts:
        for _, layer in part.layers():
            namesakes[part.path, layer.name] += [layer] if isinstance(layer, FusedLayer) else []
    for part in root.parts:
        for node, layer in part.layers():
            own = namesakes[part.path, layer.name]
            if isinstance(layer, FusedLayer):
                yield own.pop(0) if own else None, node


def _ranges_of(earlier: TracedPart, root: TracedPart) -> dict[fx.Node, Quantisation]:
    ranges = {}
    for old, node in _pairs(earlier, root):
        if old is not None and old.formats is not None:
            ranges[node.all_input_nodes[0]] = old.formats.input
            if isinstance(old.formats.output, Quantisation):
                ranges[node] = old.formats.output
    return ranges


def _at_worst(actual: list[list[Tensor]], expected: list[list[Tensor]]) -> Distance:
    """Each output is checked by itself, so a large one must not hide the error of the others."""
    found = distance(actual, expected)
    each = (
        distance(*([call[n : n + 1] for call in side] for side in (actual, expected)))
        for n in range(max(map(len, expected), default=0))
    )
    errors = [own.relative_error for own in each if math.isfinite(own.relative_error)]
    return replace(found, relative_error=max([found.relative_error, *errors]))


def _warn(message: str) -> None:
    warnings.warn(f"{message}; see sparsify.report", SparsifyWarning, stacklevel=6)
