"""Runs the floating graphs on data, and watches their values."""

import collections
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from sparsify.passes.any_layout import FREE
from sparsify.quantising.placing import Placement, Placer, readers_of
from sparsify.quantising.ranges import Histogram
from sparsify.runtime.part import TracedPart

# fp16 is safe with room for eight times the data's peak, and with that peak far above its least.
_PEAKS_FOR_FP16 = 2.0**-8, 2.0**13

Watch = Callable[[fx.Node, Any, Mapping[fx.Node, Any]], Any]


def watching(root: TracedPart, watch: Watch) -> contextlib.AbstractContextManager[None]:
    """Inside, `watch(node, value, earlier values)` gives what the node's readers get."""
    return root.run_by(lambda part, *tensors: Watched(part, watch).run(*tensors))


class Watched(fx.Interpreter):
    def __init__(self, part: TracedPart, watch: Watch) -> None:
        super().__init__(part)
        self.extra_traceback = False
        self._watch = watch

    def run_node(self, node: fx.Node) -> Any:
        return self._watch(node, super().run_node(node), self.env)


class Statistics:
    """Of each value that could have 8 bits. None of it grows with the data."""

    def __init__(self, placements: Mapping[Placer, Placement], device: torch.device) -> None:
        self.histograms: dict[fx.Node, Histogram] = {}
        self.dtypes: dict[fx.Node, torch.dtype] = {}
        self._device = device
        self._peaks: dict[fx.Node, Tensor] = {}
        self._sums: dict[fx.Node, tuple[Any, int]] = {}
        self._placers = {node: placer for placer, own in placements.items() for node in own.layers}
        self._read_by: dict[fx.Node, list[fx.Node]] = collections.defaultdict(list)
        for placer, own in placements.items():
            for value in own.made | own.converted:
                takers = [u for u in readers_of(value) if u in own.layers or u in own.made]
                # One that is written to later counts as each of those finds it.
                for node in takers if value in placer.volatile else [value]:
                    self._read_by[node].append(value)

    def __call__(self, node: fx.Node, value: Any, earlier: Mapping[fx.Node, Any]) -> Any:
        for source in self._read_by.get(node, ()):
            if isinstance(x := value if source is node else earlier[source], Tensor):
                if source not in self.histograms:
                    self.histograms[source] = Histogram(self._device)
                self.histograms[source].add(x)
        if not isinstance(value, Tensor):
            return value
        self.dtypes[node] = value.dtype
        if node.meta.get(FREE) and value.dtype == torch.float16 and value.numel():
            peak = value.abs().max()
            self._peaks[node] = peak.maximum(self._peaks.get(node, peak))
        if node in self._placers:
            images = self._placers[node].layer(node).as_images(earlier[node.all_input_nodes[0]])
            total, count = self._sums.get(node, (0.0, 0))
            sums = images.sum((0, 2, 3), dtype=torch.float32)
            self._sums[node] = total + sums, count + images[:, 0].numel()
        return value

    def input_means(self, layer: fx.Node) -> Tensor:
        """Of each channel."""
        total, count = self._sums[layer]
        return total / count  # type: ignore[no-any-return]

    @property
    def fits_fp16(self) -> bool:
        least, most = _PEAKS_FOR_FP16
        peaks = torch.stack(list(self._peaks.values())).tolist() if self._peaks else []
        return all(peak == 0 or least <= peak <= most for peak in peaks)
