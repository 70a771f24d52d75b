"""Measures what each layer loses in 8 bits, on the floating model's own values."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.ir.quantisation import Format, Quantisation
from sparsify.ir.reference import convolve
from sparsify.quantising.drafting import Draft, Drafter
from sparsify.quantising.observing import Watch

MOST_LAYER_ERROR = 0.08
_MOST_MODEL_ERROR = 0.1  # past this, a single layer may be to blame
_DOMINANT = 0.5**0.5  # errors add in their squares, so this is half of one
_MOST_CULPRITS = 4


class Losses:
    """Watches runs. A layer answers for the rounding of its weight, input and residual."""

    def __init__(self, drafts: Mapping[Drafter, Draft]) -> None:
        self._owners = {
            node: (drafter, formats)
            for drafter, draft in drafts.items()
            for node, formats in draft.formats.items()
        }
        self._energies: dict[fx.Node, Tensor] = {}

    def __call__(self, node: fx.Node, value: Any, earlier: Mapping[fx.Node, Any]) -> Any:
        if node in self._owners and value.numel():
            is_finite, lost = value.isfinite(), self._in_8_bits(node, earlier) - value
            sizes = [x.where(is_finite, 0).float().norm() for x in (lost, value)]
            energies = torch.stack(sizes).cpu().double().square()
            self._energies[node] = energies + self._energies.get(node, 0)
        return value

    @property
    def errors(self) -> dict[fx.Node, float]:
        """The RMS of the difference, over that of the floating layer's result."""
        ratios = {node: lost / whole for node, (lost, whole) in self._energies.items()}
        return {node: float(ratio.sqrt().nan_to_num(0.0, 1.0)) for node, ratio in ratios.items()}

    def rounding(self, layers: Container[fx.Node]) -> Watch:
        """Makes a run go as if only these had 8 bits."""

        def watch(node: fx.Node, value: Any, earlier: Mapping[fx.Node, Any]) -> Any:
            is_rounded = node in layers and value.numel()
            return value.copy_(self._in_8_bits(node, earlier)) if is_rounded else value

        return watch

    def _in_8_bits(self, node: fx.Node, earlier: Mapping[fx.Node, Any]) -> Tensor:
        drafter, formats = self._owners[node]
        layer, (weight, bias, scales) = drafter.placer.layer(node), drafter.weights(node)
        x, *added = (earlier[operand] for operand in node.args)  # type: ignore[index]
        with torch.autocast(x.device.type, enabled=False):
            images = _rounded(layer.as_images(x), formats.input)
            out = convolve(images, weight * scales.view(-1, 1, 1, 1), bias, layer.geometry)
        if layer.border is not None:
            out += layer.border_map(*images.shape[2:])
        out = layer.from_images(out, x)
        return layer.activation(out + _rounded(added[0], formats.residual) if added else out)


def culprits(
    layers: Sequence[fx.Node], error_with: Callable[[Sequence[fx.Node]], float]
) -> dict[fx.Node, float]:
    """The layers whose small errors the model magnifies, and what each does to its results.

    Each causes most of the error that is left, so bisection finds it.
    """
    found: dict[fx.Node, float] = {}
    total = error_with(layers)
    while total > _MOST_MODEL_ERROR and len(found) < _MOST_CULPRITS and layers:
        suspects, error = layers, total
        while len(suspects) > 1 and error > _DOMINANT * total:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            error, suspects = max(((error_with(own), own) for own in halves), key=lambda e: e[0])
        layers = [node for node in layers if node is not suspects[0]]
        if error <= _DOMINANT * total or (rest := error_with(layers)) > _DOMINANT * total:
            break
        found[suspects[0]], total = error, rest
    return found


def _rounded(x: Tensor, form: Format | None) -> Tensor:
    if isinstance(form, Quantisation):
        return form.dequantise(form.quantise(x), torch.float32)
    return x.float()
