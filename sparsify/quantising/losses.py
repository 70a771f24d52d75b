"""Measures what each layer loses in 8 bits, on the floating model's own values."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.ir.quantisation import Format, Quantisation
from sparsify.ir.reference import convolve
from sparsify.quantising.drafting import Draft, Drafter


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
        if node not in self._owners or not value.numel():
            return value
        drafter, formats = self._owners[node]
        layer, (weight, bias, scales) = drafter.placer.layer(node), drafter.weights(node)
        x, *added = (earlier[operand] for operand in node.args)  # type: ignore[index]
        with torch.autocast(x.device.type, enabled=False):
            images = _rounded(layer.as_images(x), formats.input)
            out = convolve(images, weight * scales.view(-1, 1, 1, 1), bias, layer.geometry)
        if layer.border is not None:
            out += layer.border_map(*images.shape[2:])
        out = layer.from_images(out, x)
        out = layer.activation(out + _rounded(added[0], formats.residual) if added else out)
        sizes = [torch.linalg.vector_norm(t, dtype=torch.float32) for t in (out - value, value)]
        self._energies[node] = torch.stack(sizes).cpu().double().square() + self._energies.get(
            node, 0
        )
        return value

    @property
    def errors(self) -> dict[fx.Node, float]:
        """The RMS of the difference, over that of the floating layer's result."""
        ratios = {node: lost / whole for node, (lost, whole) in self._energies.items()}
        return {node: float(ratio.sqrt().nan_to_num(0.0, 1.0)) for node, ratio in ratios.items()}


def _rounded(x: Tensor, form: Format | None) -> Tensor:
    is_rounded = isinstance(form, Quantisation)
    return form.dequantise(form.quantise(x), torch.float32) if is_rounded else x.float()  # type: ignore[union-attr]
