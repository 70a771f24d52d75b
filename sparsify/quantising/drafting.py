"""What a part would be in 8 bits, for any choice of layers. Nothing here changes its graph."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, fx

from sparsify.ir.quantisation import Format, Formats, Quantisation
from sparsify.quantising.observing import Statistics
from sparsify.quantising.placing import Placement, Placer, readers_of
from sparsify.quantising.ranges import best_quantisation, quantised_weight
from sparsify.quantising.rewriting import quantisation_of
from sparsify.runtime.operations import operation

_ANY = Quantisation(1.0, 0, torch.int8)


class Weights(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    scales: Tensor


@dataclass(frozen=True)
class Draft:
    placement: Placement
    ranges: dict[fx.Node, Quantisation]
    formats: dict[fx.Node, Formats]


class Drafter:
    """A value's range is its fake quantiser's, or one that is `lent`, or else the data's."""

    def __init__(
        self,
        placer: Placer,
        statistics: Statistics,
        lent: Mapping[fx.Node, Quantisation],
        has_data: bool,
    ) -> None:
        self.placer, self._statistics, self._has_data = placer, statistics, has_data
        self._known: dict[fx.Node, Quantisation] = {}
        self.is_trained = False  # with fake quantisers
        for node in placer.nodes:
            moved = [self._known.get(value) for value in placer.moves.get(node, ())]
            if operation(node) == "fake_quantise":
                self._known[node], self.is_trained = quantisation_of(node), True
            elif node in lent:
                self._known[node] = lent[node]
            elif moved and all(moved):
                self._known[node] = _covering(list(filter(None, moved)))
        self.weights = functools.cache(self._weights)
        self._best = functools.cache(self._best_for)

    def is_known(self, value: fx.Node) -> bool:
        return value in self._known

    def why_no_range(self, x: fx.Node) -> str | None:
        """Of a layer's input."""
        if x in self._known:
            return None
        if not self._has_data:
            return "no fake quantiser comes before it, and there is no data"
        if x not in self._statistics.histograms:
            return "the data does not reach it"
        return None if self._is_usable(x) else "the data leaves its input all zero, or not finite"

    def place(self, layers: Collection[fx.Node]) -> Placement:
        return self.placer.place(layers, {n for n in layers if not self.why_no_range(n)})

    def draft(self, layers: Collection[fx.Node]) -> Draft:
        placer, placement = self.placer, self.place(layers)
        ranges: dict[fx.Node, Quantisation] = {}
        for group in placer.groups(placement):
            ranges |= dict.fromkeys(group, self._range_of(group, placement))
        formats = {}
        for node in layers:
            layer, (x, *added) = placer.layer(node), node.args
            residual: Format | None = layer.dtype if added or layer.border is not None else None
            if added and layer.border is None and placement.is_stored(added[0]):  # type: ignore[arg-type]
                residual = ranges[added[0]]  # type: ignore[index]
            output = ranges[node] if node in placement.made else layer.dtype
            formats[node] = Formats(ranges[x], output, residual)  # type: ignore[index]
        return Draft(placement, ranges, formats)

    def _range_of(self, group: list[fx.Node], placement: Placement) -> Quantisation:
        if own := [self._known[value] for value in group if value in self._known]:
            return _covering(own)
        ends, is_padded = [], False
        for value in group:
            is_padded |= value in placement.made and operation(value) in ("pad", "pad_beyond")
            for user in readers_of(value):
                is_input = user in placement.layers and user.args[0] is value
                is_padded |= is_input and any(self.placer.layer(user).geometry.padding)
                is_moved = user in placement.made and user not in placement.layers
                ends += [value] if not is_moved and self._is_usable(value) else []
        # With none, the values are all zero or nothing reads them.
        return self._best(tuple(dict.fromkeys(ends)), not is_padded) if ends else _ANY

    def _is_usable(self, value: fx.Node) -> bool:
        return value in self._statistics.histograms and self._statistics.histograms[value].is_usable

    def _best_for(self, values: tuple[fx.Node, ...], may_shift: bool) -> Quantisation:
        return best_quantisation([self._statistics.histograms[v] for v in values], may_shift)

    def _weights(self, node: fx.Node) -> Weights:
        layer = self.placer.layer(node)
        weight, scales = quantised_weight(layer.weight, is_on_steps=self.is_trained)
        bias = None if layer.bias is None else layer.bias.float()
        if self._has_data and not self.is_trained:
            # Rounded weights move each filter's mean, which the bias can move back.
            lost = (layer.weight.float() - weight * scales.view(-1, 1, 1, 1)).sum((2, 3))
            means = self._statistics.input_means(node).view(layer.geometry.groups, 1, -1)
            shift = (lost.unflatten(0, (len(means), -1)) * means).sum(2).flatten()
            bias = shift if bias is None else bias + shift
        return Weights(weight.contiguous(memory_format=torch.channels_last), bias, scales)


def _covering(forms: list[Quantisation]) -> Quantisation:
    """One with the range of all."""
    if len(set(forms)) == 1:
        return forms[0]
    ends = [form.scale * (limit - form.zero_point) for form in forms for limit in form.limits]
    if all(form.zero_point == 0 for form in forms) and min(ends) < 0:
        return Quantisation(max(ends) / 127, 0, torch.int8)
    scale = (max(ends) - min(ends)) / 255
    return Quantisation(scale, round(-min(ends) / scale), torch.uint8)
