"""Finds the layers that are faster in floating point, once their conversions are counted."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import fx

from sparsify.calibration.bench import Bench
from sparsify.calibration.floors import Ceilings
from sparsify.calibration.measuring import UNAFFORDABLE, Candidate, Measurer, Subject
from sparsify.calibration.planning import bench_of, digest_of, measurer_for
from sparsify.calibration.survey import Call
from sparsify.ir.quantisation import Formats
from sparsify.kernels.vendor import portable
from sparsify.options import Options
from sparsify.passes.nodes import example
from sparsify.quantising.drafting import Drafter
from sparsify.quantising.placing import Placement, Placer, connected, readers_of
from sparsify.runtime.layers import FusedLayer
from sparsify.runtime.operations import FRESH, operation
from sparsify.runtime.spellings import is_spelt
from sparsify.support.cache import Cache

_MOST_ROUNDS = 4  # each leaves other layers at the edge of the 8-bit part
_WORTH_IT = 1.1  # floating point must be this much faster, since 8 bits were asked for
_LAUNCH = 2.0  # microseconds that the smallest pass takes


class Speeds:
    """Each time is a share of its batch size's whole, so that all sizes count alike.

    Only layers at the edge of the 8-bit part, and those that no fast kernel takes, are timed twice.
    The 8-bit times stay in the cache for the choice of kernels.
    """

    def __init__(
        self,
        surveys: Mapping[int, list[Call]],
        example_batch: int,
        device: torch.device,
        options: Options,
        cache: Cache,
    ) -> None:
        self._calls: dict[fx.Node, list[tuple[int, Call]]] = collections.defaultdict(list)
        for batch, calls in surveys.items():
            for call in (call for call in calls if call.size):
                self._calls[call.node].append((batch, call))
        self._example_batch, self._options = example_batch, options
        self._ceilings = Ceilings(device, cache)
        # A GPU's own floating kernels would take longer to build than the rest of the compile.
        floating = options if device.type == "cpu" else replace(options, kernels=("dense",))
        self._narrow, self._wide = (measurer_for(device, own, cache) for own in (options, floating))

    def slower(self, chosen: Mapping[Drafter, Collection[fx.Node]]) -> dict[fx.Node, str]:
        """Those of the `chosen` layers that should stay floating, and why."""
        reasons: dict[fx.Node, str] = {}
        for _ in range(_MOST_ROUNDS):
            before = len(reasons)
            drafts = {d: d.draft([n for n in own if n not in reasons]) for d, own in chosen.items()}
            narrow = self._fastest(
                self._narrow,
                {n: (d, own) for d, draft in drafts.items() for n, own in draft.formats.items()},
            )
            wide = self._fastest(
                self._wide,
                {
                    node: None
                    for drafter, draft in drafts.items()
                    for node in draft.formats
                    if _is_at_an_edge(node, drafter.placer, draft.placement)
                    or any(self._may_lose(node, c) for _, c in narrow.get(node, ()))
                },
            )
            wholes = collections.Counter[int]()
            for batch, candidate in (pair for own in narrow.values() for pair in own):
                wholes[batch] += candidate.microseconds  # type: ignore[assignment]
            for drafter, draft in drafts.items():
                reasons |= self._drop(drafter, list(draft.formats), narrow, wide, wholes)
            if len(reasons) == before:
                break
        return reasons

    def _may_lose(self, node: fx.Node, fastest: Candidate) -> bool:
        """Without VNNI, a CPU's dense products gain less from 8 bits than from Winograd."""
        layer = self._calls[node][0][1].layer
        assert isinstance(layer, FusedLayer)
        geometry = layer.geometry
        has_winograd = (geometry.kernel_size, geometry.stride) == ((3, 3), (1, 1))
        return fastest.kernel.name == "dense" or (fastest.kernel.name == "panel" and has_winograd)

    def _drop(
        self,
        drafter: Drafter,
        layers: list[fx.Node],
        narrow: Mapping[fx.Node, list[tuple[int, Candidate]]],
        wide: Mapping[fx.Node, list[tuple[int, Candidate]]],
        wholes: Mapping[int, float],
    ) -> dict[fx.Node, str]:
        def share(times: list[tuple[int, Candidate]]) -> float:
            return sum(candidate.microseconds / wholes[batch] for batch, candidate in times)

        def conversions(kept: list[fx.Node]) -> float:
            sizes = _converted_bytes(drafter.placer, drafter.place(kept))
            return sum(self._pass(size, b) / whole for size in sizes for b, whole in wholes.items())

        reasons, cost = dict[fx.Node, str](), conversions(layers)
        alone = [[node] for node in layers]
        # Dropping a layer may make it pay to drop those on either side of it.
        for nodes in (*alone, *alone[::-1], *_islands(drafter.placer, drafter.place(layers))):
            if not (own := [n for n in nodes if n not in reasons]) or not all(
                n in wide for n in own
            ):
                continue
            without = conversions(others := [node for node in layers if node not in own])
            if sum(_WORTH_IT * share(wide[n]) - share(narrow[n]) for n in own) < cost - without:
                for node in own:
                    (batch, fast), (_, slow) = wide[node][-1], narrow[node][-1]
                    reasons[node] = (
                        f"it takes {fast.microseconds:,.1f} us at batch {batch}, and in 8 bits "
                        f"{slow.microseconds:,.1f}{' plus conversions' if without < cost else ''}"
                    )
                layers, cost = others, without
        return reasons

    def _pass(self, size: int, batch: int) -> float:
        return _LAUNCH + (self._ceilings.moving(size * batch / self._example_batch) or 0.0)

    def _fastest(
        self, measurer: Measurer, layers: Mapping[fx.Node, tuple[Drafter, Formats] | None]
    ) -> dict[fx.Node, list[tuple[int, Candidate]]]:
        """For each call. A layer without formats is timed as it is."""
        benches = [
            (node, batch, self._bench(call, drafted))
            for node, drafted in layers.items()
            for batch, call in self._calls[node]
        ]
        subjects = {Subject(bench.region): bench for _, _, bench in benches}
        outcomes = measurer.measure(subjects, "Comparing precisions")
        found = collections.defaultdict(list)
        for node, batch, bench in benches:
            candidates = outcomes[Subject(bench.region)].candidates or [_UNMEASURED]
            found[node].append((batch, min(candidates, key=lambda c: c.microseconds)))
        return dict(found)

    def _bench(self, call: Call, drafted: tuple[Drafter, Formats] | None) -> Bench:
        module, digest = call.layer, digest_of(call.layer, call.layer.weight, self._options)
        assert isinstance(module, FusedLayer) and call.size
        layer = module.describe(call.size, digest)
        if drafted is None:
            return bench_of(module, layer)
        weights = drafted[0].weights(call.node)
        own = digest_of(module, weights.weight, self._options)
        layer = replace(layer, dtype=torch.int8, formats=drafted[1], allow_tf32=False)
        return Bench.of(
            replace(layer, has_bias=weights.bias is not None, mask_digest=own), *weights
        )


_UNMEASURED = Candidate(portable.KERNEL, portable.Call("convolution"), UNAFFORDABLE)


def _is_at_an_edge(node: fx.Node, placer: Placer, placement: Placement) -> bool:
    source = node.all_input_nodes[0]
    while source in placement.made and len(placer.moves.get(source, ())) == 1:
        (source,) = placer.moves[source]
    return node not in placement.made or source not in placement.made


def _islands(placer: Placer, placement: Placement) -> list[list[fx.Node]]:
    """Layers that 8-bit values connect, and which so share their conversions."""
    links = (
        {node for value in group for node in (value, *value.users) if node in placement.layers}
        for group in placer.groups(placement)
    )
    return [island for island in connected(links) if len(island) > 1]


def _converted_bytes(placer: Placer, placement: Placement) -> list[int]:
    """What each conversion moves in the example, unless it fuses with a floating operation."""

    def fuses(node: fx.Node) -> bool:
        while node in placer.moves and example(node) is not None and operation(node) not in FRESH:
            node = placer.moves[node][0]
        return is_spelt(operation(node))

    values = [value for value in placement.converted if not fuses(value)]
    for value in placement.made:
        others = (
            u for u in readers_of(value) if u not in placement.made and u not in placement.layers
        )
        values += [value for user in others if not is_spelt(operation(user))]
    return [x.numel() * (1 + x.dtype.itemsize) for x in map(example, values) if x is not None]
